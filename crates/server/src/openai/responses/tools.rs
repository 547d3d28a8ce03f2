//! The Responses API's tools as a chat's, and the way back from a call to the tool that the client knows.

use std::collections::HashMap;

use sconce_engine::Invalid;
use serde_json::{Value, json};

use crate::error::unsupported;
use crate::openai::tools::{function_tool, introduction, leave_out};

const MAX_NAMESPACE_BYTES: usize = 256;

/// A tool that OpenAI defines and the client runs. Its calls are items of the type `<name>_call`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BuiltIn {
    ApplyPatch,
    LocalShell,
    Shell,
    ToolSearch,
}

impl BuiltIn {
    pub fn named(name: &str) -> Option<Self> {
        [Self::ApplyPatch, Self::LocalShell, Self::Shell, Self::ToolSearch]
            .into_iter()
            .find(|tool| tool.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ApplyPatch => "apply_patch",
            Self::LocalShell => "local_shell",
            Self::Shell => "shell",
            Self::ToolSearch => "tool_search",
        }
    }

    /// The field of a call's item that has the arguments.
    pub fn field(self) -> &'static str {
        match self {
            Self::ApplyPatch => "operation",
            Self::LocalShell | Self::Shell => "action",
            Self::ToolSearch => "arguments",
        }
    }

    /// The tool as a function. `None` if the request wants the provider to run it.
    fn function(self, tool: &Value) -> Option<Value> {
        let (text, integer) = (json!({ "type": "string" }), json!({ "type": "integer" }));
        let texts = json!({ "type": "array", "items": text });
        let (description, properties, required) = match self {
            Self::ApplyPatch => (
                "Creates, updates or deletes a file. A new file's diff is its lines, each after a +. An update's has \
                 sections that begin with a line of @@, and whose lines begin with a space, - or +.",
                json!({ "type": { "enum": ["create_file", "update_file", "delete_file"] }, "path": text, "diff": text }),
                json!(["type", "path"]),
            ),
            Self::LocalShell => (
                "Runs a program. The command is its name and then its arguments.",
                json!({ "command": texts, "working_directory": text, "timeout_ms": integer }),
                json!(["command"]),
            ),
            Self::Shell if !tool["environment"].is_null() && tool["environment"]["type"] != "local" => {
                return None;
            }
            Self::Shell => (
                "Runs shell commands, one after the other.",
                json!({ "commands": texts, "timeout_ms": integer, "max_output_length": integer }),
                json!(["commands"]),
            ),
            Self::ToolSearch => {
                let own = json!({ "description": tool["description"], "parameters": tool["parameters"] });
                return is_client_search(tool).then_some(own);
            }
        };
        let parameters = json!({ "type": "object", "properties": properties, "required": required });
        Some(json!({ "description": description, "parameters": parameters, "strict": true }))
    }
}

fn is_client_search(tool: &Value) -> bool {
    tool["type"] == "tool_search" && tool["execution"] == "client"
}

/// A tool as the client knows it.
#[derive(PartialEq, Eq)]
pub enum Callee {
    Own { namespace: Option<String>, name: String },
    BuiltIn(BuiltIn),
}

/// The request's tools, by the names that the model knows.
pub type Callees = HashMap<String, Callee>;

/// The name by which the model knows a tool, for anything with a `name` and perhaps a `namespace`.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace
        .filter(|namespace| !namespace.is_empty())
        .map_or(name.into(), |namespace| format!("{namespace}__{name}"))
}

#[derive(Default)]
pub struct Toolbox {
    pub listed: Vec<Value>,
    pub unlisted: Vec<Value>,
    pub callees: Callees,
}

impl Toolbox {
    /// Deferred tools stay out if the client can search for them, since its result will define them.
    pub fn new(tools: &[Value]) -> Result<Self, Invalid> {
        let mut toolbox = Self::default();
        toolbox.listed = toolbox.translate(tools, tools.iter().any(is_client_search))?;
        Ok(toolbox)
    }

    pub fn list(&mut self, tools: &[Value]) -> Result<(), Invalid> {
        self.translate(tools, false).map(|tools| self.listed.extend(tools))
    }

    /// Makes these callable, and returns the text that tells the model of them.
    pub fn introduce(&mut self, tools: &[Value]) -> Result<String, Invalid> {
        let (mut text, known) = (String::new(), self.callees.len());
        for tool in self.translate(tools, false)? {
            text += &introduction(&tool);
            self.unlisted.push(tool);
        }
        if self.callees.len() == known {
            text += "There are no further tools.";
        }
        Ok(text)
    }

