//! What the layers of one forward pass share.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use sconce_ops::{Activation, Backend, Inputs, Rope};

use super::Deferred;

/// The residual stream without the latest result, which the next norm adds. It is `None` before the first layer.
pub type Residual = Option<Activation>;

/// One forward pass over a ragged batch.
pub struct Step<'a> {
    pub(crate) backend: &'a dyn Backend,
    pub(crate) inputs: Inputs<'a>,
    /// What stands in for the embeddings of images' tokens, each with its first row.
    pub(super) features: &'a [(usize, Tensor)],
    rotations: Vec<(Arc<Rope>, Activation)>,
    /// Set for the last layer, until the rows that need no logits have been dropped.
    pub(crate) may_drop_rows: bool,
}

impl<'a> Step<'a> {
    pub fn new<'b: 'a>(
        backend: &'a dyn Backend,
        inputs: Inputs<'b>,
        features: &'a [(usize, Tensor)],
    ) -> Self {
        let Inputs { cache, tokens, positions, logits_indices } = inputs;
        let inputs = Inputs { cache, tokens, positions, logits_indices };
        Self { backend, inputs, features, rotations: Vec::new(), may_drop_rows: false }
    }

    /// Computed once for all layers that share the rope.
    pub(super) fn cos_sin(&mut self, rope: &Arc<Rope>) -> Result<Activation> {
        if let Some((_, cos_sin)) = self.rotations.iter().find(|known| Arc::ptr_eq(&known.0, rope)) {
            return Ok(cos_sin.view());
        }
        let cos_sin = self.backend.cos_sin(rope, &self.inputs.positions)?;
        self.rotations.push((rope.clone(), cos_sin.view()));
        Ok(cos_sin)
    }

    pub(crate) fn logits_rows(&self, x: &Activation) -> Result<Activation> {
        self.backend.select(x, &self.inputs.logits_indices)
    }

    /// For a layer to call once it has filled the cache. In the last layer, the rest is needed only for rows with logits.
    pub(crate) fn drop_unused_rows(&mut self, x: Deferred, residual: &mut Residual) -> Result<Deferred> {
        if !std::mem::take(&mut self.may_drop_rows) {
            return Ok(x);
        }
        let x = x.compute(self)?;
        *residual = residual.as_ref().map(|residual| self.logits_rows(residual)).transpose()?;
        self.logits_rows(&x).map(Deferred::from)
    }
}
