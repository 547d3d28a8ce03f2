//! Llama, and the families that differ from it only in biases, norms and windows.

use std::num::{NonZeroU16, NonZeroU32};

use anyhow::{Result, bail, ensure};
use candle_core::Tensor;
use sconce_ops::{Activation, Rope, Rows};
use serde::Deserialize;

use super::{Architecture, Blueprint};
use crate::cache_plan::CachePlan;
use crate::config::{self, Config};
use crate::layers::{Attention, AttentionConfig, Linear, Mlp, Pass, RmsNorm};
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
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    num_key_value_heads: Option<NonZeroU16>,
    head_dim: Option<NonZeroU16>,
    max_position_embeddings: Option<NonZeroU32>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    /// Null means no window, but an absent key means the default.
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<LayerType>>,
}

fn default_window() -> Option<usize> {
    Some(4096)
}

#[derive(Deserialize, PartialEq, Eq)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    SlidingAttention,
}

impl LlamaConfig {
    fn windows(&self, family: Family) -> Result<Vec<Option<usize>>> {
        let layers = usize::from(self.num_hidden_layers.get());
        let (slides, first) = match family {
            Family::Llama => (false, 0),
            Family::Mistral => (true, 0),
            Family::Qwen2 | Family::Qwen3 => {
                (self.use_sliding_window == Some(true), self.max_window_layers.unwrap_or(28))
            }
        };
        let window = self.sliding_window.filter(|&window| slides && window > 0);
        let Some(kinds) = &self.layer_types else {
            return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
        };
        ensure!(
            kinds.len() == layers,
            "config.json: layer_types has {} entries for {layers} layers",
            kinds.len()
        );
        Ok(kinds.iter().map(|kind| window.filter(|_| *kind == LayerType::SlidingAttention)).collect())
    }

    fn attention(&self, family: Family, eps: f32) -> Result<AttentionConfig> {
        let (hidden, heads) = (self.hidden_size.get() as usize, usize::from(self.num_attention_heads.get()));
        let kv_heads = self.num_key_value_heads.map_or(heads, |heads| heads.get().into());
        ensure!(
            heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads cannot share {kv_heads} KV heads evenly"
        );
        let biased = self.attention_bias == Some(true) && matches!(family, Family::Llama | Family::Qwen3);
        Ok(AttentionConfig {
            hidden,
            heads,
            kv_heads,
            head_dim: self.head_dim.map_or(hidden / heads, |dim| dim.get().into()),
            qkv_bias: biased || family == Family::Qwen2,
            output_bias: biased,
            qk_norm: (family == Family::Qwen3).then_some(eps),
        })
    }
}

struct Block {
    input_norm: RmsNorm,
    attention: Attention,
    post_attention_norm: RmsNorm,
    mlp: Mlp,
}

struct Llama {
    embedding: Linear,
    rope: Rope,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
}

pub fn build(family: Family, json: &Config, weights: &Weights) -> Result<Blueprint> {
    let (config, rope): (LlamaConfig, _) = (config::parse(json)?, RopeConfig::new(json)?);
    let (vocab_size, inner) = (config.vocab_size.get() as usize, config.intermediate_size.get() as usize);
    let positions = config.max_position_embeddings.map_or(2048, |positions| positions.get() as usize);
    let eps = config.rms_norm_eps.unwrap_or(1e-6);
    let attention @ AttentionConfig { hidden, heads, kv_heads, head_dim, .. } =
        config.attention(family, eps)?;
    let mlp_bias = family == Family::Llama && config.mlp_bias == Some(true);
    let activation = match config.hidden_act.as_deref() {
        None | Some("silu" | "swish") => Activation::Silu,
        Some("gelu_pytorch_tanh" | "gelu_new") => Activation::GeluTanh,
        Some(other) => {
            bail!("config.json: hidden_act {other:?} is not supported; silu and gelu_pytorch_tanh are")
        }
    };
    let cache = CachePlan::new(&config.windows(family)?);

    let model = weights.at("model");
    let embedding = Linear::new(&model, &[("embed_tokens", vocab_size)], hidden, false);
    let blocks = cache.seats.iter().enumerate().map(|(index, &seat)| {
        let layer = model.at("layers").at(index);
        Block {
            input_norm: RmsNorm::new(&layer, "input_layernorm", hidden, eps),
            attention: Attention::new(&layer.at("self_attn"), attention, seat),
            post_attention_norm: RmsNorm::new(&layer, "post_attention_layernorm", hidden, eps),
            mlp: Mlp::new(&layer.at("mlp"), hidden, inner, mlp_bias, activation),
        }
    });
    let network = Box::new(Llama {
        rope: rope.build(head_dim, positions)?,
        blocks: blocks.collect(),
        norm: RmsNorm::new(&model, "norm", hidden, eps),
        head: match config.tie_word_embeddings {
            Some(true) => embedding.clone(),
            _ => Linear::new(weights, &[("lm_head", vocab_size)], hidden, false),
        },
        embedding,
    });
    // Four of the hidden size are a norm's inputs and results. Rotations are F32.
    let numbers_per_row = 4 * hidden + attention.numbers_per_row() + 3 * inner + 2 * head_dim;
    let max_len = rope.max_len(positions);
    Ok(Blueprint { network, vocab_size, max_len, heads, kv_heads, head_dim, cache, numbers_per_row })
}

impl Architecture for Llama {
    fn forward(&self, pass: &mut Pass) -> candle_core::Result<Rows> {
        let rotations = pass.backend.rotations(&self.rope, &pass.inputs.positions)?;
        let (mut x, mut residual) = (self.embedding.embed(&pass.inputs.tokens)?, None);
        for (index, block) in self.blocks.iter().enumerate() {
            let mut sum;
            (x, sum) = block.input_norm.forward(pass, &x, residual.take().as_deref())?;
            x = block.attention.forward(pass, &x, &rotations)?;
            if index + 1 == self.blocks.len() {
                // The other rows have filled the cache, which is all that they were for.
                let wanted = |rows: &Rows| pass.backend.select(rows, &pass.inputs.wanted);
                (x, sum) = (wanted(&x)?, wanted(&sum)?);
            }
            (x, sum) = block.post_attention_norm.forward(pass, &x, Some(&sum))?;
            (x, residual) = (block.mlp.forward(pass, &x)?, Some(sum));
        }
        Ok(self.norm.forward(pass, &x, residual.as_deref())?.0)
    }

    fn logits(&self, hidden: &Tensor) -> candle_core::Result<Rows> {
        self.head.logits(hidden)
    }
}
