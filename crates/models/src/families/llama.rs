//! Llama, and the families that differ from it only in biases, norms and windows.

use std::sync::Arc;

use anyhow::Result;
use candle_nn::VarBuilder;
use sconce_ops::KvGroup;
use serde::Deserialize;

use super::sizes::{DERIVED, LayerType, Sizes, act_fn};
use crate::causal_lm::{CausalLm, DecoderLayer};
use crate::config::{self, Config};
use crate::layers::{
    Attention, AttentionConfig, Deferred, Embedding, FeedForward, Mlp, NormConfig, Residual, RmsNorm, Step,
};
use crate::loader::Loader;
use crate::rope::RopeConfig;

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
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
}

/// The `sliding_window` of a config that lacks the key. Null, in contrast, means no window.
pub fn default_window() -> Option<usize> {
    Some(4096)
}

struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

impl DecoderLayer for Layer {
    fn forward(
        &self,
        step: &mut Step,
        x: Deferred,
        residual: &mut Residual,
    ) -> candle_core::Result<Deferred> {
        let x = self.self_attn.forward(step, self.input_layernorm.add_norm(step, x, residual)?)?;
        let x = step.drop_unused_rows(x, residual)?;
        self.mlp.forward(step, self.post_attention_layernorm.add_norm(step, x, residual)?)
    }
}

/// A model made of Llama's layers. Its family supplies each layer's attention and MLP.
pub struct Decoder<'a> {
    pub sizes: &'a Sizes,
    pub max_len: usize,
    /// Takes the layer's index.
    pub attention: &'a dyn Fn(usize) -> AttentionConfig,
    /// Takes the layer's index, and a `VarBuilder` at the layer.
    pub mlp: &'a dyn Fn(usize, &VarBuilder, &Loader) -> Result<FeedForward>,
}

impl Decoder<'_> {
    /// Loads the head from under `root`, and all else from under its submodule `module`.
    pub fn load(self, module: &str, root: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
        let Self { sizes, max_len, attention, mlp } = self;
        let (model, norm) = (root.pp(module), sizes.norm(false));
        let tied = sizes.tie_word_embeddings == Some(true);
        let embed_tokens = Embedding::new(sizes.table(), tied, &model.pp("embed_tokens"), cx)?;
        let mut layers = Vec::new();
        for index in 0..sizes.layers() {
            let vb = model.pp("layers").pp(index);
            layers.push(Layer {
                input_layernorm: RmsNorm::new(norm, &vb.pp("input_layernorm"), cx)?,
                self_attn: Attention::new(&attention(index), &vb.pp("self_attn"), cx)?,
                post_attention_layernorm: RmsNorm::new(norm, &vb.pp("post_attention_layernorm"), cx)?,
                mlp: mlp(index, &vb, cx)?,
            });
        }
        CausalLm::new(embed_tokens, layers, RmsNorm::new(norm, &model.pp("norm"), cx)?, max_len, root, cx)
    }
}

pub fn load(family: Family, json: &Config, vb: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    let defaults = match family {
        Family::Llama => [32_000, 4096, 11_008, 32, 32, DERIVED, DERIVED, 2048],
        Family::Mistral => [32_000, 4096, 14_336, 32, 32, 8, DERIVED, 131_072],
        Family::Qwen2 => [151_936, 4096, 22_016, 32, 32, 32, DERIVED, 32_768],
        Family::Qwen3 => [151_936, 4096, 22_016, 32, 32, 32, 128, 32_768],
    };
    let (sizes, config, rope): (Sizes, LlamaConfig, _) =
        (Sizes::read(json, defaults)?, config::parse(json)?, RopeConfig::new(json)?);
    let (has_window, first_sliding) = match family {
        Family::Llama => (false, 0),
        Family::Mistral => (true, 0),
        Family::Qwen2 | Family::Qwen3 => {
            (config.use_sliding_window == Some(true), config.max_window_layers.unwrap_or(28))
        }
    };
    let window = config.sliding_window.filter(|&window| has_window && window > 0);
    let biased = sizes.attention_bias == Some(true) && matches!(family, Family::Llama | Family::Qwen3);
    let mlp_bias = family == Family::Llama && config.mlp_bias == Some(true);
    let act_fn = act_fn("hidden_act", config.hidden_act.as_deref().unwrap_or("silu"))?;
    let (norm, heads, max_len) = (sizes.norm(false), sizes.heads()?, rope.max_len(sizes.positions()));
    let rope = Arc::new(rope.build(heads.head_dim, sizes.positions())?);
    let slides = sizes.layers_are(LayerType::Sliding, |layer| layer >= first_sliding)?;

    let decoder = Decoder {
        sizes: &sizes,
        max_len,
        attention: &|layer| {
            let heads = KvGroup { window: window.filter(|_| slides[layer]), ..heads };
            AttentionConfig {
                qkv_bias: biased || family == Family::Qwen2,
                output_bias: biased,
                qk_norm: (family == Family::Qwen3).then_some(NormConfig { width: heads.head_dim, ..norm }),
                ..AttentionConfig::new(sizes.hidden(), heads, rope.clone())
            }
        },
        mlp: &|_, vb, cx| Mlp::new(sizes.mlp(), mlp_bias, act_fn, &vb.pp("mlp"), cx).map(FeedForward::Dense),
    };
    decoder.load("model", vb, cx)
}
