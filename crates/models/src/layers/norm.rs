//! RMS normalisation.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, GemmInput, Norm, Prologue};

use super::{Residual, Step};
use crate::loader::Loader;

#[derive(Clone, Copy)]
pub struct NormConfig {
    pub width: usize,
    pub eps: f32,
    /// Whether the factor is 1 plus the stored weight.
    pub zero_centred: bool,
}

pub struct RmsNorm {
    weight: Tensor,
    eps: f32,
}

impl RmsNorm {
    pub fn new(config: NormConfig, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let weight = vb.get(config.width, "weight")?;
        Ok(Self {
            weight: cx.vector(if config.zero_centred { (weight + 1.0)? } else { weight })?,
            eps: config.eps,
        })
    }

    pub(super) fn parameters(&self) -> Norm<'_> {
        Norm { weight: &self.weight, eps: self.eps }
    }

    /// Adds `x` to the residual stream, and norms the sum. That runs as the prologue of the GEMM that takes it.
    pub fn add_norm<'a>(&'a self, x: Activation, residual: &'a mut Residual) -> GemmInput<'a> {
        GemmInput { x, prologue: Prologue::AddNorm { residual, norm: self.parameters() } }
    }

    /// Norms `x` alone.
    pub fn forward(&self, step: &Step, x: Activation) -> Result<Activation> {
        self.add_norm(x, &mut None).compute(step.backend)
    }
}
