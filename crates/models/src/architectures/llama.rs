//! Llama, and the families that differ from it only in biases, norms and windows.

use anyhow::Result;
use serde::Deserialize;

use super::design::{self, Design, LayerType, Mixing, Sizes};
use super::{ModelSpec, decoder, defaults};
use crate::config::{self, Config};
use crate::layers::AttentionConfig;
use crate::rope::RopeConfig;
use crate::weights::Weights;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

#[derive(Deserialize)]
struct LlamaConfig {
    hidden_act: Option<String>,
    mlp_bias: Option<bool>,
    /// Null means no window, but an absent key means the default.
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
}

fn default_window() -> Option<usize> {
    Some(4096)
}

pub fn build(family: Family, json: &Config, weights: &Weights) -> Result<ModelSpec> {
    let defaults = match family {
        Family::Llama => defaults::LLAMA,
        Family::Mistral => defaults::MISTRAL,
        Family::Qwen2 => defaults::QWEN2,
        Family::Qwen3 => defaults::QWEN3,
    };
    let (sizes, config, rope): (Sizes, LlamaConfig, _) =
        (Sizes::read(json, defaults)?, config::parse(json)?, RopeConfig::new(json)?);
    let (slides, first) = match family {
        Family::Llama => (false, 0),
        Family::Mistral => (true, 0),
        Family::Qwen2 | Family::Qwen3 => {
            (config.use_sliding_window == Some(true), config.max_window_layers.unwrap_or(28))
        }
    };
    let window = config.sliding_window.filter(|&window| slides && window > 0);
    let mixing = |sliding| Mixing::Attention { window: window.filter(|_| sliding), rope: 0 };
    let biased = sizes.attention_bias == Some(true) && matches!(family, Family::Llama | Family::Qwen3);
    let attention = AttentionConfig {
        qkv_bias: biased || family == Family::Qwen2,
        output_bias: biased,
        qk_norm: (family == Family::Qwen3).then_some(sizes.norm(false)),
        ..sizes.attention()?
    };
    let design = Design {
        root: "model",
        layers: sizes
            .layers_are(LayerType::Sliding, |layer| layer >= first)?
            .into_iter()
            .map(mixing)
            .collect(),
        attention,
        ropes: vec![rope.build(attention.head_dim, sizes.positions())?],
        max_len: rope.max_len(sizes.positions()),
        norm: sizes.norm(false),
        activation: design::activation("hidden_act", config.hidden_act.as_deref().unwrap_or("silu"))?,
        mlp_bias: family == Family::Llama && config.mlp_bias == Some(true),
        tied: sizes.tie_word_embeddings == Some(true),
        gemma: false,
    };
    decoder::build(&sizes, design, weights)
}
