//! Linear attention by the gated delta rule.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{DELTA_TAPS, DeltaShape, DeltaWeights, GemmInput};

use super::linear::column_parallel;
use super::{Deferred, Linear, NormConfig, RmsNorm, Step};
use crate::loader::Loader;

pub struct DeltaNet {
    in_proj: Linear,
    conv_weight: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    norm: RmsNorm,
    out_proj: Linear,
    /// The layer's index among the recurrent layers.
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
        let ranks = cx.wanted.parallelism;
        let key_heads = ranks.divide(shape.key_heads, "key heads of linear attention")?;
        let heads = ranks.divide(shape.value_heads, "value heads of linear attention")?;
        let (keys, values) = (key_heads.times(shape.key_dim), heads.times(shape.value_dim));
        let channels = [keys, keys, values];
        let conv_weight = cx.own(&channels, vb.get((shape.channels(), 1, DELTA_TAPS), "conv1d.weight")?)?;
        let shape = DeltaShape { key_heads: key_heads.each, value_heads: heads.each, ..shape };
        let modules = [
            ("in_proj_qkv", &channels[..]),
            ("in_proj_z", &[values]),
            ("in_proj_b", &[heads]),
            ("in_proj_a", &[heads]),
        ];
        let mut in_proj = column_parallel(&modules, hidden, vb);
        in_proj.padding = shape.projected_width() - in_proj.rows();
        Ok(Self {
            in_proj: Linear::unbiased(in_proj, cx)?,
            conv_weight: cx.vector(conv_weight.squeeze(1)?.t()?)?,
            a_log: cx.vector(cx.own(&[heads], vb.get(heads.len, "A_log")?)?)?,
            dt_bias: cx.vector(cx.own(&[heads], vb.get(heads.len, "dt_bias")?)?)?,
            norm: RmsNorm::new(
                NormConfig { width: shape.value_dim, eps, zero_centred: false },
                &vb.pp("norm"),
                cx,
            )?,
            out_proj: Linear::row_parallel(("out_proj", hidden), values, false, vb, cx)?,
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
