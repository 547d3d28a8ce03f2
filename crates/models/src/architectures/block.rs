//! A residual block: a mixer of tokens, and an MLP.

use candle_core::{Result, Tensor, bail};
use sconce_ops::Rows;

use super::design::Design;
use crate::layers::{Attention, DeltaNet, Linear, Mlp, Pass, RmsNorm};
use crate::weights::Weights;

pub enum Mixer {
    /// With the index of its rope.
    Attention(Attention, usize),
    Delta(DeltaNet),
}

impl Mixer {
    fn input(&self) -> &Linear {
        match self {
            Self::Attention(attention, _) => &attention.qkv,
            Self::Delta(delta) => &delta.input,
        }
    }
}

pub struct Block {
    mixer_norm: RmsNorm,
    mixer: Mixer,
    mlp_norm: RmsNorm,
    mlp: Mlp,
    /// Of the mixer's result and of the MLP's.
    result_norms: Option<[RmsNorm; 2]>,
}

impl Block {
    pub fn new(layer: &Weights, design: &Design, inner: usize, mixer: Mixer) -> Self {
        let Design { attention, norm, activation, mlp_bias, gemma, .. } = *design;
        let named = |name| RmsNorm::new(layer, name, attention.hidden, norm);
        Self {
            mixer_norm: named("input_layernorm"),
            mixer,
            mlp_norm: named(if gemma { "pre_feedforward_layernorm" } else { "post_attention_layernorm" }),
            mlp: Mlp::new(&layer.at("mlp"), attention.hidden, inner, mlp_bias, activation),
            result_norms: gemma
                .then(|| ["post_attention_layernorm", "post_feedforward_layernorm"].map(named)),
        }
    }

    /// Takes and returns rows with the residual that is yet to be added to them. With `only_wanted`, the other rows
    /// just fill the cache.
    pub fn forward(
        &self,
        pass: &mut Pass,
        (mut x, mut residual): (Rows, Option<Rows>),
        cos_sin: &[Rows],
        only_wanted: bool,
    ) -> Result<(Rows, Rows)> {
        let mut sum;
        (x, sum) = self.mixer_norm.forward_for(pass, &x, residual.take().as_deref(), self.mixer.input())?;
        x = match &self.mixer {
            Mixer::Attention(attention, rope) => attention.forward(pass, &x, &cos_sin[*rope])?,
            Mixer::Delta(delta) => delta.forward(pass, &x)?,
        };
        if only_wanted {
            (x, sum) = (pass.logits_indices(&x)?, pass.logits_indices(&sum)?);
        }
        x = self.finish(0, pass, x)?;
        (x, sum) = self.mlp_norm.forward_for(pass, &x, Some(&sum), &self.mlp.gate_up)?;
        x = self.mlp.forward(pass, &x)?;
        Ok((self.finish(1, pass, x)?, sum))
    }

    /// Only as much as fills the cache of an attention block.
    pub fn store(&self, pass: &mut Pass, x: &Tensor, cos_sin: &[Rows]) -> Result<()> {
        let Mixer::Attention(attention, rope) = &self.mixer else { bail!("the block has no keys to store") };
        let x = self.mixer_norm.forward_for(pass, x, None, &attention.qkv)?.0;
        attention.store(pass, &x, &cos_sin[*rope]).map(drop)
    }

    fn finish(&self, half: usize, pass: &Pass, result: Rows) -> Result<Rows> {
        match &self.result_norms {
            Some(norms) => Ok(norms[half].forward(pass, &result, None)?.0),
            None => Ok(result),
        }
    }
}
