//! Linear attention by the gated delta rule.

use candle_core::{Result, Tensor};
use sconce_ops::{DELTA_TAPS, DeltaShape, DeltaWeights, Rows};

use super::{Linear, NormConfig, Pass, RmsNorm};
use crate::weights::{Slot, Weights};

pub struct DeltaNet {
    pub input: Linear,
    conv_weight: Slot<Tensor>,
    a_log: Slot<Tensor>,
    dt_bias: Slot<Tensor>,
    norm: RmsNorm,
    output: Linear,
    /// Among the recurrent layers.
    index: usize,
}

impl DeltaNet {
    pub fn new(weights: &Weights, shape: DeltaShape, hidden: usize, eps: f32, index: usize) -> Self {
        let (channels, width, heads) = (shape.channels(), shape.value_width(), shape.value_heads);
        let projections =
            [("in_proj_qkv", channels), ("in_proj_z", width), ("in_proj_b", heads), ("in_proj_a", heads)];
        Self {
            input: Linear::new(weights, &projections, hidden, false),
            conv_weight: weights
                .vector("conv1d.weight", &[channels, 1, DELTA_TAPS], |conv_weight| conv_weight.t()),
            a_log: weights.vector("A_log", &[heads], Ok),
            dt_bias: weights.vector("dt_bias", &[heads], Ok),
            norm: RmsNorm::new(weights, "norm", shape.value_dim, NormConfig { eps, zero_centred: false }),
            output: Linear::new(weights, &[("out_proj", hidden)], width, false),
            index,
        }
    }

    pub fn forward(&self, pass: &mut Pass, x: &Tensor) -> Result<Rows> {
        let weights = DeltaWeights {
            conv_weight: self.conv_weight.get()?,
            a_log: self.a_log.get()?,
            dt_bias: self.dt_bias.get()?,
            norm: self.norm.parameters()?,
        };
        self.output.forward(&*pass.inputs.cache.gated_delta_rule(
            self.index,
            &*self.input.forward(x)?,
            weights,
        )?)
    }
}
