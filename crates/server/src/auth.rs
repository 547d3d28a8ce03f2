//! `--api-key`.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::app::App;

const GUARDED: &str = "/v1";

pub async fn guard(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let keys = &app.config.api_keys;
    let open =
        keys.is_empty() || request.method() == Method::OPTIONS || !request.uri().path().starts_with(GUARDED);
    if open || bearer_token(&request).is_some_and(|token| is_one_of(token, keys)) {
        return next.run(request).await;
    }
    (StatusCode::UNAUTHORIZED, Json(serde_json::json!({ "error": "Unauthorized" }))).into_response()
}

fn bearer_token(request: &Request) -> Option<&[u8]> {
    let (scheme, token) = request.headers().get(header::AUTHORIZATION)?.as_bytes().split_at_checked(7)?;
    scheme.eq_ignore_ascii_case(b"bearer ").then_some(token)
}

/// Hashes compare in constant time, and hide the keys' lengths too.
fn is_one_of(token: &[u8], keys: &[String]) -> bool {
    let token = blake3::hash(token);
    keys.iter().fold(false, |found, key| found | (blake3::hash(key.as_bytes()) == token))
}
