//! A request of the Responses API, and the chat that it stands for.

use sconce_engine::{Charge, Invalid};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::error::{ApiError, unsupported};
use crate::json::{Fields, Int, TextOr};
use crate::openai::messages::{ReasoningEffort, function_tool};

/// They mean what they do in a chat.
const SHARED: &str = "model stream temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty \
    logit_bias seed stop stop_token_ids ignore_eos include_stop_str_in_output skip_special_tokens structured_outputs \
    chat_template_kwargs mm_processor_kwargs thinking_token_budget cache_salt priority request_id parallel_tool_calls";
/// A response repeats them.
const SETTINGS: &str = "background instructions max_output_tokens max_tool_calls metadata parallel_tool_calls \
    previous_response_id prompt_cache_key reasoning service_tier text tool_choice tools top_logprobs truncation user";

/// A chat's fields for sampling and stopping apply too.
#[derive(Deserialize, ToSchema)]
pub struct ResponseRequest {
    #[schema(inline)]
    input: TextOr<Item>,
    instructions: Option<String>,
    max_output_tokens: Option<Int>,
    /// Those that are not functions are passed over.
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
    truncation: Option<Truncation>,
}

/// A message, a `function_call`, a `function_call_output` or `reasoning`.
#[derive(Deserialize, ToSchema)]
pub struct Item {
    r#type: Option<String>,
    role: Option<String>,
    content: Option<Value>,
    summary: Option<Value>,
    call_id: Option<String>,
    name: Option<String>,
    arguments: Option<String>,
    output: Option<Value>,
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

#[derive(Deserialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    Auto,
    Disabled,
}

pub struct Translation {
    pub chat: Fields,
    /// The chat's messages without the instructions, if the response is to be stored.
    pub history: Option<Vec<Value>>,
    pub settings: Fields,
    pub background: bool,
}

pub fn translate(app: &App, fields: &Fields, memory: &Charge) -> Result<Translation, ApiError> {
    let request: ResponseRequest = fields.take()?;
    if let Some(name) = ["prompt", "conversation"].into_iter().find(|name| fields.get(name).is_some()) {
        return Err(unsupported(name, "something that is stored with OpenAI").into());
    }
    let (stores, background) =
        (request.store != Some(false) && app.config.store_responses, request.background == Some(true));
    if background && !stores {
        return Err(Invalid::new("background", "needs the response to be stored").into());
    }
    let mut messages = match &request.previous_response_id {
        Some(id) => app.responses.find(id)?.history(memory)?,
        None => Vec::new(),
    };
    match request.input {
        TextOr::Text(text) => messages.push(json!({ "role": "user", "content": text })),
        TextOr::Parts(items) => append(&mut messages, items)?,
    }
    let history = stores.then(|| messages.clone());
    let instructions = request.instructions.filter(|text| !text.is_empty());
    messages.splice(..0, instructions.map(|text| json!({ "role": "system", "content": text })));

    let functions = request.tools.into_iter().flatten().filter(|tool| tool["type"] == "function");
    let tools = Some(Vec::from_iter(functions.map(function_tool))).filter(|tools| !tools.is_empty());
    let tool_choice = request.tool_choice.filter(|choice| tools.is_some() || choice != "auto");
    let tool_choice = tool_choice
        .map(|choice| if choice["type"] == "function" { json!({ "function": choice }) } else { choice });
    let format = request.text.and_then(|text| text.format);
    let logprobs = request.include.iter().flatten().any(|name| name == "message.output_text.logprobs");
    let mut chat = Fields::of(json!({
        "messages": messages,
        "tools": tools,
        "tool_choice": tool_choice,
        "response_format": format.map(|format| json!({ "type": format["type"], "json_schema": format })),
        "reasoning_effort": request.reasoning.and_then(|reasoning| reasoning.effort),
        "max_tokens": request.max_output_tokens.map(|count| count.at_least(1, "max_output_tokens")).transpose()?,
        "logprobs": logprobs,
        "top_logprobs": request.top_logprobs.filter(|_| logprobs),
        "truncate_prompt_tokens": (request.truncation == Some(Truncation::Auto)).then_some(-1),
    }));
    chat.adopt(fields, SHARED);

    let mut settings = Fields::of(json!({
        "background": false, "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "store": stores, "text": { "format": { "type": "text" } }, "tool_choice": "auto",
        "tools": [], "truncation": "disabled",
    }));
    settings.adopt(fields, SETTINGS);
    Ok(Translation { chat, history, settings, background })
}

/// Adds items to a chat.
pub fn append(messages: &mut Vec<Value>, items: Vec<Item>) -> Result<(), Invalid> {
    for (index, item) in items.into_iter().enumerate() {
        let lacks =
            |what: &str| Invalid::new("input", format!("has an item at index {index} without {what}"));
        match item.r#type.as_deref().unwrap_or("message") {
            "message" if item.role.as_deref() == Some("assistant") => {
                open_turn(messages, &["content", "tool_calls"])["content"] = item.content.unwrap_or_default();
            }
            "message" => {
                let role = item.role.ok_or_else(|| lacks("a role"))?;
                messages.push(json!({ "role": role, "content": item.content }));
            }
            "function_call_output" => {
                let (id, output) =
                    item.call_id.zip(item.output).ok_or_else(|| lacks("a call_id and an output"))?;
                messages.push(json!({ "role": "tool", "tool_call_id": id, "content": output }));
            }
            "reasoning" => {
                let text = joined(item.content).or(joined(item.summary)).unwrap_or_default();
                open_turn(messages, &["reasoning", "content", "tool_calls"])["reasoning"] = text.into();
            }
            "function_call" => {
                let function =
                    json!({ "name": item.name.ok_or_else(|| lacks("a name"))?, "arguments": item.arguments });
                let call = json!({ "id": item.call_id, "function": function });
                match &mut open_turn(messages, &[])["tool_calls"] {
                    Value::Array(calls) => calls.push(call),
                    none => *none = json!([call]),
                }
            }
            other => return Err(unsupported("input", &format!("an item of type {other:?}"))),
        }
    }
    Ok(())
}

/// One turn's reasoning, text and calls are one message, in that order. So the assistant's last message goes on,
/// unless it already has one of the fields in `closed_by`.
fn open_turn<'a>(messages: &'a mut Vec<Value>, closed_by: &[&str]) -> &'a mut Value {
    let is_open =
        |last: &Value| last["role"] == "assistant" && closed_by.iter().all(|key| last.get(key).is_none());
    if !messages.last().is_some_and(is_open) {
        messages.push(json!({ "role": "assistant" }));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

/// The text of a list of parts, if there is any.
fn joined(parts: Option<Value>) -> Option<String> {
    let text: String = parts?.as_array()?.iter().filter_map(|part| part["text"].as_str()).collect();
    Some(text).filter(|text| !text.is_empty())
}
