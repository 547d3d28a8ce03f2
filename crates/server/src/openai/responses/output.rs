//! A response as it grows, and the events that tell of it.

use sconce_chat::{Delta, End, Logprob, Usage};
use serde_json::{Value, json};

use super::store::Stored;
use crate::app::App;
use crate::blocks::{Blocks, Edit, Kind};
use crate::error::ApiError;
use crate::narration::Narrator;
use crate::openai::logprobs::{ChatLogprobs, Naming};

pub struct Output {
    pub response: Value,
    pub stored: Option<Stored>,
    blocks: Blocks,
    /// Only those of the text.
    logprobs: Vec<Logprob>,
    logprobs_told: usize,
    events_told: usize,
    begins_reasoning: bool,
}

impl Output {
    pub fn new(response: Value, stored: Option<Stored>, begins_reasoning: bool) -> Self {
        Self {
            response,
            stored,
            blocks: Blocks::default(),
            logprobs: Vec::new(),
            logprobs_told: 0,
            events_told: 0,
            begins_reasoning,
        }
    }

    pub fn begin(&mut self) -> Vec<Value> {
        let events =
            ["created", "in_progress"].map(|name| self.event(name, json!({ "response": self.response })));
        self.stored.iter().for_each(|stored| stored.note(&events));
        events.into()
    }

    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) =
            (format!("response.{name}").into(), self.events_told.into());
        self.events_told += 1;
        fields
    }

    fn logprobs_from(&self, first: usize) -> Value {
        json!(ChatLogprobs::new(&self.logprobs[first..], Naming::Text).content)
    }

    /// Without a `status`, as it was when it was opened.
    fn item(&self, index: usize, status: Option<&str>) -> Value {
        let block = &self.blocks.0[index];
        let (id, text) = (&block.id, if status.is_some() { &block.text } else { "" });
        let content = Vec::from_iter(status.map(|_| self.part(index, text)));
        let status = status.unwrap_or("in_progress");
        match &block.kind {
            Kind::Reasoning => {
                json!({ "type": "reasoning", "id": format!("rs_{id}"), "status": status, "summary": [], "content": content })
            }
            Kind::Text => {
                json!({ "type": "message", "id": format!("msg_{id}"), "status": status, "role": "assistant", "content": content })
            }
            Kind::Call(name) => json!({
                "type": "function_call", "id": format!("fc_{id}"), "status": status, "call_id": format!("call_{id}"),
                "name": name, "arguments": text,
            }),
        }
    }

    fn part(&self, index: usize, text: &str) -> Value {
        let first = if text.is_empty() { self.logprobs.len() } else { 0 };
        match self.blocks.0[index].kind {
            Kind::Text => {
                json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs_from(first) })
            }
            Kind::Reasoning | Kind::Call(_) => json!({ "type": "reasoning_text", "text": text }),
        }
    }

    fn edit(&mut self, index: usize, edit: Edit, status: &str) -> Vec<Value> {
        let (block, opened) = (&self.blocks.0[index], self.item(index, None));
        let (is_text, id) = (block.kind == Kind::Text, opened["id"].clone());
        let (stem, whole) = match &block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call(_) => ("function_call_arguments", "arguments"),
        };
        let mut events = Vec::new();
        match edit {
            Edit::Opened => {
                events.push(("output_item.added".into(), json!({ "item": opened })));
                events.extend(
                    is_text.then(|| ("content_part.added".into(), json!({ "part": self.part(index, "") }))),
                );
            }
            Edit::Grew(text) => {
                let logprobs = if is_text { self.logprobs_from(self.logprobs_told) } else { json!([]) };
                events.push((format!("{stem}.delta"), json!({ "delta": text, "logprobs": logprobs })));
                if is_text {
                    self.logprobs_told = self.logprobs.len();
                }
            }
            Edit::Closed => {
                let (item, part) = (self.item(index, Some(status)), self.part(index, &block.text));
                events.push((
                    format!("{stem}.done"),
                    json!({ whole: block.text, "name": item["name"], "logprobs": part["logprobs"] }),
                ));
                events.extend(is_text.then(|| ("content_part.done".into(), json!({ "part": part }))));
                events.push(("output_item.done".into(), json!({ "item": item })));
                if let Some(output) = self.response["output"].as_array_mut() {
                    output.push(item);
                }
            }
        }
        let place = |(name, mut fields): (String, Value)| {
            (fields["output_index"], fields["content_index"], fields["item_id"]) =
                (index.into(), 0.into(), id.clone());
            self.event(&name, fields)
        };
        events.into_iter().map(place).collect()
    }

    /// It is stored before its last event is sent, so that the next request finds it.
    fn end(&mut self, app: &App, status: &str, mut events: Vec<Value>) -> Vec<Value> {
        self.response["status"] = status.into();
        // The API has no event for a cancellation.
        let name = if status == "cancelled" { "incomplete" } else { status };
        events.push(self.event(name, json!({ "response": self.response })));
        if let Some(stored) = self.stored.take() {
            app.responses.finish(stored, &self.response, &events);
        }
        events
    }
}

impl Narrator for Output {
    fn tell(&mut self, app: &App, mut delta: Delta, usage: Usage) -> Vec<Value> {
        let status = match delta.end {
            Some(End::Length | End::Repetition) => "incomplete",
            Some(End::Abort) => "cancelled",
            _ => "completed",
        };
        // The token that ends reasoning is no part of the text either.
        let reasoned = (usage.reasoning_tokens + usize::from(self.begins_reasoning))
            .saturating_sub(usage.completion_tokens - delta.token_ids.len());
        self.logprobs.extend(delta.logprobs.drain(..).skip(reasoned));
        let mut events = Vec::new();
        for (index, edit) in self.blocks.push(&mut delta) {
            let is_whole = status == "completed" || index + 1 < self.blocks.0.len();
            events.extend(self.edit(index, edit, if is_whole { "completed" } else { "incomplete" }));
        }
        if delta.end.is_none() {
            self.stored.iter().for_each(|stored| stored.note(&events));
            return events;
        }
        self.response["incomplete_details"] =
            json!((status == "incomplete").then(|| json!({ "reason": "max_output_tokens" })));
        self.response["usage"] = json!({
            "input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "input_tokens_details": { "cached_tokens": usage.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens_details": { "reasoning_tokens": usage.reasoning_tokens },
        });
        self.end(app, status, events)
    }

    fn fail(&mut self, app: &App, error: &ApiError) -> Value {
        let code = if error.status().is_client_error() { "invalid_prompt" } else { "server_error" };
        self.response["error"] = json!({ "code": code, "message": error.message() });
        self.end(app, "failed", Vec::new()).remove(0)
    }
}
