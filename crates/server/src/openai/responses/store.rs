//! Responses that can be fetched and continued. They are in memory, and the oldest go first.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use futures_util::stream::{iter, unfold};
use futures_util::{Stream, StreamExt};
use hashlink::LinkedHashMap;
use sconce_engine::{Charge, Invalid, MemoryBudget};
use serde_json::{Map, Value};
use tokio::sync::watch;

use crate::error::ApiError;

/// Responses that have ended take this part of the memory budget at most.
const BUDGET_DIVISOR: usize = 4;
/// What a response takes beside its text.
const ENTRY_BYTES: usize = 1 << 10;
/// The copies of a history's text that are in memory while the chat that continues it is prepared.
const HISTORY_COPIES: usize = 4;
/// A reader parses no more events than this ahead of its client.
const EVENTS_AT_ONCE: usize = 64;
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// Its parts are kept as JSON text, so that their size is known.
#[derive(Default)]
struct Record {
    response: String,
    /// The items before the response.
    history: String,
    /// Only a response in the background keeps its events.
    events: Option<Vec<String>>,
    ended: bool,
    /// The response's charge from its end on, for as long as the store or a reader has it.
    memory: Option<Charge>,
}

#[derive(Clone)]
pub struct Stored {
    id: String,
    record: watch::Sender<Record>,
}

impl Stored {
    pub fn new(id: &str, response: &Value, history: &[Value], background: bool) -> Self {
        let (response, history) = (response.to_string(), serde_json::json!(history).to_string());
        let record = Record { response, history, events: background.then(Vec::new), ..Record::default() };
        Self { id: id.into(), record: watch::Sender::new(record) }
    }

