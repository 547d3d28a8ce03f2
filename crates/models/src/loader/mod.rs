//! Where a family's constructor gets its weights and its place in the cache.
//!
//! A constructor runs twice. The first time, [`recording`] only notes names and shapes. So a model's size is known before
//! a download, and every tensor is checked before the first is read. The second time, [`reading`] loads them.

mod finding;
mod manifest;
mod reading;
mod recording;
mod spec;
mod split;

use std::cell::{Ref, RefCell};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use sconce_ops::{DeltaShape, KvGroup, KvLayer, LinearWeight, Lora, LoraShape, Mask, Moe};

pub use self::manifest::{Manifest, WeightTraffic};
pub use self::reading::Reader;
pub use self::recording::Recorder;
pub use self::spec::{DRAFTER, HEAD, LinearSpec, MoeSpec, Role, Stack, is_of_tower};
pub use self::split::{Indivisible, Parallelism, Part, Split};
use crate::adapters::LoraRoom;
use crate::cache_plan::{CachePlan, CacheSpecs};

/// What a `VarBuilder` cannot give, because it is not one plain tensor.
pub trait WeightSource {
    fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>>;
    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>>;
    fn moe(&self, spec: MoeSpec) -> Result<Arc<dyn Moe>>;
    fn draft_head(&self) -> Result<Option<Arc<dyn LinearWeight>>>;
    fn scale(&self, names: Vec<String>) -> Result<f32>;
    fn token_ids(&self, name: String, len: usize, vocabulary: usize) -> Result<Tensor>;
    fn pass_over(&self, _module: String) {}
    fn to_device(&self, host: Tensor) -> Result<Tensor>;
}

/// What takes the final hidden states.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Head {
    #[default]
    Language,
    /// The hidden states themselves are the result.
    None,
    SequenceClassifier,
    TokenClassifier,
}

/// What the user has asked for that changes how a model is built.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    pub drafter: bool,
    pub vision: bool,
    pub max_model_len: Option<usize>,
    pub head: Head,
    /// Whether a decoder attends both ways.
    pub bidirectional: bool,
    pub lora: Option<LoraRoom>,
    pub parallelism: Parallelism,
    pub rank: usize,
    /// Whether weights may have their columns sorted by group (GPTQ's activation order), and so cannot be split by them.
    pub reorders_inputs: bool,
}

pub struct Loader<'a> {
    source: &'a dyn WeightSource,
    /// Made from the first pass, for the second.
    plan: Option<&'a CachePlan>,
    pub wanted: Wanted,
    specs: CacheSpecs,
    loras: RefCell<Vec<(LinearSpec, Arc<dyn Lora>)>>,
}

impl<'a> Loader<'a> {
    pub fn new(source: &'a dyn WeightSource, plan: Option<&'a CachePlan>, wanted: Wanted) -> Self {
        Self { source, plan, wanted, specs: CacheSpecs::default(), loras: RefCell::default() }
    }

    pub fn into_cache_specs(self) -> CacheSpecs {
        self.specs
    }

    /// A weight in whatever format the checkpoint has it, packed for the device.
    pub fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>> {
        self.source.linear(spec)
    }

    /// Slots for adapters beside a weight, if it takes any. A drafter's weights take none, since they change no output.
    pub fn lora(&self, spec: &LinearSpec) -> Result<Option<Arc<dyn Lora>>> {
        let takes = spec.role == Role::Projection && !spec.is_of_drafter();
        let Some(room) = self.wanted.lora.filter(|_| takes) else { return Ok(None) };
        let lora = self.source.lora(&spec.lora_shape(room))?;
        self.loras.borrow_mut().push((spec.clone(), lora.clone()));
        Ok(Some(lora))
    }

    /// The adapter slots made so far, each with its weight.
    pub fn loras(&self) -> Ref<'_, Vec<(LinearSpec, Arc<dyn Lora>)>> {
        self.loras.borrow()
    }

    /// The packed weights of a router and its experts.
    pub fn moe(&self, spec: MoeSpec) -> Result<Arc<dyn Moe>> {
        self.source.moe(spec)
    }

    /// A quantized copy of `lm_head` for drafts, if the memory plan has one.
    pub fn draft_head(&self) -> Result<Option<Arc<dyn LinearWeight>>> {
        self.source.draft_head()
    }

    /// A scale of an FP8 cache. It is 1 unless the checkpoint has it under one of these names.
    pub fn scale(&self, names: Vec<String>) -> Result<f32> {
        self.source.scale(names)
    }

    /// The U32 token id of each row of a drafter's smaller head. The tensor `name` has each id's offset from its row.
    pub fn token_ids(&self, name: String, len: usize, vocabulary: usize) -> Result<Tensor> {
        self.source.token_ids(name, len, vocabulary)
    }

    /// This rank's pieces of a tensor from the `VarBuilder`, whose first dimension has these parts.
    pub fn own(&self, parts: &[Part], whole: Tensor) -> Result<Tensor> {
        Ok(Part::take(parts, self.wanted.rank, &whole, 0)?)
    }

    /// Lets a checkpoint have a module that nothing reads.
    pub fn pass_over(&self, module: String) {
        self.source.pass_over(module);
    }

    /// A tensor from the `VarBuilder`, flattened and on the device.
    pub fn vector(&self, host: Tensor) -> Result<Tensor> {
        self.source.to_device(host.flatten_all()?)
    }

    /// The largest magnitude in a vector on the host. It is 0 in the first pass, where a config can claim any size.
    pub fn max_abs(&self, host: &Tensor) -> Result<f32> {
        Ok(if self.plan.is_some() { host.abs()?.max_all()?.to_scalar()? } else { 0.0 })
    }

    /// Gives an attention layer its place in the cache.
    pub fn kv_layer(&mut self, mut group: KvGroup) -> Result<KvLayer> {
        if self.wanted.bidirectional {
            ensure!(group.window.is_none(), "config.json: is_causal cannot be false with a sliding window");
            group.mask = Mask::Bidirectional;
        }
        let index = self.specs.attention.len();
        self.specs.attention.push(group);
        match self.plan {
            Some(plan) => plan.layers.get(index).copied().context("a layer is not in the cache's plan"),
            None => Ok(KvLayer::new(index, 0)),
        }
    }

    /// Gives a recurrent layer its place in a sequence's state.
    pub fn state_layer(&mut self, shape: DeltaShape) -> Result<usize> {
        ensure!(!self.wanted.bidirectional, "config.json: is_causal cannot be false with linear attention");
        self.specs.add_recurrent(shape)
    }

    /// Makes each sequence's state keep a row of this width, for [`sconce_ops::KvCache::shift`].
    pub fn carry_row(&mut self, width: usize) {
        self.specs.carried = width;
    }
}
