//! A response as it grows, and the events that tell of it.

use sconce_chat::{Delta, End, Logprob, ToolCall, Usage};
use serde_json::{Value, json};

use super::items::REASONING_MARK;
use super::store::{Stored, item_id};
use super::tools::{BuiltIn, Callee, Callees};
use crate::app::App;
use crate::blocks::{Blocks, Edit, Kind};
use crate::error::ApiError;
use crate::openai::logprobs::{ChatLogprobs, Naming};
use crate::sse::EventWriter;

/// What decides how a choice's blocks become items.
pub struct Presentation {
    /// The random part that the items' ids have in common.
    pub stem: String,
    pub callees: Callees,
    pub encrypted_reasoning: bool,
    pub begins_reasoning: bool,
}

pub struct Output {
    pub response: Value,
    pub stored: Option<Stored>,
    blocks: Blocks,
    /// The logprobs of the text, without those of the reasoning.
    logprobs: Vec<Logprob>,
    logprobs_sent: usize,
    events_sent: usize,
    presentation: Presentation,
}

impl Output {
    pub fn new(response: Value, stored: Option<Stored>, presentation: Presentation) -> Self {
        Self {
            response,
            stored,
            blocks: Blocks::default(),
            logprobs: Vec::new(),
            logprobs_sent: 0,
            events_sent: 0,
            presentation,
        }
    }

    pub fn begin(&mut self) -> Vec<Value> {
        let events =
            ["created", "in_progress"].map(|name| self.event(name, json!({ "response": self.response })));
        self.stored.iter().for_each(|stored| stored.keep_events(&events));
        events.into()
    }

    fn event(&mut self, name: &str, mut fields: Value) -> Value {
        (fields["type"], fields["sequence_number"]) =
            (format!("response.{name}").into(), self.events_sent.into());
        self.events_sent += 1;
        fields
    }

    fn logprobs_from(&self, first: usize) -> Value {
        json!(ChatLogprobs::new(&self.logprobs[first..], Naming::Text).content)
    }

    /// A block as an output item. Without a `status`, the item is as it was when it was opened.
    fn item(&self, index: usize, status: Option<&str>) -> Value {
        let block = &self.blocks.0[index];
        let text = if status.is_some() { &block.text } else { "" };
        let id = |kind| item_id(kind, &self.presentation.stem, index);
        let content = || Vec::from_iter(status.map(|_| self.part(index, text)));
        let mut item = match &block.kind {
            Kind::Reasoning => {
                json!({ "type": "reasoning", "id": id("rs"), "summary": [], "content": content() })
            }
            Kind::Text => {
                json!({ "type": "message", "id": id("msg"), "role": "assistant", "content": content() })
            }
            Kind::Call(name) => {
                json!({ "type": "function_call", "id": id("fc"), "name": name, "arguments": text })
            }
            Kind::CustomCall(name) => {
                json!({ "type": "custom_tool_call", "id": id("ctc"), "name": name, "input": text })
            }
        };
        match &block.kind {
            Kind::Reasoning if self.presentation.encrypted_reasoning && status.is_some() => {
                item["encrypted_content"] = format!("{REASONING_MARK}{text}").into();
            }
            Kind::Call(name) | Kind::CustomCall(name) => {
                match self.presentation.callees.get(name) {
                    Some(Callee::Own { namespace: Some(namespace), name }) => {
                        (item["namespace"], item["name"]) = (namespace.as_str().into(), name.as_str().into());
                    }
                    Some(&Callee::BuiltIn(tool)) => item = built_in_call(tool, id("tc"), text),
                    _ => {}
                }
                item["call_id"] = format!("call_{}", block.id).into();
            }
            _ => {}
        }
        item["status"] = status.unwrap_or("in_progress").into();
        item
    }

