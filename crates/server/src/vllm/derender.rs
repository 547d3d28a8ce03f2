//! The derender routes: tokens from `/inference/v1/generate`, through the pipeline that a completion's take.
//!
//! A stream's state is all its tokens so far, which are read again for each chunk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use sconce_chat::{Pace, Prepared, Usage};
use sconce_engine::{Event, EventKind, Finish, Invalid, Token, TokenLogprobs};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::app::App;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::Fields;
use crate::openai::reply::{Heading, Ready, Writer};
use crate::openai::{chat, completions};

#[derive(Deserialize, ToSchema)]
struct DerenderRequest {
    /// For a chat.
    generate_response: Option<Generation>,
    /// For a text completion, one for each prompt.
    generate_responses: Option<Vec<Generation>>,
    /// With `stream`, in place of those.
    generate_chunk: Option<Generation>,
    stream: Option<bool>,
    /// As the reply to the chunk before had it.
    stream_state: Option<StreamState>,
    /// A count, or one for each prompt.
    prompt_tokens: Option<Value>,
    /// Needed for tool calls, and for reasoning that the request turns on or off.
    #[schema(value_type = Option<Object>)]
    chat_request: Option<Map<String, Value>>,
    #[schema(value_type = Option<Object>)]
    completion_request: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
struct Generation {
    request_id: Option<String>,
    choices: Vec<GeneratedChoice>,
}

#[derive(Clone, Deserialize, Serialize, ToSchema)]
struct GeneratedChoice {
    index: u16,
    token_ids: Option<Vec<u32>>,
    finish_reason: Option<String>,
    stop_reason: Option<Value>,
    logprobs: Option<Value>,
}

#[derive(Default, Deserialize, Serialize, ToSchema)]
struct StreamState {
    /// Those of the chunks so far, without their logprobs.
    #[serde(default)]
    choices: Vec<GeneratedChoice>,
}

impl GeneratedChoice {
    /// The engine's events for this choice. With `ends`, the choice ends even if it has no `finish_reason`.
    fn events(&self, choice: usize, ends: bool) -> Vec<Event> {
        let finish = match (self.finish_reason.as_deref(), self.stop_reason.as_ref().and_then(Value::as_u64))
        {
            (None, _) if !ends => None,
            (Some("stop"), Some(id)) => Some(Finish::StopToken(id as u32)),
            (Some("stop" | "tool_calls"), None) if self.stop().is_none() => Some(Finish::Eos),
            (Some("abort"), _) => Some(Finish::Abort),
            (Some("repetition"), _) => Some(Finish::Repetition),
            _ => Some(Finish::Length),
        };
        let scores = |index: usize| {
            let entry = &self.logprobs.as_ref()?["content"][index];
            let alternative = |one: &Value| {
                Some((
                    one["token"].as_str()?.strip_prefix("token_id:")?.parse().ok()?,
                    one["logprob"].as_f64()? as f32,
                ))
            };
            let alternatives =
                entry["top_logprobs"].as_array().into_iter().flatten().filter_map(alternative).collect();
            Some(TokenLogprobs { logprob: entry["logprob"].as_f64()? as f32, rank: 1, alternatives })
        };
        let ids = self.token_ids.iter().flatten().enumerate();
        let mut tokens = Vec::from_iter(ids.map(|(index, &id)| Some(Token { id, scores: scores(index) })));
        tokens.extend((tokens.is_empty() && finish.is_some()).then_some(None));
        let count = tokens.len();
        let event = |(length, token)| Event {
            choice,
            at: Instant::now(),
            kind: EventKind::Advanced { token, finish: finish.filter(|_| length == count) },
        };
        (1..).zip(tokens).map(event).collect()
    }

