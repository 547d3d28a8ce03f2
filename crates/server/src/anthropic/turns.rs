//! The Messages API's turns and their blocks, as a chat's messages.

use sconce_chat::stand_in;
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::tools::Toolbox;
use crate::error::unsupported;
use crate::json::TextOr;
use crate::openai::content::{DOCUMENT_END, document_start};
use crate::openai::messages::ReasoningEffort;
use crate::openai::tools::transcript;

#[derive(Deserialize, ToSchema)]
pub struct Turn {
    #[schema(inline)]
    role: Role,
    /// Text, or a list of blocks.
    #[schema(value_type = Option<Value>)]
    content: Option<TextOr<Map<String, Value>>>,
    /// In a system message, it sets the effort from there on.
    pub output_config: Option<OutputConfig>,
}

#[derive(Deserialize, ToSchema)]
pub struct OutputConfig {
    #[schema(inline)]
    pub effort: Option<ReasoningEffort>,
    pub format: Option<Value>,
}

#[derive(Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
    System,
}

fn text(text: impl Into<Value>) -> Value {
    Value::from_iter([("type", "text".into()), ("text", text.into())])
}

/// The blocks inside a block, whose content is text or a list of them.
fn blocks(content: Value) -> Result<Vec<Value>, Invalid> {
    match content {
        Value::Null => Ok(Vec::new()),
        Value::String(_) => Ok(vec![text(content)]),
        Value::Array(blocks) if blocks.iter().all(Value::is_object) => Ok(blocks),
        _ => Err(Invalid::new("messages", "have a block whose content is neither text nor a list of blocks")),
    }
}

impl Turn {
    /// Appends the turn as a chat's messages. Each tool result is a message of its own, before the rest.
    pub fn append(self, messages: &mut Vec<Value>, toolbox: &mut Toolbox) -> Result<(), Invalid> {
        let own = match self.content {
            None if self.role == Role::System => return Ok(()),
            None => return Err(Invalid::new("messages", "have one without content")),
            Some(TextOr::Text(whole)) => vec![text(whole)],
            Some(TextOr::Parts(own)) => own.into_iter().map(Value::Object).collect(),
        };
        let (mut parts, mut reasoning, mut calls) = (Vec::new(), None::<String>, Vec::new());
        let mut has_results = false;
        for mut block in own {
            match block["type"].as_str().unwrap_or_default() {
                kind @ ("thinking" | "tool_use") if self.role != Role::Assistant => {
                    return Err(unsupported(
                        "messages",
                        &format!("a {kind} block in a turn that is not the assistant's"),
                    ));
                }
                "thinking" => {
                    *reasoning.get_or_insert_default() += block["thinking"].as_str().unwrap_or_default()
                }
                "redacted_thinking" | "fallback" => {}
                "tool_use" if !block["name"].is_string() => {
                    return Err(Invalid::new("messages", "have a tool_use block without a name"));
                }
                "tool_use" => {
                    calls.push(json!({ "id": block["id"], "function": { "name": block["name"], "arguments": block["input"] } }));
                }
                "tool_result" => {
                    has_results = true;
                    let state = match (block["is_error"] == true, block["status"].as_str()) {
                        (true, _) | (_, Some("failed")) => Some("The tool has failed."),
                        (_, Some("running")) => Some("The tool is still running."),
                        _ => None,
                    };
                    let mut content = Vec::from_iter(state.map(text));
                    for inner in blocks(block["content"].take())? {
                        add_parts(inner, &mut content, toolbox)?;
                    }
                    messages.push(
                        json!({ "role": "tool", "tool_call_id": block["tool_use_id"], "content": content }),
                    );
                }
                _ => add_parts(block, &mut parts, toolbox)?,
            }
        }
        if !has_results || !parts.is_empty() || !calls.is_empty() {
            messages.push(
                json!({ "role": self.role, "content": parts, "reasoning": reasoning, "tool_calls": calls }),
            );
        }
        Ok(())
    }
}

fn add_parts(mut block: Value, parts: &mut Vec<Value>, toolbox: &mut Toolbox) -> Result<(), Invalid> {
    let (source, kind) = (&block["source"], block["type"].as_str().unwrap_or_default());
    let lacks =
        |what: &str| Invalid::new("messages", format!("have a block of type {kind:?} without {what}"));
    let url = || {
        source["data"]
            .as_str()
            .map(|data| format!("data:;base64,{data}"))
            .or(source["url"].as_str().map(String::from))
    };
    match kind {
        "text" => parts.push(text(block["text"].take())),
        "image" | "document" => {
            parts.extend(block["context"].as_str().map(|context| text(format!("{context}\n"))));
            let (title, id) = (&block["title"], &source["file_id"]);
            match (kind, source["type"].as_str(), url()) {
                ("document", Some(form @ ("text" | "content")), _) => {
                    parts.push(text(document_start(title.as_str())));
                    for inner in blocks(source[if form == "text" { "data" } else { "content" }].clone())? {
                        add_parts(inner, parts, toolbox)?;
                    }
                    parts.push(text(DOCUMENT_END));
                }
                (_, _, None) if id.is_null() => return Err(lacks("a source that has data or a url")),
                ("image", _, url) => {
                    parts.push(json!({ "type": "input_image", "image_url": url, "file_id": id }))
                }
                (_, _, url) => parts
                    .push(json!({ "type": "input_file", "file_url": url, "file_id": id, "filename": title })),
            }
        }
        "search_result" => {
            parts.push(text(document_start(block["title"].as_str())));
            parts.extend(source.as_str().map(|source| text(format!("Source: {source}\n"))));
            for inner in blocks(block["content"].take())? {
                add_parts(inner, parts, toolbox)?;
            }
            parts.push(text(DOCUMENT_END));
        }
        "tool_reference" => parts
            .push(text(toolbox.refer_to(block["tool_name"].as_str().ok_or_else(|| lacks("a tool_name"))?))),
        "tool_addition" => parts.push(text(toolbox.add(&block["tool"])?)),
        "tool_removal" => {
            let name = block["tool"]["name"].as_str().or(block["tool"]["server_name"].as_str());
            parts.push(text(format!("You can no longer call {}.\n", name.ok_or_else(|| lacks("a tool"))?)));
        }
        "compaction" => {
            parts.extend(block["content"].as_str().map(text));
            for change in blocks(block["tool_changes"].take())? {
                add_parts(change, parts, toolbox)?;
            }
        }
        "container_upload" => parts.push(text(stand_in("A file", "it is stored with another provider"))),
        "browser_state" | "mcp_tool_listing" => parts.push(text(transcript(block))),
        _ if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => {
            parts.push(text(transcript(block)))
        }
        _ => return Err(unsupported("messages", &format!("a block of type {kind:?}"))),
    }
    Ok(())
}
