//! A request of the Responses API, and the chat that it stands for.

use sconce_engine::{Charge, Invalid};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::items::History;
use super::tools::{Callees, Toolbox};
use crate::app::App;
use crate::error::ApiError;
use crate::json::{Fields, Int, TextOr};
use crate::openai::chat::TruncationMode;
use crate::openai::messages::ReasoningEffort;
use crate::openai::structure::response_format;
use crate::unsupported;

/// The fields that mean the same in a chat, and are copied to it.
const SHARED: &str = "model stream temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty \
    logit_bias seed stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens structured_outputs \
    chat_template_kwargs mm_processor_kwargs thinking_token_budget cache_salt priority request_id parallel_tool_calls";
/// The fields that a response repeats.
const SETTINGS: &str = "background instructions max_output_tokens max_tool_calls metadata parallel_tool_calls \
    previous_response_id prompt_cache_key reasoning service_tier text tool_choice tools top_logprobs truncation user";

/// A chat's fields for sampling and stopping apply too.
#[derive(Deserialize, ToSchema)]
pub struct ResponseRequest {
    /// Text, or a list of items.
    #[schema(value_type = Option<Value>)]
    input: Option<TextOr<Map<String, Value>>>,
    instructions: Option<String>,
    max_output_tokens: Option<Int>,
    /// Those that only OpenAI could run are left out.
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    text: Option<TextSettings>,
    reasoning: Option<ReasoningSettings>,
    include: Option<Vec<String>>,
    top_logprobs: Option<Int>,
    store: Option<bool>,
    previous_response_id: Option<String>,
    background: Option<bool>,
    #[schema(inline)]
    truncation: Option<TruncationMode>,
}

#[derive(Deserialize, ToSchema)]
struct TextSettings {
    format: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct ReasoningSettings {
    #[schema(inline)]
    effort: Option<ReasoningEffort>,
}

pub struct Translation {
    pub chat: Fields,
    /// All items of the conversation so far, if the response is to be stored.
    pub history: Option<Vec<Value>>,
    pub settings: Fields,
    pub background: bool,
    pub callees: Callees,
    pub encrypted_reasoning: bool,
}

pub fn translate(app: &App, fields: &Fields, memory: &Charge) -> Result<Translation, ApiError> {
    let request: ResponseRequest = fields.take()?;
    unsupported::refuse(fields, unsupported::OF_RESPONSES)?;
    let (stores, background) =
        (request.store != Some(false) && app.config.store_responses, request.background == Some(true));
    if background && !stores {
        return Err(Invalid::new("background", "needs the response to be stored").into());
    }
    let mut items = match &request.previous_response_id {
        Some(id) => app.responses.find(id)?.history(memory)?,
        None => Vec::new(),
    };
    match request.input {
        Some(TextOr::Text(text)) => items.push(json!({ "role": "user", "content": text })),
        Some(TextOr::Parts(own)) => items.extend(app.responses.resolve(own, memory)?),
        None if items.is_empty() => {
            return Err(ApiError::malformed(Some("body.input".into()), "body.input: missing field `input`"));
        }
        None => {}
    }
    let history = stores.then(|| items.clone());
    let instructions = request.instructions.filter(|text| !text.is_empty());
    let mut read = History {
        messages: Vec::from_iter(instructions.map(|text| json!({ "role": "system", "content": text }))),
        toolbox: Toolbox::new(&request.tools.unwrap_or_default())?,
        ..History::default()
    };
    items.into_iter().try_for_each(|item| read.push(item))?;
    let History { messages, toolbox, effort, format } = read;

    let format = format.or(request.text.and_then(|text| text.format));
    let includes = |wanted: &str| request.include.iter().flatten().any(|name| name == wanted);
    let logprobs = includes("message.output_text.logprobs");
    let max_tokens =
        request.max_output_tokens.map(|count| count.at_least(1, "max_output_tokens")).transpose()?;
    let mut chat = Fields::of(json!({
        "tool_choice": request.tool_choice.map(|choice| toolbox.choice(choice)).transpose()?,
        "response_format": format.map(response_format),
        "reasoning_effort": effort.unwrap_or(json!(request.reasoning.and_then(|reasoning| reasoning.effort))),
        // Agents ask for more than many contexts hold.
        "max_tokens": max_tokens.map(|count| count.min(app.frontend.limits().max_model_len)),
        "logprobs": logprobs,
        "top_logprobs": request.top_logprobs.filter(|_| logprobs),
        "truncation": request.truncation,
    }));
    chat.set("messages", messages);
    chat.set("tools", toolbox.listed);
    chat.set("unlisted_tools", toolbox.unlisted);
    chat.adopt(fields, SHARED);

    let mut settings = Fields::of(json!({
        "background": false, "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "store": stores, "text": { "format": { "type": "text" } }, "tool_choice": "auto",
        "tools": [], "truncation": "disabled",
    }));
    settings.adopt(fields, SETTINGS);
    let encrypted_reasoning = includes("reasoning.encrypted_content");
    Ok(Translation { chat, history, settings, background, callees: toolbox.callees, encrypted_reasoning })
}
