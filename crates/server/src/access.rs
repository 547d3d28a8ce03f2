//! What is done around every request: the access log, the HTTP metrics, the load count, the request id, and
//! the charge for a reply that is on its way.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody, to_bytes};
use axum::extract::{Extension, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use opentelemetry::context::FutureExt;
use sconce_engine::Charge;

use crate::app::{App, random_id};
use crate::error::{ApiError, Reason};
use crate::traces::Tracer;
use crate::vllm::replicas::{RANK_HEADER, WANTED_RANK};

pub const REQUEST_ID: &str = "x-request-id";

/// Only a larger reply is charged to the memory budget, since a socket's buffer takes a smaller one at once.
const CHARGED_BYTES: u64 = 256 << 10;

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
    let drain_hold = (!app.drain.has_begun()).then(|| app.drain.hold());
    let parent = app.tracer.as_ref().map(|_| Tracer::parent(request.headers()));
    let handled = WANTED_RANK.scope(request.headers().get(RANK_HEADER).cloned(), next.run(request));
    let mut response = match parent {
        Some(parent) => handled.with_context(parent).await,
        None => handled.await,
    };
    if response.body().size_hint().exact().is_some_and(|length| length > CHARGED_BYTES) {
        response = charged(&app, response).await.unwrap_or_else(IntoResponse::into_response);
    }
    exchange.answered(&response);

    // The log leaves out the query, in which clients sometimes put keys.
    let line =
        || format!("{peer} - {:?} {}", format!("{method} {} {version:?}", uri.path()), response.status());
    match (response.extensions().get(), &app.config.access_log_except) {
        (Some(Reason(reason)), _) => tracing::warn!("{}: {reason:?}", line()),
        (None, Some(unlogged)) if !unlogged.iter().any(|path| path == uri.path()) => {
            tracing::info!("{}", line())
        }
        (None, _) => {}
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
    response
        .map(|body| Body::from_stream(body.into_data_stream().inspect(move |_| _ = (&exchange, &drain_hold))))
}

/// Charges a whole reply to the memory budget until its client has read it.
async fn charged(app: &App, response: Response) -> Result<Response, ApiError> {
    struct Unsent(Bytes, #[expect(dead_code, reason = "it is only held")] Charge);

    impl AsRef<[u8]> for Unsent {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }

    let (parts, body) = response.into_parts();
    let memory = app.config.memory.charge();
    let bytes = to_bytes(body, usize::MAX).await.map_err(ApiError::internal)?;
    memory.grow(bytes.len())?;
    Ok(Response::from_parts(parts, Bytes::from_owner(Unsent(bytes, memory)).into()))
}
