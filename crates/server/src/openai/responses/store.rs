//! Responses that can be fetched and continued. They are in memory, and the oldest go first.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures_util::stream::{iter, unfold};
use futures_util::{Stream, StreamExt};
use hashlink::LinkedHashMap;
use sconce_engine::Invalid;
use serde_json::Value;
use tokio::sync::watch;

use super::request::append;
use crate::error::ApiError;

const MAX_BYTES: usize = 256 << 20;
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// All is JSON text, whose size is known.
#[derive(Default)]
struct Record {
    response: String,
    /// The chat's messages before the response.
    history: String,
    /// Only one in the background keeps them.
    events: Option<Vec<String>>,
    ended: bool,
}

#[derive(Clone)]
pub struct Stored {
    id: String,
    record: watch::Sender<Record>,
}

impl Stored {
    pub fn new(id: &str, response: &Value, history: &[Value], background: bool) -> Self {
        let (response, history) = (response.to_string(), serde_json::json!(history).to_string());
        let record = Record { response, history, events: background.then(Vec::new), ended: false };
        Self { id: id.into(), record: watch::Sender::new(record) }
    }

    pub fn note(&self, events: &[Value]) {
        self.record.send_modify(|record| {
            record.events.iter_mut().for_each(|kept| kept.extend(events.iter().map(Value::to_string)))
        });
    }

    pub fn response(&self) -> String {
        self.record.borrow().response.clone()
    }

    pub fn has_ended(&self) -> bool {
        self.record.borrow().ended
    }

    pub async fn ended(&self) {
        // It cannot fail while this sender lives.
        drop(self.record.subscribe().wait_for(|record| record.ended).await);
    }

    /// The chat's messages, with the response as the last.
    pub fn history(&self) -> Result<Vec<Value>, ApiError> {
        let record = self.record.borrow();
        if !record.ended {
            return Err(
                Invalid::new("previous_response_id", "names a response that is still in progress").into()
            );
        }
        let mut messages = serde_json::from_str(&record.history).map_err(ApiError::internal)?;
        let output = serde_json::from_str::<Value>(&record.response)
            .and_then(|mut response| serde_json::from_value(response["output"].take()));
        append(&mut messages, output.map_err(ApiError::internal)?)?;
        Ok(messages)
    }

    /// From the one with this number on, as they come. `None` if they are not kept.
    pub fn events(&self, first: usize) -> Option<impl Stream<Item = Value> + use<>> {
        self.record.borrow().events.as_ref()?;
        let batches = unfold((self.record.subscribe(), first), |(mut receiver, next)| async move {
            let fresh = |record: &Record| {
                Vec::from_iter(
                    record.events.iter().flatten().skip(next).filter_map(|event| event.parse().ok()),
                )
            };
            let waiting = receiver.wait_for(|record| {
                record.ended || record.events.as_ref().is_some_and(|all| all.len() > next)
            });
            let batch: Vec<Value> = fresh(&*waiting.await.ok()?);
            let next = next + batch.len();
            (!batch.is_empty()).then_some((iter(batch), (receiver, next)))
        });
        Some(batches.flatten())
    }

    fn bytes(&self) -> usize {
        let record = self.record.borrow();
        record.response.len()
            + record.history.len()
            + record.events.iter().flatten().map(String::len).sum::<usize>()
    }
}

#[derive(Default)]
pub struct Store(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_id: LinkedHashMap<String, Entry>,
    bytes: usize,
}

struct Entry {
    stored: Stored,
    /// As they were counted when it came.
    bytes: usize,
    came: Instant,
}

impl Entries {
    /// Whether it was here.
    fn remove(&mut self, id: &str) -> bool {
        let Some(entry) = self.by_id.remove(id) else { return false };
        self.bytes -= entry.bytes;
        true
    }

    fn insert(&mut self, stored: Stored) {
        let bytes = stored.bytes();
        self.bytes += bytes;
        self.by_id.insert(stored.id.clone(), Entry { stored, bytes, came: Instant::now() });
        self.trim(MAX_BYTES, MAX_AGE);
    }

    fn trim(&mut self, most_bytes: usize, most_age: Duration) {
        while let Some((id, oldest)) = self.by_id.front()
            && (self.bytes > most_bytes || oldest.came.elapsed() >= most_age)
        {
            self.remove(&id.clone());
        }
    }
}

impl Store {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.trim(MAX_BYTES, MAX_AGE);
        entries
    }

    pub fn insert(&self, stored: Stored) {
        self.entries().insert(stored);
    }

    pub fn find(&self, id: &str) -> Result<Stored, ApiError> {
        self.entries().by_id.get(id).map(|entry| entry.stored.clone()).ok_or_else(|| not_found(id))
    }

    pub fn remove(&self, id: &str) {
        self.entries().remove(id);
    }

    /// One in the background has been here from its start, and does not come back if it is gone.
    pub fn finish(&self, stored: Stored, response: &Value, last_events: &[Value]) {
        let (response, mut entries) = (response.to_string(), self.entries());
        stored.note(last_events);
        stored.record.send_modify(|record| (record.response, record.ended) = (response, true));
        if entries.remove(&stored.id) || stored.record.borrow().events.is_none() {
            entries.insert(stored);
        }
    }
}

fn not_found(id: &str) -> ApiError {
    let message = format!("No response with the id {id:?} is stored");
    ApiError::new(StatusCode::NOT_FOUND, "invalid_request_error", Some("response_id".into()), message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_when_bytes_or_time_run_out() {
        let mut entries = Entries::default();
        ["a", "b", "c"]
            .into_iter()
            .for_each(|id| entries.insert(Stored::new(id, &"123456".into(), &[], false)));
        entries.trim(29, MAX_AGE);
        assert_eq!(
            (Vec::from_iter(entries.by_id.keys().cloned()).concat(), entries.bytes),
            ("bc".into(), 20)
        );
        entries.trim(29, Duration::ZERO);
        assert_eq!((entries.by_id.len(), entries.bytes), (0, 0));
    }
}
