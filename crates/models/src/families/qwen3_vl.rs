//! Qwen3-VL: Qwen3, dense or with experts, with M-RoPE and a vision tower that also adds to its first layers.

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use serde_json::{Value, json};

use super::qwen3_moe::load_text;
use super::sizes::{DERIVED, Defaults};
use crate::causal_lm::CausalLm;
use crate::config::{Config, with_defaults};
use crate::loader::Loader;
use crate::vision::{self, QwenTower, VisionTower};

pub fn load_dense(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    load(json, [151_936, 4096, 22_016, 32, 32, 32, 128, 128_000], json!({ "num_experts": 0 }), vb, cx)
}

pub fn load_moe(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let experts = json!({ "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408 });
    load(json, [151_936, 2048, 5632, 24, 16, 16, DERIVED, 128_000], experts, vb, cx)
}

fn load(
    json: &Config,
    sizes: Defaults,
    experts: Value,
    vb: &VarBuilder,
    cx: &mut Loader,
) -> Result<CausalLm> {
    let defaults = json!({
        "rope_theta": 500_000, "image_token_id": 151_655, "video_token_id": 151_656, "vision_start_token_id": 151_652,
        "vision_end_token_id": 151_653,
    });
    let mut json = with_defaults(&with_defaults(json, defaults), experts);
    json.extend([("norm_topk_prob".into(), true.into()), ("use_sliding_window".into(), false.into())]);
    let lm = load_text(&json, sizes, Some([24, 20, 20]), "model.language_model", vb, cx)?;
    let Some(vision) = vision::wanted_config(&json, cx) else { return Ok(lm) };
    let vision = with_defaults(vision, json!({ "deepstack_visual_indexes": [8, 16, 24] }));
    let tower = QwenTower::new(&json, &vision, lm.embed_tokens.shape.1, vb, cx)?;
    ensure!(
        tower.deepstack_depths().len() < lm.layers.len(),
        "config.json: the model needs more layers than it has deepstack_visual_indexes"
    );
    Ok(CausalLm { vision: Some(Arc::new(tower)), ..lm })
}
