//! Qwen3.5, also released as 3.6 and 3.8: gated delta nets, with gated attention between them.

use std::num::{NonZeroU16, NonZeroUsize};

use anyhow::{Result, ensure};
use sconce_ops::{ActFn, DELTA_TAPS, DeltaShape};
use serde::Deserialize;

use super::design::{Design, LayerType, Mixing, Sizes};
use super::tower::{Tower, TowerConfig};
use super::{ModelSpec, decoder, defaults};
use crate::config::{self, Config};
use crate::layers::AttentionConfig;
use crate::rope::RopeConfig;
use crate::weights::Weights;

#[derive(Deserialize)]
struct QwenConfig {
    hidden_act: Option<String>,
    full_attention_interval: Option<NonZeroUsize>,
    linear_conv_kernel_dim: Option<usize>,
    linear_num_key_heads: NonZeroU16,
    linear_num_value_heads: NonZeroU16,
    linear_key_head_dim: NonZeroU16,
    linear_value_head_dim: NonZeroU16,
    output_gate_type: Option<String>,
    mtp_num_hidden_layers: usize,
}

impl QwenConfig {
    fn delta(&self, layers: usize, hidden: usize) -> Result<DeltaShape> {
        let [key_heads, value_heads, key_dim, value_dim] = [
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        ]
        .map(|size| usize::from(size.get()));
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "config.json: {value_heads} linear value heads cannot share {key_heads} key heads evenly"
        );
        ensure!(
            self.linear_conv_kernel_dim.is_none_or(|conv_weight| conv_weight == DELTA_TAPS),
            "config.json: linear_conv_kernel_dim must be {DELTA_TAPS}"
        );
        for (key, name) in [("hidden_act", &self.hidden_act), ("output_gate_type", &self.output_gate_type)] {
            ensure!(
                matches!(name.as_deref(), None | Some("silu" | "swish")),
                "config.json: {key} must be silu"
            );
        }
        ensure!(
            self.mtp_num_hidden_layers <= 1,
            "config.json: an MTP head of several layers is not supported"
        );
        let carried = self.mtp_num_hidden_layers * hidden;
        Ok(DeltaShape { layers, key_heads, value_heads, key_dim, value_dim, carried })
    }
}

pub fn build(json: &Config, weights: &Weights) -> Result<ModelSpec> {
    let (sizes, config): (Sizes, QwenConfig) =
        (Sizes::read(json, defaults::QWEN3_5)?, config::parse(&defaults::with_qwen3_5_parts(json))?);
    let (biased, norm) = (sizes.attention_bias == Some(true), sizes.norm(true));
    let attention = AttentionConfig {
        qkv_bias: biased,
        output_bias: biased,
        qk_norm: Some(norm),
        gated: true,
        ..sizes.attention()?
    };
    let period = config.full_attention_interval.map_or(4, NonZeroUsize::get);
    let recurrent = sizes.layers_are(LayerType::Linear, |layer| !(layer + 1).is_multiple_of(period))?;
    let delta = config.delta(recurrent.iter().filter(|&&recurs| recurs).count(), attention.hidden)?;
    let mixing =
        |recurs| if recurs { Mixing::Delta(delta) } else { Mixing::Attention { window: None, rope: 0 } };
    let rope = RopeConfig::new(json)?.or_defaults(1e4, 0.25);
    let design = Design {
        root: "model.language_model",
        layers: recurrent.into_iter().map(mixing).collect(),
        attention,
        ropes: vec![rope.interleaved(rope.build(attention.head_dim, sizes.positions())?)],
        max_len: rope.max_len(sizes.positions()),
        norm,
        activation: ActFn::Silu,
        mlp_bias: false,
        tied: sizes.tie_word_embeddings == Some(true),
        gemma: false,
    };
    decoder::build(&sizes, design, weights)
}

pub fn build_with_tower(json: &Config, weights: &Weights) -> Result<ModelSpec> {
    #[derive(Deserialize)]
    struct Vision {
        vision_config: Option<TowerConfig>,
        image_token_id: u32,
    }

    let spec = build(json, weights)?;
    let Vision { vision_config: Some(config), image_token_id } =
        config::parse(&defaults::with_qwen3_5_parts(json))?
    else {
        return Ok(spec);
    };
    let tower = Tower::new(&config, image_token_id, spec.attention.hidden, weights)?;
    let elements_per_row = spec.elements_per_row + tower.merger_elements_per_row();
    Ok(ModelSpec { tower: Some(tower), elements_per_row, ..spec })
}
