//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::{Conversation, Delta, Generation, Input, Prepared};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::logprobs::{ChatLogprobs, Naming, PromptLogprobs};
use super::messages::ConversationFields;
use super::options::{Options, alternatives};
use super::reply::{Delivery, Ending, Reply, Writer, check_listing, respond};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::json::Int;

#[derive(Deserialize, ToSchema)]
struct ChatRequest {
    #[serde(flatten)]
    conversation: ConversationFields,
    #[serde(flatten)]
    own: ChatFields,
    #[serde(flatten)]
    options: Options,
}

#[derive(Deserialize, ToSchema)]
struct ChatFields {
    /// Wins over `max_tokens`.
    max_completion_tokens: Option<Int>,
    logprobs: Option<bool>,
    top_logprobs: Option<Int>,
    /// Must be `"none"` if there are tools.
    tool_choice: Option<Value>,
    return_prompt_text: Option<bool>,
}

/// Continues a chat. With `stream`, the reply is a series of server-sent events.
#[utoipa::path(
    post, path = "/v1/chat/completions", operation_id = "create_chat_completion", request_body = ChatRequest,
    responses(
        (status = 200, description = "OK", body = Reply<ChatCompletion>),
        (status = "4XX", description = "Refused", body = ApiError),
    ),
)]
pub async fn create(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(app, body, move |app, fields| {
        let request = ChatRequest {
            conversation: fields.take()?,
            own: fields.take()?,
            options: Options::take(app, fields)?,
        };
        Ok(request.prepare(app, &headers)?)
    })
    .await
}

impl ChatRequest {
    fn prepare(self, app: &App, headers: &HeaderMap) -> Result<(Prepared, Delivery, ChatWriter), Invalid> {
        let (Self { conversation, own, options }, limits) = (self, app.frontend.limits());
        let mut conversation = conversation.convert(&app.config)?;
        check_tool_choice(own.tool_choice.as_ref(), &conversation)?;
        conversation.tools.take_if(|_| app.config.exclude_tools_when_tool_choice_none);

        let top = alternatives(own.top_logprobs.unwrap_or_default(), "top_logprobs", limits)?;
        let logprobs = (own.logprobs == Some(true)).then_some(top);
        if top > 0 && logprobs.is_none() {
            return Err(Invalid::new("top_logprobs", "needs logprobs to be true"));
        }
        let max_tokens = match own.max_completion_tokens {
            Some(count) => Some(count.at_least(1, "max_completion_tokens")?),
            None => options.max_tokens.map(|count| count.at_least(1, "max_tokens")).transpose()?,
        };
        let last = conversation.messages.last();
        let role = last
            .filter(|_| !conversation.add_generation_prompt)
            .map_or(&app.config.response_role, |last| &last.role);
        let echo =
            last.filter(|last| options.echo == Some(true) && last.role == *role).map(|last| last.text());
        let mut writer = ChatWriter {
            role: role.clone(),
            echo: echo.unwrap_or_default(),
            naming: logprobs.map(|_| options.naming(app)),
            token_ids: options.return_token_ids == Some(true),
            prompt_logprobs: options.prompt_logprobs(limits)?,
            prompt: None,
        };

        let delivery = options.delivery(app, headers)?;
        let request =
            options.convert(app, headers, Input::Chat(Box::new(conversation)), max_tokens, logprobs)?;
        let prepared = app.frontend.prepare(request)?;
        // At about four bytes to a token.
        check_listing(&prepared.request, |_| (writer.role.len() + writer.echo.len()) / 4)?;
        writer.prompt = Some(PromptDetails {
            prompt_token_ids: writer.token_ids.then(|| prepared.request.prompt_of(0).to_vec()),
            prompt_text: (own.return_prompt_text == Some(true))
                .then(|| app.frontend.prompt_text(&prepared, 0))
                .transpose()?,
        });
        Ok((prepared, delivery, writer))
    }
}

