//! Where a family's constructor gets its weights and its place in the cache.
//!
//! A constructor runs twice. The first time, [`recording`] only notes names and shapes. So a model's size is known before
//! a download, and every tensor is checked before the first is read. The second time, [`reading`] loads them.

mod finding;
mod manifest;
mod reading;
mod recording;
mod spec;

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_core::Tensor;
use sconce_ops::{DeltaShape, KvGroup, KvLayer, LinearWeight, Moe};

pub use self::manifest::{Manifest, WeightTraffic};
pub use self::reading::Reader;
pub use self::recording::Recorder;
pub use self::spec::{HEAD, LinearSpec, MTP, MoeSpec, Role, Stack, is_of_tower};
use crate::cache_plan::{CachePlan, CacheSpecs};

/// What a `VarBuilder` cannot give, because it is not one plain tensor.
pub trait WeightSource {
    fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>>;
    fn moe(&self, spec: MoeSpec) -> Result<Arc<dyn Moe>>;
    fn draft_head(&self) -> Result<Option<Arc<dyn LinearWeight>>>;
    fn scale(&self, names: Vec<String>) -> Result<f32>;
    fn pass_over(&self, _module: String) {}
    fn to_device(&self, host: Tensor) -> Result<Tensor>;
}

/// What the user has asked for that changes how a model is built.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    pub drafter: bool,
    pub vision: bool,
    pub max_model_len: Option<usize>,
}

pub struct Loader<'a> {
    source: &'a dyn WeightSource,
    /// Made from the first pass, for the second.
    plan: Option<&'a CachePlan>,
    pub wanted: Wanted,
    specs: CacheSpecs,
}

impl<'a> Loader<'a> {
    pub fn new(source: &'a dyn WeightSource, plan: Option<&'a CachePlan>, wanted: Wanted) -> Self {
        Self { source, plan, wanted, specs: CacheSpecs::default() }
    }

    pub fn into_cache_specs(self) -> CacheSpecs {
        self.specs
    }

    /// A weight in whatever format the checkpoint has it, packed for the device.
    pub fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>> {
        self.source.linear(spec)
    }

    /// The same of a router and its experts.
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

    /// Lets a checkpoint have a module that nothing reads.
    pub fn pass_over(&self, module: String) {
        self.source.pass_over(module);
    }

    /// A tensor from the `VarBuilder`, flattened and on the device.
    pub fn vector(&self, host: Tensor) -> Result<Tensor> {
        self.source.to_device(host.flatten_all()?)
    }

    /// Of a vector on the host. A blank is not read, since a config can claim any size.
    pub fn max_abs(&self, host: &Tensor) -> Result<f32> {
        Ok(if self.plan.is_some() { host.abs()?.max_all()?.to_scalar()? } else { 0.0 })
    }

    /// Gives an attention layer its place in the cache.
    pub fn kv_layer(&mut self, group: KvGroup) -> Result<KvLayer> {
        let index = self.specs.attention.len();
        self.specs.attention.push(group);
        match self.plan {
            Some(plan) => plan.layers.get(index).copied().context("a layer is not in the cache's plan"),
            None => Ok(KvLayer::new(index, 0)),
        }
    }

    /// Gives a recurrent layer its place in a sequence's state.
    pub fn state_layer(&mut self, shape: DeltaShape) -> Result<usize> {
        self.specs.add_recurrent(shape)
    }

    /// Makes each sequence's state keep a row of this width, for [`sconce_ops::KvCache::shift`].
    pub fn carry_row(&mut self, width: usize) {
        self.specs.carried = width;
    }
}
