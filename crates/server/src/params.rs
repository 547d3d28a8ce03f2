//! A URL's parameters, read as leniently as vLLM reads them.

use axum::extract::{FromRequestParts, Path, Query};
use axum::http::request::Parts;
use sconce_engine::Invalid;

use crate::error::ApiError;

/// The `{id}` of a route's path.
pub struct PathId(pub String);

impl<S: Send + Sync> FromRequestParts<S> for PathId {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        match Path::from_request_parts(parts, state).await {
            Ok(Path(id)) => Ok(Self(id)),
            Err(rejection) => Err(ApiError::malformed(Some("id".into()), rejection.body_text())),
        }
    }
}

/// The parameters of a URL's query.
pub struct Params(Vec<(String, String)>);

impl<S: Send + Sync> FromRequestParts<S> for Params {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _state: &S) -> Result<Self, ApiError> {
        let Query(pairs) =
            Query::try_from_uri(&parts.uri).map_err(|error| ApiError::malformed(None, error))?;
        Ok(Self(pairs))
    }
}

impl Params {
    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |pair| pair.0 == name).map(|pair| pair.1.as_str())
    }

    /// The value of the choice that the parameter names. The first choice is the default.
    pub fn one_of<T: Copy>(&self, name: &'static str, choices: &[(&str, T)]) -> Result<T, Invalid> {
        let given = self.all(name).last().unwrap_or(choices[0].0);
        choices.iter().find(|choice| choice.0.eq_ignore_ascii_case(given)).map(|choice| choice.1).ok_or_else(
            || {
                let names = Vec::from_iter(choices.iter().map(|choice| choice.0));
                Invalid::new(name, format!("must be one of {}, not {given:?}", names.join(", ")))
            },
        )
    }

    pub fn switch(&self, name: &'static str, default: bool) -> Result<bool, Invalid> {
        let mut choices = [("true", true), ("false", false), ("1", true), ("0", false)];
        choices.swap(0, usize::from(!default));
        self.one_of(name, &choices)
    }
}
