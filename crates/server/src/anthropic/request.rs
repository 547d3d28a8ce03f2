//! A request of the Messages API, and the chat that it stands for.

use sconce_chat::{Conversation, Message};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::{ApiError, unsupported};
use crate::json::{Fields, Int, TextOr};
use crate::openai::messages::{EFFORTS, ReasoningEffort, function_tool, set_effort};

/// They mean what they do in a chat.
const SHARED: &str =
    "stream temperature top_p top_k seed structured_outputs chat_template_kwargs cache_salt priority";
/// Claude Code begins its system prompt with one that changes every time, which would defeat the prefix cache.
const BILLING: &str = "x-anthropic-billing-header";
const LEAST_BUDGET: i64 = 1024;

#[derive(Deserialize, ToSchema)]
pub struct MessageRequest {
    max_tokens: Int,
    #[serde(flatten)]
    prompt: CountRequest,
}

/// `stream`, `temperature`, `top_p` and `top_k` apply too.
#[derive(Deserialize, ToSchema)]
pub struct CountRequest {
    model: String,
    messages: Vec<Turn>,
    #[schema(inline)]
    system: Option<TextOr<Block>>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
}

#[derive(Deserialize, ToSchema)]
struct Turn {
    #[schema(inline)]
    role: Role,
    #[schema(inline)]
    content: TextOr<Block>,
}

#[derive(Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
    Assistant,
    System,
}

/// Of the type `text`, `image`, `thinking`, `redacted_thinking`, `tool_use` or `tool_result`.
#[derive(Deserialize, ToSchema)]
struct Block {
    r#type: String,
    text: Option<String>,
    source: Option<Source>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    input: Option<Value>,
    tool_use_id: Option<String>,
    tool_name: Option<String>,
    #[schema(value_type = Option<Value>)]
    content: Option<TextOr<Block>>,
}

#[derive(Deserialize, ToSchema)]
struct Source {
    data: Option<String>,
    url: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct Tool {
    name: String,
    description: Option<String>,
    input_schema: Value,
    strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = MessageToolChoice)]
struct ToolChoice {
    /// `auto`, `any`, `tool` or `none`.
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Thinking {
    Enabled { budget_tokens: Int },
    Adaptive,
    Disabled,
}

#[derive(Deserialize, ToSchema)]
struct OutputConfig {
    #[schema(inline)]
    effort: Option<ReasoningEffort>,
    format: Option<Value>,
}

impl MessageRequest {
    fn take(fields: &Fields) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        struct Limit {
            max_tokens: Int,
        }

        Ok(Self { max_tokens: fields.take::<Limit>()?.max_tokens, prompt: fields.take()? })
    }
}

pub fn translate(app: &App, fields: &Fields) -> Result<Fields, ApiError> {
    let MessageRequest { max_tokens, prompt } = MessageRequest::take(fields)?;
    let budget = match prompt.thinking {
        Some(Thinking::Enabled { budget_tokens }) => Some(budget_tokens.0),
        _ => None,
    };
    if budget.is_some_and(|budget| !(LEAST_BUDGET..max_tokens.0).contains(&budget)) {
        return Err(Invalid::new(
            "thinking",
            format!("needs budget_tokens of at least {LEAST_BUDGET}, and below max_tokens"),
        )
        .into());
    }
    let mut chat = prompt.translate(app, fields)?;
    chat.set("max_tokens", max_tokens.0);
    // Clients ask any model to think.
    chat.set("thinking_token_budget", budget.filter(|_| app.frontend.parsers().reasoning.is_some()));
    Ok(chat)
}

impl CountRequest {
    pub fn translate(self, app: &App, fields: &Fields) -> Result<Fields, Invalid> {
        let system = blocks(self.system)
            .into_iter()
            .filter_map(|block| block.text)
            .filter(|text| !text.starts_with(BILLING));
        let system = Some(system.collect::<String>()).filter(|text| !text.is_empty());
        let mut messages = Vec::from_iter(system.map(|text| json!({ "role": "system", "content": text })));
        self.messages.into_iter().try_for_each(|turn| turn.append(&mut messages))?;
        let is_open = messages
            .last()
            .is_some_and(|last| last["role"] == "assistant" && last["tool_calls"] == json!([]));

        let tools = Vec::from_iter(self.tools.into_iter().flatten().map(Tool::translate));
        let tools = Some(tools).filter(|tools| !tools.is_empty());
        let tool_choice = self.tool_choice.as_ref().map_or(Ok(Value::Null), ToolChoice::translate)?;
        let (effort, format) =
            self.output_config.map_or((None, None), |config| (config.effort, config.format));
        let mut chat = Fields::of(json!({
            "model": self.model, "messages": messages, "continue_final_message": is_open, "stop": self.stop_sequences,
            "tools": tools, "tool_choice": tool_choice, "reasoning_effort": effort,
            "parallel_tool_calls": self.tool_choice.and_then(|choice| choice.disable_parallel_tool_use) != Some(true),
            "response_format": format.map(|format| json!({ "type": format["type"], "json_schema": format })),
        }));
        chat.adopt(fields, SHARED);
        match (self.thinking, chat.get("chat_template_kwargs").cloned().unwrap_or(json!({}))) {
            (Some(Thinking::Disabled), _) => chat.set("reasoning_effort", disabled_thinking_effort(app)),
            (Some(_), Value::Object(mut variables)) => {
                variables.entry("enable_thinking").or_insert(true.into());
                chat.set("chat_template_kwargs", variables);
            }
            _ => {}
        }
        Ok(chat)
    }
}

