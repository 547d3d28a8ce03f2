//! The tools that a request defines. Every dialect brings them to a chat's form.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use sconce_chat::as_function;
use sconce_engine::Invalid;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::json::Fields;

const MAX_TOOLS: usize = 2048;
/// How many kinds of left-out tools are remembered as logged.
const MAX_REMEMBERED: usize = 64;

#[derive(Deserialize, ToSchema)]
pub struct ToolLists {
    /// Each is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`, or
    /// `{"type": "custom", "custom": {"name", "description", "format"}}`.
    tools: Option<Vec<Value>>,
    /// The older `tools`, each without its wrapping.
    functions: Option<Vec<Value>>,
    /// These may be called too, but the template does not list them. A message should describe them.
    unlisted_tools: Option<Vec<Value>>,
}

impl ToolLists {
    /// Whether the reply is to have a `function_call` in place of `tool_calls`.
    pub fn is_legacy(&self) -> bool {
        self.functions.is_some() && self.tools.as_ref().is_none_or(Vec::is_empty)
    }

    /// Returns the tools that the template lists, if any, and the unlisted ones.
    pub fn check(self) -> Result<(Option<Vec<Value>>, Vec<Value>), Invalid> {
        let functions = self.functions.into_iter().flatten().map(|function| json!({ "function": function }));
        let mut listed = check("tools", self.tools.unwrap_or_default())?;
        listed.extend(check("functions", functions.collect())?);
        let mut unlisted = check("unlisted_tools", self.unlisted_tools.unwrap_or_default())?;
        // A template tells how to call a tool only if it lists some.
        if listed.is_empty() {
            listed.append(&mut unlisted);
        }
        Ok((Some(listed).filter(|listed| !listed.is_empty()), unlisted))
    }
}

/// Functions reach the template as they were written, since the order of their keys shows in the prompt.
fn check(param: &'static str, mut tools: Vec<Value>) -> Result<Vec<Value>, Invalid> {
    if tools.len() > MAX_TOOLS {
        return Err(Invalid::new(param, format!("may be {MAX_TOOLS} at most")));
    }
    for (index, tool) in tools.iter_mut().enumerate() {
        if let Some(untyped) = tool.as_object_mut().filter(|tool| !tool.contains_key("type")) {
            untyped.shift_insert(0, "type".into(), "function".into());
        }
        let (function, custom) = (&tool["function"], &tool["custom"]);
        let is_named = |tool: &Value| {
            tool["name"].is_string() && matches!(tool["description"], Value::Null | Value::String(_))
        };
        let (fits, form) = if tool["type"] == "custom" {
            let (format, grammar) = (&custom["format"], &custom["format"]["grammar"]);
            let is_text = format.is_null() || format["type"] == "text";
            let has_grammar = grammar["syntax"].is_string() && grammar["definition"].is_string();
            (
                is_named(custom) && (is_text || has_grammar),
                "a name, and as its format text or a grammar with a syntax and a definition",
            )
        } else {
            let fits = tool["type"] == "function"
                && is_named(function)
                && matches!(function["parameters"], Value::Null | Value::Object(_))
                && matches!(function["strict"], Value::Null | Value::Bool(_));
            (fits, r#"the form {"type": "function", "function": {"name": string, "parameters": object}}"#)
        };
        if !fits {
            return Err(Invalid::new(
                param,
                format!("has an entry at index {index} that does not have {form}"),
            ));
        }
    }
    Ok(tools)
}

/// A chat's tool, from another dialect's flat description of a function.
pub fn function_tool(function: Value) -> Value {
    json!({ "type": "function", "function": Fields::of(function).only("name description parameters strict") })
}

/// Tells the model of a tool that comes part way through a chat. Listing it at the start would defeat the prefix cache.
pub fn introduction(tool: &Value) -> String {
    format!("You can now call this tool: {}\n", as_function(tool))
}

/// Logs that a tool is left out because only its provider could run it. Agents send such tools with every request,
/// so each kind is logged once.
pub fn leave_out(kind: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let (kind, mut logged) = (format!("{kind:.80}"), LOGGED.lock().unwrap_or_else(PoisonError::into_inner));
    if logged.len() >= MAX_REMEMBERED || logged.insert(kind.clone()) {
        tracing::warn!(
            "Tools of the type {kind:?} are left out of requests, since only their provider can run them"
        );
    }
}

/// The text for a step that a provider's tool has taken, without ids and opaque data, which tell the model nothing.
pub fn transcript(mut step: Value) -> String {
    fn prune(value: &mut Value) {
        const LONGEST_WORD: usize = 2048;
        match value {
            Value::Object(members) => {
                members.retain(|key, _| {
                    !(key == "id"
                        || key.ends_with("_id")
                        || key.starts_with("encrypted")
                        || key == "cache_control")
                });
                members.values_mut().for_each(prune);
            }
            Value::Array(items) => items.iter_mut().for_each(prune),
            Value::String(text) if text.len() > LONGEST_WORD && text.is_ascii() && !text.contains(' ') => {
                *text = "…".into()
            }
            _ => {}
        }
    }
    prune(&mut step);
    format!("[{step}]\n")
}
