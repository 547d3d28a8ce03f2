//! Mixtral: Mistral's attention, with a mixture of experts in every layer.

use std::num::NonZeroU16;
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
use crate::layers::{AttentionConfig, MoeConfig};
use crate::loader::Loader;
use crate::rope::RopeConfig;

const DEFAULTS: Defaults = [32_000, 4096, 14_336, 32, 32, 8, DERIVED, 131_072];

#[derive(Deserialize)]
struct MixtralConfig {
    hidden_act: String,
    num_local_experts: NonZeroU16,
    num_experts_per_tok: NonZeroU16,
    sliding_window: Option<usize>,
}

pub fn load(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let defaults = json!({ "hidden_act": "silu", "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2 });
    let json = &with_defaults(json, defaults);
    let (sizes, config): (Sizes, MixtralConfig) = (Sizes::read(json, DEFAULTS)?, config::parse(json)?);
    let rope = RopeConfig::new(json)?.or_defaults(1e6, 1.0);
    let heads = KvGroup { window: config.sliding_window.filter(|&window| window > 0), ..sizes.heads()? };
    let max_len = rope.max_len(sizes.positions());
    let attention =
        AttentionConfig::new(sizes.hidden(), heads, Arc::new(rope.build(heads.head_dim, sizes.positions())?));
    let moe = MoeConfig {
        hidden: sizes.hidden(),
        intermediate: sizes.intermediate(),
        experts: config.num_local_experts.get().into(),
        top_k: config.num_experts_per_tok.get().into(),
        renormalize: true,
        shared_intermediate: None,
        act_fn: act_fn("hidden_act", &config.hidden_act)?,
        projections: ["w1", "w3", "w2"],
    };

    let decoder = Decoder {
        sizes: &sizes,
        max_len,
        attention: &|_| attention.clone(),
        mlp: &|_, vb, cx| moe.load(&vb.pp("block_sparse_moe"), cx),
    };
    decoder.load("model", vb, cx)
}