    /// A chat's tools for those that are not known yet. With `defers`, those with `defer_loading` are left out.
    fn translate(&mut self, tools: &[Value], defers: bool) -> Result<Vec<Value>, Invalid> {
        let mut translated = Vec::new();
        for tool in tools {
            let (namespace, members) = match (&tool["name"], &tool["tools"]) {
                _ if tool["type"] != "namespace" => (None, std::slice::from_ref(tool)),
                (Value::String(name), Value::Array(members)) if name.len() <= MAX_NAMESPACE_BYTES => {
                    (Some(name.as_str()), &members[..])
                }
                _ => {
                    let problem = format!(
                        "has a namespace without tools, or without a name of up to {MAX_NAMESPACE_BYTES} bytes"
                    );
                    return Err(Invalid::new("tools", problem));
                }
            };
            // A namespace's description can be long, so only the first member has it.
            let mut preface = namespace.zip(tool["description"].as_str());
            for member in members.iter().filter(|member| !(defers && member["defer_loading"] == true)) {
                let Some((name, mut flat)) = self.register(namespace, member)? else { continue };
                flat["name"] = name.into();
                if let Some((namespace, about)) = preface.take() {
                    let own = flat["description"].as_str().unwrap_or_default();
                    flat["description"] = format!("{own}\n\nAbout all tools of {namespace}: {about}").into();
                }
                translated.push(if member["type"] == "custom" {
                    custom_tool(&flat)
                } else {
                    function_tool(flat)
                });
            }
        }
        Ok(translated)
    }

    /// The model's name for a tool, and its flat description, unless it is known already or left out.
    fn register(
        &mut self,
        namespace: Option<&str>,
        tool: &Value,
    ) -> Result<Option<(String, Value)>, Invalid> {
        let lacks = |what: &str| Invalid::new("tools", format!("has an entry without a {what}"));
        let kind = tool["type"].as_str().ok_or_else(|| lacks("type"))?;
        let (name, callee, flat) = if ["function", "custom"].contains(&kind) {
            let name = tool["name"].as_str().ok_or_else(|| lacks("name"))?;
            let callee = Callee::Own { namespace: namespace.map(String::from), name: name.into() };
            (flat_name(namespace, name), callee, tool.clone())
        } else if let Some((built_in, function)) =
            BuiltIn::named(kind).and_then(|one| Some((one, one.function(tool)?)))
        {
            (kind.into(), Callee::BuiltIn(built_in), function)
        } else {
            leave_out(kind);
            return Ok(None);
        };
        match self.callees.get(&name) {
            Some(known) if *known == callee => Ok(None),
            Some(_) => {
                Err(Invalid::new("tools", format!("has two that the model would both know as {name:?}")))
            }
            None => {
                self.callees.insert(name.clone(), callee);
                Ok(Some((name, flat)))
            }
        }
    }

    /// A chat's `tool_choice`.
    pub fn choice(&self, choice: Value) -> Result<Value, Invalid> {
        let named = |tool: &Value| match (tool["type"].as_str().unwrap_or_default(), tool["name"].as_str()) {
            ("function" | "custom", Some(name)) => {
                Some(json!({ "name": flat_name(tool["namespace"].as_str(), name) }))
            }
            (kind, _) => {
                matches!(self.callees.get(kind), Some(Callee::BuiltIn(_))).then(|| json!({ "name": kind }))
            }
        };
        if choice["type"] == "allowed_tools" {
            let tools = Vec::from_iter(choice["tools"].as_array().into_iter().flatten().filter_map(named));
            return Ok(json!({ "allowed_tools": { "mode": choice["mode"], "tools": tools } }));
        }
        match choice["type"].as_str() {
            None => Ok(choice),
            Some(kind) => {
                named(&choice).ok_or_else(|| unsupported("tool_choice", &format!("a call of {kind:?}")))
            }
        }
    }
}

fn custom_tool(flat: &Value) -> Value {
    let format = flat.get("format").filter(|format| format.is_object() && format["type"] != "text");
    let format = format.map(|grammar| json!({ "type": grammar["type"], "grammar": grammar }));
    json!({ "type": "custom", "custom": { "name": flat["name"], "description": flat["description"], "format": format } })
}
