//! Streams of server-sent events.

use std::convert::Infallible;

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{iter, unfold};
use futures_util::{Stream, StreamExt};
use sconce_chat::{Delta, Usage};
use serde_json::Value;

use crate::app::App;
use crate::error::ApiError;
use crate::run::Run;

/// Writes one choice as JSON events, each with a `type`, as the Responses and Messages dialects do.
pub trait EventWriter: Send + 'static {
    fn write(&mut self, app: &App, delta: Delta, usage: Usage) -> Vec<Value>;
    fn fail(&mut self, app: &App, error: &ApiError) -> Value;
}

/// The events of a run, as its deltas come.
pub fn write_events(run: Run, writer: impl EventWriter) -> impl Stream<Item = Value> + Send {
    let batches = unfold((run, writer), |(mut run, mut writer)| async move {
        let events = match run.next().await.transpose()? {
            Ok(delta) => writer.write(&run.app, delta, run.generation.usage()),
            Err(error) => vec![writer.fail(&run.app, &error)],
        };
        Some((iter(events), (run, writer)))
    });
    batches.flatten()
}

/// A server-sent event that is named by the value's `type`.
pub fn typed_event(event: Value) -> Event {
    Event::default().event(event["type"].as_str().unwrap_or_default()).data(event.to_string())
}

pub fn event_stream(app: &App, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    let events = Sse::new(events.map(Ok::<_, Infallible>));
    match app.config.sse_keep_alive {
        Some(interval) => {
            events.keep_alive(KeepAlive::new().interval(interval).text("keep-alive")).into_response()
        }
        None => events.into_response(),
    }
}
