//! `/v1/chat/completions`.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::{Delta, End, Generation, Input, ToolChoice, Truncation};
use sconce_engine::Invalid;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::logprobs::{ChatLogprobs, Naming, PromptLogprobs};
use super::messages::ConversationFields;
use super::options::{Options, alternatives};
use super::reply::{Ending, Ready, Reply, Writer, check_listing, respond};
use super::structure::StructureFields;
use super::tool_calls::{ReplyFunction, ReplyToolCall, ToolFields};
use super::tools::{ToolLists, leave_out};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::{Fields, Int};
use crate::reply_size::TOKEN_BYTES;
use crate::start::Dialect;

#[derive(Deserialize, ToSchema)]
pub struct ChatRequest {
    #[serde(flatten)]
    conversation: ConversationFields,
    #[serde(flatten)]
    own: ChatFields,
    #[serde(flatten)]
    lists: ToolLists,
    #[serde(flatten)]
    tools: ToolFields,
    #[serde(flatten)]
    structure: StructureFields,
    #[serde(flatten)]
    options: Options,
}

#[derive(Deserialize, ToSchema)]
struct ChatFields {
    /// Wins over `max_tokens`.
    max_completion_tokens: Option<Int>,
    logprobs: Option<bool>,
    top_logprobs: Option<Int>,
    /// False leaves the reasoning out of the reply.
    include_reasoning: Option<bool>,
    return_prompt_text: Option<bool>,
    /// `auto` drops the oldest messages of a chat that is too long.
    #[schema(inline)]
    truncation: Option<TruncationMode>,
}

#[derive(Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum TruncationMode {
    Auto,
    Disabled,
}

/// Continues a chat. With `stream`, the reply is a series of server-sent events.
#[utoipa::path(
    post, path = "/v1/chat/completions", operation_id = "create_chat_completion", request_body = ChatRequest,
    responses((status = 200, description = "OK", body = Reply<ChatCompletion>)),
)]
pub async fn create(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(app, body, move |app, fields| prepare(app, fields, &headers)).await
}

pub fn prepare(
    app: &App,
    fields: &Fields,
    headers: &HeaderMap,
) -> Result<Pending<Ready<ChatWriter>>, ApiError> {
    let request = ChatRequest {
        conversation: fields.take()?,
        own: fields.take()?,
        lists: fields.take()?,
        tools: fields.take()?,
        structure: fields.take()?,
        options: Options::take(app, fields)?,
    };
    if fields.get("web_search_options").is_some() {
        leave_out("web_search");
    }
    Ok(request.prepare(app, headers)?)
}

