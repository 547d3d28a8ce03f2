//! The render routes: a request as `/inference/v1/generate` takes it.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use sconce_chat::{Modality, Prepared};
use sconce_engine::Invalid;
use serde::Serialize;
use serde_json::{Value, json};

use crate::anthropic::{self, AnthropicError, MessageRequest};
use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::Fields;
use crate::openai::chat::{self, ChatRequest};
use crate::openai::completions::{self, CompletionRequest};
use crate::openai::reply::Delivery;
use crate::openai::responses::{self, ResponseRequest};

/// The fields that go into `sampling_params` as they are.
const SAMPLING: &str = "n min_tokens seed logit_bias allowed_token_ids bad_words stop stop_token_ids ignore_eos \
    include_stop_str_in_output repetition_detection thinking_token_budget skip_special_tokens prompt_logprobs \
    logprob_token_ids response_format structured_outputs guided_json guided_regex guided_choice guided_grammar \
    guided_whitespace_pattern structural_tag use_beam_search length_penalty";
/// A limit on a request's settings times its prompts, since each rendering repeats them.
const MAX_REPEATED_BYTES: usize = 32 << 20;

#[derive(Serialize)]
struct Rendering<'a> {
    request_id: String,
    model: &'a str,
    token_ids: &'a [u32],
    sampling_params: SamplingParams<'a>,
    features: Option<&'a Value>,
    stream: bool,
    stream_options: Option<&'a Value>,
    cache_salt: &'a Option<String>,
    priority: i64,
}

/// The sampling settings, with this server's defaults filled in.
#[derive(Serialize)]
struct SamplingParams<'a> {
    temperature: f32,
    top_p: f32,
    top_k: usize,
    min_p: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    repetition_penalty: f32,
    max_tokens: usize,
    logprobs: Option<usize>,
    #[serde(flatten)]
    given: &'a Fields,
}

/// What of a request's fields its renderings repeat.
struct Carried {
    given: Fields,
    features: Option<Value>,
    stream_options: Option<Value>,
}

impl Carried {
    fn of(fields: &Fields) -> Self {
        Self {
            given: fields.only(SAMPLING),
            features: None,
            stream_options: fields.get("stream_options").cloned(),
        }
    }

    fn render<'a>(&'a self, prepared: &'a Prepared, delivery: &'a Delivery, prompt: usize) -> Rendering<'a> {
        let (request, sampling) = (&prepared.request, &prepared.request.sampling);
        Rendering {
            request_id: if request.prompts.len() > 1 {
                format!("{}-{prompt}", delivery.id)
            } else {
                delivery.id.clone()
            },
            model: &delivery.model,
            token_ids: &request.prompts[prompt],
            sampling_params: SamplingParams {
                temperature: sampling.temperature,
                top_p: sampling.top_p,
                top_k: sampling.top_k.unwrap_or(0),
                min_p: sampling.min_p,
                presence_penalty: sampling.presence_penalty,
                frequency_penalty: sampling.frequency_penalty,
                repetition_penalty: sampling.repetition_penalty,
                max_tokens: request.max_tokens_of(prompt * request.n),
                logprobs: sampling.logprobs.as_ref().map(|logprobs| logprobs.top),
                given: &self.given,
            },
            features: self.features.as_ref(),
            stream: delivery.streaming.is_some(),
            stream_options: self.stream_options.as_ref(),
            cache_salt: &request.cache_salt,
            priority: request.priority,
        }
    }
}

fn render_chat(app: &App, fields: &Fields, headers: &HeaderMap) -> Result<Pending<Response>, ApiError> {
    let (pending, mut carried) = (chat::prepare(app, fields, headers)?, Carried::of(fields));
    let mut chat =
        fields.only("tools functions unlisted_tools tool_choice function_call parallel_tool_calls");
    let bounds = fields.get("mm_processor_kwargs").cloned();
    Ok(pending.then(move |_, (prepared, delivery, _)| {
        let [images, videos] = [Modality::Image, Modality::Video].map(|wanted| {
            Vec::from_iter(prepared.media_urls.iter().filter(|file| file.0 == wanted).map(|file| &*file.1))
        });
        carried.features = (!prepared.media_urls.is_empty())
            .then(|| json!({ "image_urls": images, "video_urls": videos, "mm_processor_kwargs": bounds }));
        chat.set("begins_reasoning", prepared.begins_reasoning());
        carried.given.set("extra_args", json!({ "chat": chat }));
        Ok(Json(carried.render(&prepared, &delivery, 0)).into_response())
    }))
}

/// Turns a chat into a request for `/inference/v1/generate`.
#[utoipa::path(
    post, path = "/v1/chat/completions/render", request_body = ChatRequest,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn render_chat_completion(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    app.intake(body, move |app, fields| render_chat(app, &fields, &headers)).await
}

/// The same for a request of the Responses API.
#[utoipa::path(
    post, path = "/v1/responses/render", request_body = ResponseRequest,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn render_response(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let memory = body.memory.clone();
    app.intake(body, move |app, fields| {
        render_chat(app, &responses::translate(app, &fields, &memory)?.chat, &headers)
    })
    .await
}

/// The same for a request of the Messages API.
#[utoipa::path(
    post, path = "/v1/messages/render", request_body = MessageRequest,
    responses(
        (status = 200, description = "OK", body = Object),
        (status = "4XX", description = "An error in Anthropic's envelope", body = Object),
    ),
)]
pub async fn render_message(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: Result<JsonBody, ApiError>,
) -> Result<Response, AnthropicError> {
    Ok(app
        .intake(body?, move |app, fields| render_chat(app, &anthropic::translate(app, &fields)?, &headers))
        .await?)
}

/// Turns a text completion into a request for `/inference/v1/generate` for each prompt.
#[utoipa::path(
    post, path = "/v1/completions/render", request_body = CompletionRequest,
    responses((status = 200, description = "OK", body = Vec<Object>)),
)]
pub async fn render_completion(
    State(app): State<Arc<App>>,
    headers: HeaderMap,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let rendering = app.intake(body, move |app, fields| {
        let carried = Carried::of(&fields);
        Ok(completions::prepare(app, &fields, &headers)?.then(move |_, (prepared, delivery, _)| {
            let prompts = prepared.request.prompts.len();
            let repeated = json!([carried.given, carried.stream_options, delivery.id]).to_string().len();
            if repeated * prompts > MAX_REPEATED_BYTES {
                let problem = "lists too many prompts to repeat such large settings for each";
                return Err(Invalid::new("prompt", problem).into());
            }
            let renderings = (0..prompts).map(|prompt| carried.render(&prepared, &delivery, prompt));
            Ok(Json(Vec::from_iter(renderings)).into_response())
        }))
    });
    rendering.await
}
