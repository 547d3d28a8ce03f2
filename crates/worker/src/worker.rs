//! The model that serves, with what it takes to unload it and to load it again or from other weights.
//!
//! Weights that leave the device are not copied: their files stay open, and the page cache is the host's copy.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sconce_engine::{
    BlockCopy, CacheLayout, CommandError, Executor, Fault, Heartbeat, MediaItem, ModelTraits, NewWeights,
    Outcome, SampleRequest, Span, Transfer, WorkerCommand,
};
use sconce_models::{Checkpoint, HubOptions, Model, Shards, TensorStore};
use sconce_ops::{DummyWeights, Precision};

use crate::backends::Backends;
use crate::config::WorkerConfig;
use crate::memory_plan::MemoryPlan;
use crate::ranks::Ranks;
use crate::runner::{Runner, model_traits};

pub struct Source {
    pub checkpoint: Arc<Checkpoint>,
    /// Without them, the weights are random.
    pub shards: Option<Shards>,
}

/// What all replicas have in common.
pub struct LoadPlan {
    model: Model,
    cache: Precision,
    blocks: usize,
    host_blocks: usize,
    patience: Duration,
    /// The weights that serve, which a new replica loads.
    latest: Mutex<Arc<Source>>,
    /// The files that a trainer has sent since its update began.
    received: Mutex<Vec<File>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl LoadPlan {
    pub fn new(model: Model, source: Source, plan: &MemoryPlan, config: &WorkerConfig) -> Arc<Self> {
        Arc::new(Self {
            model,
            cache: plan.cache_precision,
            blocks: plan.cache.blocks,
            host_blocks: plan.host_blocks,
            patience: config.patience(),
            latest: Arc::new(source).into(),
            received: Mutex::default(),
        })
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    fn with_store<T>(&self, source: &Source, work: impl FnOnce(&dyn TensorStore) -> Result<T>) -> Result<T> {
        match &source.shards {
            Some(shards) => work(shards),
            None => work(&DummyWeights::new(self.model.precision())),
        }
    }

    /// Loads the ranks, but does not warm them up.
    fn load(&self, backends: &Backends, source: &Source, with_cache: bool) -> Result<Ranks> {
        if let Some(file) = source.shards.as_ref().and_then(Shards::overwritten) {
            bail!("{} has been overwritten since it was checked. Reload the weights", file.display());
        }
        let blocks = if with_cache { self.blocks } else { 1 };
        self.with_store(source, |store| {
            let model = self.model.twin(store)?;
            Ranks::load(backends.make()?, backends.cores(), |rank, backend| {
                Runner::load(model.for_rank(rank), store, backend, self.cache, blocks)
            })
        })
    }

    /// Adds the host tier and warms up, once the device's cache has its size.
    fn make_ready(&self, ranks: &mut Ranks) -> Result<()> {
        if self.host_blocks > 0 {
            ranks.prepare(|runner| runner.add_host_blocks(self.host_blocks))?;
        }
        ranks.warm_up(self.patience)
    }

    fn open(&self, checkpoint: Arc<Checkpoint>) -> Result<Arc<Source>> {
        self.checked(Source { shards: Some(self.model.open_shards(&checkpoint)?), checkpoint })
    }

    fn checked(&self, source: Source) -> Result<Arc<Source>> {
        self.with_store(&source, |store| self.model.twin(store)).map(|_| source.into())
    }
}

/// One replica.
pub struct Worker {
    ranks: Option<Ranks>,
    load_plan: Arc<LoadPlan>,
    backends: Backends,
    source: Arc<Source>,
    layout: CacheLayout,
    has_cache: bool,
    /// Whether the weights may come back as their files now are.
    discarded: bool,
    staged: Option<Arc<Source>>,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    replica: usize,
    #[cfg(feature = "cuda")]
    trainer: Option<crate::trainer::Trainer>,
}

impl Worker {
    /// `on_read` is called when the weights have been read, before the warm-up.
    pub fn load(
        load_plan: Arc<LoadPlan>,
        replica: usize,
        backends: Backends,
        on_read: impl FnOnce(),
    ) -> Result<Self> {
        let source = lock(&load_plan.latest).clone();
        let mut ranks = load_plan.load(&backends, &source, true)?;
        on_read();
        load_plan.make_ready(&mut ranks)?;
        Ok(Self {
            layout: ranks.cache_layout().clone(),
            ranks: Some(ranks),
            load_plan,
            backends,
            source,
            has_cache: true,
            discarded: false,
            staged: None,
            replica,
            #[cfg(feature = "cuda")]
            trainer: None,
        })
    }

    fn ranks(&mut self) -> Result<&mut Ranks> {
        self.ranks.as_mut().context("the model is not loaded")
    }

    fn serve_from(&mut self, source: Arc<Source>) {
        *lock(&self.load_plan.latest) = source.clone();
        self.source = source;
    }

    fn overwritten(&self) -> bool {
        self.source.shards.as_ref().is_some_and(|shards| shards.overwritten().is_some())
    }

    fn unload(&mut self) -> Result<()> {
        self.ranks = None;
        self.backends.settle()
    }

    fn reload(&self, source: &Source) -> Result<Ranks> {
        let mut ranks = self.load_plan.load(&self.backends, source, self.has_cache)?;
        if self.has_cache {
            self.load_plan.make_ready(&mut ranks)?;
        }
        Ok(ranks)
    }

    fn release(&mut self, discard: bool) -> Result<()> {
        ensure!(
            discard || !self.overwritten(),
            "the weights' files have been overwritten, so these weights could not come back. Use level 2"
        );
        (self.has_cache, self.discarded) = (false, discard);
        self.unload()
    }

    fn restore_weights(&mut self) -> Result<()> {
        if self.discarded && self.overwritten() {
            self.serve_from(self.load_plan.open(self.source.checkpoint.clone())?);
        }
        self.ranks = Some(self.reload(&self.source)?);
        Ok(())
    }

    fn restore_cache(&mut self) -> Result<()> {
        let plan = self.load_plan.clone();
        self.ranks()?
            .prepare(|runner| runner.resize_cache(&plan.model.cache_shape(plan.cache), plan.blocks))?;
        plan.make_ready(self.ranks()?)?;
        self.has_cache = true;
        Ok(())
    }

    fn transfer(&mut self, step: Transfer) -> Result<()> {
        match (step, &self.backends) {
            (Transfer::Begin, _) => lock(&self.load_plan.received).clear(),
            (_, Backends::Cpu(_)) => {
                bail!("weights come over NCCL only to GPUs. Name a folder in update_info.weights_path")
            }
            #[cfg(feature = "cuda")]
            (Transfer::Join(group), Backends::Gpu(planned)) => {
                self.trainer = None;
                self.trainer = Some(crate::trainer::Trainer::join(
                    &planned.gpus,
                    self.replica,
                    &group,
                    self.load_plan.patience,
                )?);
            }
            #[cfg(feature = "cuda")]
            (Transfer::Receive(broadcasts), _) => {
                let trainer = self
                    .trainer
                    .as_ref()
                    .context("call /init_weight_transfer_engine first, and again after scaling")?;
                let file = trainer.receive(&broadcasts, self.replica == 0)?;
                lock(&self.load_plan.received).extend(file);
            }
        }
        Ok(())
    }

    fn stage(&mut self, weights: NewWeights) -> Result<()> {
        self.staged = None;
        let (plan, checkpoint) = (&self.load_plan, self.source.checkpoint.clone());
        self.staged = Some(match weights {
            NewWeights::Folder(None) => plan.open(checkpoint)?,
            NewWeights::Folder(Some(folder)) if folder.is_dir() => {
                plan.open(Checkpoint::open(&folder.to_string_lossy(), "", &HubOptions::default())?.into())?
            }
            NewWeights::Folder(Some(folder)) => bail!("{folder:?} is not a folder on the server"),
            NewWeights::Received => {
                let shards = plan.model.overlay_shards(&lock(&plan.received), self.source.shards.as_ref())?;
                plan.checked(Source { checkpoint, shards: Some(shards) })?
            }
        });
        Ok(())
    }

    /// A device seldom has room for two models, so the old one goes first, and comes back if the new one fails.
    fn commit(&mut self) -> Result<(), CommandError> {
        let broken = |error: anyhow::Error| CommandError::Broken(format!("{error:#}").into());
        let staged = self.staged.take().context("no weights have been named").map_err(refused)?;
        if self.ranks.is_some() {
            self.unload().map_err(broken)?;
            match self.reload(&staged) {
                Ok(ranks) => self.ranks = Some(ranks),
                Err(error) => {
                    let old = self
                        .reload(&self.source)
                        .with_context(|| format!("{error:#}, and the old weights fail too"));
                    self.ranks = Some(old.map_err(broken)?);
                    return Err(refused(error.context("the old weights still serve")));
                }
            }
        }
        self.serve_from(staged);
        Ok(())
    }
}

fn refused(error: anyhow::Error) -> CommandError {
    CommandError::Refused(format!("{error:#}"))
}

impl Executor for Worker {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn model_traits(&self) -> ModelTraits {
        ModelTraits { host_blocks: self.load_plan.host_blocks, ..model_traits(&self.load_plan.model) }
    }

    fn knows(&self, image: &MediaItem) -> bool {
        self.ranks.as_ref().is_some_and(|ranks| ranks.knows(image))
    }

    fn encode(&mut self, image: &MediaItem, step_tokens: usize) -> Result<(), Fault> {
        self.ranks()?.encode(image, step_tokens)
    }

    fn heartbeat(&self) -> Heartbeat {
        self.backends.heartbeat()
    }

    fn drop_images(&mut self) {
        self.ranks.iter_mut().for_each(Ranks::drop_images);
    }

    fn change(&mut self, change: WorkerCommand) -> Result<(), CommandError> {
        match change {
            WorkerCommand::Release { discard } => self.release(discard),
            WorkerCommand::RestoreWeights => self.restore_weights(),
            WorkerCommand::RestoreCache => self.restore_cache(),
            WorkerCommand::Transfer(step) => self.transfer(step),
            WorkerCommand::Stage(weights) => self.stage(weights),
            WorkerCommand::Commit => return self.commit(),
        }
        .map_err(refused)
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<(), Fault> {
        self.ranks()?.copy_blocks(copies)
    }

    fn await_copies(&mut self, ticket: u64) -> Result<(), Fault> {
        self.ranks()?.await_copies(ticket)
    }

    fn unfinished_copy(&mut self) -> Result<Option<u64>, Fault> {
        self.ranks()?.unfinished_copy()
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.ranks()?.forward(spans)
    }

    fn forward_and_sample(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.ranks()?.forward_and_sample(spans, requests)
    }

    fn start_next_round(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.ranks()?.start_next_round(spans, requests)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.ranks()?.drafts()
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.ranks()?.sample(requests)
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        self.ranks()?.collect()
    }
}
