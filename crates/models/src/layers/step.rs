//! What the layers of one forward pass share.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use sconce_ops::{Activation, Backend, Inputs, Rope};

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
}
