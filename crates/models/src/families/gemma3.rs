//! Gemma 3: mostly sliding layers, which have a rope of their own. From 4B on it takes images.

use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{KvGroup, Mask};
use serde::Deserialize;
use serde_json::Value;

use super::sizes::{Defaults, LayerType, Sizes, act_fn};
use crate::causal_lm::{CausalLm, DecoderLayer};
use crate::config::{self, Config};
use crate::layers::{
    Attention, AttentionConfig, Deferred, Embedding, Mlp, NormConfig, Residual, RmsNorm, Step,
};
use crate::loader::Loader;
use crate::rope::RopeConfig;
use crate::vision::{self, SiglipTower};

const DEFAULTS: Defaults = [262_208, 2304, 9216, 26, 8, 4, 256, 131_072];
const UNSUPPORTED: [&str; 3] =
    ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"];

#[derive(Deserialize)]
struct GemmaConfig {
    hidden_activation: Option<String>,
    query_pre_attn_scalar: Option<f32>,
    sliding_window: Option<NonZeroU32>,
    sliding_window_pattern: Option<NonZeroUsize>,
}

struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
}

impl DecoderLayer for Layer {
    fn forward(
        &self,
        step: &mut Step,
        x: Deferred,
        residual: &mut Residual,
    ) -> candle_core::Result<Deferred> {
        let x = self.self_attn.forward(step, self.input_layernorm.add_norm(step, x, residual)?)?;
        let x = self.post_attention_layernorm.after(step.drop_unused_rows(x, residual)?);
        let x = self.mlp.forward(step, self.pre_feedforward_layernorm.add_norm(step, x, residual)?)?;
        Ok(self.post_feedforward_layernorm.after(x))
    }
}

pub fn load(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    load_text(json, Mask::Causal, [&vb.pp("model"), vb], cx)
}

pub fn load_with_vision(json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let vision = vision::wanted_config(json, cx);
    let mask = if vision.is_some() { Mask::BidirectionalImages } else { Mask::Causal };
    let lm = load_text(json, mask, [&vb.pp("language_model.model"), vb], cx)?;
    let Some(vision) = vision else { return Ok(lm) };
    let tower = SiglipTower::new(json, vision, lm.embed_tokens.shape.1, vb, cx)?;
    Ok(CausalLm { vision: Some(Arc::new(tower)), ..lm })
}

/// Loads the language model, whose tensors are under `model`. Its head is under `vb`.
fn load_text(json: &Config, mask: Mask, [model, vb]: [&VarBuilder; 2], cx: &mut Loader) -> Result<CausalLm> {
    let (sizes, config): (Sizes, GemmaConfig) = (Sizes::read(json, DEFAULTS)?, config::parse(json)?);
    for key in UNSUPPORTED {
        let off = matches!(json.get(key), None | Some(Value::Null | Value::Bool(false)));
        ensure!(
            off,
            "config.json: {key} is not supported. No release of Gemma 3 for text generation sets it"
        );
    }
    let scale_dim = config.query_pre_attn_scalar.unwrap_or(256.0);
    ensure!(scale_dim > 0.0, "config.json: query_pre_attn_scalar must be above 0");
    let (biased, norm, heads) = (sizes.attention_bias == Some(true), sizes.norm(true), sizes.heads()?);
    let window = config.sliding_window.map_or(4096, |window| window.get() as usize);
    let period = config.sliding_window_pattern.map_or(6, NonZeroUsize::get);
    let act_fn =
        act_fn("hidden_activation", config.hidden_activation.as_deref().unwrap_or("gelu_pytorch_tanh"))?;
    let attention = |rope: RopeConfig, window| {
        let rope = Arc::new(rope.build(heads.head_dim, sizes.positions())?);
        anyhow::Ok(AttentionConfig {
            qkv_bias: biased,
            output_bias: biased,
            qk_norm: Some(NormConfig { width: heads.head_dim, ..norm }),
            scale_dim,
            ..AttentionConfig::new(sizes.hidden(), KvGroup { window, mask, ..heads }, rope)
        })
    };
    let full = rope(json, "full_attention", "rope_theta", json.get("rope_scaling"))?.or_defaults(1e6, 1.0);
    let sliding = rope(json, "sliding_attention", "rope_local_base_freq", None)?.or_defaults(1e4, 1.0);
    let (full, sliding) = (attention(full, None)?, attention(sliding, Some(window))?);

    let tied = sizes.tie_word_embeddings != Some(false);
    let embed_tokens = Embedding::new(sizes.table(), tied, &model.pp("embed_tokens"), cx)?;
    let embed_tokens = embed_tokens.scaled((sizes.hidden() as f32).sqrt());
    let mut layers = Vec::new();
    for slides in sizes.layers_are(LayerType::Sliding, |layer| !(layer + 1).is_multiple_of(period))? {
        let vb = model.pp("layers").pp(layers.len());
        layers.push(Layer {
            input_layernorm: RmsNorm::new(norm, &vb.pp("input_layernorm"), cx)?,
            self_attn: Attention::new(if slides { &sliding } else { &full }, &vb.pp("self_attn"), cx)?,
            post_attention_layernorm: RmsNorm::new(norm, &vb.pp("post_attention_layernorm"), cx)?,
            pre_feedforward_layernorm: RmsNorm::new(norm, &vb.pp("pre_feedforward_layernorm"), cx)?,
            mlp: Mlp::new(sizes.mlp(), false, act_fn, &vb.pp("mlp"), cx)?,
            post_feedforward_layernorm: RmsNorm::new(norm, &vb.pp("post_feedforward_layernorm"), cx)?,
        });
    }
    let norm = RmsNorm::new(norm, &model.pp("norm"), cx)?;
    // Gemma's limit has its RoPE scaling in it already.
    Ok(CausalLm {
        overflows_f16: true,
        ..CausalLm::new(embed_tokens, layers, norm, sizes.positions(), vb, cx)?
    })
}

/// The settings for one kind of layer: its section of `rope_parameters`, or else the older `base` key.
pub fn rope(json: &Config, kind: &str, base: &str, scaling: Option<&Value>) -> Result<RopeConfig> {
    let mut section = Config::new();
    if let Some(Value::Object(kinds)) = json.get("rope_parameters") {
        section.extend(kinds.get(kind).and_then(Value::as_object).cloned().unwrap_or_default());
        // A user's overrides name no kind, and are for the layers that see far.
        section.extend(kinds.clone().into_iter().filter(|_| kind == "full_attention"));
    }
    let section = Some(&Value::Object(section));
    let keys = [("rope_theta", json.get(base)), ("rope_parameters", section), ("rope_scaling", scaling)];
    RopeConfig::new(
        &keys.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?.clone()))).collect(),
    )
}
