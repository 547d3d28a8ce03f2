//! Runs a request, and writes its deltas as one JSON reply or as a stream of events.

use std::sync::Arc;

use axum::Json;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{iter, unfold};
use futures_util::{Stream, StreamExt};
use sconce_chat::{BeamSearch, Delta, End, Generation, Pace, Prepared, StopReason};
use sconce_engine::{Invalid, Refused};
use serde::Serialize;
use utoipa::ToSchema;

use crate::app::{App, unix_time};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::Fields;
use crate::run::Run;
use crate::sse::event_stream;
use crate::start::{Dialect, Start};

/// Without a limit, a small request could ask for a reply of gigabytes.
const MAX_LISTED_ENTRIES: usize = 1 << 22;

/// A request, how its reply is to be sent, and what will write that.
pub type Ready<W> = (Prepared, Delivery, W);

pub struct Delivery {
    /// The request's id, without a route's prefix.
    pub id: String,
    pub model: String,
    pub streaming: Option<Streaming>,
    /// `Some` only for a beam search.
    pub length_penalty: Option<f32>,
}

impl Delivery {
    pub fn pace(&self) -> Pace {
        self.streaming.map_or(Pace::Whole, |streaming| streaming.pace)
    }
}

#[derive(Clone, Copy)]
pub struct Streaming {
    pub pace: Pace,
    pub usage: bool,
    pub running_usage: bool,
}

/// How one route writes choices.
pub trait Writer: Send + 'static {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    const DIALECT: Dialect = Dialect::Other;
    type Whole: Serialize + Send;
    type Chunk: Serialize;

    /// Each delta is a whole choice. They are in order.
    fn whole(&mut self, generation: &Generation, deltas: Vec<Delta>) -> Self::Whole;
    fn chunks(&mut self, generation: &Generation, delta: Delta) -> Vec<Self::Chunk>;
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Heading {
    pub id: String,
    object: &'static str,
    created: u64,
    model: String,
    system_fingerprint: Option<String>,
}

impl Heading {
    pub fn new<W: Writer>(app: &App, delivery: &Delivery) -> Self {
        let object = if delivery.streaming.is_some() { W::CHUNK_OBJECT } else { W::OBJECT };
        Self::of(app, format!("{}{}", W::ID_PREFIX, delivery.id), object, &delivery.model)
    }

    pub fn of(app: &App, id: String, object: &'static str, model: &str) -> Self {
        Self {
            id,
            object,
            created: unix_time(),
            model: model.into(),
            system_fingerprint: app.config.fingerprint.clone(),
        }
    }

    /// A whole reply with this heading.
    pub fn reply(self, app: &App, body: impl Serialize, usage: sconce_chat::Usage) -> Response {
        Json(Reply { heading: self, body, usage: Usage::new(app, usage) }).into_response()
    }
}

#[derive(Serialize, ToSchema)]
pub struct Reply<T> {
    #[serde(flatten)]
    heading: Heading,
    #[serde(flatten)]
    body: T,
    usage: Usage,
}

#[derive(Serialize)]
struct Chunk<'a, T> {
    #[serde(flatten)]
    heading: &'a Heading,
    #[serde(flatten)]
    body: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    /// Needs `--enable-prompt-tokens-details`.
    prompt_tokens_details: Option<PromptTokensDetails>,
    /// Needs a reasoning parser.
    completion_tokens_details: Option<CompletionTokensDetails>,
}

#[derive(Serialize, ToSchema)]
struct CompletionTokensDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct PromptTokensDetails {
    cached_tokens: usize,
}

impl Usage {
    fn new(app: &App, usage: sconce_chat::Usage) -> Self {
        let sconce_chat::Usage { prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens } = usage;
        let reasons = app.frontend.parsers().reasoning.is_some();
        let prompt_tokens_details =
            app.config.prompt_tokens_details.then_some(PromptTokensDetails { cached_tokens });
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details,
            completion_tokens_details: reasons.then_some(CompletionTokensDetails { reasoning_tokens }),
        }
    }
}

#[derive(Default, Serialize, ToSchema)]
pub struct Ending {
    pub finish_reason: Option<&'static str>,
    /// The stop string or stop token id.
    stop_reason: Option<serde_json::Value>,
}

