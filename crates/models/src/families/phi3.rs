//! Phi-3, 3.5 and 4: Llama's layer with merged projections, and partial or long RoPE.

use std::sync::Arc;

use anyhow::Result;
use candle_nn::VarBuilder;
use sconce_ops::KvGroup;
use serde::Deserialize;
use serde_json::json;

use super::llama::Layer;
use super::sizes::{DERIVED, Defaults, Sizes, act_fn};
use crate::causal_lm::CausalLm;
use crate::config::{self, Config, with_defaults};
use crate::layers::{Attention, AttentionConfig, Embedding, FeedForward, Mlp, RmsNorm};
use crate::loader::Loader;
use crate::rope::RopeConfig;

const DEFAULTS: Defaults = [32_064, 3072, 8192, 32, 32, DERIVED, DERIVED, 4096];

#[derive(Deserialize)]
struct Phi3Config {
    hidden_act: String,
    sliding_window: Option<usize>,
}

pub fn load(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let defaults =
        json!({ "hidden_act": "silu", "rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096 });
    let json = &with_defaults(json, defaults);
    let (sizes, config): (Sizes, Phi3Config) = (Sizes::read(json, DEFAULTS)?, config::parse(json)?);
    let (norm, max_len) = (sizes.norm(false), sizes.positions());
    let act_fn = act_fn("hidden_act", &config.hidden_act)?;
    let heads = KvGroup { window: config.sliding_window.filter(|&window| window > 0), ..sizes.heads()? };
    let rope = RopeConfig::new(json)?.build_long(
        heads.head_dim,
        max_len,
        cx.wanted.max_model_len.unwrap_or(max_len),
    )?;
    let attention = AttentionConfig {
        stored_merged: true,
        ..AttentionConfig::new(sizes.hidden(), heads, Arc::new(rope))
    };

    let (model, tied) = (vb.pp("model"), sizes.tie_word_embeddings == Some(true));
    let embed_tokens = Embedding::new(sizes.table(), tied, &model.pp("embed_tokens"), cx)?;
    let mut layers = Vec::new();
    for index in 0..sizes.layers() {
        let vb = model.pp("layers").pp(index);
        layers.push(Layer {
            input_layernorm: RmsNorm::new(norm, &vb.pp("input_layernorm"), cx)?,
            self_attn: Attention::new(&attention, &vb.pp("self_attn"), cx)?,
            post_attention_layernorm: RmsNorm::new(norm, &vb.pp("post_attention_layernorm"), cx)?,
            mlp: FeedForward::Dense(Mlp::stored_merged(
                (sizes.hidden(), sizes.intermediate()),
                act_fn,
                &vb.pp("mlp"),
                cx,
            )?),
        });
    }
    CausalLm::new(embed_tokens, layers, RmsNorm::new(norm, &model.pp("norm"), cx)?, max_len, vb, cx)
}
