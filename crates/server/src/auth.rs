//! Refuses requests that have none of the keys of `--api-key`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::anthropic::AnthropicError;
use crate::app::App;
use crate::error::{ApiError, Reason};

/// The routes that need no key.
const OPEN: [&str; 8] =
    ["/health", "/ping", "/version", "/metrics", "/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc"];

pub async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let (keys, path) = (&app.config.api_keys, request.uri().path());
    let is_open = keys.is_empty() || OPEN.contains(&path) || request.method() == Method::OPTIONS;
    if is_open || offered(request.headers()).any(|token| is_one_of(token, keys)) {
        return next.run(request).await;
    }
    let is_wrong = offered(request.headers()).next().is_some();
    let reason =
        if is_wrong { "Its key is none of --api-key" } else { "It has no key in Authorization or x-api-key" };
    let mut response =
        match path.starts_with("/v1/messages") {
            true => AnthropicError(ApiError::new(StatusCode::UNAUTHORIZED, "", None, "Unauthorized"))
                .into_response(),
            false => (StatusCode::UNAUTHORIZED, Json(serde_json::json!({ "error": "Unauthorized" })))
                .into_response(),
        };
    response.extensions_mut().insert(Reason(reason.into()));
    response
}

fn offered(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, token)| token);
    bearer.into_iter().chain(headers.get("x-api-key").map(|key| key.as_bytes()))
}

/// Hashes compare in constant time, and hide the keys' lengths too.
fn is_one_of(token: &[u8], keys: &[String]) -> bool {
    let token = blake3::hash(token);
    keys.iter().fold(false, |found, key| found | (blake3::hash(key.as_bytes()) == token))
}
