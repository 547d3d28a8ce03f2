//! Phi-3, 3.5 and 4: Llama's layer with merged projections, and partial or long RoPE.

use std::sync::Arc;

use anyhow::Result;
use candle_nn::VarBuilder;
use sconce_ops::KvGroup;
use serde::Deserialize;
use serde_json::json;

use super::llama::Decoder;
use super::sizes::{DERIVED, Defaults, Sizes, act_fn};
use crate::causal_lm::CausalLm;
use crate::config::{self, Config, with_defaults};
use crate::layers::{AttentionConfig, FeedForward, Mlp};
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
    let max_len = sizes.positions();
    let act_fn = act_fn("hidden_act", &config.hidden_act)?;
    let heads = KvGroup { window: config.sliding_window.filter(|&window| window > 0), ..sizes.heads()? };
    let served_len = cx.wanted.max_model_len.unwrap_or(max_len);
    let rope = RopeConfig::new(json)?.build_long(heads.head_dim, max_len, served_len)?;
    let attention = AttentionConfig {
        stored_merged: true,
        ..AttentionConfig::new(sizes.hidden(), heads, Arc::new(rope))
    };

    let decoder = Decoder {
        sizes: &sizes,
        max_len,
        attention: &|_| attention.clone(),
        mlp: &|_, vb, cx| Mlp::stored_merged(sizes.mlp(), act_fn, &vb.pp("mlp"), cx).map(FeedForward::Dense),
    };
    decoder.load("model", vb, cx)
}