impl Ending {
    pub fn new(end: Option<End>) -> Self {
        let finish_reason =
            end.as_ref().map(|end| if *end == End::Calls { "tool_calls" } else { end.name() });
        let stop_reason = match end {
            Some(End::Stop(Some(StopReason::Text(text)))) => Some(text.into()),
            Some(End::Stop(Some(StopReason::Token(id)))) => Some(id.into()),
            _ => None,
        };
        Self { finish_reason, stop_reason }
    }
}

/// Limits and charges a reply in which every choice lists its prompt. `entries` gives their number for a prompt of
/// some length. The first choice is not counted, since the operator's flags bound it and its run is charged for it.
pub fn check_listing(
    prepared: &Prepared,
    entry_bytes: usize,
    entries: impl Fn(usize) -> usize,
) -> Result<(), Refused> {
    let request = &prepared.request;
    let listed: usize = (1..request.choices()).map(|choice| entries(request.prompt_of(choice).len())).sum();
    if listed > MAX_LISTED_ENTRIES {
        let problem =
            format!("would make the reply list over {MAX_LISTED_ENTRIES} prompt tokens and logprobs");
        return Err(Invalid::new(if request.n > 1 { "n" } else { "prompt" }, problem).into());
    }
    Ok(prepared.memory.grow(listed * entry_bytes)?)
}

/// Takes a request from its body to its reply. Parsing and `prepare` run off the async threads.
pub async fn respond<W: Writer>(
    app: Arc<App>,
    body: JsonBody,
    prepare: impl FnOnce(&App, &Fields) -> Result<Pending<Ready<W>>, ApiError> + Send + 'static,
) -> Result<Response, ApiError> {
    let arrived = app.arrival()?;
    let (prepared, delivery, writer) = app.intake(body, move |app, fields| prepare(app, &fields)).await?;
    let (heading, streaming) = (Heading::new::<W>(&app, &delivery), delivery.streaming);
    let beams =
        delivery.length_penalty.map(|penalty| BeamSearch::new(&prepared.request, penalty)).transpose()?;
    let start = Start { id: heading.id.clone(), dialect: W::DIALECT, pace: delivery.pace(), beams, arrived };
    let replying = Replying { run: Run::start(&app, prepared, start).await?, heading, writer };
    match streaming {
        None => replying.whole().await,
        Some(streaming) => Ok(event_stream(&app, replying.stream(streaming))),
    }
}

struct Replying<W> {
    run: Run,
    heading: Heading,
    writer: W,
}

impl<W: Writer> Replying<W> {
    async fn whole(self) -> Result<Response, ApiError> {
        let Self { mut run, heading, mut writer } = self;
        let (deltas, app) = (run.rest().await?, run.app.clone());
        let write = move |app: &App| {
            Ok(heading.reply(app, writer.whole(&run.generation, deltas), run.generation.usage()))
        };
        app.blocking(write).await
    }

    fn stream(self, streaming: Streaming) -> impl Stream<Item = Event> {
        let batches = unfold(Some(self), move |replying| async move {
            let mut this = replying?;
            let mut events = match this.run.next().await {
                Ok(Some(delta)) => return Some((this.events(delta, streaming), Some(this))),
                Ok(None) if streaming.usage => {
                    vec![this.event(serde_json::json!({ "choices": [] }), Some(this.run.generation.usage()))]
                }
                Ok(None) => Vec::new(),
                Err(error) => vec![data(&error)],
            };
            events.push(Event::default().data("[DONE]"));
            Some((events, None))
        });
        batches.flat_map(iter)
    }

    fn events(&mut self, delta: Delta, streaming: Streaming) -> Vec<Event> {
        let generation = &self.run.generation;
        let usage = streaming.running_usage.then(|| generation.usage_of(delta.choice));
        self.writer.chunks(generation, delta).into_iter().map(|body| self.event(body, usage)).collect()
    }

    fn event(&self, body: impl Serialize, usage: Option<sconce_chat::Usage>) -> Event {
        data(&Chunk {
            heading: &self.heading,
            body,
            usage: usage.map(|usage| Usage::new(&self.run.app, usage)),
        })
    }
}

fn data(value: &impl Serialize) -> Event {
    Event::default().json_data(value).unwrap_or_else(|error| data(&ApiError::internal(error)))
}
