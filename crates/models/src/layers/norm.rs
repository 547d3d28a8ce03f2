//! RMS and layer normalisation.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, GemmInput, Norm, PostNorm, Prologue};

use super::{Deferred, Residual, Step};
use crate::loader::Loader;

#[derive(Clone, Copy)]
pub struct NormConfig {
    pub width: usize,
    pub eps: f32,
    /// Whether the factor is 1 plus the stored weight.
    pub zero_centred: bool,
}

#[derive(Clone)]
pub struct RmsNorm {
    weight: Tensor,
    max_weight: f32,
    eps: f32,
}

impl RmsNorm {
    pub fn new(config: NormConfig, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let weight = vb.get(config.width, "weight")?;
        Self::with_weight(if config.zero_centred { (weight + 1.0)? } else { weight }, config.eps, cx)
    }

    pub fn with_weight(weight: Tensor, eps: f32, cx: &Loader) -> anyhow::Result<Self> {
        Ok(Self { max_weight: cx.max_abs(&weight)?, weight: cx.vector(weight)?, eps })
    }

    pub fn parameters(&self) -> Norm<'_> {
        Norm { weight: &self.weight, eps: self.eps }
    }

    /// Adds `x` to the residual stream, and norms the sum. The GEMM that makes `x` and the one that takes the result
    /// share that work.
    pub fn add_norm<'a>(
        &'a self,
        step: &Step,
        x: Deferred,
        residual: &'a mut Residual,
    ) -> Result<GemmInput<'a>> {
        x.before(step, Prologue::AddNorm { residual, norm: self.parameters(), max_weight: self.max_weight })
    }

    /// [`Self::add_norm`], for a result that no GEMM takes.
    pub fn add_norm_alone(&self, step: &Step, x: Deferred, residual: &mut Residual) -> Result<Activation> {
        self.add_norm(step, x.compute(step)?.into(), residual)?.compute(step.backend)
    }

    /// Norms a block's result, which the next norm then adds to the residual stream.
    pub fn after(&self, x: Deferred) -> Deferred {
        Deferred::PostNorm(Box::new(x), self.clone(), None)
    }

    /// Like [`Self::after`], but the result is the whole stream: `(stream + norm(x)) · scale`.
    pub fn after_in_stream(&self, x: Deferred, stream: Activation, scale: f32) -> Deferred {
        Deferred::PostNorm(Box::new(x), self.clone(), Some((stream, scale)))
    }

    pub(super) fn as_post_norm(&self, scaled_sum: Option<(Activation, f32)>) -> PostNorm<'_> {
        PostNorm { norm: self.parameters(), max_weight: self.max_weight, scaled_sum }
    }

    /// Norms `x` alone.
    pub fn forward(&self, step: &Step, x: impl Into<Deferred>) -> Result<Activation> {
        self.add_norm_alone(step, x.into(), &mut None)
    }
}

pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    eps: f32,
}

impl LayerNorm {
    pub fn new(width: usize, eps: f32, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        Ok(Self {
            weight: cx.vector(vb.get(width, "weight")?)?,
            bias: cx.vector(vb.get(width, "bias")?)?,
            eps,
        })
    }

    /// Returns the norm of `x + residual`, and that sum.
    pub fn forward(
        &self,
        backend: &dyn Backend,
        (x, residual): (Activation, Activation),
    ) -> Result<(Activation, Activation)> {
        backend.add_layer_norm(&x, &residual, Norm { weight: &self.weight, eps: self.eps }, &self.bias)
    }
}
