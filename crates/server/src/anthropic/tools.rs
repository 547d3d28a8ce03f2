//! The Messages API's tools, as a chat's.

use std::collections::HashMap;

use sconce_engine::Invalid;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::openai::tools::{function_tool, introduction, leave_out};

#[derive(Deserialize, ToSchema)]
pub struct Tool {
    /// `custom`, or one of Anthropic's.
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    input_examples: Option<Vec<Value>>,
    strict: Option<bool>,
    defer_loading: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = MessageToolChoice)]
pub struct ToolChoice {
    /// `auto`, `any`, `tool` or `none`.
    r#type: String,
    name: Option<String>,
    pub disable_parallel_tool_use: Option<bool>,
}

#[derive(Default)]
pub struct Toolbox {
    pub listed: Vec<Value>,
    pub unlisted: Vec<Value>,
    /// The tools with `defer_loading`, by name, until a message refers to them.
    deferred: HashMap<String, Value>,
}

impl Toolbox {
    /// Tools that were deferred for Anthropic's own search are listed, since that search is left out.
    pub fn new(tools: Vec<Tool>) -> Result<Self, Invalid> {
        let searches =
            tools.iter().filter_map(|tool| tool.r#type.as_ref()).any(|kind| kind.starts_with("tool_search"));
        let mut toolbox = Self::default();
        for tool in tools {
            let deferred = tool.name.clone().filter(|_| tool.defer_loading == Some(true) && !searches);
            match (tool.translate()?, deferred) {
                (Some(tool), Some(name)) => drop(toolbox.deferred.insert(name, tool)),
                (tool, _) => toolbox.listed.extend(tool),
            }
        }
        Ok(toolbox)
    }

    /// Makes a deferred tool callable, and returns the text that tells the model of it.
    pub fn refer_to(&mut self, name: &str) -> String {
        self.deferred
            .remove(name)
            .map_or_else(|| name.into(), |tool| introduction(self.unlisted.push_mut(tool)))
    }

    /// Makes the `tool` of a `tool_addition` callable, and returns the text that tells the model of it.
    pub fn add(&mut self, tool: &Value) -> Result<String, Invalid> {
        let added = match (tool["type"].as_str().unwrap_or_default(), tool["name"].as_str()) {
            ("tool_reference", Some(name)) => match self.deferred.remove(name) {
                None => return Ok(format!("You can now call the tool {name}.\n")),
                deferred => deferred,
            },
            ("tool_definition", _) => Tool::deserialize(&tool["definition"])
                .map_err(|error| {
                    Invalid::new("messages", format!("have a tool_addition with a bad definition: {error}"))
                })?
                .translate()?,
            (other, _) => {
                leave_out(other);
                None
            }
        };
        Ok(added.map(|tool| introduction(self.unlisted.push_mut(tool))).unwrap_or_default())
    }
}

impl Tool {
    /// `None` for a tool that only Anthropic could run.
    fn translate(self) -> Result<Option<Value>, Invalid> {
        let Self { r#type, name, description, input_schema, input_examples, strict, .. } = self;
        let (mut description, parameters) = match (r#type.filter(|kind| kind != "custom"), input_schema) {
            (_, Some(schema)) => (description, schema),
            (None, None) => return Err(Invalid::new("tools", "has an entry without an input_schema")),
            (Some(kind), None) => match built_in(&kind) {
                Some((description, schema)) => (Some(description.into()), schema),
                None => {
                    leave_out(&kind);
                    return Ok(None);
                }
            },
        };
        for example in input_examples.into_iter().flatten() {
            *description.get_or_insert_default() += &format!("\nExample: {example}");
        }
        let flat =
            json!({ "name": name, "description": description, "parameters": parameters, "strict": strict });
        Ok(Some(function_tool(flat)))
    }
}

/// The description and the schema of a tool that Anthropic defines and the client runs.
fn built_in(kind: &str) -> Option<(&'static str, Value)> {
    let (text, integer) = (json!({ "type": "string" }), json!({ "type": "integer" }));
    let lines =
        json!({ "type": "array", "items": integer, "description": "The first and the last line to view" });
    // The last part is a date.
    let (family, version) = kind.rsplit_once('_')?;
    let (description, properties, required) = match family {
        "bash" => (
            "Runs a command in a shell that keeps its state between calls.",
            json!({ "command": text, "restart": { "type": "boolean" } }),
            json!([]),
        ),
        "text_editor" => (
            "Views a file or a directory, creates a file from file_text, replaces the only old_str in one with new_str, \
             or inserts text after insert_line.",
            json!({
                "command": { "enum": ["view", "create", "str_replace", "insert"] }, "path": text, "view_range": lines,
                "file_text": text, "old_str": text, "new_str": text, "insert_line": integer,
                (if version < "20250728" { "new_str" } else { "insert_text" }): text,
            }),
            json!(["command", "path"]),
        ),
        "memory" => (
            "Keeps notes between conversations, as files under /memories. View that directory before you begin a task.",
            json!({
                "command": { "enum": ["view", "create", "str_replace", "insert", "delete", "rename"] }, "path": text,
                "view_range": lines, "file_text": text, "old_str": text, "new_str": text, "insert_line": integer,
                "insert_text": text, "old_path": text, "new_path": text,
            }),
            json!(["command"]),
        ),
        _ => return None,
    };
    Some((description, json!({ "type": "object", "properties": properties, "required": required })))
}

impl ToolChoice {
    pub fn translate(&self) -> Result<Value, Invalid> {
        match (self.r#type.as_str(), &self.name) {
            ("auto", _) => Ok(Value::Null),
            ("none", _) => Ok("none".into()),
            ("any", _) => Ok("required".into()),
            ("tool", Some(name)) => Ok(json!({ "function": { "name": name } })),
            _ => Err(Invalid::new("tool_choice", "must be of the type auto, any, none, or tool with a name")),
        }
    }
}
