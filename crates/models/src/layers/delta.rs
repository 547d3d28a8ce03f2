//! Linear attention by the gated delta rule.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{DELTA_TAPS, DeltaShape, DeltaWeights, GemmInput};

use super::linear::projections;
use super::{Deferred, Linear, NormConfig, RmsNorm, Step};
use crate::loader::Loader;

pub struct DeltaNet {
    in_proj: Linear,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: RmsNorm,
    out_proj: Linear,
    /// Among the recurrent layers.
    index: usize,
}

impl DeltaNet {
    pub fn new(
        shape: DeltaShape,
        hidden: usize,
        eps: f32,
        vb: &VarBuilder,
        cx: &mut Loader,
    ) -> anyhow::Result<Self> {
        let (channels, width, heads) = (shape.channels(), shape.value_width(), shape.value_heads);
        let modules =
            [("in_proj_qkv", channels), ("in_proj_z", width), ("in_proj_b", heads), ("in_proj_a", heads)];
        let mut in_proj = projections(&modules, hidden, vb);
        in_proj.padding = shape.projected_width() - in_proj.rows();
        Ok(Self {
            in_proj: Linear::unbiased(in_proj, cx)?,
            conv_weight: cx.vector(vb.get((channels, 1, DELTA_TAPS), "conv1d.weight")?.squeeze(1)?.t()?)?,
            a_log: cx.vector(vb.get(heads, "A_log")?)?,
            dt_bias: cx.vector(vb.get(heads, "dt_bias")?)?,
            norm: RmsNorm::new(
                NormConfig { width: shape.value_dim, eps, zero_centred: false },
                &vb.pp("norm"),
                cx,
            )?,
            out_proj: Linear::new(&[("out_proj", hidden)], width, false, vb, cx)?,
            index: cx.state_layer(shape)?,
        })
    }

    pub fn forward(&self, step: &mut Step, x: GemmInput) -> Result<Deferred> {
        let Self { conv_weight, a_log, dt_bias, .. } = self;
        let weights = DeltaWeights { conv_weight, a_log, dt_bias, norm: self.norm.parameters() };
        let mut x = self.in_proj.forward(step, x)?;
        x = step.inputs.cache.gated_delta_rule(self.index, &x, weights)?;
        Ok(self.out_proj.defer(x))
    }
}
