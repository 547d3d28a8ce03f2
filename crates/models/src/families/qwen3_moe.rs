//! Qwen3's mixtures of experts, such as Qwen3-30B-A3B.

use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use anyhow::Result;
use candle_nn::VarBuilder;
use sconce_ops::KvGroup;
use serde::Deserialize;
use serde_json::json;

use super::llama::{Decoder, default_window};
use super::sizes::{DERIVED, Defaults, Sizes, act_fn};
use crate::causal_lm::CausalLm;
use crate::config::{self, Config, with_defaults};
use crate::layers::{AttentionConfig, FeedForward, GATE_UP_DOWN, Mlp, MoeConfig, NormConfig};
use crate::loader::Loader;
use crate::rope::RopeConfig;

const DEFAULTS: Defaults = [151_936, 2048, 6144, 24, 32, 4, DERIVED, 32_768];

#[derive(Deserialize)]
struct MoeFamilyConfig {
    hidden_act: String,
    num_experts: u16,
    /// The name under which transformers 5 saves `num_experts`.
    num_local_experts: Option<u16>,
    num_experts_per_tok: NonZeroU16,
    moe_intermediate_size: NonZeroU32,
    norm_topk_prob: bool,
    decoder_sparse_step: NonZeroUsize,
    mlp_only_layers: Vec<usize>,
    use_sliding_window: bool,
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
}

pub fn load(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    load_text(json, DEFAULTS, None, "model", vb, cx)
}

/// Loads the language model from under `module`, and its head from under `root`. With `mrope_sections`, RoPE is
/// interleaved M-RoPE.
pub fn load_text(
    json: &Config,
    sizes: Defaults,
    mrope_sections: Option<[usize; 3]>,
    module: &str,
    root: &VarBuilder,
    cx: &mut Loader,
) -> Result<CausalLm> {
    let defaults = json!({
        "hidden_act": "silu", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": [], "use_sliding_window": false,
    });
    let (sizes, rope) = (Sizes::read(json, sizes)?, RopeConfig::new(json)?);
    let config: MoeFamilyConfig = config::parse(&with_defaults(json, defaults))?;
    let (norm, max_len) = (sizes.norm(false), rope.max_len(sizes.positions()));
    let window = config.sliding_window.filter(|&window| config.use_sliding_window && window > 0);
    let heads = KvGroup { window, ..sizes.heads()? };
    let biased = sizes.attention_bias == Some(true);
    let plain = rope.build(heads.head_dim, sizes.positions())?;
    let rope = match mrope_sections {
        Some(sections) => rope.interleaved(plain, sections),
        None => plain,
    };
    let attention = AttentionConfig {
        qkv_bias: biased,
        output_bias: biased,
        qk_norm: Some(NormConfig { width: heads.head_dim, ..norm }),
        ..AttentionConfig::new(sizes.hidden(), heads, Arc::new(rope))
    };
    let moe = MoeConfig {
        hidden: sizes.hidden(),
        intermediate: config.moe_intermediate_size.get() as usize,
        experts: config.num_local_experts.unwrap_or(config.num_experts).into(),
        top_k: config.num_experts_per_tok.get().into(),
        renormalize: config.norm_topk_prob,
        shared_intermediate: None,
        projections: GATE_UP_DOWN,
        act_fn: act_fn("hidden_act", &config.hidden_act)?,
    };

    let is_sparse = |layer: usize| {
        moe.experts > 0
            && !config.mlp_only_layers.contains(&layer)
            && (layer + 1).is_multiple_of(config.decoder_sparse_step.get())
    };
    let decoder = Decoder {
        sizes: &sizes,
        max_len,
        attention: &|_| attention.clone(),
        mlp: &|layer, vb, cx| match is_sparse(layer) {
            true => moe.load(&vb.pp("mlp"), cx),
            false => Mlp::new(sizes.mlp(), false, moe.act_fn, &vb.pp("mlp"), cx).map(FeedForward::Dense),
        },
    };
    decoder.load(module, root, cx)
}
