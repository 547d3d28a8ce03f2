//! Weights that are declared first and loaded later.
//!
//! An architecture is built from its config alone, and names its tensors as it goes. So its size is known
//! before a download, and every name and shape is checked before the first tensor is read.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use candle_core::Tensor;
use indicatif::{ProgressBar, ProgressStyle};
use sconce_ops::{Backend, Matrix, RowSource};

use crate::TensorStore;

pub struct Slot<T>(Arc<OnceLock<T>>);

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Slot<T> {
    pub fn get(&self) -> candle_core::Result<&T> {
        self.0.get().ok_or_else(|| candle_core::Error::msg("a weight was used before it was loaded"))
    }
}

pub type MatrixSlot = Slot<Box<dyn Matrix>>;

enum Target {
    Matrix(MatrixSlot),
    Vector(Slot<Tensor>),
}

/// Stored tensors, by name and shape, that are stacked into one weight.
struct Declared {
    parts: Vec<(String, Vec<usize>)>,
    target: Target,
}

impl Declared {
    fn numbers(&self) -> usize {
        let sizes = self.parts.iter().map(|(_, shape)| shape.iter().copied().fold(1, usize::saturating_mul));
        sizes.fold(0, usize::saturating_add)
    }
}

#[derive(Default)]
pub struct Manifest(RefCell<Vec<Declared>>);

impl Manifest {
    pub fn root(&self) -> Weights<'_> {
        Weights { manifest: self, prefix: String::new() }
    }

    pub fn parameters(&self) -> usize {
        self.0.borrow().iter().map(Declared::numbers).fold(0, usize::saturating_add)
    }

    pub fn load(self, store: &dyn TensorStore, backend: &dyn Backend) -> Result<()> {
        let bar = ProgressBar::new(self.parameters() as u64);
        bar.set_style(ProgressStyle::with_template("Loading weights {wide_bar} {percent}% {eta}")?);
        let declared = self.0.into_inner();
        let find =
            |weight: &Declared| weight.parts.iter().map(|(name, shape)| store.tensor(name, shape)).collect();
        let found: Vec<Vec<Box<dyn RowSource>>> = declared.iter().map(find).collect::<Result<_>>()?;
        for (weight, parts) in declared.iter().zip(&found) {
            fill(&weight.target, parts, backend)
                .with_context(|| format!("cannot load {}", weight.parts[0].0))?;
            bar.inc(weight.numbers() as u64);
        }
        Ok(())
    }
}

fn fill(target: &Target, parts: &[Box<dyn RowSource + '_>], backend: &dyn Backend) -> Result<()> {
    match target {
        Target::Matrix(slot) => {
            let matrix = backend.matrix(&parts.iter().map(Box::as_ref).collect::<Vec<_>>())?;
            slot.0.get_or_init(|| matrix);
        }
        Target::Vector(slot) => {
            let parts = parts.iter().map(|part| part.widened(0..part.shape().0)?.flatten_all());
            let vector =
                Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 0)?.to_device(backend.device())?;
            slot.0.get_or_init(|| vector);
        }
    }
    Ok(())
}

/// A place in the checkpoint's tree of modules.
pub struct Weights<'a> {
    manifest: &'a Manifest,
    prefix: String,
}

impl Weights<'_> {
    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { manifest: self.manifest, prefix: format!("{}{name}.", self.prefix) }
    }

    /// The `weight`s of these modules, each with its number of rows, stacked.
    pub fn matrix(&self, modules: &[(&str, usize)], columns: usize) -> MatrixSlot {
        self.declare(modules, "weight", &[columns], Target::Matrix)
    }

    /// The vectors called `leaf` of these modules, each with its length, joined.
    pub fn vector(&self, modules: &[(&str, usize)], leaf: &str) -> Slot<Tensor> {
        self.declare(modules, leaf, &[], Target::Vector)
    }

    fn declare<T>(
        &self,
        modules: &[(&str, usize)],
        leaf: &str,
        inner: &[usize],
        target: fn(Slot<T>) -> Target,
    ) -> Slot<T> {
        let part = |&(module, rows): &(&str, usize)| {
            (format!("{}{module}.{leaf}", self.prefix), [&[rows], inner].concat())
        };
        let slot = Slot(Arc::default());
        let declared = Declared { parts: modules.iter().map(part).collect(), target: target(slot.clone()) };
        self.manifest.0.borrow_mut().push(declared);
        slot
    }
}
