//! Receives a JSON body under limits. Parsed and tokenized, a body can take hundreds of times its own size.

use std::sync::Arc;
use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::{FromRequest, OptionalFromRequest, Request};
use axum::http::header;
use futures_util::StreamExt;
use sconce_engine::{Charge, OverBudget};
use serde_json::Value;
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
/// The least average rate at which a body may arrive.
const LEAST_BYTES_PER_SECOND: usize = 16 << 10;

/// Bodies above this size take turns, so that their costs do not add up. Smaller ones never wait.
const LARGE_BYTES: usize = 1 << 20;
static LARGE_TURNS: Semaphore = Semaphore::const_new(2);

/// While a body is translated, this many copies of its text are in memory.
const PARSED_COPIES: usize = 4;
/// What each parsed value, and each list or object, takes beside its text.
const ITEM_BYTES: usize = 128;
const CONTAINER_BYTES: usize = 512;
/// These fields become tokens and pixels, which are charged as such. The others stay charged while the request runs.
const PROMPT_FIELDS: [&str; 4] = ["prompt", "messages", "input", "token_ids"];

/// Not parsed yet, so that parsing can be done off the async threads. Keep it until the request is prepared.
pub struct JsonBody {
    bytes: Vec<u8>,
    /// The request's charge to the memory budget, from its first byte on.
    pub memory: Charge,
    /// Whether the server was already shutting down when the request came.
    pub began_in_shutdown: bool,
    _turn: Option<SemaphorePermit<'static>>,
}

/// Appends a chunk, having charged for the room. A length that is only `declared` is believed once a part has come.
pub fn append(
    bytes: &mut Vec<u8>,
    chunk: &[u8],
    declared: Option<u64>,
    memory: &Charge,
) -> Result<(), OverBudget> {
    let needed = bytes.len() + chunk.len();
    if needed > bytes.capacity() {
        let most = declared.map_or(MAX_BYTES, |length| length.min(MAX_BYTES as u64) as usize);
        let trusts_declared = declared.is_some() && needed > LARGE_BYTES;
        let wanted = if trusts_declared { most } else { most.min(2 * needed) };
        let room = wanted.max(needed);
        memory.grow(room - bytes.capacity())?;
        bytes.reserve_exact(room - bytes.len());
    }
    bytes.extend_from_slice(chunk);
    Ok(())
}

impl FromRequest<Arc<App>> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, ApiError> {
        let content_type = request.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default();
        let is_json = media_type.trim().eq_ignore_ascii_case("application/json");

        let began_in_shutdown = app.drain.has_begun();
        let declared = request.body().size_hint().exact();
        let (mut chunks, mut received) = (request.into_body().into_data_stream(), 0);
        // Once the body is refused, what has come is freed, and the rest is read and thrown away.
        let mut kept = Ok((Vec::new(), app.config.memory.charge()));
        let began = Instant::now();
        while received <= MAX_DRAINED_BYTES {
            // A client may neither pause nor fall behind the least rate for longer than its timeout.
            let due = began + Duration::from_secs((received / LEAST_BYTES_PER_SECOND) as u64);
            let next = timeout_at(due.min(Instant::now()) + app.config.client_timeout, chunks.next()).await;
            let late = |_| ApiError::timed_out("The body arrives too slowly");
            let Some(chunk) = next.map_err(late)? else { break };
            let chunk =
                chunk.map_err(|error| ApiError::malformed(None, format!("The body is cut off: {error}")))?;
            received += chunk.len();
            kept = kept.and_then(|(mut bytes, memory)| {
                if received.max(declared.unwrap_or(0) as usize) > MAX_BYTES {
                    return Err(ApiError::too_large(format!("The body is over {} MiB", MAX_BYTES >> 20)));
                }
                append(&mut bytes, &chunk, declared, &memory)?;
                Ok((bytes, memory))
            });
        }
        let (bytes, memory) = kept?;
        if !is_json {
            return Err(ApiError::malformed(
                None,
                "The body must be sent with Content-Type: application/json",
            ));
        }
        let _turn = if received > LARGE_BYTES { LARGE_TURNS.acquire().await.ok() } else { None };
        Ok(Self { bytes, memory, began_in_shutdown, _turn })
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
        self.parse_and_size().map(|(fields, _)| fields)
    }

    /// The first of these fields that the body has. The parsing leaves nothing charged.
    pub fn first_of<'a>(&self, names: &[&'a str]) -> Result<Option<&'a str>, ApiError> {
        let (fields, parsed) = self.parse_and_size()?;
        self.memory.shrink(parsed);
        Ok(names.iter().copied().find(|name| fields.get(name).is_some()))
    }

    /// Also returns how many bytes of the charge can be released once the request is prepared.
    pub fn parse_charged(&self) -> Result<(Fields, usize), ApiError> {
        let (fields, parsed) = self.parse_and_size()?;
        let kept = fields
            .iter()
            .filter(|(name, _)| !PROMPT_FIELDS.contains(name))
            .map(|(_, value)| size_of_json(value));
        let temporary_bytes = (self.bytes.capacity() + parsed).saturating_sub(kept.sum());
        Ok((fields, temporary_bytes))
    }

    /// Also returns the bytes that it has charged for the fields.
    fn parse_and_size(&self) -> Result<(Fields, usize), ApiError> {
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
            return Err(ApiError::too_large(format!(
                "The body has over {MAX_ITEMS} items, or over {MAX_CONTAINERS} lists and objects"
            )));
        }
        let parsed = PARSED_COPIES * self.bytes.len() + ITEM_BYTES * items + CONTAINER_BYTES * containers;
        self.memory.grow(parsed)?;
        Ok((Fields::parse(&self.bytes)?, parsed))
    }
}

/// An estimate of a value's memory. The recursion is safe, since the parser has bounded the depth.
fn size_of_json(value: &Value) -> usize {
    ITEM_BYTES
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size_of_json).sum(),
            Value::Object(members) => {
                CONTAINER_BYTES
                    + members.iter().map(|(key, member)| key.len() + size_of_json(member)).sum::<usize>()
            }
            _ => 0,
        }
}