    pub fn keep_events(&self, events: &[Value]) {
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

    /// The items before the response, and then its own.
    pub fn history(&self, memory: &Charge) -> Result<Vec<Value>, ApiError> {
        let output = self.output("previous_response_id", memory)?;
        let record = self.record.borrow();
        memory.grow(HISTORY_COPIES * record.history.len())?;
        let mut items: Vec<Value> = serde_json::from_str(&record.history).map_err(ApiError::internal)?;
        items.extend(output);
        Ok(items)
    }

    fn output(&self, param: &'static str, memory: &Charge) -> Result<Vec<Value>, ApiError> {
        let record = self.record.borrow();
        if !record.ended {
            return Err(Invalid::new(param, "names a response that is still in progress").into());
        }
        memory.grow(HISTORY_COPIES * record.response.len())?;
        serde_json::from_str::<Value>(&record.response)
            .and_then(|mut response| serde_json::from_value(response["output"].take()))
            .map_err(ApiError::internal)
    }

    /// The events from the one numbered `first` on, as they come. `None` if they are not kept.
    pub fn events(&self, first: usize) -> Option<impl Stream<Item = Value> + use<>> {
        self.record.borrow().events.as_ref()?;
        let batches = unfold((self.record.subscribe(), first), |(mut receiver, next)| async move {
            let fresh = |record: &Record| {
                let unread = record.events.iter().flatten().skip(next);
                Vec::from_iter(unread.take(EVENTS_AT_ONCE).filter_map(|event| event.parse().ok()))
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

    /// The memory that the response takes without any output. Three events repeat the response.
    pub fn opening_bytes(&self) -> usize {
        let own = self.bytes();
        let record = self.record.borrow();
        own + if record.events.is_some() { 3 * record.response.len() } else { 0 }
    }

    fn bytes(&self) -> usize {
        let record = self.record.borrow();
        ENTRY_BYTES
            + record.response.len()
            + record.history.len()
            + record.events.iter().flatten().map(String::len).sum::<usize>()
    }
}

pub struct Store {
    entries: Mutex<Entries>,
    budget: MemoryBudget,
}

#[derive(Default)]
struct Entries {
    /// The responses in the background. Their runs are charged for them, and no other response pushes them out.
    in_progress: HashMap<String, Stored>,
    ended: LinkedHashMap<String, Entry>,
    /// The size of the responses that have ended.
    bytes: usize,
}

struct Entry {
    stored: Stored,
    bytes: usize,
    came: Instant,
}

impl Entries {
    fn remove(&mut self, id: &str) {
        self.bytes -= self.ended.remove(id).map_or(0, |entry| entry.bytes);
    }

    fn trim(&mut self, most_bytes: usize, most_age: Duration) {
        while let Some((id, oldest)) = self.ended.front()
            && (self.bytes > most_bytes || oldest.came.elapsed() >= most_age)
        {
            self.remove(&id.clone());
        }
    }
}

impl Store {
    pub fn new(budget: MemoryBudget) -> Self {
        Self { entries: Mutex::default(), budget }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        entries.trim(usize::MAX, MAX_AGE);
        entries
    }

    pub fn begin(&self, stored: Stored) {
        self.entries().in_progress.insert(stored.id.clone(), stored);
    }

    pub fn find(&self, id: &str) -> Result<Stored, ApiError> {
        let entries = self.entries();
        let ended = entries.ended.get(id).map(|entry| &entry.stored);
        let missing = || not_found("response_id", format!("No response with the id {id:?} is stored"));
        ended.or(entries.in_progress.get(id)).cloned().ok_or_else(missing)
    }

    /// Puts the stored item in place of each reference to one.
    pub fn resolve(&self, items: Vec<Map<String, Value>>, memory: &Charge) -> Result<Vec<Value>, ApiError> {
        let mut outputs = HashMap::new();
        let resolve = |item: Map<String, Value>| {
            let item = Value::Object(item);
            let is_bare = item["type"].is_null() && item["role"].is_null() && item["id"].is_string();
            if item["type"] != "item_reference" && !is_bare {
                return Ok(item);
            }
            let id = item["id"]
                .as_str()
                .ok_or_else(|| Invalid::new("input", "has an item_reference without an id"))?;
            let missing = || {
                let message = format!(
                    "No item with the id {id:?} is stored. Send the item itself, as clients do with store set to false"
                );
                not_found("input", message)
            };
            let (response, index) = place_of_item(id).ok_or_else(missing)?;
            if !outputs.contains_key(&response) {
                outputs.insert(
                    response.clone(),
                    self.find(&response).map_err(|_| missing())?.output("input", memory)?,
                );
            }
            let stored =
                outputs[&response].get(index).filter(|stored| stored["id"] == id).ok_or_else(missing)?;
            memory.grow(HISTORY_COPIES * stored.to_string().len())?;
            Ok(stored.clone())
        };
        items.into_iter().map(resolve).collect()
    }

    pub fn remove(&self, id: &str) {
        let mut entries = self.entries();
        entries.in_progress.remove(id);
        entries.remove(id);
    }

    /// Stores a response that has ended, unless it ran in the background and was deleted meanwhile.
    pub fn finish(&self, stored: Stored, response: &Value, last_events: &[Value]) {
        stored.keep_events(last_events);
        let (response, memory) = (response.to_string(), self.budget.charge());
        let mut entries = self.entries();
        stored.record.send_modify(|record| {
            (record.response, record.ended, record.memory) = (response, true, Some(memory.clone()))
        });
        let (bytes, most_bytes) = (stored.bytes(), self.budget.limit() / BUDGET_DIVISOR);
        memory.take_over(bytes);
        let is_wanted =
            entries.in_progress.remove(&stored.id).is_some() || stored.record.borrow().events.is_none();
        if is_wanted && bytes <= most_bytes {
            entries.bytes += bytes;
            entries.ended.insert(stored.id.clone(), Entry { stored, bytes, came: Instant::now() });
            entries.trim(most_bytes, MAX_AGE);
        } else if is_wanted {
            tracing::warn!("{} is not stored: it is over a quarter of --request-memory-bytes", stored.id);
        }
    }
}

/// An item's id is its kind, its response's `stem` and its index, so that finding it takes no table.
pub fn item_id(kind: &str, stem: &str, index: usize) -> String {
    format!("{kind}_{stem}_{index}")
}

fn place_of_item(id: &str) -> Option<(String, usize)> {
    let (stem, index) = id.split_once('_')?.1.split_once('_')?;
    Some((format!("resp_{stem}"), index.parse().ok()?))
}

fn not_found(param: &str, message: String) -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "invalid_request_error", Some(param.into()), message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_that_have_ended_go_when_bytes_or_time_run_out() {
        let (response, each) = (Value::from("123456"), ENTRY_BYTES + 10);
        let store = Store::new(MemoryBudget::new(BUDGET_DIVISOR * (3 * each - 1)));
        store.begin(Stored::new("running", &response, &[], true));
        ["a", "b", "c"]
            .into_iter()
            .for_each(|id| store.finish(Stored::new(id, &response, &[], false), &response, &[]));
        store.finish(Stored::new("huge", &response, &[], false), &"x".repeat(3 * each).into(), &[]);
        let found = || ["running", "a", "b", "c", "huge"].map(|id| store.find(id).is_ok());
        assert_eq!((found(), store.budget.used()), ([true, false, true, true, false], 2 * each));
        store.entries().trim(usize::MAX, Duration::ZERO);
        assert_eq!((found(), store.budget.used()), ([true, false, false, false, false], 0));
    }
}
