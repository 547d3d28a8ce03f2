//! Routes for probes, routers and scrapers.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;

use crate::app::App;
use crate::error::ApiError;

/// Clients decide by this number what they may send, so it names the vLLM whose API we follow.
pub const VERSION: &str = concat!("0.32.0+sconce.", env!("CARGO_PKG_VERSION"));

/// Whether the engine is alive, and the server is not shutting down.
#[utoipa::path(
    get, path = "/health",
    responses((status = 200, description = "OK"), (status = 503, description = "Stopped")),
)]
pub async fn health(State(app): State<Arc<App>>) -> StatusCode {
    if app.frontend.engines().is_alive() && !app.drain.has_begun() {
        StatusCode::OK
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    }
}

/// The same as `/health`, for SageMaker.
#[utoipa::path(
    get, path = "/ping",
    responses((status = 200, description = "OK"), (status = 503, description = "Stopped")),
)]
pub async fn ping(app: State<Arc<App>>) -> StatusCode {
    health(app).await
}

// Apart from `ping`, because each operation in OpenAPI needs an id of its own.
/// The same as `/health`, for SageMaker.
#[utoipa::path(
    post, path = "/ping",
    responses((status = 200, description = "OK"), (status = 503, description = "Stopped")),
)]
pub async fn post_ping(app: State<Arc<App>>) -> StatusCode {
    health(app).await
}

#[derive(Serialize, ToSchema)]
pub struct Version {
    version: &'static str,
}

/// The version of vLLM's API, followed by sconce's own.
#[utoipa::path(get, path = "/version", responses((status = 200, description = "OK", body = Version)))]
pub async fn version() -> Json<Version> {
    Json(Version { version: VERSION })
}

#[derive(Serialize, ToSchema)]
pub struct Load {
    server_load: usize,
}

/// Requests in flight. Always 0 without `--enable-server-load-tracking`.
#[utoipa::path(get, path = "/load", responses((status = 200, description = "OK", body = Load)))]
pub async fn load(State(app): State<Arc<App>>) -> Json<Load> {
    Json(Load { server_load: if app.config.track_load { app.metrics.http.in_flight() } else { 0 } })
}

/// Metrics in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "OK", body = String)))]
pub async fn metrics(State(app): State<Arc<App>>) -> Result<impl IntoResponse, ApiError> {
    app.metrics.request_memory.set(app.config.memory.used() as i64);
    let text = app.metrics.render().map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}
