//! What is done around every request: the access log, the HTTP metrics, the load count and the request id.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Extension, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use opentelemetry::context::FutureExt;

use crate::app::{App, random_id};
use crate::traces::Tracer;

pub const REQUEST_ID: &str = "x-request-id";

#[derive(Clone)]
pub struct Peer(pub Arc<str>);

pub async fn observe(
    State(app): State<Arc<App>>,
    Extension(Peer(peer)): Extension<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let (method, uri, version) = (request.method().clone(), request.uri().clone(), request.version());
    let request_id = request.headers().get(REQUEST_ID).cloned();
    let mut exchange = app.metrics.http.begin(&request);
    let mut response = match app.tracer.as_ref().map(|_| Tracer::parent(request.headers())) {
        Some(parent) => next.run(request).with_context(parent).await,
        None => next.run(request).await,
    };
    exchange.answered(&response);

    if let Some(unlogged) = &app.config.access_log_except
        && !unlogged.iter().any(|path| path == uri.path())
    {
        // Without the query, in which clients sometimes put keys.
        tracing::info!("{peer} - {:?} {}", format!("{method} {} {version:?}", uri.path()), response.status());
    }
    if app.config.request_id_headers
        && let Some(id) = request_id.or_else(|| HeaderValue::try_from(random_id()).ok())
    {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    if response.body().size_hint().exact().is_some() {
        return response;
    }
    // A stream is in flight for as long as its body lives.
    response.map(|body| Body::from_stream(body.into_data_stream().inspect(move |_| _ = &exchange)))
}
