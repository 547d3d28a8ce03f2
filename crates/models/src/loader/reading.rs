//! The second pass over a constructor, which finds its weights in a checkpoint and reads them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use indicatif::{ProgressBar, ProgressStyle};
use sconce_ops::{Backend, LinearWeight, Precision, Quantized, RowSource, Shard};

use super::spec::{HEAD, LinearSpec, MTP, Role};
use super::{Manifest, WeightSource};
use crate::checkpoint::{Shards, TensorStore};
use crate::quantization::{Fp4Copy, Online};

enum Source<'a> {
    Dense(Box<dyn RowSource + 'a>),
    Quantized(Box<dyn Quantized + 'a>),
}

impl Source<'_> {
    fn shard(&self) -> Shard<'_> {
        match self {
            Self::Dense(source) => Shard::Dense(source.as_ref()),
            Self::Quantized(source) => Shard::Quantized(source.as_ref()),
        }
    }
}

struct Zeros(Precision, (usize, usize));

impl RowSource for Zeros {
    fn precision(&self) -> Precision {
        self.0
    }

    fn shape(&self) -> (usize, usize) {
        self.1
    }

    fn read(&self, _rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        bytes.fill(0);
        Ok(())
    }
}

impl Manifest {
    /// Checks every tensor's name and shape, and takes each layer's format from what is there.
    pub fn inspect(&mut self, store: &dyn TensorStore) -> Result<()> {
        let formats =
            |spec| Ok(self.find(store, spec)?.iter().map(|source| source.shard().format()).collect());
        self.formats = self.declared.linears.iter().map(formats).collect::<Result<_>>()?;
        self.declared.vectors.iter().try_for_each(|(name, shape)| store.tensor(name, shape).map(drop))?;
        // Scales count as known, but only an FP8 cache minds what they hold.
        self.declared.scales.iter().flatten().for_each(|name| drop(store.scale(name)));
        Ok(())
    }

    /// The first scale of the main model's cache that the checkpoint lacks. A drafter's change no output, and releases
    /// have none.
    pub fn missing_cache_scale(&self, shards: &Shards) -> Option<String> {
        let is_missing = |names: &&Vec<String>| names.iter().all(|name| shards.find(name).is_none());
        let scales = self.declared.scales.iter().filter(|names| !names[0].starts_with(MTP));
        scales.filter(is_missing).map(|names| names[0].clone()).next()
    }

    /// Each module of a weight, checked but not read.
    fn find<'a>(&self, store: &'a dyn TensorStore, spec: &LinearSpec) -> Result<Vec<Source<'a>>> {
        let source = |module: &str, rows: usize| {
            if self.may_be_quantized(spec).is_some()
                && let Some(source) =
                    store.quantized(module, (rows, spec.columns()), self.setting(spec, module))?
            {
                return Ok(Source::Quantized(source));
            }
            // Of two tied tensors, a checkpoint may have kept either.
            let is_stored = |module: &str| {
                store.shards().is_some_and(|shards| shards.find(&format!("{module}.weight")).is_some())
            };
            let swapped = spec.role == Role::TiedEmbedding && !is_stored(module) && is_stored(HEAD);
            let module = if swapped { HEAD } else { module };
            let source = match store
                .matrix(&format!("{module}.weight"), &[&[rows], &spec.stored_columns[..]].concat())
            {
                Err(error) if spec.role.is_vision() => {
                    bail!("{error:#}. --language-model-only does without the vision tower")
                }
                source => source?,
            };
            Ok(if self.goes_online(spec, rows) {
                Source::Quantized(Box::new(Online::new(source)))
            } else {
                Source::Dense(source)
            })
        };
        spec.modules.iter().map(|(module, rows)| source(module, *rows)).collect()
    }
}

pub struct Reader<'a> {
    manifest: &'a Manifest,
    store: &'a dyn TensorStore,
    /// The language model's, and the vision tower's.
    backends: [&'a dyn Backend; 2],
    cache: Precision,
    /// How many linear weights have been read. They come in the manifest's order.
    linears: AtomicUsize,
    bar: ProgressBar,
}

fn elements(spec: &LinearSpec) -> u64 {
    (spec.rows() * spec.columns()) as u64
}

impl<'a> Reader<'a> {
    /// The manifest has inspected the store.
    pub fn new(
        manifest: &'a Manifest,
        store: &'a dyn TensorStore,
        backends: [&'a dyn Backend; 2],
        cache: Precision,
    ) -> Result<Self> {
        let bar = ProgressBar::new(manifest.declared.linears.iter().map(elements).sum());
        bar.set_style(ProgressStyle::with_template("Loading weights {wide_bar} {percent}% {eta}")?);
        Ok(Self { manifest, store, backends, cache, linears: AtomicUsize::new(0), bar })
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

    /// As in the first pass.
    fn contains_tensor(&self, _name: &str) -> bool {
        true
    }
}

impl WeightSource for Reader<'_> {
    fn linear(&self, spec: LinearSpec) -> Result<Arc<dyn LinearWeight>> {
        let index = self.linears.fetch_add(1, Ordering::Relaxed);
        let offloaded =
            *self.manifest.offloaded_rows.get(index).context("a weight is not in the manifest")?;
        let mut sources = self.manifest.find(self.store, &spec)?;
        if spec.padding > 0 {
            // In its neighbour's type, so that the two are packed as one.
            let precision = match sources.last() {
                Some(Source::Dense(source)) => source.precision(),
                _ => Precision::Bf16,
            };
            sources.push(Source::Dense(Box::new(Zeros(precision, (spec.padding, spec.columns())))));
        }
        let weight = self.backends[usize::from(spec.role == Role::Tower)]
            .linear_weight(&sources.iter().map(Source::shard).collect::<Vec<_>>(), offloaded)
            .with_context(|| format!("cannot load {}", spec.modules[0].0))?;
        self.bar.inc(elements(&spec));
        Ok(weight.into())
    }

    fn draft_head(&self) -> Result<Option<Arc<dyn LinearWeight>>> {
        let Some((head, _)) = self.manifest.draft_copy() else { return Ok(None) };
        let copy: Box<dyn Quantized> = match self.manifest.find(self.store, head)?.remove(0) {
            Source::Dense(head) => Box::new(Online::new(head)),
            Source::Quantized(head) => Box::new(Fp4Copy::new(head)?),
        };
        let weight = self.backends[0].linear_weight(&[Shard::Quantized(copy.as_ref())], 0);
        Ok(Some(weight.context("cannot copy the head for drafts")?.into()))
    }

    fn scale(&self, names: Vec<String>) -> Result<f32> {
        let mut names = names.iter().filter(|_| self.cache == Precision::Fp8);
        let found = names.find_map(|name| self.store.scale(name).transpose()).transpose();
        Ok(found
            .context("cannot scale an FP8 cache (--kv-cache-dtype bfloat16 needs no scales)")?
            .unwrap_or(1.0))
    }

    fn to_device(&self, host: Tensor) -> Result<Tensor> {
        Ok(host.contiguous()?.to_device(self.backends[0].device())?)
    }
}