    fn stop(&self) -> Option<&str> {
        self.stop_reason.as_ref()?.as_str()
    }
}

type Prepare<W> = fn(&App, &Fields, &HeaderMap) -> Result<Pending<Ready<W>>, ApiError>;

/// For want of the original, a request that asks for what these choices show.
fn stand_in(choices: &[&GeneratedChoice], prompts: usize, n: usize, is_chat: bool) -> Value {
    let stops = BTreeSet::from_iter(choices.iter().filter_map(|choice| choice.stop()));
    let logprobs = choices
        .iter()
        .any(|choice| choice.logprobs.is_some())
        .then(|| if is_chat { json!(true) } else { json!(0) });
    let (messages, prompt) = ([json!({ "role": "user", "content": "." })], vec![[0]; prompts]);
    json!({ "messages": messages, "prompt": prompt, "n": n, "stop": stops, "logprobs": logprobs })
}

/// The sum of a list of counts, or the one count.
fn total(counts: &Value) -> usize {
    let counts = counts.as_array().map_or(std::slice::from_ref(counts), Vec::as_slice);
    counts.iter().filter_map(Value::as_u64).map(|count| count as u32 as usize).sum()
}

fn derender<W: Writer>(
    app: &App,
    fields: &Fields,
    is_chat: bool,
    prepare: Prepare<W>,
) -> Result<Pending<Response>, ApiError> {
    let request: DerenderRequest = fields.take()?;
    let (streams, mut state) = (request.stream == Some(true), request.stream_state.unwrap_or_default());
    let (param, generations) = match (streams, is_chat) {
        (true, _) => ("generate_chunk", Vec::from_iter(request.generate_chunk)),
        (false, true) => ("generate_response", Vec::from_iter(request.generate_response)),
        (false, false) => ("generate_responses", request.generate_responses.unwrap_or_default()),
    };
    let first = generations.first().ok_or_else(|| Invalid::new(param, "is required"))?;
    let choices = Vec::from_iter(generations.iter().flat_map(|one| &one.choices).chain(&state.choices));
    let n = choices.iter().map(|choice| usize::from(choice.index) + 1).max().unwrap_or(1);

    let original = if is_chat { request.chat_request } else { request.completion_request };
    // A stand-in's prompt is not the one to count.
    let prompt_tokens = request.prompt_tokens.as_ref().map(total).or(original.is_none().then_some(0));
    let mut parent =
        Fields::of(original.map_or_else(|| stand_in(&choices, generations.len(), n, is_chat), Value::Object));
    parent.adopt(fields, "model");
    parent.set("stream", streams);
    parent.set("request_id", first.request_id.clone());
    parent.remove("stream_options");
    parent.remove("prompt_logprobs");

    Ok(prepare(app, &parent, &HeaderMap::new())?.then(move |app, (prepared, delivery, mut writer)| {
        let (heading, each) = (Heading::new::<W>(app, &delivery), prepared.request.n);
        if n > each || generations.len() > prepared.request.prompts.len() {
            return Err(Invalid::new(param, "has more prompts or choices than its request asks for").into());
        }
        let mut events = Vec::new();
        for (prompt, generation) in generations.iter().enumerate() {
            for choice in &generation.choices {
                events.extend(choice.events(prompt * each + usize::from(choice.index), !streams));
            }
        }
        if streams {
            let mut chunk = json!(heading);
            chunk["choices"] = chunk_choices(app, prepared, writer, &state, events)?;
            let fresh = generations.into_iter().flat_map(|generation| generation.choices);
            state.choices.extend(fresh.map(|choice| GeneratedChoice { logprobs: None, ..choice }));
            return Ok(Json(json!({ "chunk": chunk, "stream_state": state })).into_response());
        }
        let mut replay = app.frontend.replay(prepared, events, Pace::Whole);
        let mut deltas = replay.replayed()?;
        deltas.sort_by_key(|delta| delta.choice);
        let usage = replay.usage();
        let usage = Usage { prompt_tokens: prompt_tokens.unwrap_or(usage.prompt_tokens), ..usage };
        Ok(heading.reply(app, writer.whole(&replay, deltas), usage))
    }))
}

/// What the `fresh` events add to a stream, with one entry for each choice.
fn chunk_choices(
    app: &App,
    prepared: Prepared,
    mut writer: impl Writer,
    state: &StreamState,
    fresh: Vec<Event>,
) -> Result<Value, ApiError> {
    let earlier = state.choices.iter().flat_map(|choice| choice.events(choice.index.into(), false));
    let mut events = Vec::from_iter(earlier);
    // Each event makes one delta, until its choice has ended.
    let mut old_deltas = vec![0usize; prepared.request.n];
    events.iter().for_each(|event| old_deltas[event.choice] += 1);
    events.extend(fresh);

    let mut replay = app.frontend.replay(prepared, events, Pace::Tokens(1));
    let mut merged = BTreeMap::<usize, Value>::new();
    for delta in replay.replayed()? {
        let (index, is_old) = (delta.choice, old_deltas[delta.choice] > 0);
        old_deltas[index] = old_deltas[index].saturating_sub(1);
        // The writer sees the old ones too, since it keeps count of what it has written.
        for part in writer.chunks(&replay, delta).into_iter().filter(|_| !is_old) {
            merge(merged.entry(index).or_default(), json!(part)["choices"][0].take());
        }
    }
    Ok(merged.into_values().collect())
}

/// Adds a chunk's part to the whole. Texts and lists are joined, and other values are replaced unless null.
fn merge(whole: &mut Value, part: Value) {
    match (whole, part) {
        (Value::Object(whole), Value::Object(part)) => {
            part.into_iter().for_each(|(key, value)| merge(whole.entry(key).or_insert(Value::Null), value));
        }
        (Value::String(whole), Value::String(part)) => *whole += &part,
        (Value::Array(whole), Value::Array(part)) => whole.extend(part),
        (_, Value::Null) => {}
        (whole, part) => *whole = part,
    }
}

/// Turns generated tokens into a chat completion, or a chunk of them into a chunk of one.
#[utoipa::path(
    post, path = "/v1/chat/completions/derender", request_body = DerenderRequest,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn derender_chat_completion(
    State(app): State<Arc<App>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    app.intake(body, |app, fields| derender(app, &fields, true, chat::prepare)).await
}

/// The same for a text completion.
#[utoipa::path(
    post, path = "/v1/completions/derender", request_body = DerenderRequest,
    responses((status = 200, description = "OK", body = Object)),
)]
pub async fn derender_completion(State(app): State<Arc<App>>, body: JsonBody) -> Result<Response, ApiError> {
    app.intake(body, |app, fields| derender(app, &fields, false, completions::prepare)).await
}
