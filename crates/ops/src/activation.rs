//! What operations take and give.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor};

/// A contiguous `[rows, width]` tensor, with one row for each token. Its memory may be a slot of its back end's
/// arena, which is free again once the activation and all its views are dropped. So the tensor never leaves this crate.
#[derive(Debug)]
pub struct Activation {
    tensor: Tensor,
    slot: Option<Arc<dyn Any + Send + Sync>>,
}

impl Activation {
    pub(crate) fn in_slot(tensor: Tensor, slot: impl Any + Send + Sync) -> Self {
        Self { tensor, slot: Some(Arc::new(slot)) }
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn rows(&self) -> usize {
        self.tensor.dims()[0]
    }

    pub fn width(&self) -> usize {
        self.tensor.dims()[1]
    }

    /// All of it, without a copy.
    pub fn view(&self) -> Self {
        Self { tensor: self.tensor.clone(), slot: self.slot.clone() }
    }

    pub fn narrow(&self, rows: Range<usize>) -> Result<Self> {
        Ok(Self { tensor: self.tensor.narrow(0, rows.start, rows.len())?, slot: self.slot.clone() })
    }

    /// The same elements in rows of another width.
    pub fn reshape(&self, width: usize) -> Result<Self> {
        Ok(Self { tensor: self.tensor.reshape(((), width))?, slot: self.slot.clone() })
    }
}

/// The tensor must have two dimensions.
impl From<Tensor> for Activation {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, slot: None }
    }
}
