//! The result of an operation.

use std::ops::Deref;

use candle_core::Tensor;

/// A `[rows, width]` tensor whose memory may be on loan from its back end, so that a step allocates nothing.
/// The loan ends with this value: keep it for as long as any view of the tensor is in use.
pub struct Rows {
    tensor: Tensor,
    _loan: Option<Box<dyn Send + Sync>>,
}

impl Rows {
    #[cfg(feature = "cuda")]
    pub(crate) fn on_loan(tensor: Tensor, loan: impl Send + Sync + 'static) -> Self {
        Self { tensor, _loan: Some(Box::new(loan)) }
    }
}

impl From<Tensor> for Rows {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, _loan: None }
    }
}

impl Deref for Rows {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.tensor
    }
}
