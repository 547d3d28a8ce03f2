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
    Vector(Slot<Tensor>, Prepare),
}

/// Makes a vector on the host, from the F32 rows of a tensor's last dimension.
pub type Prepare = fn(Tensor) -> candle_core::Result<Tensor>;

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

    /// The name and shape of each stored tensor.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        self.0.borrow().iter().flat_map(|weight| weight.parts.clone()).collect()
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
        Target::Vector(slot, prepare) => {
            let parts = parts.iter().map(|part| prepare(part.widened(0..part.shape().0)?)?.flatten_all());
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
        self.declare(
            modules.iter().map(|&(module, rows)| (format!("{module}.weight"), vec![rows, columns])),
            Target::Matrix,
        )
    }

    /// The `bias`es of these modules, each with its length, joined.
    pub fn bias(&self, modules: &[(&str, usize)]) -> Slot<Tensor> {
        let parts = modules.iter().map(|&(module, rows)| (format!("{module}.bias"), vec![rows]));
        self.declare(parts, |slot| Target::Vector(slot, Ok))
    }

    /// One small tensor, flattened to an F32 vector.
    pub fn vector(&self, name: &str, shape: &[usize], prepare: Prepare) -> Slot<Tensor> {
        self.declare([(name.to_owned(), shape.to_vec())], |slot| Target::Vector(slot, prepare))
    }

    fn declare<T>(
        &self,
        parts: impl IntoIterator<Item = (String, Vec<usize>)>,
        target: impl FnOnce(Slot<T>) -> Target,
    ) -> Slot<T> {
        let parts = parts.into_iter().map(|(name, shape)| (self.prefix.clone() + &name, shape)).collect();
        let slot = Slot(Arc::default());
        self.manifest.0.borrow_mut().push(Declared { parts, target: target(slot.clone()) });
        slot
    }
}
