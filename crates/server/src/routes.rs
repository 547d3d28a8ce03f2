//! Every route, and the OpenAPI document made from their wire types.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use utoipa::OpenApi;

use crate::app::App;
use crate::openai::{chat, completions, models};
use crate::vllm::{status, tokens};
use crate::{access, auth};

#[derive(OpenApi)]
#[openapi(
    info(title = "sconce"),
    paths(
        chat::create,
        completions::create,
        models::list,
        models::retrieve,
        tokens::tokenize,
        tokens::detokenize,
        status::health,
        status::ping,
        status::post_ping,
        status::version,
        status::load,
        status::metrics,
    )
)]
struct Api;

pub fn router(app: Arc<App>) -> Router {
    let mut router = Router::new()
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/completions", post(completions::create))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::retrieve))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/health", get(status::health))
        .route("/ping", get(status::ping).post(status::post_ping))
        .route("/version", get(status::version))
        .route("/load", get(status::load))
        .route("/metrics", get(status::metrics));
    if app.config.openapi {
        router = router.route("/openapi.json", get(async || Json(Api::openapi())));
    }
    router
        .fallback(async || detail(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async || detail(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(app.clone(), auth::guard))
        .layer(from_fn_with_state(app.clone(), access::observe))
        .with_state(app)
}

fn detail(status: StatusCode) -> (StatusCode, Json<Value>) {
    (status, Json(json!({ "detail": status.canonical_reason() })))
}

pub fn log_routes() {
    for (path, item) in Api::openapi().paths.paths {
        let methods = [item.get.map(|_| "GET"), item.post.map(|_| "POST")];
        tracing::info!(
            "Route: {path}, Methods: {}",
            methods.into_iter().flatten().collect::<Vec<_>>().join(", ")
        );
    }
}
