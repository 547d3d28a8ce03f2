//! A model's declared weights, with the format and the place that each is to have: their size, and their loading.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use candle_core::Tensor;
use indicatif::{ProgressBar, ProgressStyle};
use sconce_ops::{Backend, Format, Part, Precision, Quantised, RowSource, SCALE_BLOCK};

use crate::TensorStore;
use crate::quantisation::{Online, Scheme, Setting};
use crate::weights::{Declared, Role, Stack};

/// Smaller layers, such as those that steer the delta net's decay, save nothing in FP8 and suffer most from it.
const LEAST_ONLINE_ROWS: usize = 64;

pub struct Manifest {
    declared: Declared,
    scheme: Option<Scheme>,
    /// Whether 16-bit projections become FP8 as they are read.
    online: bool,
    /// For each stack, the format of each module.
    formats: Vec<Vec<Option<Format>>>,
    offloaded_rows: Vec<usize>,
}

enum Source<'a> {
    Dense(Box<dyn RowSource + 'a>),
    Quantised(Box<dyn Quantised + 'a>),
}

impl Source<'_> {
    fn part(&self) -> Part<'_> {
        match self {
            Self::Dense(source) => Part::Dense(source.as_ref()),
            Self::Quantised(source) => Part::Quantised(source.as_ref()),
        }
    }
}

/// All tensors of a model, found and checked but not read.
struct Found<'a> {
    stacks: Vec<Vec<Source<'a>>>,
    vectors: Vec<Vec<Box<dyn RowSource + 'a>>>,
}

fn row_bytes(format: Option<Format>, columns: usize, dense: Precision) -> usize {
    format.map_or(columns.saturating_mul(dense.bytes()), |format| {
        format.code_bytes(columns) + format.scale_bytes(columns)
    })
}

impl Manifest {
    pub fn new(declared: Declared, scheme: Option<Scheme>, online: bool) -> Self {
        let offloaded_rows = vec![0; declared.stacks.len()];
        let mut manifest = Self {
            declared,
            online: online && scheme.is_none(),
            scheme,
            formats: Vec::new(),
            offloaded_rows,
        };
        let formats = |stack: &Stack| {
            let format = |(module, rows): &(String, usize)| match manifest.goes_online(stack, *rows) {
                true => Some(Format::Fp8Rows),
                false => manifest.setting(stack, module).map(|setting| setting.format),
            };
            stack.modules.iter().map(format).collect()
        };
        manifest.formats = manifest.declared.stacks.iter().map(formats).collect();
        manifest
    }

    pub fn scheme(&self) -> Option<&Scheme> {
        self.scheme.as_ref()
    }

    fn goes_online(&self, stack: &Stack, rows: usize) -> bool {
        self.online
            && stack.role == Role::Projection
            && rows >= LEAST_ONLINE_ROWS
            && stack.columns.is_multiple_of(16)
    }

    fn may_be_quantised(&self, stack: &Stack) -> Option<&Scheme> {
        self.scheme.as_ref().filter(|_| matches!(stack.role, Role::Projection | Role::Head))
    }

    fn setting(&self, stack: &Stack, module: &str) -> Option<Setting> {
        self.may_be_quantised(stack)?.of(module)
    }

    /// Each module's stack, by its index, and its rows and format.
    fn modules(&self) -> impl Iterator<Item = (usize, &Stack, usize, Option<Format>)> {
        self.declared.stacks.iter().zip(&self.formats).enumerate().flat_map(|(index, (stack, formats))| {
            stack.modules.iter().zip(formats).map(move |(module, &format)| (index, stack, module.1, format))
        })
    }

    pub fn formats(&self) -> BTreeSet<Format> {
        self.modules().filter_map(|(.., format)| format).collect()
    }

    /// The most inputs of any quantised weight, or 0.
    pub fn quantised_inputs(&self) -> usize {
        self.modules()
            .filter(|(.., format)| format.is_some())
            .map(|(_, stack, ..)| stack.columns)
            .max()
            .unwrap_or(0)
    }

