//! The fields that make a conversation, in chat completions and in `/tokenize`.

use sconce_chat::{Conversation, Message, Part, PixelBounds, ToolCall};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::unsupported;
use crate::json::Fields;

const MAX_MESSAGES: usize = 16_384;
const MAX_TOOLS: usize = 2048;

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    messages: Vec<ChatMessage>,
    /// Each is `{"type": "function", "function": {"name", "description", "parameters", "strict"}}`.
    tools: Option<Vec<Value>>,
    documents: Option<Vec<Value>>,
    /// True, unless the final message is continued.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    /// Needs `--trust-request-chat-template`.
    chat_template: Option<String>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
    #[schema(inline)]
    reasoning_effort: Option<ReasoningEffort>,
    /// Bounds on the pixels of images. Needs `--trust-request-mm-kwargs`.
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<Map<String, Value>>,
}

/// The names of [`ReasoningEffort`], in its order.
pub const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

#[derive(Deserialize, ToSchema)]
struct ChatMessage {
    role: String,
    content: Option<Content>,
    name: Option<String>,
    reasoning: Option<String>,
    /// Another name for `reasoning`.
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<MessageToolCall>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of content parts")]
enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum ContentPart {
    Text(String),
    Typed { r#type: String, text: Option<String>, refusal: Option<String>, image_url: Option<ImageUrl> },
}

/// `data:`, `http:`, `https:` or `file:`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum ImageUrl {
    Bare(String),
    Wrapped { url: String },
}

#[derive(Deserialize, ToSchema)]
struct MessageToolCall {
    id: Option<String>,
    function: CalledFunction,
}

#[derive(Deserialize, ToSchema)]
struct CalledFunction {
    name: String,
    /// An object, or its JSON text.
    arguments: Option<Value>,
}

impl ConversationFields {
    pub fn convert(self, app: &App) -> Result<Conversation, Invalid> {
        if self.chat_template.is_some() && !app.config.trust_request_chat_template {
            return Err(Invalid::new(
                "chat_template",
                "needs a server started with --trust-request-chat-template",
            ));
        }
        if self.messages.len() > MAX_MESSAGES {
            return Err(Invalid::new("messages", format!("may be {MAX_MESSAGES} at most")));
        }
        let pixel_bounds = pixel_bounds(app, self.mm_processor_kwargs)?;
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        if let Some(effort) = self.reasoning_effort {
            set_effort(app, EFFORTS[effort as usize], &mut variables);
        }
        let continue_final_message = self.continue_final_message == Some(true);
        Ok(Conversation {
            messages: self.messages.into_iter().map(ChatMessage::convert).collect::<Result<_, _>>()?,
            tools: self.tools.map(check_tools).transpose()?,
            documents: self.documents,
            variables,
            add_generation_prompt: self.add_generation_prompt.unwrap_or(!continue_final_message),
            continue_final_message,
            template: self.chat_template,
            pixel_bounds,
        })
    }
}

/// Among a template's variables.
pub fn set_effort(app: &App, effort: &str, variables: &mut Map<String, Value>) {
    let effort = app.config.effort_map.get(effort).map_or(effort, String::as_str);
    variables.entry("enable_thinking").or_insert((effort != "none").into());
    variables.insert("reasoning_effort".into(), effort.into());
}

/// A request's own, if it has any.
pub fn pixel_bounds(app: &App, settings: Option<Map<String, Value>>) -> Result<Option<PixelBounds>, Invalid> {
    let Some(settings) = settings.filter(|settings| !settings.is_empty()) else { return Ok(None) };
    let refused = |problem: String| Invalid::new("mm_processor_kwargs", problem);
    if !app.config.trust_request_mm_kwargs {
        return Err(refused("needs a server started with --trust-request-mm-kwargs".into()));
    }
    let mut bounds = app.frontend.image_rules().map(|rules| rules.bounds).unwrap_or_default();
    bounds.adopt(&settings).map_err(|error| refused(format!("is unusable: {error}")))?;
    Ok(Some(bounds))
}

/// A chat's tool, from another dialect's flat description of a function.
pub fn function_tool(function: Value) -> Value {
    json!({ "type": "function", "function": Fields::of(function).only("name description parameters strict") })
}

/// Tools reach the template as they were written, since the order of their keys shows in the prompt.
pub fn check_tools(mut tools: Vec<Value>) -> Result<Vec<Value>, Invalid> {
    if tools.is_empty() {
        return Err(Invalid::new("tools", "must not be an empty list; leave it out instead"));
    }
    if tools.len() > MAX_TOOLS {
        return Err(Invalid::new("tools", format!("may be {MAX_TOOLS} at most")));
    }
    for (index, tool) in tools.iter_mut().enumerate() {
        let function = &tool["function"];
        let fits = function["name"].is_string()
            && matches!(function["description"], Value::Null | Value::String(_))
            && matches!(function["parameters"], Value::Null | Value::Object(_))
            && matches!(function["strict"], Value::Null | Value::Bool(_))
            && tool.get("type").is_none_or(|kind| kind == "function");
        match tool.as_object_mut() {
            Some(tool) if fits && !tool.contains_key("type") => {
                _ = tool.shift_insert(0, "type".into(), "function".into())
            }
            Some(_) if fits => {}
            _ => {
                let form = r#"{"type": "function", "function": {"name": string, "parameters": object}}"#;
                return Err(Invalid::new(
                    "tools",
                    format!("has an entry at index {index} that is not of the form {form}"),
                ));
            }
        }
    }
    Ok(tools)
}

impl ChatMessage {
    fn convert(self) -> Result<Message, Invalid> {
        let parts = match self.content {
            None => Vec::new(),
            Some(Content::Text(text)) => vec![Part::Text(text)],
            Some(Content::Parts(parts)) => {
                parts.into_iter().map(ContentPart::convert).collect::<Result<_, _>>()?
            }
        };
        let tool_calls = self.tool_calls.into_iter().flatten().map(|MessageToolCall { id, function }| {
            let arguments = match function.arguments {
                Some(Value::Object(arguments)) => arguments,
                Some(Value::String(text)) => serde_json::from_str(&text).unwrap_or_default(),
                _ => Map::new(),
            };
            ToolCall { id, name: function.name, arguments }
        });
        Ok(Message {
            role: self.role,
            parts,
            name: self.name,
            reasoning: self.reasoning.or(self.reasoning_content),
            tool_calls: tool_calls.collect(),
            tool_call_id: self.tool_call_id,
        })
    }
}

impl ContentPart {
    fn convert(self) -> Result<Part, Invalid> {
        let (kind, text, refusal, image_url) = match self {
            Self::Text(text) => return Ok(Part::Text(text)),
            Self::Typed { r#type, text, refusal, image_url } => (r#type, text, refusal, image_url),
        };
        let image =
            image_url.map(|(ImageUrl::Bare(url) | ImageUrl::Wrapped { url })| Part::Image(url.into()));
        let (part, field) = match kind.as_str() {
            "text" | "input_text" | "output_text" => (text.map(Part::Text), "text"),
            "refusal" => (refusal.map(Part::Text), "refusal"),
            "image_url" | "input_image" => (image, "image_url"),
            _ => return Err(unsupported("messages", &format!("a content part of type {kind:?}"))),
        };
        part.ok_or_else(|| {
            Invalid::new("messages", format!("has a content part of type {kind:?} without its {field}"))
        })
    }
}
