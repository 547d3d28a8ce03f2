//! The items of a response's input, as a chat's messages.

use sconce_chat::stand_in;
use sconce_engine::Invalid;
use serde_json::{Value, json};

use super::tools::{BuiltIn, Toolbox, flat_name};
use crate::error::unsupported;
use crate::openai::tools::transcript;

/// Precedes the text of reasoning in `encrypted_content`, which some clients send back in place of `content`.
pub const REASONING_MARK: &str = "sconce:";

#[derive(Default)]
pub struct History {
    pub messages: Vec<Value>,
    pub toolbox: Toolbox,
    /// The reasoning effort and the text's format, as the latest `configuration_update` has set them.
    pub effort: Option<Value>,
    pub format: Option<Value>,
}

impl History {
    pub fn push(&mut self, mut item: Value) -> Result<(), Invalid> {
        let kind = item["type"].as_str().unwrap_or("message").to_owned();
        let lacks =
            |what: &str| Invalid::new("input", format!("has an item of type {kind:?} without {what}"));
        let built_in =
            kind.strip_suffix("_call").or(kind.strip_suffix("_call_output")).and_then(BuiltIn::named);
        let name = || item["name"].as_str().map(|name| flat_name(item["namespace"].as_str(), name));
        let tools = || item["tools"].as_array().ok_or_else(|| lacks("tools"));
        match (kind.as_str(), built_in) {
            ("message", _) if item["role"] == "assistant" => {
                self.open_turn(&["content", "tool_calls"])["content"] = item["content"].take();
            }
            ("message", _) if item["role"].is_null() => return Err(lacks("a role")),
            ("message", _) => self.say(item["role"].take(), item["content"].take()),
            ("reasoning", _) => {
                let own =
                    item["encrypted_content"].as_str().and_then(|text| text.strip_prefix(REASONING_MARK));
                let text = joined(&item["content"]).or(own.map(String::from)).or(joined(&item["summary"]));
                self.open_turn(&["reasoning", "content", "tool_calls"])["reasoning"] =
                    text.unwrap_or_default().into();
            }
            ("function_call", _) => {
                let function =
                    json!({ "name": name().ok_or_else(|| lacks("a name"))?, "arguments": item["arguments"] });
                self.call(json!({ "id": item["call_id"], "function": function }));
            }
            ("custom_tool_call", _) => {
                let custom =
                    json!({ "name": name().ok_or_else(|| lacks("a name"))?, "input": item["input"] });
                self.call(json!({ "id": item["call_id"], "custom": custom }));
            }
            ("function_call_output" | "custom_tool_call_output", _) if item["output"].is_null() => {
                return Err(lacks("an output"));
            }
            ("function_call_output" | "custom_tool_call_output", _) => {
                let name = name();
                self.answer(item["call_id"].take(), item["output"].take())["name"] = name.into();
            }
            ("tool_search_output", _) => {
                let text = self.toolbox.introduce(tools()?)?;
                self.answer(item["call_id"].take(), text.into());
            }
            (_, Some(tool)) if kind.ends_with("_call") => {
                let function = json!({ "name": tool.name(), "arguments": item[tool.field()] });
                self.call(json!({ "id": item["call_id"], "function": function }));
            }
            (_, Some(_)) => {
                let outcome = [&item["status"], &item["output"]].into_iter().filter(|part| !part.is_null());
                let lines = outcome.map(|part| part.as_str().map_or_else(|| part.to_string(), String::from));
                self.answer(
                    item.get("call_id").unwrap_or(&item["id"]).clone(),
                    Vec::from_iter(lines).join("\n").into(),
                );
            }
            ("additional_tools", _) if self.has_begun() => {
                let text = self.toolbox.introduce(tools()?)?;
                self.say("developer".into(), text.into());
            }
            ("additional_tools", _) => self.toolbox.list(tools()?)?,
            ("configuration_update", _) => self.configure(&item)?,
            ("compaction", _) => {
                self.say(
                    "user".into(),
                    stand_in("A summary of earlier turns", "another provider has encrypted it").into(),
                );
            }
            ("program" | "mcp_list_tools" | "mcp_approval_request", _) => self.recount(item),
            _ if kind.ends_with("_call") => self.recount(item),
            ("mcp_approval_response" | "current_time_reminder" | "reasoning_deadline", _) => {
                self.say("user".into(), transcript(item).into());
            }
            _ if kind.ends_with("_output") => self.say("user".into(), transcript(item).into()),
            _ => return Err(unsupported("input", &format!("an item of type {kind:?}"))),
        }
        Ok(())
    }

    fn configure(&mut self, update: &Value) -> Result<(), Invalid> {
        if !update["tools"].is_null() {
            return Err(unsupported("input", "a configuration_update of tools"));
        }
        let given = |value: &Value| Some(value.clone()).filter(|value| !value.is_null());
        self.effort = given(&update["reasoning"]["effort"]).or(self.effort.take());
        self.format = given(&update["text"]["format"]).or(self.format.take());
        Ok(())
    }

    fn has_begun(&self) -> bool {
        self.messages
            .iter()
            .rev()
            .any(|message| message["role"] != "system" && message["role"] != "developer")
    }

    fn say(&mut self, role: Value, content: Value) {
        self.messages.push(Value::from_iter([("role", role), ("content", content)]));
    }

    /// Adds what a provider's tool has done, as the assistant's text.
    fn recount(&mut self, item: Value) {
        self.open_turn(&["content", "tool_calls"])["content"] = transcript(item).into();
    }

    fn call(&mut self, call: Value) {
        match &mut self.open_turn(&[])["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = Value::Array(vec![call]),
        }
    }

    fn answer(&mut self, call_id: Value, content: Value) -> &mut Value {
        self.messages.push_mut(Value::from_iter([
            ("role", "tool".into()),
            ("tool_call_id", call_id),
            ("content", content),
        ]))
    }

    /// One turn's reasoning, text and calls are one message, in that order. So the assistant's last message goes on,
    /// unless it already has one of the fields in `closed_by`.
    fn open_turn(&mut self, closed_by: &[&str]) -> &mut Value {
        let is_open =
            |last: &Value| last["role"] == "assistant" && closed_by.iter().all(|key| last.get(key).is_none());
        if !self.messages.last().is_some_and(is_open) {
            self.messages.push(json!({ "role": "assistant" }));
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }
}

/// The text of a list of parts, if there is any.
fn joined(parts: &Value) -> Option<String> {
    let text: String = parts.as_array()?.iter().filter_map(|part| part["text"].as_str()).collect();
    Some(text).filter(|text| !text.is_empty())
}
