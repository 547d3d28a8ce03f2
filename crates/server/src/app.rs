//! What every handler can reach.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use sconce_chat::Frontend;
use sconce_engine::{Adapter, Control};

use crate::error::ApiError;
use crate::listen::Drain;
use crate::media::Fetcher;
use crate::openai::responses::Store;
use crate::traces::Tracer;
use crate::vllm::weights::Weights;
use crate::{Adapters, Metrics, ServerConfig};

pub struct App {
    pub config: ServerConfig,
    pub frontend: Frontend,
    pub fetcher: Fetcher,
    pub metrics: Arc<Metrics>,
    pub started: u64,
    pub responses: Store,
    pub weights: Weights,
    pub tracer: Option<Tracer>,
    pub drain: Drain,
}

impl App {
    pub fn new(config: ServerConfig, frontend: Frontend, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let tracer = config.traces.as_ref().map(Tracer::new).transpose()?;
        let fetcher = Fetcher::new(config.media.clone(), config.memory.limit(), frontend.limits());
        let responses = Store::new(config.memory.clone());
        Ok(Self {
            config,
            frontend,
            fetcher,
            metrics,
            started: unix_time(),
            responses,
            weights: Weights::default(),
            tracer,
            drain: Drain::default(),
        })
    }

    pub fn model_name(&self) -> &str {
        &self.config.served_names[0]
    }

    /// What a reply calls its model.
    pub fn name_of<'a>(&'a self, adapter: Option<&'a Adapter>) -> &'a str {
        adapter.map_or(self.model_name(), |adapter| &adapter.name)
    }

    /// Checks a request's `model`, which may be left out. Returns the adapter, if the name is that of one.
    pub fn check_model(&self, name: Option<&str>) -> Result<Option<Arc<Adapter>>, ApiError> {
        let served = &self.config.served_names;
        let Some(name) = name.filter(|&name| !name.is_empty() && !served.iter().any(|served| served == name))
        else {
            return Ok(None);
        };
        let loaded = self.config.adapters.as_ref().map(Adapters::loaded);
        let adapters = || loaded.iter().flat_map(|loaded| loaded.iter()).map(|loaded| &loaded.adapter);
        adapters().find(|adapter| adapter.name == name).cloned().map(Some).ok_or_else(|| {
            let names = served.iter().chain(adapters().map(|adapter| &adapter.name));
            ApiError::unknown_model(name, &Vec::from_iter(names.cloned()))
        })
    }

    /// The time of a request's arrival, unless the queue is so full that it is not worth reading.
    pub fn arrival(&self) -> Result<Instant, ApiError> {
        self.check_queue().map(|()| Instant::now())
    }

    pub fn check_queue(&self) -> Result<(), ApiError> {
        self.frontend.engines().check_queue(self.config.queue).map_err(|full| {
            self.metrics.count_rejection(full);
            ApiError::unavailable(full)
        })
    }

    /// Sends a command to the engines, and returns how many requests it has aborted.
    pub async fn control(&self, control: Control) -> Result<usize, ApiError> {
        self.frontend.engines().control(control).await?.map_err(ApiError::refused)
    }

    /// Runs work whose length the sender chooses, such as parsing and tokenizing, off the async threads. A panic
    /// there fails only this request.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let app = self.clone();
        tokio::task::spawn_blocking(move || work(&app)).await.map_err(ApiError::internal)?
    }
}

/// Runs steps that belong together in a task of their own, so that they go on if the client hangs up.
pub async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, ApiError>> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::spawn(work).await.map_err(ApiError::internal)?
}

pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn unix_time() -> u64 {
    since_epoch().as_secs()
}

/// Anyone who has a stored response's id can read it, so one id must give no hint of another.
pub fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}
