//! The model that serves, with what it takes to unload it and to load it again or from other weights.
//!
//! Weights that leave the device are not copied: their files stay open, and the page cache is the host's copy.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sconce_engine::{
    CacheLayout, CommandError, Executor, Fault, Heartbeat, MediaItem, ModelTraits, Outcome, SampleRequest,
    Span, WorkerCommand,
};
use sconce_models::{Checkpoint, HubOptions, Model, Shards, TensorStore};
use sconce_ops::{DummyWeights, Precision};

use crate::device::Backends;
use crate::runner::{Runner, model_traits};

pub struct Source {
    pub checkpoint: Arc<Checkpoint>,
    /// Without them, the weights are random.
    pub shards: Option<Shards>,
}

pub struct LoadPlan {
    pub model: Model,
    pub backends: Backends,
    pub cache: Precision,
    pub blocks: usize,
}

impl LoadPlan {
    fn with_store<T>(&self, source: &Source, work: impl FnOnce(&dyn TensorStore) -> Result<T>) -> Result<T> {
        match &source.shards {
            Some(shards) => work(shards),
            None => work(&DummyWeights::new(self.model.precision())),
        }
    }

    /// Not warmed up.
    fn load(&self, source: &Source, with_cache: bool) -> Result<Runner> {
        if let Some(file) = source.shards.as_ref().and_then(Shards::overwritten) {
            bail!("{} has been overwritten since it was checked. Reload the weights", file.display());
        }
        let blocks = if with_cache { self.blocks } else { 1 };
        self.with_store(source, |store| {
            Runner::load(self.model.twin(store)?, store, self.backends.make()?, self.cache, blocks)
        })
    }

    fn open(&self, checkpoint: Arc<Checkpoint>) -> Result<Source> {
        let source = Source { shards: Some(self.model.open_shards(&checkpoint)?), checkpoint };
        self.with_store(&source, |store| self.model.twin(store)).map(|_| source)
    }
}

pub struct Worker {
    load_plan: LoadPlan,
    source: Source,
    layout: CacheLayout,
    runner: Option<Runner>,
    has_cache: bool,
    /// Whether the weights may come back as their files now are.
    discarded: bool,
    staged: Option<Source>,
}

impl Worker {
    /// `on_read` is called when the weights have been read, before the warm-up.
    pub fn load(load_plan: LoadPlan, source: Source, on_read: impl FnOnce()) -> Result<Self> {
        let mut runner = load_plan.load(&source, true)?;
        on_read();
        runner.warm_up()?;
        let (layout, runner) = (runner.cache_layout().clone(), Some(runner));
        Ok(Self { load_plan, source, layout, runner, has_cache: true, discarded: false, staged: None })
    }

    fn runner(&mut self) -> Result<&mut Runner> {
        self.runner.as_mut().context("the model is not loaded")
    }

    fn overwritten(&self) -> bool {
        self.source.shards.as_ref().is_some_and(|shards| shards.overwritten().is_some())
    }

    fn unload(&mut self) -> Result<()> {
        self.runner = None;
        self.load_plan.backends.settle()
    }

    fn reload(&self, source: &Source) -> Result<Runner> {
        let mut runner = self.load_plan.load(source, self.has_cache)?;
        if self.has_cache {
            runner.warm_up()?;
        }
        Ok(runner)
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
            self.source = self.load_plan.open(self.source.checkpoint.clone())?;
        }
        self.runner = Some(self.reload(&self.source)?);
        Ok(())
    }

    fn restore_cache(&mut self) -> Result<()> {
        let (shape, blocks) = (self.load_plan.model.cache_shape(self.load_plan.cache), self.load_plan.blocks);
        self.runner()?.resize_cache(&shape, blocks)?;
        self.runner()?.warm_up()?;
        self.has_cache = true;
        Ok(())
    }

    fn stage(&mut self, folder: Option<PathBuf>) -> Result<()> {
        self.staged = None;
        let checkpoint = match folder {
            None => self.source.checkpoint.clone(),
            Some(folder) if folder.is_dir() => {
                Checkpoint::open(&folder.to_string_lossy(), "", &HubOptions::default())?.into()
            }
            Some(folder) => bail!("{folder:?} is not a folder on the server"),
        };
        self.staged = Some(self.load_plan.open(checkpoint)?);
        Ok(())
    }

    /// A device seldom has room for two models, so the old one goes first, and comes back if the new one fails.
    fn commit(&mut self) -> Result<(), CommandError> {
        let broken = |error: anyhow::Error| CommandError::Broken(format!("{error:#}").into());
        let staged = self.staged.take().context("no weights have been named").map_err(refused)?;
        if self.runner.is_some() {
            self.unload().map_err(broken)?;
            match self.reload(&staged) {
                Ok(runner) => self.runner = Some(runner),
                Err(error) => {
                    let old = self
                        .reload(&self.source)
                        .with_context(|| format!("{error:#}, and the old weights fail too"));
                    self.runner = Some(old.map_err(broken)?);
                    return Err(refused(error.context("the old weights still serve")));
                }
            }
        }
        self.source = staged;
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
        model_traits(&self.load_plan.model)
    }

    fn knows(&self, image: &MediaItem) -> bool {
        self.runner.as_ref().is_some_and(|runner| runner.knows(image))
    }

    fn encode(&mut self, image: &MediaItem, step_tokens: usize) -> Result<(), Fault> {
        self.runner()?.encode(image, step_tokens)
    }

    fn heartbeat(&self) -> Heartbeat {
        self.load_plan.backends.heartbeat()
    }

    fn drop_images(&mut self) {
        self.runner.iter_mut().for_each(Runner::drop_images);
    }

    fn change(&mut self, change: WorkerCommand) -> Result<(), CommandError> {
        match change {
            WorkerCommand::Release { discard } => self.release(discard),
            WorkerCommand::RestoreWeights => self.restore_weights(),
            WorkerCommand::RestoreCache => self.restore_cache(),
            WorkerCommand::Stage(folder) => self.stage(folder),
            WorkerCommand::Commit => return self.commit(),
        }
        .map_err(refused)
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.runner()?.forward(spans)
    }

    fn forward_and_sample(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.runner()?.forward_and_sample(spans, requests)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.runner()?.drafts()
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.runner()?.sample(requests)
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        self.runner()?.collect()
    }
}
