//! A request of the Messages API, and the chat that it stands for.

use sconce_engine::Invalid;
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::tools::{Tool, ToolChoice, Toolbox};
use super::turns::{OutputConfig, Turn};
use crate::app::App;
use crate::error::ApiError;
use crate::json::{Fields, Int, TextOr};
use crate::openai::structure::response_format;
use crate::openai::tools::leave_out;
use crate::unsupported;

/// The fields that mean the same in a chat, and are copied to it.
const SHARED: &str =
    "stream temperature top_p top_k seed structured_outputs chat_template_kwargs cache_salt priority";
/// Claude Code begins its system prompt with such a line, which changes every time and would defeat the prefix cache.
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
    system: Option<TextOr<SystemBlock>>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older `output_config.format`.
    output_format: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct SystemBlock {
    text: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled { budget_tokens: Int },
    Adaptive,
    BetweenTools,
    Disabled,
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
    // Agents ask for more than many contexts hold.
    chat.set("max_tokens", max_tokens.0.min(app.frontend.limits().max_model_len as i64));
    // Clients ask any model to think, so one that cannot reason ignores the budget.
    chat.set("thinking_token_budget", budget.filter(|_| app.frontend.parsers().reasoning.is_some()));
    Ok(chat)
}

impl CountRequest {
    pub fn translate(self, app: &App, fields: &Fields) -> Result<Fields, Invalid> {
        unsupported::refuse(fields, unsupported::OF_MESSAGES)?;
        if fields.get("mcp_servers").is_some_and(|servers| *servers != json!([])) {
            leave_out("mcp_servers");
        }
        let system: String = match &self.system {
            None => String::new(),
            Some(TextOr::Text(text)) => without_billing(text).into(),
            Some(TextOr::Parts(blocks)) => blocks.iter().map(|block| without_billing(&block.text)).collect(),
        };
        let mut messages =
            Vec::from_iter((!system.is_empty()).then(|| json!({ "role": "system", "content": system })));
        let mut toolbox = Toolbox::new(self.tools.unwrap_or_default())?;
        let (mut effort, format) =
            self.output_config.map_or((None, None), |config| (config.effort, config.format));
        for mut turn in self.messages {
            effort = turn.output_config.take().and_then(|config| config.effort).or(effort);
            turn.append(&mut messages, &mut toolbox)?;
        }
        let continues = messages
            .last()
            .is_some_and(|last| last["role"] == "assistant" && last["tool_calls"] == json!([]));

        let tool_choice = self.tool_choice.as_ref().map_or(Ok(Value::Null), ToolChoice::translate)?;
        let mut chat = Fields::of(json!({
            "model": self.model, "messages": messages, "continue_final_message": continues, "stop": self.stop_sequences,
            "tools": toolbox.listed, "unlisted_tools": toolbox.unlisted,
            "tool_choice": tool_choice, "reasoning_effort": effort,
            "parallel_tool_calls": self.tool_choice.and_then(|choice| choice.disable_parallel_tool_use) != Some(true),
            "response_format": format.or(self.output_format).map(response_format),
        }));
        chat.adopt(fields, SHARED);
        match (self.thinking, chat.get("chat_template_kwargs").cloned().unwrap_or(json!({}))) {
            (Some(Thinking::Disabled), _) => {
                chat.set("reasoning_effort", app.config.disabled_thinking_effort.as_deref().unwrap_or("none"))
            }
            (Some(_), Value::Object(mut variables)) => {
                variables.entry("enable_thinking").or_insert(true.into());
                chat.set("chat_template_kwargs", variables);
            }
            _ => {}
        }
        Ok(chat)
    }
}

fn without_billing(text: &str) -> &str {
    if text.starts_with(BILLING) { text.split_once('\n').map_or("", |(_, rest)| rest) } else { text }
}
