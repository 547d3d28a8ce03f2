//! Finds a manifest's weights in a checkpoint, checks them all, and only then reads them.

use anyhow::{Context, Result, bail};
use candle_core::Tensor;
use indicatif::{ProgressBar, ProgressStyle};
use sconce_ops::{Backend, Precision, Quantized, RowSource, Shard};

use super::Manifest;
use crate::quantization::{Fp4Copy, Online};
use crate::weights::{HEAD, MTP, MergedLinear, Role, Scale};
use crate::{Shards, TensorStore};

enum Source<'a> {
    Dense(Box<dyn RowSource + 'a>),
    Quantized(Box<dyn Quantized + 'a>),
}

impl Source<'_> {
    fn part(&self) -> Shard<'_> {
        match self {
            Self::Dense(source) => Shard::Dense(source.as_ref()),
            Self::Quantized(source) => Shard::Quantized(source.as_ref()),
        }
    }
}

/// All tensors of a model, found and checked but not read.
struct Found<'a> {
    stacks: Vec<Vec<Source<'a>>>,
    vectors: Vec<Vec<Box<dyn RowSource + 'a>>>,
}

impl Manifest {
    /// Checks every tensor's name and shape, and takes each layer's format from what is there.
    pub fn inspect(&mut self, store: &dyn TensorStore) -> Result<()> {
        let formats = |sources: &Vec<Source>| sources.iter().map(|source| source.part().format()).collect();
        self.formats = self.find(store)?.stacks.iter().map(formats).collect();
        // They count as known, but only an FP8 cache minds what they hold.
        self.declared.scales.iter().flat_map(|scale| &scale.names).for_each(|name| drop(store.scale(name)));
        Ok(())
    }

    /// The first scale of the main model's cache that the checkpoint lacks. Those of the head for drafts change no
    /// output, and releases have none.
    pub fn missing_cache_scale(&self, shards: &Shards) -> Option<String> {
        let is_missing = |scale: &&Scale| scale.names.iter().all(|name| shards.find(name).is_none());
        let scales = self.declared.scales.iter().filter(|scale| !scale.names[0].starts_with(MTP));
        scales.filter(is_missing).map(|scale| scale.names[0].clone()).next()
    }

    fn find<'a>(&self, store: &'a dyn TensorStore) -> Result<Found<'a>> {
        let source = |stack: &MergedLinear, module: &str, rows: usize| {
            if self.may_be_quantized(stack).is_some()
                && let Some(source) =
                    store.quantized(module, (rows, stack.columns), self.setting(stack, module))?
            {
                return Ok(Source::Quantized(source));
            }
            // Of two tied tensors, a checkpoint may have kept either.
            let is_stored = |module: &str| {
                store.shards().is_some_and(|shards| shards.find(&format!("{module}.weight")).is_some())
            };
            let swapped = stack.role == Role::TiedEmbedding && !is_stored(module) && is_stored(HEAD);
            let module = if swapped { HEAD } else { module };
            let source = match store
                .matrix(&format!("{module}.weight"), &[&[rows], &stack.stored_columns[..]].concat())
            {
                Err(error) if stack.role.sees() => {
                    bail!("{error:#}. --language-model-only does without the vision tower")
                }
                source => source?,
            };
            Ok(if self.goes_online(stack, rows) {
                Source::Quantized(Box::new(Online::new(source)))
            } else {
                Source::Dense(source)
            })
        };
        let stacks =
            self.declared.stacks.iter().map(|stack| {
                stack.modules.iter().map(|(module, rows)| source(stack, module, *rows)).collect()
            });
        let vectors = self
            .declared
            .vectors
            .iter()
            .map(|vector| vector.parts.iter().map(|(name, shape)| store.tensor(name, shape)).collect());
        Ok(Found { stacks: stacks.collect::<Result<_>>()?, vectors: vectors.collect::<Result<_>>()? })
    }

    /// After [`Self::inspect`].
    pub fn load(
        self,
        store: &dyn TensorStore,
        [backend, encoder_workspace]: [&dyn Backend; 2],
        cache: Precision,
    ) -> Result<()> {
        let found = self.find(store)?;
        for scale in &self.declared.scales {
            let mut names = scale.names.iter().filter(|_| cache == Precision::Fp8);
            let found = names.find_map(|name| store.scale(name).transpose()).transpose();
            scale.slot.fill(
                found
                    .context("cannot scale an FP8 cache (--kv-cache-dtype bfloat16 needs no scales)")?
                    .unwrap_or(1.0),
            );
        }
        for (vector, parts) in self.declared.vectors.iter().zip(&found.vectors) {
            let prepared =
                parts.iter().map(|part| (vector.prepare)(part.upcast(0..part.shape().0)?)?.flatten_all());
            let joined = prepared
                .collect::<Result<Vec<_>, _>>()
                .and_then(|parts| Tensor::cat(&parts, 0)?.to_device(backend.device()));
            vector.slot.fill(joined.with_context(|| format!("cannot load {}", vector.parts[0].0))?);
        }
        let elements = |stack: &MergedLinear| {
            stack.modules.iter().map(|module| (module.1 * stack.columns) as u64).sum::<u64>()
        };
        let bar = ProgressBar::new(self.declared.stacks.iter().map(elements).sum());
        bar.set_style(ProgressStyle::with_template("Loading weights {wide_bar} {percent}% {eta}")?);
        for (index, (stack, mut sources)) in self.declared.stacks.iter().zip(found.stacks).enumerate() {
            let offloaded = self.offloaded_rows[index];
            let owner = if stack.role == Role::Tower { encoder_workspace } else { backend };
            let matrix =
                owner.linear_weight(&sources.iter().map(Source::part).collect::<Vec<_>>(), offloaded);
            stack.slot.fill(matrix.with_context(|| format!("cannot load {}", stack.modules[0].0))?);
            if let Some((.., slot)) = self.draft_copy().filter(|copy| copy.0 == index) {
                let copy: Box<dyn Quantized> = match sources.remove(0) {
                    Source::Dense(head) => Box::new(Online::new(head)),
                    Source::Quantized(head) => Box::new(Fp4Copy::new(head)?),
                };
                slot.fill(
                    backend
                        .linear_weight(&[Shard::Quantized(copy.as_ref())], 0)
                        .context("cannot copy the head for drafts")?,
                );
            }
            bar.inc(elements(stack));
        }
        Ok(())
    }
}
