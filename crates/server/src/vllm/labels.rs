//! The probabilities of some labels as the next token, which `/generative_scoring` and `/v1/systemone` both read.

use std::sync::Arc;

use axum::http::HeaderMap;
use sconce_chat::{Logprob, Prepared, Prompt, TextRequest, Usage};
use sconce_engine::{Adapter, Charge, Logprobs, Refused, Sampling};
use serde::Deserialize;

use crate::app::App;
use crate::error::ApiError;
use crate::json::Int;
use crate::openai::options::{check_salt, priority, request_id};
use crate::run::Run;
use crate::start::Start;

/// The fields that both routes have.
#[derive(Deserialize)]
pub struct CommonFields {
    model: Option<String>,
    cache_salt: Option<String>,
    priority: Option<Int>,
    request_id: Option<String>,
}

/// Those fields and their headers, checked.
pub struct Settings {
    adapter: Option<Arc<Adapter>>,
    cache_salt: Option<String>,
    priority: i64,
}

impl CommonFields {
    /// Also returns the request's id.
    pub fn check(self, app: &App, headers: &HeaderMap) -> Result<(Settings, String), ApiError> {
        let settings = Settings {
            adapter: app.check_model(self.model.as_deref())?,
            cache_salt: self.cache_salt.map(check_salt).transpose()?,
            priority: priority(self.priority, headers)?,
        };
        Ok((settings, request_id(self.request_id.as_deref(), headers)?))
    }
}

/// A request for one greedy token after each prompt, with the logprobs of the `labels`.
pub fn prepare_labels(
    app: &App,
    prompts: Vec<Vec<u32>>,
    labels: Vec<u32>,
    settings: Settings,
    memory: &Charge,
) -> Result<Prepared, Refused> {
    let logprobs = Some(Logprobs { token_ids: Some(labels), ..Logprobs::default() });
    let sampling = Sampling { temperature: 0.0, logprobs, ..Sampling::default() };
    let mut request = TextRequest::plain(prompts.into_iter().map(Prompt::Tokens).collect(), 1, sampling);
    Settings {
        adapter: request.spec.adapter,
        cache_salt: request.spec.cache_salt,
        priority: request.spec.priority,
    } = settings;
    app.frontend.prepare(request, &[], memory)
}

/// Runs the request, and returns for each prompt the likeliest next token, with the labels as its alternatives.
pub async fn read_labels(
    app: &Arc<App>,
    prepared: Prepared,
    start: Start,
) -> Result<(Vec<Logprob>, Usage), ApiError> {
    let mut run = Run::start(app, prepared, start).await?;
    let readings: Option<_> = run.rest().await?.into_iter().map(|mut delta| delta.logprobs.pop()).collect();
    Ok((readings.ok_or_else(|| ApiError::refused("The request has been aborted"))?, run.generation.usage()))
}

/// Each label's probability among the labels, and the log of the labels' total probability.
pub fn shares(reading: &Logprob, labels: &[u32]) -> (Vec<f64>, f64) {
    let logprob = |label: &u32| {
        reading.alternatives.iter().find(|one| one.id == *label).map_or(f64::MIN, |one| one.logprob.into())
    };
    let best = labels.iter().map(logprob).fold(f64::MIN, f64::max);
    let total = best + labels.iter().map(|label| (logprob(label) - best).exp()).sum::<f64>().ln();
    (labels.iter().map(|label| (logprob(label) - total).exp()).collect(), total)
}
