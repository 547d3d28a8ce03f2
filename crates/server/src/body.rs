//! Receives a JSON body under limits. Parsed and tokenized, a body can take hundreds of times its own size.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, OptionalFromRequest, Request};
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use crate::app::App;
use crate::error::ApiError;
use crate::json::Fields;

pub const MAX_BYTES: usize = 32 << 20;
const MAX_ITEMS: usize = 1 << 21;
const MAX_CONTAINERS: usize = 1 << 17;
/// A body over the limit is read this far and thrown away. Most clients see no reply until they have sent all.
const MAX_DRAINED_BYTES: usize = 8 * MAX_BYTES;
/// On average, once the client's timeout has passed.
const LEAST_BYTES_PER_SECOND: usize = 16 << 10;

/// Bodies above this size take turns, so that their costs do not add up. Smaller ones never wait.
const LARGE_BYTES: usize = 1 << 20;
static LARGE_TURNS: Semaphore = Semaphore::const_new(2);

/// Not parsed yet, so that parsing can be done off the async threads. Keep it until the request is prepared.
pub struct JsonBody {
    bytes: Vec<u8>,
    /// Whether a shutdown had begun before it did.
    pub is_late: bool,
    _turn: Option<SemaphorePermit<'static>>,
}

impl FromRequest<Arc<App>> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let content_type = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
        let is_json = media_type.trim().eq_ignore_ascii_case("application/json");

        let is_late = app.drain.has_begun();
        let (mut chunks, mut bytes, mut received) = (request.into_body().into_data_stream(), Vec::new(), 0);
        let (began, patience) = (Instant::now(), app.config.client_timeout);
        while received <= MAX_DRAINED_BYTES {
            let earned = began + Duration::from_secs((received / LEAST_BYTES_PER_SECOND) as u64);
            let next = timeout_at(earned.min(Instant::now()) + patience, chunks.next()).await;
            let late = |_| {
                ApiError::new(
                    StatusCode::REQUEST_TIMEOUT,
                    "Request Timeout",
                    None,
                    "The body arrives too slowly",
                )
            };
            let Some(chunk) = next.map_err(late)? else { break };
            let chunk =
                chunk.map_err(|error| ApiError::malformed(None, format!("The body is cut off: {error}")))?;
            received += chunk.len();
            if received <= MAX_BYTES {
                bytes.extend_from_slice(&chunk);
            }
        }
        if received > MAX_BYTES {
            return Err(too_large(format!("The body is over {} MiB", MAX_BYTES >> 20)));
        }
        if !is_json {
            return Err(ApiError::malformed(
                None,
                "The body must be sent with Content-Type: application/json",
            ));
        }
        let _turn = if received > LARGE_BYTES { LARGE_TURNS.acquire().await.ok() } else { None };
        Ok(Self { bytes, is_late, _turn })
    }
}

impl OptionalFromRequest<Arc<App>> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Option<Self>, ApiError> {
        if request.body().is_end_stream() {
            return Ok(None);
        }
        <Self as FromRequest<_>>::from_request(request, app).await.map(Some)
    }
}

impl JsonBody {
    pub fn parse(&self) -> Result<Fields, ApiError> {
        let (mut items, mut containers, mut in_string, mut bytes) = (0, 0, false, self.bytes.iter());
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' => in_string = !in_string,
                b'\\' => _ = bytes.next(),
                b',' if !in_string => items += 1,
                b'[' | b'{' if !in_string => containers += 1,
                _ => {}
            }
        }
        if items >= MAX_ITEMS || containers > MAX_CONTAINERS {
            return Err(too_large(format!(
                "The body has over {MAX_ITEMS} items, or over {MAX_CONTAINERS} lists and objects"
            )));
        }
        Fields::parse(&self.bytes)
    }
}

fn too_large(message: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "Payload Too Large", None, message)
}
