//! The routes of models that pool: embeddings, classes and scores.

pub mod cohere;
mod encoding;
pub mod scores;
pub mod vectors;

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::Response;
use sconce_chat::pooling::{Cut, Finishing, PoolingInput, PoolingRequest, Task};
use sconce_chat::{End, Pooler};
use sconce_engine::{Charge, Invalid, RequestSpec};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::app::{App, unix_time};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::intake::Pending;
use crate::json::{Fields, Int};
use crate::openai::options::{Side, check_salt, priority, request_id, tokens_to_keep};
use crate::run::Run;
use crate::start::Start;

/// The fields that all of these routes take.
#[derive(Deserialize, ToSchema)]
pub struct PoolingOptions {
    model: Option<String>,
    /// False gives embeddings that are not normalized, or a classifier's logits.
    use_activation: Option<bool>,
    add_special_tokens: Option<bool>,
    /// -1 keeps as many as fit.
    truncate_prompt_tokens: Option<Int>,
    /// Without it, a text loses its end and keeps its closing special token.
    #[schema(inline)]
    truncation_side: Option<Side>,
    cache_salt: Option<String>,
    priority: Option<Int>,
    request_id: Option<String>,
}

/// What a route has made of its own fields.
struct Job {
    task: Task,
    inputs: Vec<PoolingInput>,
    dimensions: Option<Int>,
    /// The route's truncation, which `truncate_prompt_tokens` overrides.
    cut: Option<Cut>,
    instruction: Option<String>,
}

impl Job {
    fn new(task: Task, inputs: Vec<PoolingInput>) -> Self {
        Self { task, inputs, dimensions: None, cut: None, instruction: None }
    }
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
    completion_tokens: usize,
}

/// What replies begin with.
#[derive(Serialize)]
struct Heading {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    usage: Usage,
}

#[derive(Serialize)]
struct Listing<T> {
    #[serde(flatten)]
    heading: Heading,
    data: Vec<T>,
}

/// For each input, its vector or one for each of its tokens.
type Results = Vec<Vec<Vec<f32>>>;

type Writer = Box<dyn FnOnce(&Pooler, Heading, Results) -> Result<Response, ApiError> + Send>;

/// Reads a route's own fields.
type Route = fn(&App, &Fields, &Charge) -> Result<(Job, Writer), ApiError>;

fn check_count(app: &App, count: usize, param: &'static str) -> Result<(), Invalid> {
    let most = app.config.max_prompts;
    match (1..=most).contains(&count) {
        true => Ok(()),
        false => Err(Invalid::new(param, format!("must have 1 to {most} items, not {count}"))),
    }
}

impl PoolingOptions {
    fn convert(
        self,
        app: &App,
        headers: &HeaderMap,
        job: Job,
    ) -> Result<(PoolingRequest, Finishing), ApiError> {
        let Job { task, inputs, dimensions, mut cut, instruction } = job;
        let (pooler, _) = app.frontend.pooler_for(Some(task))?;
        let dimensions = dimensions.map(|count| count.at_least(1, "dimensions")).transpose()?;
        dimensions.map(|count| pooler.check_dimensions(task, count)).transpose()?;
        if let Some(keep) = self.truncate_prompt_tokens {
            cut = Some(Cut {
                keep: tokens_to_keep(keep)?,
                drops_start: self.truncation_side == Some(Side::Left),
                keeps_special_tokens: self.truncation_side.is_none(),
            });
        }
        let spec = RequestSpec {
            adapter: app.check_model(self.model.as_deref())?,
            priority: priority(self.priority, headers)?,
            cache_salt: self.cache_salt.map(check_salt).transpose()?,
            ..RequestSpec::default()
        };
        let finishing = Finishing {
            dimensions: dimensions.or(pooler.finishing.dimensions),
            use_activation: self.use_activation.unwrap_or(pooler.finishing.use_activation),
        };
        let add_special_tokens = self.add_special_tokens;
        Ok((PoolingRequest { inputs, task, add_special_tokens, cut, instruction, spec }, finishing))
    }
}

/// Takes a request from its body to its reply, whose id begins with `prefix`.
async fn serve(
    app: Arc<App>,
    headers: HeaderMap,
    body: JsonBody,
    prefix: &'static str,
    route: Route,
) -> Result<Response, ApiError> {
    let arrived = app.arrival()?;
    let preparing = app.intake(body, move |_, fields| {
        Ok(Pending::without_files(move |app, memory| {
            if fields.get("normalize").is_some() {
                return Err(Invalid::new("normalize", "is not a field. Use use_activation").into());
            }
            let options: PoolingOptions = fields.take()?;
            let id = format!("{prefix}{}", request_id(options.request_id.as_deref(), &headers)?);
            let (job, writer) = route(app, &fields, memory)?;
            let (request, finishing) = options.convert(app, &headers, job)?;
            Ok((id, app.frontend.prepare_pooling(request, memory)?, finishing, writer))
        }))
    });
    let (id, prepared, finishing, writer) = preparing.await?;
    let model = app.name_of(prepared.request.adapter.as_deref()).to_owned();
    let mut run = Run::start(&app, prepared, Start::whole(id.clone(), arrived)).await?;
    let deltas = run.rest().await?;
    if deltas.iter().any(|delta| delta.end == Some(End::Abort)) {
        return Err(ApiError::unavailable("The server has aborted the request"));
    }
    let write = move |app: &App| {
        let (pooler, _) = app.frontend.pooler_for(None)?;
        let tokens = run.generation.usage().prompt_tokens;
        let results: Result<_, _> = deltas.into_iter().map(|delta| pooler.finish(delta, finishing)).collect();
        let usage = Usage { prompt_tokens: tokens, total_tokens: tokens, completion_tokens: 0 };
        let heading = Heading { id, object: "list", created: unix_time(), model, usage };
        writer(pooler, heading, results.map_err(ApiError::internal)?)
    };
    app.blocking(write).await
}
