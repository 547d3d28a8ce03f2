//! A request in progress, with what every dialect logs and counts of it.

use std::sync::Arc;

use opentelemetry::Context;
use sconce_chat::{Delta, Generation, Pace, Prepared};

use crate::app::App;
use crate::error::ApiError;
use crate::listen::Hold;
use crate::metrics::ToolOutcomes;
use crate::reply_size::charge_reply;
use crate::start::Start;
use crate::vllm::replicas;

pub struct Run {
    pub app: Arc<App>,
    pub generation: Generation,
    /// If tool calls are looked for, their counters, and whether each choice has made a call.
    outcomes: Option<(ToolOutcomes, Vec<bool>)>,
    trace_parent: Context,
    is_stream: bool,
    keeps_tokens: bool,
    _drain_hold: Hold,
}

impl Run {
    pub async fn start(app: &Arc<App>, prepared: Prepared, start: Start) -> Result<Self, ApiError> {
        app.check_queue()?;
        Self::start_admitted(app, prepared, start).await
    }

    /// Starts without checking the queue's limits.
    pub async fn start_admitted(
        app: &Arc<App>,
        mut prepared: Prepared,
        start: Start,
    ) -> Result<Self, ApiError> {
        let (token_bytes, keeps_tokens) = (charge_reply(&prepared, &start)?, start.keeps_tokens());
        let Start { id, dialect, pace, beams, arrived } = start;
        prepared.request = prepared.request.named(&id).charged(prepared.memory.clone(), token_bytes);
        let request = &prepared.request;
        if app.config.log_requests {
            let lengths: Vec<usize> = request.prompts.iter().map(Vec::len).collect();
            let (n, sampling, stopping) = (request.n, &request.sampling, &request.stopping);
            tracing::info!(
                "Received request {id:?}: prompt tokens {lengths:?}, n {n}, {sampling:?}, {stopping:?}"
            );
        }
        let outcomes = prepared
            .looks_for_calls()
            .then(|| (app.metrics.tools.of(dialect, pace != Pace::Whole), vec![false; request.choices()]));
        let routing = (replicas::wanted(app)?, |replica| app.metrics.recorder(replica));
        let generation = app.frontend.generate(prepared, beams, pace, routing, arrived).await?;
        Ok(Self {
            app: app.clone(),
            generation,
            outcomes,
            trace_parent: Context::current(),
            is_stream: pace != Pace::Whole,
            keeps_tokens,
            _drain_hold: app.drain.hold(),
        })
    }

    pub async fn next(&mut self) -> Result<Option<Delta>, ApiError> {
        let next = self.generation.next().await.map_err(ApiError::from).inspect_err(|error| {
            // The access log has already said 200 for a stream.
            if self.is_stream {
                tracing::warn!(
                    "The stream {:?} has failed: {:?}",
                    self.generation.request().name,
                    error.reason().0
                );
            }
        });
        let Some(delta) = next? else { return Ok(None) };
        if !self.keeps_tokens {
            self.generation.request().release_tokens(delta.token_ids.len());
        }
        let Delta { choice, reasoning, text, calls, end, .. } = &delta;
        let config = &self.app.config;
        if let Some((outcomes, called)) = &mut self.outcomes {
            called[*choice] |= !calls.is_empty();
            if end.is_some() {
                outcomes.count(called[*choice]);
            }
        }
        if config.log_outputs {
            let calls = calls.iter().flat_map(|call| call.name.iter().chain([&call.arguments]));
            let parts = [reasoning, text].into_iter().chain(calls).flat_map(|part| part.chars());
            let text: String = parts.take(config.max_log_len.unwrap_or(usize::MAX)).collect();
            let id = &self.generation.request().name;
            tracing::info!("Generated response {id:?}: choice {choice}, output {text:?}, end {end:?}");
        }
        Ok(Some(delta))
    }

    /// Waits for all remaining deltas, and sorts them by choice.
    pub async fn rest(&mut self) -> Result<Vec<Delta>, ApiError> {
        let mut deltas = Vec::new();
        while let Some(delta) = self.next().await? {
            deltas.push(delta);
        }
        deltas.sort_by_key(|delta| delta.choice);
        Ok(deltas)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if let Some(tracer) = &self.app.tracer {
            tracer.record(&self.generation, &self.trace_parent);
        }
    }
}
