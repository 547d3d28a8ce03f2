//! gpt-oss: Llama's layer with attention sinks, a window in every other one, and experts with biases and clamps.

use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, ClampedSwiglu, ExpertVectors, KvGroup};
use serde::Deserialize;
use serde_json::json;

use super::llama::Decoder;
use super::sizes::{Defaults, LayerType, Sizes};
use crate::causal_lm::CausalLm;
use crate::config::{self, Config, with_defaults};
use crate::layers::{AttentionConfig, FeedForward, GATE_UP_DOWN, MoeConfig, MoeExtras};
use crate::loader::Loader;
use crate::rope::RopeConfig;

const DEFAULTS: Defaults = [201_088, 2880, 2880, 36, 64, 8, 64, 131_072];

#[derive(Deserialize)]
struct GptOssConfig {
    num_local_experts: NonZeroU16,
    num_experts_per_tok: NonZeroU16,
    sliding_window: NonZeroU32,
    swiglu_alpha: f32,
    swiglu_limit: f32,
}

pub fn load(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let mut defaults = json!({
        "num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128, "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
        "rms_norm_eps": 1e-5, "rope_theta": 150_000,
    });
    let lacks = |key: &str| json.get(key).is_none_or(|section| section.is_null());
    if lacks("rope_scaling") && lacks("rope_parameters") {
        defaults["rope_scaling"] = json!({
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096,
        });
    }
    let json = &with_defaults(json, defaults);
    let (sizes, config): (Sizes, GptOssConfig) = (Sizes::read(json, DEFAULTS)?, config::parse(json)?);
    ensure!(config.swiglu_limit > 0.0, "config.json: swiglu_limit must be above 0");
    let (heads, rope) = (sizes.heads()?, RopeConfig::new(json)?);
    let (max_len, biased) = (rope.max_len(sizes.positions()), sizes.attention_bias != Some(false));
    let rope = Arc::new(rope.build(heads.head_dim, sizes.positions())?);
    let moe @ MoeConfig { hidden, intermediate, experts, .. } = MoeConfig {
        hidden: sizes.hidden(),
        intermediate: sizes.intermediate(),
        experts: config.num_local_experts.get().into(),
        top_k: config.num_experts_per_tok.get().into(),
        renormalize: true,
        shared_intermediate: None,
        act_fn: ActFn::Silu,
        projections: GATE_UP_DOWN,
    };
    let clamped = Some(ClampedSwiglu { alpha: config.swiglu_alpha, limit: config.swiglu_limit });
    let slides = sizes.layers_are(LayerType::Sliding, |layer| layer % 2 == 0)?;

    let decoder = Decoder {
        sizes: &sizes,
        max_len,
        attention: &|layer| {
            let window = slides[layer].then_some(config.sliding_window.get() as usize);
            AttentionConfig {
                qkv_bias: biased,
                output_bias: biased,
                sinks: true,
                ..AttentionConfig::new(hidden, KvGroup { window, ..heads }, rope.clone())
            }
        },
        mlp: &|_, vb, cx| {
            let vectors = ExpertVectors {
                router_bias: Some(vb.get(experts, "mlp.router.bias")?),
                gate_up_bias: Some(vb.get((experts, 2 * intermediate), "mlp.experts.gate_up_proj_bias")?),
                down_bias: Some(vb.get((experts, hidden), "mlp.experts.down_proj_bias")?),
                scales: None,
            };
            let extras = MoeExtras { router: "router", clamped, vectors };
            moe.load_with(extras, &vb.pp("mlp"), cx).map(FeedForward::Sparse)
        },
    };
    Ok(CausalLm { overflows_f16: true, ..decoder.load("model", vb, cx)? })
}
