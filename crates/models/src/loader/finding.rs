//! Finds the tensors of each declared weight in a checkpoint, and checks them without reading any.

use std::ops::Range;

use anyhow::{Result, bail};
use safetensors::Dtype;
use sconce_ops::{Quantized, RowSource, Shard};

use super::Manifest;
use super::spec::{DRAFTER, HEAD, LinearSpec, Role, Stack};
use super::split::{Part, Split};
use crate::checkpoint::{Arrangement, Shards, Sliced, TensorStore};
use crate::quantization::{Online, StoredLinear};

pub(super) enum Source<'a> {
    Dense(Box<dyn RowSource + 'a>),
    Quantized(Box<dyn Quantized + 'a>),
}

impl Source<'_> {
    fn sliced(self, rows: Vec<Range<usize>>, columns: Range<usize>) -> Self {
        match self {
            Self::Dense(stored) => Self::Dense(Box::new(Sliced { stored, rows, columns })),
            Self::Quantized(stored) => Self::Quantized(Box::new(Sliced { stored, rows, columns })),
        }
    }

    pub fn shard(&self) -> Shard<'_> {
        match self {
            Self::Dense(source) => Shard::Dense(source.as_ref()),
            Self::Quantized(source) => Shard::Quantized(source.as_ref()),
        }
    }
}

impl Manifest {
    /// Checks every tensor's name and shape, and takes each layer's format from what is there.
    pub fn inspect(&mut self, store: &dyn TensorStore) -> Result<()> {
        let formats = |spec: &LinearSpec| {
            // One stacked tensor may have all the modules.
            let sources = self.find(store, spec)?;
            Ok(sources
                .iter()
                .cycle()
                .take(spec.modules.len())
                .map(|source| source.shard().format())
                .collect())
        };
        self.formats = self.declared.linears.iter().map(formats).collect::<Result<_>>()?;
        self.declared.vectors.iter().try_for_each(|(name, shape)| store.tensor(name, shape).map(drop))?;
        if let Some(shards) = store.shards() {
            for (name, len) in &self.declared.tables {
                shards.entry(name)?.typed(Dtype::I64)?.shaped(&[*len])?;
            }
        }
        self.check_cuts()?;
        // This marks the cache's scales as read. A bad one is an error only once an FP8 cache needs it.
        self.declared.scales.iter().flatten().for_each(|name| drop(store.scale(name)));
        Ok(())
    }

    /// The first scale of the main model's cache that the checkpoint lacks. A drafter's scales do not count: they
    /// change no output, and releases have none.
    pub fn missing_cache_scale(&self, shards: &Shards) -> Option<String> {
        let is_missing = |names: &&Vec<String>| names.iter().all(|name| shards.find(name).is_none());
        let scales = self.declared.scales.iter().filter(|names| !names[0].starts_with(DRAFTER));
        scales.filter(is_missing).map(|names| names[0].clone()).next()
    }

    /// This rank's share of each module of a weight, checked but not read.
    pub(super) fn find<'a>(&self, store: &'a dyn TensorStore, spec: &LinearSpec) -> Result<Vec<Source<'a>>> {
        let stored = self.find_stored(store, spec)?;
        // One stacked tensor may have all the modules.
        let modules_each = spec.modules.len() / stored.len();
        let own = |((index, source), rows): ((usize, Source<'a>), usize)| {
            let all = source.shard().shape();
            let source = match &spec.split {
                Split::Whole | Split::Owned(_) => source,
                Split::Rows(parts) => {
                    let parts = parts[index * modules_each..][..modules_each].concat();
                    source.sliced(Part::pieces(&parts, self.rank), 0..all.1)
                }
                Split::Columns(part) => {
                    source.sliced(Vec::from_iter(std::iter::once(0..all.0)), part.of(self.rank))
                }
            };
            match source {
                Source::Dense(source) if self.goes_online(spec, rows) => {
                    Source::Quantized(Box::new(Online::new(source)))
                }
                source => source,
            }
        };
        Ok(stored.into_iter().enumerate().zip(spec.modules.iter().map(|module| module.1)).map(own).collect())
    }

    fn find_stored<'a>(&self, store: &'a dyn TensorStore, spec: &LinearSpec) -> Result<Vec<Source<'a>>> {
        if let Some((shards, stack)) = store.shards().zip(spec.stack.as_ref())
            && let Some(source) = self.find_stacked(shards, stack, spec)?
        {
            return Ok(vec![source]);
        }
        let source = |module: &str, rows: usize| {
            if let Some(scheme) = self.may_be_quantized(spec) {
                let setting =
                    store.shards().map_or_else(|| self.setting(spec, module), |_| scheme.of_stored(module));
                if let Some(source) = store.quantized(module, (rows, spec.all_columns()), setting)? {
                    return Ok(Source::Quantized(source));
                }
            }
            // Of two tied tensors, a checkpoint may have kept either.
            let is_stored = |module: &str| {
                store.shards().is_some_and(|shards| shards.find(&format!("{module}.weight")).is_some())
            };
            let head = if spec.is_of_drafter() { &format!("{DRAFTER}{HEAD}") } else { HEAD };
            let swapped = spec.role == Role::TiedEmbedding && !is_stored(module) && is_stored(head);
            let module = if swapped { head } else { module };
            let mut shape = [&[rows], &spec.stored_columns[..]].concat();
            if spec.arrangement.is_transposed {
                shape.reverse();
            }
            let source = match store.matrix(&format!("{module}{}", spec.suffix), &shape) {
                Err(error) if spec.role.is_vision() => {
                    bail!("{error:#}. --language-model-only does without the vision tower")
                }
                source => source?,
            };
            Ok(Source::Dense(spec.arrangement.clone().apply(source)))
        };
        spec.modules.iter().map(|(module, rows)| source(module, *rows)).collect()
    }

    fn find_stacked<'a>(
        &self,
        shards: &'a Shards,
        stack: &Stack,
        spec: &LinearSpec,
    ) -> Result<Option<Source<'a>>> {
        let &Stack { ref name, index, routing, is_interleaved, .. } = stack;
        let shape = (spec.modules.iter().map(|module| module.1).sum(), spec.all_columns());
        if let Some(scheme) = self.may_be_quantized(spec) {
            let (stacked, setting) = (Some((index, routing.experts)), scheme.of_stored(&spec.modules[0].0));
            let layer = StoredLinear { shards, module: name, stacked, is_interleaved, shape, setting };
            if let Some(source) = layer.open()? {
                return Ok(Some(Source::Quantized(source)));
            }
        }
        let Some(all) = shards.find(name) else { return Ok(None) };
        // Some families store inputs before outputs. If this weight is square, its sibling is not, and shows the order.
        let is_transposed = match shape.0 == shape.1 {
            true => {
                shards.find(&stack.sibling).is_some_and(|other| matches!(other.shape(), [_, a, b] if a < b))
            }
            false => all.shape().ends_with(&[shape.1, shape.0]),
        };
        let stored = if is_transposed {
            [routing.experts, shape.1, shape.0]
        } else {
            [routing.experts, shape.0, shape.1]
        };
        let own = Box::new(all.shaped(&stored)?.unstacked(index, routing.experts).floats()?);
        let row_order =
            is_interleaved.then(|| (0..2).flat_map(|first| (first..shape.0).step_by(2)).collect());
        let arranged = Arrangement { is_transposed, row_order, zero_columns: 0 }.apply(own);
        Ok(Some(Source::Dense(arranged)))
    }
}