    /// Offloaded ones included. `dense` is the type of those that are not quantised.
    pub fn bytes(&self, dense: Precision) -> usize {
        let matrices = self
            .modules()
            .map(|(_, stack, rows, format)| rows.saturating_mul(row_bytes(format, stack.columns, dense)));
        let shapes = self.declared.vectors.iter().flat_map(|vector| &vector.parts);
        let vectors = shapes.map(|(_, shape)| shape.iter().copied().fold(4, usize::saturating_mul));
        matrices.chain(vectors).fold(0, usize::saturating_add)
    }

    /// Chooses up to `budget` bytes for the host, from the embedding if it is `seldom_read` and else from the rest.
    /// Returns how many. Scales stay on the device.
    pub fn offload(&mut self, budget: usize, dense: Precision, seldom_read: bool) -> usize {
        let (mut offloaded, mut left) = (self.offloaded_rows.clone(), budget);
        let mut modules: Vec<_> =
            self.modules().filter(|(_, stack, ..)| (stack.role == Role::Embedding) == seldom_read).collect();
        modules.sort_by_key(|(_, stack, ..)| stack.role != Role::Projection);
        for (index, stack, rows, format) in modules {
            let each =
                format.map_or(stack.columns * dense.bytes(), |format| format.code_bytes(stack.columns));
            // A part of a module ends where a block of scales does.
            let taken = if left / each >= rows { rows } else { left / each / SCALE_BLOCK * SCALE_BLOCK };
            (offloaded[index], left) = (offloaded[index] + taken, left - taken * each);
            if taken < rows {
                break;
            }
        }
        self.offloaded_rows = offloaded;
        budget - left
    }

    /// Checks every tensor's name and shape, and takes each layer's format from what is there.
    pub fn inspect(&mut self, store: &dyn TensorStore) -> Result<()> {
        let formats = |sources: &Vec<Source>| sources.iter().map(|source| source.part().format()).collect();
        self.formats = self.find(store)?.stacks.iter().map(formats).collect();
        // They count as known, but only an FP8 cache minds what they hold.
        self.declared.scales.iter().flat_map(|scale| &scale.names).for_each(|name| drop(store.scale(name)));
        Ok(())
    }

    fn find<'a>(&self, store: &'a dyn TensorStore) -> Result<Found<'a>> {
        let source = |stack: &Stack, module: &str, rows: usize| {
            if self.may_be_quantised(stack).is_some()
                && let Some(source) =
                    store.quantised(module, (rows, stack.columns), self.setting(stack, module))?
            {
                return Ok(Source::Quantised(source));
            }
            let source = store.tensor(&format!("{module}.weight"), &[rows, stack.columns])?;
            Ok(if self.goes_online(stack, rows) {
                Source::Quantised(Box::new(Online::new(source)))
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

    pub fn load(self, store: &dyn TensorStore, backend: &dyn Backend, cache: Precision) -> Result<()> {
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
                parts.iter().map(|part| (vector.prepare)(part.widened(0..part.shape().0)?)?.flatten_all());
            let joined = prepared
                .collect::<Result<Vec<_>, _>>()
                .and_then(|parts| Tensor::cat(&parts, 0)?.to_device(backend.device()));
            vector.slot.fill(joined.with_context(|| format!("cannot load {}", vector.parts[0].0))?);
        }
        let numbers =
            |stack: &Stack| stack.modules.iter().map(|module| (module.1 * stack.columns) as u64).sum::<u64>();
        let bar = ProgressBar::new(self.declared.stacks.iter().map(numbers).sum());
        bar.set_style(ProgressStyle::with_template("Loading weights {wide_bar} {percent}% {eta}")?);
        for ((stack, sources), offloaded) in
            self.declared.stacks.iter().zip(found.stacks).zip(self.offloaded_rows)
        {
            let matrix = backend.matrix(&sources.iter().map(Source::part).collect::<Vec<_>>(), offloaded);
            stack.slot.fill(matrix.with_context(|| format!("cannot load {}", stack.modules[0].0))?);
            bar.inc(numbers(stack));
        }
        Ok(())
    }
}
