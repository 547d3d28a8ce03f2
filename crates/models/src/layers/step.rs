//! What the layers of one forward pass share.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use sconce_ops::{Activation, Backend, Inputs, Pointwise, Rope};

use super::Deferred;

/// The residual stream without the latest result, which the next norm adds. It is `None` before the first layer.
pub type Residual = Option<Activation>;

/// One forward pass over a ragged batch.
pub struct Step<'a> {
    pub(crate) backend: &'a dyn Backend,
    pub(crate) inputs: Inputs<'a>,
    /// For each image, its first row and the features that replace its tokens' embeddings. With DeepStack, further
    /// columns are added to those rows after each of the first layers.
    features: &'a [(usize, Tensor)],
    /// The results of [`Self::cos_sin`] so far.
    rotations: Vec<(Arc<Rope>, Activation)>,
    /// Gemma 4's per-layer inputs, which its first layer computes for all of them.
    pub(crate) per_layer_inputs: Vec<Activation>,
    /// Set for the last layer, until the rows that need no logits have been dropped.
    pub(crate) may_drop_rows: bool,
}

impl<'a> Step<'a> {
    pub fn new<'b: 'a>(
        backend: &'a dyn Backend,
        inputs: Inputs<'b>,
        features: &'a [(usize, Tensor)],
    ) -> Self {
        // Rebuilding the struct shortens its lifetime.
        let Inputs { cache, tokens, positions, logits_indices, adapters } = inputs;
        let inputs = Inputs { cache, tokens, positions, logits_indices, adapters };
        Self {
            backend,
            inputs,
            features,
            rotations: Vec::new(),
            per_layer_inputs: Vec::new(),
            may_drop_rows: false,
        }
    }

    /// Computed once for all layers that share the rope.
    pub(crate) fn cos_sin(&mut self, rope: &Arc<Rope>) -> Result<Activation> {
        if let Some((_, cos_sin)) = self.rotations.iter().find(|known| Arc::ptr_eq(&known.0, rope)) {
            return Ok(cos_sin.view());
        }
        let cos_sin = self.backend.cos_sin(rope, &self.inputs.positions)?;
        self.rotations.push((rope.clone(), cos_sin.view()));
        Ok(cos_sin)
    }

    /// Runs `work` without the images' features, which a draft model cannot use.
    pub(crate) fn without_features<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let features = std::mem::take(&mut self.features);
        let result = work(self);
        self.features = features;
        result
    }

    /// Replaces images' rows with this part of their features.
    pub(super) fn with_features(&self, mut x: Activation, part: usize) -> Result<Activation> {
        for (first, rows) in self.features {
            let own = rows.narrow(1, part * x.width(), x.width())?.contiguous()?;
            self.backend.overwrite(&mut x, *first, &own)?;
        }
        Ok(x)
    }

    /// Whether images' features have something to add to what this layer gives, in rows of `hidden`.
    pub(crate) fn has_deepstack(&self, layer: usize, hidden: usize) -> bool {
        self.features.iter().any(|(_, rows)| rows.dims()[1] > (layer + 1) * hidden)
    }

    pub(crate) fn add_deepstack(&self, x: &Activation, layer: usize) -> Result<Activation> {
        let zeros = self.backend.pointwise(x, Pointwise { min: 0.0, max: 0.0, ..Pointwise::IDENTITY })?;
        self.backend.pointwise(x, Pointwise::adding(&self.with_features(zeros, layer + 1)?))
    }

    /// For a layer to call once it has filled the cache. The rest of the last layer is needed only for rows with
    /// logits.
    pub(crate) fn drop_unused_rows(&mut self, x: Deferred, residual: &mut Residual) -> Result<Deferred> {
        if !std::mem::take(&mut self.may_drop_rows) {
            return Ok(x);
        }
        let x = x.compute(self)?;
        *residual = residual.as_ref().map(|residual| self.logits_rows(residual)).transpose()?;
        self.logits_rows(&x).map(Deferred::from)
    }

    pub(crate) fn logits_rows(&self, x: &Activation) -> Result<Activation> {
        self.backend.select(x, &self.inputs.logits_indices)
    }
}