impl ChatRequest {
    fn prepare(self, app: &App, headers: &HeaderMap) -> Result<Pending<Ready<ChatWriter>>, Invalid> {
        let Self { conversation, own, lists, tools, structure, options } = self;
        let limits = app.frontend.limits();
        let is_legacy = lists.is_legacy();
        let mut conversation = conversation.convert(app, lists)?;
        let attachments = app.frontend.attachments(&mut conversation)?;
        let tools = tools.convert(conversation.tools.is_some(), is_legacy);
        conversation.tools.take_if(|_| tools.is_none() && app.config.exclude_tools_when_tool_choice_none);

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
        let delivery = options.delivery(app, headers)?;
        let mut writer = ChatWriter {
            role: role.clone(),
            echo: echo.unwrap_or_default(),
            naming: logprobs.map(|_| options.naming(app)),
            token_ids: options.return_token_ids == Some(true),
            prompt_logprobs: options.prompt_logprobs(limits)?,
            prompt: None,
            reasoning: own.include_reasoning != Some(false),
            tools: tools.as_ref().map(|tools| tools.choice.clone()),
            is_legacy,
        };

        let mut request = options.convert(
            app,
            headers,
            Input::Chat(Box::new(conversation)),
            structure,
            max_tokens,
            logprobs,
        )?;
        request.guidance.tools = tools;
        if own.truncation == Some(TruncationMode::Auto) {
            request.truncation.get_or_insert(Truncation::Messages);
        }
        Ok(Pending::new(attachments, move |app, files, memory| {
            let prepared = app.frontend.prepare(request, files, memory)?;
            // Each choice repeats the role and the echo, which are counted at about four bytes to a token.
            check_listing(&prepared, TOKEN_BYTES, |_| (writer.role.len() + writer.echo.len()) / 4)?;
            writer.prompt = Some(PromptDetails {
                prompt_token_ids: writer.token_ids.then(|| prepared.request.prompt_of(0).to_vec()),
                prompt_text: (own.return_prompt_text == Some(true))
                    .then(|| app.frontend.prompt_text(&prepared, 0))
                    .transpose()?,
            });
            Ok((prepared, delivery, writer))
        }))
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatCompletion {
    choices: Vec<ChatChoice>,
    #[serde(flatten)]
    prompt: WholePrompt,
}

/// What a whole reply says of its prompt.
#[derive(Serialize, ToSchema)]
pub struct WholePrompt {
    prompt_logprobs: Option<PromptLogprobs>,
    #[serde(flatten)]
    details: PromptDetails,
}

impl WholePrompt {
    pub fn is_empty(&self) -> bool {
        self.prompt_logprobs.is_none()
            && self.details.prompt_token_ids.is_none()
            && self.details.prompt_text.is_none()
    }
}

#[derive(Default, Serialize, ToSchema)]
struct PromptDetails {
    prompt_token_ids: Option<Vec<u32>>,
    prompt_text: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    message: ReplyMessage,
    #[serde(flatten)]
    details: ChoiceDetails,
}

#[derive(Serialize, ToSchema)]
struct ReplyMessage {
    role: String,
    /// Null if there are only calls, or if reasoning has not ended.
    content: Option<String>,
    reasoning: Option<String>,
    refusal: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ReplyToolCall>,
    /// In place of `tool_calls`, if the request has `functions`.
    #[serde(skip_serializing_if = "Option::is_none")]
    function_call: Option<ReplyFunction>,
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
pub struct ChatChunk {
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
#[serde(untagged)]
enum MessageDelta {
    Role { role: String, content: &'static str },
    Reasoning { reasoning: String },
    Content { content: String },
    Call { tool_calls: [ReplyToolCall; 1] },
    Function { function_call: Option<ReplyFunction> },
}

pub struct ChatWriter {
    role: String,
    echo: String,
    /// `None` if no logprobs were asked for.
    naming: Option<Naming>,
    token_ids: bool,
    prompt_logprobs: Option<usize>,
    /// `None` once it has been written.
    prompt: Option<PromptDetails>,
    reasoning: bool,
    /// `None` if calls are not looked for.
    tools: Option<ToolChoice>,
    /// The request has `functions`.
    is_legacy: bool,
}

impl ChatWriter {
    /// Takes a choice's details out of the delta, and leaves in it what the message has to show.
    fn details(&mut self, delta: &mut Delta) -> ChoiceDetails {
        if delta.first {
            delta.text.insert_str(0, &self.echo);
        }
        if !self.reasoning {
            delta.reasoning.clear();
        }
        // At OpenAI, the call of a tool that the request has named ends with `stop`.
        if matches!(self.tools, Some(ToolChoice::Named(_))) && delta.end == Some(End::Calls) {
            delta.end = Some(End::Stop(None));
        }
        let is_function_call = self.is_legacy && delta.end == Some(End::Calls);
        let mut ending = Ending::new(delta.end.take());
        if is_function_call {
            ending.finish_reason = Some("function_call");
        }
        ChoiceDetails {
            index: delta.choice,
            logprobs: self.naming.map(|naming| ChatLogprobs::new(&delta.logprobs, naming)),
            ending,
            token_ids: self.token_ids.then(|| std::mem::take(&mut delta.token_ids)),
        }
    }

    pub fn whole_prompt(&mut self, generation: &Generation) -> WholePrompt {
        WholePrompt {
            prompt_logprobs: self
                .prompt_logprobs
                .map(|top| PromptLogprobs::new(&generation.prompt_logprobs(0), top)),
            details: self.prompt.take().unwrap_or_default(),
        }
    }

    pub fn choice(&mut self, mut delta: Delta) -> ChatChoice {
        let details = self.details(&mut delta);
        let chose_to_call =
            !delta.calls.is_empty() && self.tools.as_ref().is_some_and(|choice| !choice.is_forced());
        let mut tool_calls = Vec::from_iter(delta.calls.into_iter().map(ReplyToolCall::whole));
        let message = ReplyMessage {
            role: self.role.clone(),
            content: Some(delta.text).filter(|text| !text.is_empty() || !(chose_to_call || delta.unanswered)),
            reasoning: Some(delta.reasoning).filter(|reasoning| !reasoning.is_empty()),
            refusal: None,
            function_call: tool_calls.pop_if(|_| self.is_legacy).and_then(|call| call.function),
            tool_calls,
        };
        ChatChoice { message, details }
    }
}

impl Writer for ChatWriter {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    const DIALECT: Dialect = Dialect::Chat;
    type Whole = ChatCompletion;
    type Chunk = ChatChunk;

    fn whole(&mut self, generation: &Generation, deltas: Vec<Delta>) -> ChatCompletion {
        ChatCompletion {
            choices: deltas.into_iter().map(|delta| self.choice(delta)).collect(),
            prompt: self.whole_prompt(generation),
        }
    }

    /// Each chunk has one kind of text, since many clients look for only one in it.
    fn chunks(&mut self, _generation: &Generation, mut delta: Delta) -> Vec<ChatChunk> {
        let shows_more = delta.end.is_some() || self.naming.is_some() || self.token_ids;
        let details = self.details(&mut delta);
        let Delta { choice: index, first, reasoning, text, calls, .. } = delta;
        let is_blank = reasoning.is_empty() && text.is_empty() && calls.is_empty();
        let parts = [
            first.then(|| MessageDelta::Role { role: self.role.clone(), content: "" }),
            (!reasoning.is_empty()).then_some(MessageDelta::Reasoning { reasoning }),
            (!text.is_empty() || is_blank && shows_more).then_some(MessageDelta::Content { content: text }),
        ];
        let is_legacy = self.is_legacy;
        let calls = calls.into_iter().flat_map(ReplyToolCall::parts).map(|call| match is_legacy {
            true => MessageDelta::Function { function_call: call.function },
            false => MessageDelta::Call { tool_calls: [call] },
        });
        let chunk = |delta| {
            let details = ChoiceDetails { index, ..ChoiceDetails::default() };
            ChatChunk { choices: [ChunkChoice { delta, details }], prompt: self.prompt.take() }
        };
        let mut chunks: Vec<ChatChunk> = parts.into_iter().flatten().chain(calls).map(chunk).collect();
        if let Some(ChatChunk { choices: [last], .. }) = chunks.last_mut() {
            last.details = details;
        }
        chunks
    }
}
