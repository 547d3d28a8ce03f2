//! Gemma 3's text model: mostly sliding layers, which have a rope of their own.

use std::num::{NonZeroU32, NonZeroUsize};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::design::{self, Design, LayerType, Mixing, Sizes};
use super::{ModelSpec, decoder, defaults};
use crate::config::{self, Config};
use crate::layers::AttentionConfig;
use crate::rope::RopeConfig;
use crate::weights::Weights;

const UNSUPPORTED: [&str; 3] =
    ["attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"];

#[derive(Deserialize)]
struct GemmaConfig {
    hidden_activation: Option<String>,
    query_pre_attn_scalar: Option<f32>,
    sliding_window: Option<NonZeroU32>,
    sliding_window_pattern: Option<NonZeroUsize>,
}

pub fn build(json: &Config, weights: &Weights) -> Result<ModelSpec> {
    let (sizes, config): (Sizes, GemmaConfig) = (Sizes::read(json, defaults::GEMMA3)?, config::parse(json)?);
    for key in UNSUPPORTED {
        let off = matches!(json.get(key), None | Some(Value::Null | Value::Bool(false)));
        ensure!(
            off,
            "config.json: {key} is not supported. No release of Gemma 3 for text generation sets it"
        );
    }
    let scale_dim = config.query_pre_attn_scalar.unwrap_or(256.0);
    ensure!(scale_dim > 0.0, "config.json: query_pre_attn_scalar must be above 0");
    let (biased, norm) = (sizes.attention_bias == Some(true), sizes.norm(true));
    let attention = AttentionConfig {
        qkv_bias: biased,
        output_bias: biased,
        qk_norm: Some(norm),
        scale_dim,
        ..sizes.attention()?
    };

    let window = config.sliding_window.map_or(4096, |window| window.get() as usize);
    let period = config.sliding_window_pattern.map_or(6, NonZeroUsize::get);
    let mixing =
        |sliding: bool| Mixing::Attention { window: sliding.then_some(window), rope: sliding.into() };
    let full = rope(json, "full_attention", "rope_theta", json.get("rope_scaling"))?.or_defaults(1e6, 1.0);
    let sliding = rope(json, "sliding_attention", "rope_local_base_freq", None)?.or_defaults(1e4, 1.0);
    let activation = config.hidden_activation.as_deref().unwrap_or("gelu_pytorch_tanh");
    let design = Design {
        root: "model",
        layers: sizes
            .layers_are(LayerType::Sliding, |layer| !(layer + 1).is_multiple_of(period))?
            .into_iter()
            .map(mixing)
            .collect(),
        attention,
        ropes: vec![
            full.build(attention.head_dim, sizes.positions())?,
            sliding.build(attention.head_dim, sizes.positions())?,
        ],
        // Gemma's limit has its scaling in it already.
        max_len: sizes.positions(),
        norm,
        activation: design::activation("hidden_activation", activation)?,
        mlp_bias: false,
        tied: sizes.tie_word_embeddings != Some(false),
        gemma: true,
    };
    decoder::build(&sizes, design, weights)
}

/// The settings for one kind of layer: its section of `rope_parameters`, or else the older `base` key.
fn rope(json: &Config, kind: &str, base: &str, scaling: Option<&Value>) -> Result<RopeConfig> {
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
