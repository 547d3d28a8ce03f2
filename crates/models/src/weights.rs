//! Weights that are declared first and loaded later.
//!
//! An architecture is built from its config alone, and names its tensors as it goes. So its size is known
//! before a download, and every name and shape is checked before the first tensor is read.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use candle_core::Tensor;
use sconce_ops::LinearWeight;

/// The modules of the head for drafts begin so.
pub const MTP: &str = "mtp.";
pub const TOWER: &str = "model.visual.";
pub const HEAD: &str = "lm_head";

pub struct Slot<T>(Arc<OnceLock<T>>);

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Slot<T> {
    fn empty() -> Self {
        Self(Arc::default())
    }

    pub fn get(&self) -> candle_core::Result<&T> {
        self.0.get().ok_or_else(|| candle_core::Error::msg("a weight was used before it was loaded"))
    }

    pub fn fill(&self, value: T) {
        self.0.get_or_init(|| value);
    }
}

pub type MatrixSlot = Slot<Box<dyn LinearWeight>>;

/// Makes a vector on the host, from the F32 rows of a tensor's last dimension.
pub type Prepare = fn(Tensor) -> candle_core::Result<Tensor>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Projection,
    Head,
    /// A step reads only a few of its rows.
    Embedding,
    /// Both of those.
    TiedEmbedding,
    /// Only images read these two. The first runs in an encoder workspace of the back end.
    Tower,
    Merger,
}

impl Role {
    pub fn sees(self) -> bool {
        matches!(self, Self::Tower | Self::Merger)
    }
}

/// The weights of several modules, stacked.
pub struct MergedLinear {
    /// Each with its rows.
    pub modules: Vec<(String, usize)>,
    pub columns: usize,
    /// The dimensions that a checkpoint has for the columns.
    pub stored_columns: Vec<usize>,
    pub role: Role,
    pub slot: MatrixSlot,
}

/// Small tensors, by name and shape, joined into one F32 vector.
pub struct Vector {
    pub parts: Vec<(String, Vec<usize>)>,
    pub prepare: Prepare,
    pub slot: Slot<Tensor>,
}

/// A number that is 1 unless the checkpoint has it under one of these names.
pub struct Scale {
    pub names: Vec<String>,
    pub slot: Slot<f32>,
}

#[derive(Default)]
pub struct Declared {
    pub stacks: Vec<MergedLinear>,
    pub vectors: Vec<Vector>,
    pub scales: Vec<Scale>,
    /// The index of the stack that drafts come from, and where a narrower copy of it goes if one is made.
    pub draft_copy: Option<(usize, MatrixSlot)>,
}

/// A place in the checkpoint's tree of modules.
pub struct Weights<'a> {
    declared: &'a RefCell<Declared>,
    prefix: String,
}

impl<'a> Weights<'a> {
    pub fn root(declared: &'a RefCell<Declared>) -> Self {
        Self { declared, prefix: String::new() }
    }

    pub fn at(&self, name: impl std::fmt::Display) -> Self {
        Self { declared: self.declared, prefix: format!("{}{name}.", self.prefix) }
    }

    /// The weights of these modules, each with its number of rows, stacked.
    pub fn matrix(&self, modules: &[(&str, usize)], columns: &[usize], role: Role) -> MatrixSlot {
        let (slot, modules) =
            (Slot::empty(), modules.iter().map(|&(module, rows)| (self.prefix.clone() + module, rows)));
        self.declared.borrow_mut().stacks.push(MergedLinear {
            modules: modules.collect(),
            columns: columns.iter().product(),
            stored_columns: columns.to_vec(),
            role,
            slot: slot.clone(),
        });
        slot
    }

    /// A narrower copy of the model's head, which may never be loaded.
    pub fn draft_copy(&self) -> MatrixSlot {
        let (slot, declared) = (Slot::empty(), &mut *self.declared.borrow_mut());
        let head =
            declared.stacks.iter().position(|stack| matches!(stack.role, Role::Head | Role::TiedEmbedding));
        declared.draft_copy = head.map(|head| (head, slot.clone()));
        slot
    }

    /// The `bias`es of these modules, each with its length, joined.
    pub fn bias(&self, modules: &[(&str, usize)]) -> Slot<Tensor> {
        self.join(
            modules
                .iter()
                .map(|&(module, rows)| (format!("{}{module}.bias", self.prefix), vec![rows]))
                .collect(),
            Ok,
        )
    }

    /// One small tensor, flattened to an F32 vector.
    pub fn vector(&self, name: &str, shape: &[usize], prepare: Prepare) -> Slot<Tensor> {
        self.join(vec![(self.prefix.clone() + name, shape.to_vec())], prepare)
    }

    pub fn scale(&self, names: &[&str]) -> Slot<f32> {
        let (slot, names) = (Slot::empty(), names.iter().map(|name| self.prefix.clone() + name).collect());
        self.declared.borrow_mut().scales.push(Scale { names, slot: slot.clone() });
        slot
    }

    fn join(&self, parts: Vec<(String, Vec<usize>)>, prepare: Prepare) -> Slot<Tensor> {
        let slot = Slot::empty();
        self.declared.borrow_mut().vectors.push(Vector { parts, prepare, slot: slot.clone() });
        slot
    }
}
