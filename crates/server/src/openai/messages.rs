//! The fields that make a conversation, in chat completions and in `/tokenize`.

use sconce_chat::{Conversation, EFFORTS, Message, Part, Processor, ToolCall};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::content::Content;
use super::tools::ToolLists;
use crate::app::App;

const MAX_MESSAGES: usize = 16_384;

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    messages: Vec<ChatMessage>,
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
    /// The sizes of images and the frames of videos. Needs `--trust-request-mm-kwargs`.
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<Map<String, Value>>,
}

/// In the order of [`EFFORTS`].
#[derive(Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    None,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    #[serde(alias = "ultra")]
    Max,
}

#[derive(Deserialize, ToSchema)]
struct ChatMessage {
    role: String,
    content: Option<Content>,
    refusal: Option<String>,
    name: Option<String>,
    reasoning: Option<String>,
    /// Another name for `reasoning`.
    reasoning_content: Option<String>,
    tool_calls: Option<Vec<MessageToolCall>>,
    /// The older `tool_calls`.
    function_call: Option<CalledFunction>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct MessageToolCall {
    id: Option<String>,
    function: Option<CalledFunction>,
    custom: Option<CalledCustomTool>,
}

#[derive(Deserialize, ToSchema)]
struct CalledCustomTool {
    name: String,
    input: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct CalledFunction {
    name: String,
    /// An object, or its JSON text.
    arguments: Option<Value>,
}

impl ConversationFields {
    pub fn convert(self, app: &App, tools: ToolLists) -> Result<Conversation, Invalid> {
        if self.chat_template.is_some() && !app.config.trust_request_chat_template {
            return Err(Invalid::new(
                "chat_template",
                "needs a server started with --trust-request-chat-template",
            ));
        }
        if self.messages.len() > MAX_MESSAGES {
            return Err(Invalid::new("messages", format!("may be {MAX_MESSAGES} at most")));
        }
        let processor = processor(app, self.mm_processor_kwargs)?;
        let mut variables = self.chat_template_kwargs.unwrap_or_default();
        if let Some(effort) = self.reasoning_effort {
            set_effort(app, EFFORTS[effort as usize], self.chat_template.is_some(), &mut variables);
        }
        let continue_final_message = self.continue_final_message == Some(true);
        let (tools, unlisted_tools) = tools.check()?;
        let earlier = &self.messages[..self.messages.len().saturating_sub(1)];
        let last_answer = earlier.iter().rposition(|message| message.role == "assistant");
        let messages = self
            .messages
            .into_iter()
            .enumerate()
            .map(|(index, message)| message.convert(last_answer.is_some_and(|answer| index < answer)));
        Ok(Conversation {
            messages: messages.collect::<Result<_, _>>()?,
            tools,
            unlisted_tools,
            documents: self.documents,
            variables,
            add_generation_prompt: self.add_generation_prompt.unwrap_or(!continue_final_message),
            continue_final_message,
            template: self.chat_template,
            processor,
        })
    }
}

/// Puts the reasoning effort among a template's variables: as the operator has mapped it, or else as the nearest one
/// that the model's template knows.
fn set_effort(app: &App, effort: &str, has_own_template: bool, variables: &mut Map<String, Value>) {
    let must_think = variables.get("enable_thinking").is_some_and(|thinking| thinking == true);
    let effort = match app.config.effort_map.get(effort) {
        Some(mapped) => mapped,
        None if has_own_template => effort,
        None if must_think && effort == "none" => app.frontend.template().nearest_effort("minimal"),
        None => app.frontend.template().nearest_effort(effort),
    };
    variables.entry("enable_thinking").or_insert((effort != "none").into());
    variables.insert("reasoning_effort".into(), effort.into());
}

/// The processor of images and videos with a request's `mm_processor_kwargs`, if it has any.
pub fn processor(app: &App, settings: Option<Map<String, Value>>) -> Result<Option<Processor>, Invalid> {
    let Some(settings) = settings.filter(|settings| !settings.is_empty()) else { return Ok(None) };
    let refused = |problem: String| Invalid::new("mm_processor_kwargs", problem);
    if !app.config.trust_request_mm_kwargs {
        return Err(refused("needs a server started with --trust-request-mm-kwargs".into()));
    }
    let Some(mut processor) = app.frontend.image_rules(None).map(|rules| rules.processor) else {
        return Ok(None);
    };
    processor.adopt(&settings).map_err(|error| refused(format!("is unusable: {error}")))?;
    Ok(Some(processor))
}

impl ChatMessage {
    fn convert(self, is_answered: bool) -> Result<Message, Invalid> {
        let role = if self.role == "function" { "tool".into() } else { self.role };
        let mut parts = self
            .content
            .map(|content| content.convert(is_answered || role == "tool"))
            .transpose()?
            .unwrap_or_default();
        parts.extend(self.refusal.filter(|refusal| !refusal.is_empty()).map(Part::Text));
        let older = self.function_call.map(|function| MessageToolCall {
            id: None,
            function: Some(function),
            custom: None,
        });
        let calls = self.tool_calls.into_iter().flatten().chain(older);
        Ok(Message {
            role,
            parts,
            name: self.name,
            reasoning: self.reasoning.or(self.reasoning_content),
            tool_calls: calls.map(MessageToolCall::convert).collect::<Result<_, _>>()?,
            tool_call_id: self.tool_call_id,
        })
    }
}

impl MessageToolCall {
    fn convert(self) -> Result<ToolCall, Invalid> {
        let (name, arguments) = match (self.custom, self.function) {
            (Some(CalledCustomTool { name, input }), _) => {
                (name, ToolCall::custom_arguments(input.unwrap_or_default()))
            }
            (_, Some(CalledFunction { name, arguments })) => match arguments.unwrap_or_default() {
                Value::Object(arguments) => (name, arguments),
                Value::String(text) => (name, ToolCall::parse_arguments(&text)),
                other => (name, ToolCall::parse_arguments(&other.to_string())),
            },
            (None, None) => return Err(Invalid::new("messages", "have a tool call without its function")),
        };
        Ok(ToolCall { id: self.id, name, arguments })
    }
}