    fn part(&self, index: usize, text: &str) -> Value {
        let first = if text.is_empty() { self.logprobs.len() } else { 0 };
        match self.blocks.0[index].kind {
            Kind::Text => {
                json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs_from(first) })
            }
            _ => json!({ "type": "reasoning_text", "text": text }),
        }
    }

    fn edit(&mut self, index: usize, edit: Edit, status: &str) -> Vec<Value> {
        let (block, opened) = (&self.blocks.0[index], self.item(index, None));
        let (is_text, id) = (block.kind == Kind::Text, opened["id"].clone());
        let (prefix, text_field) = match &block.kind {
            Kind::Reasoning => ("reasoning_text", "text"),
            Kind::Text => ("output_text", "text"),
            Kind::Call(_) => ("function_call_arguments", "arguments"),
            Kind::CustomCall(_) => ("custom_tool_call_input", "input"),
        };
        let mut events = Vec::<(String, Value)>::new();
        match edit {
            Edit::Opened => {
                events.push(("output_item.added".into(), json!({ "item": opened })));
                events.extend(
                    is_text.then(|| ("content_part.added".into(), json!({ "part": self.part(index, "") }))),
                );
            }
            Edit::Grew(text) => {
                let logprobs = if is_text { self.logprobs_from(self.logprobs_sent) } else { json!([]) };
                events.push((format!("{prefix}.delta"), json!({ "delta": text, "logprobs": logprobs })));
                if is_text {
                    self.logprobs_sent = self.logprobs.len();
                }
            }
            Edit::Closed => {
                let (item, part) = (self.item(index, Some(status)), self.part(index, &block.text));
                events.push((
                    format!("{prefix}.done"),
                    json!({ text_field: block.text, "name": item["name"], "logprobs": part["logprobs"] }),
                ));
                events.extend(is_text.then(|| ("content_part.done".into(), json!({ "part": part }))));
                events.push(("output_item.done".into(), json!({ "item": item })));
                if let Some(output) = self.response["output"].as_array_mut() {
                    output.push(item);
                }
            }
        }
        // A built-in tool's arguments are no text, and come only with its item.
        if opened["call_id"].is_string() && opened["name"].is_null() {
            events.retain(|(name, _)| name.starts_with("output_item"));
        }
        let place = |(name, mut fields): (String, Value)| {
            (fields["output_index"], fields["content_index"], fields["item_id"]) =
                (index.into(), 0.into(), id.clone());
            self.event(&name, fields)
        };
        events.into_iter().map(place).collect()
    }

    /// Ends the response. It is stored before its last event is sent, so that the next request finds it.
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

fn built_in_call(tool: BuiltIn, id: String, arguments: &str) -> Value {
    let mut item = json!({ "type": format!("{}_call", tool.name()), "id": id, tool.field(): ToolCall::parse_arguments(arguments) });
    // Clients check an item's form even before its arguments have come.
    let blanks = match tool {
        BuiltIn::ApplyPatch => json!({ "type": "update_file", "path": "", "diff": "" }),
        BuiltIn::LocalShell => json!({ "type": "exec", "command": [], "env": {} }),
        BuiltIn::Shell => json!({ "commands": [] }),
        BuiltIn::ToolSearch => {
            item["execution"] = "client".into();
            json!({})
        }
    };
    for (key, blank) in blanks.as_object().into_iter().flatten() {
        if item[tool.field()][key].is_null() {
            item[tool.field()][key] = blank.clone();
        }
    }
    item
}

impl EventWriter for Output {
    fn write(&mut self, app: &App, mut delta: Delta, usage: Usage) -> Vec<Value> {
        let status = match delta.end {
            Some(End::Length | End::Repetition) => "incomplete",
            Some(End::Abort | End::Error) => "cancelled",
            _ => "completed",
        };
        // The token that ends reasoning is no part of the text either.
        let has_reasoned = self.presentation.begins_reasoning || usage.reasoning_tokens > 0;
        let text_start = usage.reasoning_tokens + usize::from(has_reasoned);
        let delta_start = usage.completion_tokens - delta.token_ids.len();
        self.logprobs.extend(delta.logprobs.drain(..).skip(text_start.saturating_sub(delta_start)));
        let mut events = Vec::new();
        for (index, edit) in self.blocks.push(&mut delta) {
            // The model may stop inside a call.
            let is_call = matches!(self.blocks.0[index].kind, Kind::Call(_) | Kind::CustomCall(_));
            let ends_well = if is_call { delta.end == Some(End::Calls) } else { status == "completed" };
            let is_whole = ends_well || index + 1 < self.blocks.0.len();
            events.extend(self.edit(index, edit, if is_whole { "completed" } else { "incomplete" }));
        }
        if delta.end.is_none() {
            self.stored.iter().for_each(|stored| stored.keep_events(&events));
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
        let code = match error.overflow {
            Some(_) => "context_length_exceeded",
            None if error.status().is_client_error() => "invalid_prompt",
            None => "server_error",
        };
        self.response["error"] = json!({ "code": code, "message": error.message() });
        self.end(app, "failed", Vec::new()).remove(0)
    }
}
