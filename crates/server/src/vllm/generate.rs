//! `/inference/v1/generate`: tokens in, and tokens out.

use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use sconce_chat::{Delta, End, Generation, Input, Modality, Prompt, Rendered};
use sconce_engine::Control;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::{Fields, Int};
use crate::openai::logprobs::{ChatLogprobs, Naming, PromptLogprobs};
use crate::openai::messages::processor;
use crate::openai::options::{Options, alternatives, token_ids};
use crate::openai::reply::{Ending, Ready, Reply, Writer, respond};
use crate::openai::tool_calls::ToolFields;
use crate::openai::tools::ToolLists;

/// `model`, `request_id`, `stream`, `stream_options`, `cache_salt` and `priority` apply too.
#[derive(Deserialize, ToSchema)]
struct GenerateRequest {
    token_ids: Vec<Int>,
    /// The fields of a text completion.
    #[schema(value_type = Object)]
    sampling_params: Map<String, Value>,
    #[schema(inline)]
    output_mode: Option<OutputMode>,
    features: Option<Features>,
}

#[derive(Clone, Copy, Deserialize, Serialize, ToSchema, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
enum OutputMode {
    Tokens,
    Text,
}

/// As this server's render routes write them.
#[derive(Default, Deserialize, ToSchema)]
struct Features {
    image_urls: Vec<String>,
    video_urls: Option<Vec<String>>,
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct OwnParams {
    logprobs: Option<Int>,
    extra_args: Option<ExtraArgs>,
}

#[derive(Deserialize)]
struct ExtraArgs {
    chat: Option<ChatArgs>,
}

/// What a chat's tokens do not tell.
#[derive(Deserialize)]
struct ChatArgs {
    #[serde(flatten)]
    tools: ToolLists,
    begins_reasoning: bool,
    #[serde(flatten)]
    tool_use: ToolFields,
}

fn prepare(app: &App, fields: &Fields, headers: &HeaderMap) -> Result<Pending<Ready<TokenWriter>>, ApiError> {
    let (request, limits) = (fields.take::<GenerateRequest>()?, app.frontend.limits());
    let mut params = Fields::of(request.sampling_params.into());
    params.adopt(fields, "model request_id stream stream_options cache_salt priority");
    let (options, own) = (Options::take(app, &params)?, params.take::<OwnParams>()?);
    let (tokens, features) =
        (token_ids(&request.token_ids, "token_ids", limits)?, request.features.unwrap_or_default());
    let processor = processor(app, features.mm_processor_kwargs)?;
    let attachments = |modality, urls| app.frontend.rendered_attachments(modality, urls, processor);
    let mut images = attachments(Modality::Image, features.image_urls)?;
    images.extend(attachments(Modality::Video, features.video_urls.unwrap_or_default())?);
    let (tools, begins_reasoning, tool_use) = match own.extra_args.and_then(|args| args.chat) {
        Some(chat) => {
            let is_legacy = chat.tools.is_legacy();
            let (listed, unlisted) = chat.tools.check()?;
            let tool_use = chat.tool_use.convert(listed.is_some(), is_legacy);
            (listed.into_iter().flatten().chain(unlisted).collect(), Some(chat.begins_reasoning), tool_use)
        }
        None => (Vec::new(), None, None),
    };
    let input = if begins_reasoning.is_none() && images.is_empty() {
        Input::Prompts(vec![Prompt::Tokens(tokens)])
    } else {
        let begins_reasoning = begins_reasoning == Some(true);
        Input::Rendered(Rendered { tokens, tools, begins_reasoning, processor })
    };
    let logprobs = own.logprobs.map(|count| alternatives(count, "logprobs", limits)).transpose()?;
    let max_tokens = options.max_tokens.map(|count| count.at_least(1, "max_tokens")).transpose()?;
    let (delivery, mode) =
        (options.delivery(app, headers)?, request.output_mode.unwrap_or(OutputMode::Tokens));
    let writer = TokenWriter {
        id: delivery.id.clone(),
        mode,
        logprobs: logprobs.is_some(),
        prompt_logprobs: options.prompt_logprobs(limits)?,
    };
    let mut request = options.convert(app, headers, input, params.take()?, max_tokens, logprobs)?;
    request.guidance.tools = tool_use;
    Ok(Pending::new(images, move |app, files, memory| {
        let prepared = app.frontend.prepare(request, files, memory)?;
        Ok((if mode == OutputMode::Text { prepared.unparsed() } else { prepared }, delivery, writer))
    }))
}

#[derive(Serialize, ToSchema)]
struct Generated {
    request_id: String,
    #[schema(inline)]
    output_mode: OutputMode,
    prompt_logprobs: Option<PromptLogprobs>,
    choices: Vec<TokenChoice>,
}

#[derive(Serialize, ToSchema)]
struct TokenChoice {
    index: usize,
    token_ids: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    ending: Ending,
}

struct TokenWriter {
    id: String,
    mode: OutputMode,
    logprobs: bool,
    /// `None` once they have been written.
    prompt_logprobs: Option<usize>,
}

impl Writer for TokenWriter {
    const ID_PREFIX: &str = "";
    const OBJECT: &str = "generation";
    const CHUNK_OBJECT: &str = "generation.chunk";
    type Whole = Generated;
    type Chunk = Generated;

    fn whole(&mut self, generation: &Generation, deltas: Vec<Delta>) -> Generated {
        let choice = |delta: Delta| TokenChoice {
            index: delta.choice,
            token_ids: delta.token_ids,
            text: (self.mode == OutputMode::Text).then_some(delta.text),
            logprobs: self.logprobs.then(|| ChatLogprobs::new(&delta.logprobs, Naming::Ids)),
            ending: Ending::new(delta.end.map(|end| if end == End::Calls { End::Stop(None) } else { end })),
        };
        Generated {
            request_id: self.id.clone(),
            output_mode: self.mode,
            choices: deltas.into_iter().map(choice).collect(),
            prompt_logprobs: self
                .prompt_logprobs
                .take()
                .map(|top| PromptLogprobs::new(&generation.prompt_logprobs(0), top)),
        }
    }

    fn chunks(&mut self, generation: &Generation, delta: Delta) -> Vec<Generated> {
        vec![self.whole(generation, vec![delta])]
    }
}

/// Continues a list of tokens. With `stream`, the reply is a series of server-sent events.
#[utoipa::path(
    post, path = "/inference/v1/generate", request_body = GenerateRequest,
    responses((status = 200, description = "OK", body = Reply<Generated>)),
)]
pub async fn generate(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    respond(app, body, move |app, fields| prepare(app, fields, &headers)).await
}

#[derive(Deserialize, ToSchema)]
struct AbortGenerations {
    request_ids: Vec<String>,
}

/// Ends these requests. It needs `--enable-scale-out`.
#[utoipa::path(
    post, path = "/inference/v1/abort_requests", request_body = AbortGenerations,
    responses((status = 200, description = "OK")),
)]
pub async fn abort_generations(State(app): State<Arc<App>>, body: JsonBody) -> Result<(), ApiError> {
    // Senders choose their ids, so anyone could guess another's.
    if !app.config.scale_out {
        let message =
            "Aborting by id needs a server started with --enable-scale-out. Hang up to end your own request";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "PermissionDeniedError", None, message));
    }
    let AbortGenerations { request_ids } = app.read(body).await?;
    app.control(Control::Abort(Some(request_ids))).await.map(drop)
}
