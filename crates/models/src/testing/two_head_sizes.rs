//! A family that no release has. It reads a Llama checkpoint, and gives each odd layer half as many heads of twice the
//! size, and a window.

use std::sync::Arc;

use anyhow::Result;
use candle_nn::VarBuilder;
use sconce_ops::KvGroup;

use crate::causal_lm::{CausalLm, DecoderLayer};
use crate::config::Config;
use crate::families::Sizes;
use crate::layers::{Attention, AttentionConfig, Deferred, Embedding, Mlp, Residual, RmsNorm, Step};
use crate::loader::Loader;
use crate::rope::RopeConfig;

struct Layer([RmsNorm; 2], Attention, Mlp);

impl DecoderLayer for Layer {
    fn forward(
        &self,
        step: &mut Step,
        x: Deferred,
        residual: &mut Residual,
    ) -> candle_core::Result<Deferred> {
        let Self(norms, attention, mlp) = self;
        let x = attention.forward(step, norms[0].add_norm(step, x, residual)?)?;
        mlp.forward(step, norms[1].add_norm(step, x, residual)?)
    }
}

pub fn load(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let (sizes, model) = (Sizes::read(json, Default::default())?, vb.pp("model"));
    let (even, norm) = (sizes.heads()?, sizes.norm(false));
    let odd =
        KvGroup { window: Some(40), ..KvGroup::plain(even.heads / 2, even.kv_heads / 2, 2 * even.head_dim) };
    let embed_tokens = Embedding::new(sizes.table(), false, &model.pp("embed_tokens"), cx)?;
    let mut layers = Vec::new();
    for heads in [even, odd].into_iter().cycle().take(sizes.layers()) {
        let vb = model.pp("layers").pp(layers.len());
        let rope = Arc::new(RopeConfig::new(json)?.build(heads.head_dim, sizes.positions())?);
        layers.push(Layer(
            [
                RmsNorm::new(norm, &vb.pp("input_layernorm"), cx)?,
                RmsNorm::new(norm, &vb.pp("post_attention_layernorm"), cx)?,
            ],
            Attention::new(&AttentionConfig::new(sizes.hidden(), heads, rope), &vb.pp("self_attn"), cx)?,
            Mlp::new(
                (sizes.hidden(), sizes.intermediate()),
                false,
                sconce_ops::ActFn::Silu,
                &vb.pp("mlp"),
                cx,
            )?,
        ));
    }
    CausalLm::new(embed_tokens, layers, RmsNorm::new(norm, &model.pp("norm"), cx)?, sizes.positions(), vb, cx)
}
