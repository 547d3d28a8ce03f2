//! The second pass over a constructor, which reads its weights from a checkpoint.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use indicatif::{ProgressBar, ProgressStyle};
use sconce_ops::{
    Backend, ExpertShards, LinearWeight, Lora, LoraShape, Moe, MoeShards, Precision, Quantized, Shard, Zeros,
};

use super::finding::Source;
use super::spec::{LinearSpec, MoeSpec, Role};
use super::{Manifest, WeightSource};
use crate::checkpoint::TensorStore;
use crate::quantization::{Fp4Copy, Online};

pub struct Reader<'a> {
    manifest: &'a Manifest,
    store: &'a dyn TensorStore,
    /// The language model's back end, and the vision tower's.
    backends: [&'a dyn Backend; 2],
    cache: Precision,
    /// How many linear weights have been read. They come in the manifest's order.
    linears: AtomicUsize,
    bar: ProgressBar,
}

fn elements(spec: &LinearSpec) -> u64 {
    (spec.rows() * spec.columns()) as u64
}

fn shards<'a>(sources: &'a [Source]) -> Vec<Shard<'a>> {
    sources.iter().map(Source::shard).collect()
}

/// Appends rows of zeros, up to the rows that `spec` has on this rank.
fn padded<'a>(mut sources: Vec<Source<'a>>, spec: &LinearSpec) -> Vec<Source<'a>> {
    let lacking = spec.rows() - sources.iter().map(|source| source.shard().shape().0).sum::<usize>();
    // The zeros take their neighbour's type, so that the two are packed as one.
    let precision = match sources.last() {
        Some(Source::Dense(source)) => source.precision(),
        _ => Precision::Bf16,
    };
    sources
        .extend((lacking > 0).then(|| Source::Dense(Box::new(Zeros(precision, (lacking, spec.columns()))))));
    sources
}

impl<'a> Reader<'a> {
    /// The manifest must have inspected the store.
    pub fn new(
        manifest: &'a Manifest,
        store: &'a dyn TensorStore,
        backends: [&'a dyn Backend; 2],
        cache: Precision,
    ) -> Result<Self> {
        let total = manifest.declared.linears.iter().map(elements).sum();
        let bar = if manifest.rank == 0 { ProgressBar::new(total) } else { ProgressBar::hidden() };
        bar.set_style(ProgressStyle::with_template("Loading weights {wide_bar} {percent}% {eta}")?);
        Ok(Self { manifest, store, backends, cache, linears: AtomicUsize::new(0), bar })
    }

    /// Returns the next weight's sources, if this rank has any, and how many of its rows are offloaded.
    fn next(&self, spec: &LinearSpec) -> Result<(Vec<Source<'a>>, usize)> {
        let index = self.linears.fetch_add(1, Ordering::Relaxed);
        let offloaded =
            *self.manifest.offloaded_rows.get(index).context("a weight is not in the manifest")?;
        let sources = match spec.is_on(self.manifest.rank) {
            true => padded(self.manifest.find(self.store, spec)?, spec),
            false => Vec::new(),
        };
        Ok((sources, offloaded))
    }

    pub fn var_builder(&self) -> VarBuilder<'_> {
        VarBuilder::from_backend(Box::new(self), DType::F32, Device::Cpu)
    }
}

impl SimpleBackend for &Reader<'_> {
    fn get(&self, shape: Shape, name: &str, _: Init, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        let read = || {
            let source = self.store.tensor(name, shape.dims())?;
            anyhow::Ok(source.upcast(0..source.shape().0)?.reshape(&shape)?)
        };
        read().map_err(|error| candle_core::Error::msg(format!("cannot load {name}: {error:#}")))
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        candle_core::bail!("the shape of {name} has to follow from config.json")
    }

    /// Both passes have to build the same model, and the first has no checkpoint to ask.
    fn contains_tensor(&self, _name: &str) -> bool {
        true
    }
}

impl WeightSource for Reader<'_> {
    fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>> {
        let (sources, offloaded) = self.next(&spec)?;
        let weight = self.backends[usize::from(spec.role == Role::Tower)]
            .linear_weight(&shards(&sources), offloaded)
            .with_context(|| format!("cannot load {}", spec.modules[0].0))?;
        self.bar.inc(elements(&spec));
        Ok(weight.into())
    }

    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>> {
        self.backends[0].lora(shape).context("cannot make room for adapters")
    }

    fn moe(&self, MoeSpec { routing, router, experts, vectors }: MoeSpec) -> Result<Arc<dyn Moe>> {
        let (router_sources, _) = self.next(&router)?;
        let sources =
            experts.as_flattened().iter().map(|spec| self.next(spec)).collect::<Result<Vec<_>>>()?;
        let stored = sources.as_chunks().0.iter().map(|[gate_up, down]| {
            let offloaded = [gate_up.1 > 0, down.1 > 0];
            (!down.0.is_empty()).then(|| ExpertShards {
                gate_up: shards(&gate_up.0),
                down: shards(&down.0),
                offloaded,
            })
        });
        let moe = self.backends[0]
            .moe(&MoeShards { routing, router: shards(&router_sources), experts: stored.collect(), vectors })
            .with_context(|| format!("cannot load the experts of {}", router.modules[0].0))?;
        self.bar.inc(experts.as_flattened().iter().chain([&router]).map(elements).sum());
        Ok(moe)
    }

    fn draft_head(&self) -> Result<Option<Arc<dyn LinearWeight>>> {
        let Some((head, _)) = self.manifest.draft_copy() else { return Ok(None) };
        let copy: Box<dyn Quantized> = match self.manifest.find(self.store, head)?.remove(0) {
            Source::Dense(head) => Box::new(Online::new(head)),
            Source::Quantized(head) => Box::new(Fp4Copy::new(head)?),
        };
        let weight = self.backends[0].linear_weight(&shards(&padded(vec![Source::Quantized(copy)], head)), 0);
        Ok(Some(weight.context("cannot copy the head for drafts")?.into()))
    }

    fn scale(&self, names: Vec<String>) -> Result<f32> {
        let mut names = names.iter().filter(|_| self.cache == Precision::Fp8);
        let found = names.find_map(|name| self.store.scale(name).transpose()).transpose();
        Ok(found
            .context("cannot scale an FP8 cache (--kv-cache-dtype bfloat16 needs no scales)")?
            .unwrap_or(1.0))
    }

    fn token_ids(&self, name: String, len: usize, vocabulary: usize) -> Result<Tensor> {
        let offsets = match self.store.shards() {
            Some(shards) => shards.entry(&name)?.read_all::<i64>()?,
            None => vec![0; len],
        };
        let ids = Vec::from_iter((0..).zip(offsets).map(|(row, offset)| offset.saturating_add(row)));
        ensure!(
            ids.iter().all(|id| (0..vocabulary as i64).contains(id)),
            "the drafter's d2t has tokens that are not among the model's {vocabulary}"
        );
        self.to_device(Tensor::from_iter(ids.into_iter().map(|id| id as u32), &Device::Cpu)?)
    }

    fn to_device(&self, host: Tensor) -> Result<Tensor> {
        Ok(host.contiguous()?.to_device(self.backends[0].device())?)
    }
}
