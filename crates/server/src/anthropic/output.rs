//! A message as it grows, and the events that tell of it.

use sconce_chat::{Delta, End, StopReason, ToolCall, Usage};
use serde_json::{Value, json};

use super::envelope;
use crate::app::App;
use crate::blocks::{Block, Blocks, Edit, Kind};
use crate::error::ApiError;
use crate::sse::EventWriter;

pub struct Output {
    id: String,
    model: String,
    blocks: Blocks,
    end: Option<End>,
}

impl Output {
    pub fn new(id: String, model: String) -> Self {
        Self { id, model, blocks: Blocks::default(), end: None }
    }

    /// The message so far.
    pub fn message(&self, app: &App, usage: Usage) -> Value {
        let (stop_reason, stop_sequence) = match &self.end {
            None => (None, None),
            Some(End::Calls) => (Some("tool_use"), None),
            Some(End::Stop(Some(StopReason::Text(stop)))) => (Some("stop_sequence"), Some(stop)),
            Some(End::Length | End::Repetition) => (Some("max_tokens"), None),
            // The model has stopped inside a call. The client's answer to it will tell the model so.
            Some(_) if self.blocks.0.iter().any(|block| matches!(block.kind, Kind::Call(_))) => {
                (Some("tool_use"), None)
            }
            Some(_) => (Some("end_turn"), None),
        };
        let mut counts =
            json!({ "input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens });
        if app.config.prompt_tokens_details {
            counts["input_tokens"] = (usage.prompt_tokens - usage.cached_tokens).into();
            (counts["cache_read_input_tokens"], counts["cache_creation_input_tokens"]) =
                (usage.cached_tokens.into(), 0.into());
        }
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model,
            "content": Vec::from_iter(self.blocks.0.iter().map(|block| content(block, &block.text))),
            "stop_reason": stop_reason, "stop_sequence": stop_sequence, "usage": counts,
        })
    }
}

/// No `stop_reason` says that the server has cut a reply short, so that is an error. Clients try again after this one.
pub fn check_end(delta: &Delta) -> Result<(), ApiError> {
    match delta.end {
        Some(End::Abort | End::Error) => Err(ApiError::unavailable("The server has aborted the reply")),
        _ => Ok(()),
    }
}

fn content(Block { kind, id, .. }: &Block, text: &str) -> Value {
    match kind {
        // Clients send a signature back, and nothing here checks it.
        Kind::Reasoning => {
            json!({ "type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { id } })
        }
        Kind::Text => json!({ "type": "text", "text": text }),
        Kind::Call(name) | Kind::CustomCall(name) => {
            let input = ToolCall::parse_arguments(text);
            json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input })
        }
    }
}

fn edit_events(index: usize, block: &Block, edit: Edit) -> Vec<Value> {
    let grew = |delta: Value| json!({ "type": "content_block_delta", "index": index, "delta": delta });
    let stop = || json!({ "type": "content_block_stop", "index": index });
    match (edit, &block.kind) {
        (Edit::Opened, _) => {
            vec![
                json!({ "type": "content_block_start", "index": index, "content_block": content(block, "") }),
            ]
        }
        (Edit::Grew(text), kind) => vec![grew(match kind {
            Kind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
            Kind::Text => json!({ "type": "text_delta", "text": text }),
            Kind::Call(_) | Kind::CustomCall(_) => {
                json!({ "type": "input_json_delta", "partial_json": text })
            }
        })],
        (Edit::Closed, Kind::Reasoning) => {
            vec![grew(json!({ "type": "signature_delta", "signature": block.id })), stop()]
        }
        (Edit::Closed, _) => vec![stop()],
    }
}

impl EventWriter for Output {
    fn write(&mut self, app: &App, mut delta: Delta, usage: Usage) -> Vec<Value> {
        let mut events = Vec::new();
        if delta.first {
            let message = self.message(app, Usage { completion_tokens: 0, ..usage });
            events.push(json!({ "type": "message_start", "message": message }));
        }
        for (index, edit) in self.blocks.push(&mut delta) {
            events.extend(edit_events(index, &self.blocks.0[index], edit));
        }
        if let Err(error) = check_end(&delta) {
            events.push(envelope(&error));
            return events;
        }
        self.end = delta.end;
        if self.end.is_some() {
            let whole = self.message(app, usage);
            let delta =
                json!({ "stop_reason": whole["stop_reason"], "stop_sequence": whole["stop_sequence"] });
            events.extend([
                json!({ "type": "message_delta", "delta": delta, "usage": whole["usage"] }),
                json!({ "type": "message_stop" }),
            ]);
        }
        events
    }

    fn fail(&mut self, _app: &App, error: &ApiError) -> Value {
        envelope(error)
    }
}
