//! Qwen3.5's and 3.6's mixtures of experts, such as Qwen3.5-35B-A3B. Only their MLPs differ from the dense models'.

use std::num::{NonZeroU16, NonZeroU32};

use anyhow::Result;
use candle_nn::VarBuilder;
use sconce_ops::ActFn;
use serde::Deserialize;
use serde_json::json;

use super::qwen3_5::Variant;
use super::sizes::Sizes;
use crate::config::{self, Config, with_defaults};
use crate::layers::{FeedForward, GATE_UP_DOWN, MoeConfig};
use crate::loader::Loader;

/// The default `intermediate_size` is 1, since no layer uses it.
pub const MOE: Variant = Variant { defaults: [248_320, 2048, 1, 40, 16, 2, 256, 32_768], feed_forward };

#[derive(Deserialize)]
struct ExpertsConfig {
    num_experts: NonZeroU16,
    num_experts_per_tok: NonZeroU16,
    moe_intermediate_size: NonZeroU32,
    shared_expert_intermediate_size: NonZeroU32,
}

fn feed_forward(json: &Config, sizes: &Sizes, vb: &VarBuilder, cx: &Loader) -> Result<FeedForward> {
    let defaults = json!({
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    });
    let config: ExpertsConfig = config::parse(&with_defaults(json, defaults))?;
    let moe = MoeConfig {
        hidden: sizes.hidden(),
        intermediate: config.moe_intermediate_size.get() as usize,
        experts: config.num_experts.get().into(),
        top_k: config.num_experts_per_tok.get().into(),
        renormalize: true,
        shared_intermediate: Some(config.shared_expert_intermediate_size.get() as usize),
        act_fn: ActFn::Silu,
        projections: GATE_UP_DOWN,
    };
    moe.load(vb, cx)
}