/// Unless the operator has chosen: `none`, or `low` for a template that refuses that or takes it for a higher effort.
fn disabled_thinking_effort(app: &App) -> &str {
    let prompt = |effort: &str| {
        let messages = vec![Message::new("user", ".")];
        let mut chat = Conversation { messages, add_generation_prompt: true, ..Conversation::default() };
        set_effort(app, effort, &mut chat.variables);
        app.frontend.template().render(&chat).ok()
    };
    let probe = || {
        let (none, low) = (prompt("none"), prompt("low"));
        let lacks_none = none.is_none()
            || EFFORTS[ReasoningEffort::Medium as usize..].iter().any(|effort| prompt(effort) == none);
        if lacks_none && low.is_some() && low != none { "low" } else { "none" }
    };
    app.config
        .disabled_thinking_effort
        .as_deref()
        .unwrap_or_else(|| app.disabled_thinking_effort.get_or_init(probe))
}

impl Tool {
    fn translate(self) -> Value {
        let Self { name, description, input_schema, strict } = self;
        function_tool(
            json!({ "name": name, "description": description, "parameters": input_schema, "strict": strict }),
        )
    }
}

impl ToolChoice {
    fn translate(&self) -> Result<Value, Invalid> {
        match (self.r#type.as_str(), &self.name) {
            ("auto", _) => Ok(Value::Null),
            ("none", _) => Ok("none".into()),
            ("any", _) => Ok("required".into()),
            ("tool", Some(name)) => Ok(json!({ "function": { "name": name } })),
            _ => Err(Invalid::new("tool_choice", "must be of the type auto, any, none, or tool with a name")),
        }
    }
}

fn blocks(content: Option<TextOr<Block>>) -> Vec<Block> {
    match content {
        None => Vec::new(),
        Some(TextOr::Parts(blocks)) => blocks,
        Some(TextOr::Text(text)) => {
            Vec::from_iter(serde_json::from_value(json!({ "type": "text", "text": text })))
        }
    }
}

impl Turn {
    /// The results of tools are messages of their own, before the rest.
    fn append(self, messages: &mut Vec<Value>) -> Result<(), Invalid> {
        let (mut parts, mut reasoning, mut calls, before) =
            (Vec::new(), None::<String>, Vec::new(), messages.len());
        for block in blocks(Some(self.content)) {
            match block.r#type.as_str() {
                "thinking" => *reasoning.get_or_insert_default() += &block.thinking.unwrap_or_default(),
                "redacted_thinking" => {}
                "tool_use" => {
                    let name = block
                        .name
                        .ok_or_else(|| Invalid::new("messages", "have a tool_use block without a name"))?;
                    calls.push(
                        json!({ "id": block.id, "function": { "name": name, "arguments": block.input } }),
                    );
                }
                "tool_result" => {
                    let content =
                        blocks(block.content).into_iter().map(Block::part).collect::<Result<Vec<_>, _>>()?;
                    messages.push(
                        json!({ "role": "tool", "tool_call_id": block.tool_use_id, "content": content }),
                    );
                }
                _ => parts.push(block.part()?),
            }
        }
        if messages.len() == before || !parts.is_empty() || !calls.is_empty() {
            messages.push(
                json!({ "role": self.role, "content": parts, "reasoning": reasoning, "tool_calls": calls }),
            );
        }
        Ok(())
    }
}

impl Block {
    fn part(self) -> Result<Value, Invalid> {
        let url = self
            .source
            .and_then(|source| source.data.map(|data| format!("data:;base64,{data}")).or(source.url));
        match self.r#type.as_str() {
            "text" => Ok(json!({ "type": "text", "text": self.text })),
            "tool_reference" => Ok(json!({ "type": "text", "text": self.tool_name })),
            "image" if url.is_some() => Ok(json!({ "type": "image_url", "image_url": url })),
            "image" => Err(Invalid::new("messages", "have an image whose source has neither data nor a url")),
            other => Err(unsupported("messages", &format!("a block of type {other:?}"))),
        }
    }
}
