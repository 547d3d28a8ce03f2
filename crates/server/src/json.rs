//! A request's fields, read as leniently as vLLM reads them, with errors that name the field.

use sconce_engine::Invalid;
use serde::de::{DeserializeOwned, Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::error::ApiError;

/// A parsed body. Several types can each take their own fields from it, and unknown ones are ignored.
#[derive(Default, Serialize)]
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(bytes: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)).map(Self).map_err(
            |error| {
                ApiError::malformed(Some("body".into()), format!("The body is not a JSON object: {error}"))
            },
        )
    }

    /// Deserializes the fields that `T` has. Take a type with flattened parts part by part, since serde loses an
    /// error's path inside one.
    pub fn take<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| {
            let (path, problem) = (error.path().to_string(), error.inner().to_string());
            let missing = problem.strip_prefix("missing field `").map(|field| field.trim_end_matches('`'));
            let param = ["body", &path]
                .into_iter()
                .filter(|part| *part != ".")
                .chain(missing)
                .collect::<Vec<_>>()
                .join(".");
            ApiError::malformed(Some(param.clone()), format!("{param}: {problem}"))
        })
    }

    /// A value that is no object has no fields.
    pub fn of(object: Value) -> Self {
        Self(if let Value::Object(fields) = object { fields } else { Map::new() })
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn remove(&mut self, name: &str) -> Option<Value> {
        self.0.swap_remove(name)
    }

    /// Copies those of the fields that `other` has. `names` are parted by white space.
    pub fn adopt(&mut self, other: &Self, names: &str) {
        self.0.extend(
            names.split_whitespace().filter_map(|name| Some((name.into(), other.get(name)?.clone()))),
        );
    }

    /// Copies of these fields alone.
    pub fn only(&self, names: &str) -> Self {
        let mut some = Self::default();
        some.adopt(self, names);
        some
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    /// The field, unless it is absent or null.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }
}

/// A text, or the parts that it is made of.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string, or a list of objects of the documented form")]
pub enum TextOr<T> {
    Text(String),
    Parts(Vec<T>),
}

/// An integer, which may be written as `2.0`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct Int(pub i64);

impl Int {
    pub fn at_least(self, least: usize, param: &'static str) -> Result<usize, Invalid> {
        let count = usize::try_from(self.0).ok().filter(|&count| count >= least);
        count.ok_or_else(|| Invalid::new(param, format!("must be at least {least}, got {}", self.0)))
    }
}

impl<'de> Deserialize<'de> for Int {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(0))
    }
}

impl Visitor<'_> for Int {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a signed 64-bit integer")
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Self, E> {
        Ok(Self(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Self, E> {
        value.try_into().map(Self).map_err(|_| E::invalid_value(Unexpected::Unsigned(value), &self))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Self, E> {
        let whole = value.fract() == 0.0 && value.abs() < i64::MAX as f64;
        whole.then_some(Self(value as i64)).ok_or_else(|| E::invalid_value(Unexpected::Float(value), &self))
    }
}