fn check_tool_choice(choice: Option<&Value>, conversation: &Conversation) -> Result<(), Invalid> {
    let problem = match (choice, &conversation.tools) {
        (Some(choice), _) if choice == "none" => return Ok(()),
        (None, None) => return Ok(()),
        (Some(_), None) => "needs tools, unless it is \"none\"",
        (_, Some(_)) => {
            "must be \"none\" when there are tools: this server shows them to the model, but does not parse tool calls"
        }
    };
    Err(Invalid::new("tool_choice", problem))
}

#[derive(Serialize, ToSchema)]
struct ChatCompletion {
    choices: Vec<ChatChoice>,
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(flatten)]
    prompt: PromptDetails,
}

#[derive(Default, Serialize, ToSchema)]
struct PromptDetails {
    prompt_token_ids: Option<Vec<u32>>,
    prompt_text: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    message: ReplyMessage,
    #[serde(flatten)]
    details: ChoiceDetails,
}

#[derive(Serialize, ToSchema)]
struct ReplyMessage {
    role: String,
    content: String,
    reasoning: Option<String>,
    refusal: Option<String>,
}

#[derive(Default, Serialize, ToSchema)]
struct ChoiceDetails {
    index: usize,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    ending: Ending,
    token_ids: Option<Vec<u32>>,
}

#[derive(Serialize)]
struct ChatChunk {
    choices: [ChunkChoice; 1],
    /// Only in a stream's first chunk.
    #[serde(flatten)]
    prompt: Option<PromptDetails>,
}

#[derive(Serialize)]
struct ChunkChoice {
    delta: MessageDelta,
    #[serde(flatten)]
    details: ChoiceDetails,
}

#[derive(Serialize)]
struct MessageDelta {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<String>,
    content: String,
}

struct ChatWriter {
    role: String,
    echo: String,
    /// `None` if no logprobs were asked for.
    naming: Option<Naming>,
    token_ids: bool,
    prompt_logprobs: Option<usize>,
    /// Until it has been written.
    prompt: Option<PromptDetails>,
}

impl ChatWriter {
    fn split(&self, delta: Delta) -> (String, ChoiceDetails) {
        let content = if delta.first { self.echo.clone() + &delta.text } else { delta.text };
        let details = ChoiceDetails {
            index: delta.choice,
            logprobs: self.naming.map(|naming| ChatLogprobs::new(&delta.logprobs, naming)),
            ending: Ending::new(delta.end),
            token_ids: self.token_ids.then_some(delta.token_ids),
        };
        (content, details)
    }
}

impl Writer for ChatWriter {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    type Whole = ChatCompletion;
    type Chunk = ChatChunk;

    fn whole(&mut self, generation: &Generation, deltas: Vec<Delta>) -> ChatCompletion {
        let choices =
            deltas.into_iter().map(|delta| self.split(delta)).map(|(content, details)| ChatChoice {
                message: ReplyMessage { role: self.role.clone(), content, reasoning: None, refusal: None },
                details,
            });
        ChatCompletion {
            choices: choices.collect(),
            prompt_logprobs: self
                .prompt_logprobs
                .map(|top| PromptLogprobs::new(&generation.prompt_logprobs(0), top)),
            prompt: self.prompt.take().unwrap_or_default(),
        }
    }

    fn chunks(&mut self, _generation: &Generation, delta: Delta) -> Vec<ChatChunk> {
        let mut choices = Vec::new();
        if delta.first {
            let details = ChoiceDetails { index: delta.choice, ..ChoiceDetails::default() };
            choices.push(ChunkChoice {
                delta: MessageDelta { role: Some(self.role.clone()), content: String::new() },
                details,
            });
        }
        let shows_more = delta.end.is_some() || self.naming.is_some() || self.token_ids;
        let (content, details) = self.split(delta);
        if shows_more || !content.is_empty() {
            choices.push(ChunkChoice { delta: MessageDelta { role: None, content }, details });
        }
        choices
            .into_iter()
            .map(|choice| ChatChunk { choices: [choice], prompt: self.prompt.take() })
            .collect()
    }
}
