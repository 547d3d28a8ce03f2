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

/// Tells one choice in events that are named by their `type`.
pub trait EventWriter: Send + 'static {
    fn tell(&mut self, app: &App, delta: Delta, usage: Usage) -> Vec<Value>;
    fn fail(&mut self, app: &App, error: &ApiError) -> Value;
}

pub fn narrate(run: Run, writer: impl EventWriter) -> impl Stream<Item = Value> + Send {
    let batches = unfold((run, writer), |(mut run, mut writer)| async move {
        let events = match run.next().await.transpose()? {
            Ok(delta) => writer.tell(&run.app, delta, run.generation.usage()),
            Err(error) => vec![writer.fail(&run.app, &error)],
        };
        Some((iter(events), (run, writer)))
    });
    batches.flatten()
}

pub fn named(event: Value) -> Event {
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
