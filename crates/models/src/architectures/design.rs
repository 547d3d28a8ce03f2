//! What a family reads its config into, for the decoder to be built from.

use std::num::{NonZeroU16, NonZeroU32};

use anyhow::{Result, bail, ensure};
use sconce_ops::{ActFn, DeltaShape, Rope};
use serde::Deserialize;

use super::defaults::{self, Defaults};
use crate::config::{self, Config};
use crate::layers::{AttentionConfig, NormConfig};

/// What the families' configs have in common.
#[derive(Deserialize)]
pub struct Sizes {
    pub vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    pub intermediate_size: NonZeroU32,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    num_key_value_heads: Option<NonZeroU16>,
    head_dim: Option<NonZeroU16>,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: Option<f32>,
    layer_types: Option<Vec<LayerType>>,
    pub tie_word_embeddings: Option<bool>,
    pub attention_bias: Option<bool>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub enum LayerType {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "linear_attention")]
    Linear,
}

impl Sizes {
    pub fn read(json: &Config, defaults: Defaults) -> Result<Self> {
        config::parse(&defaults::with_sizes(json, defaults))
    }

    pub fn positions(&self) -> usize {
        self.max_position_embeddings.get() as usize
    }

    pub fn norm(&self, zero_centred: bool) -> NormConfig {
        NormConfig { eps: self.rms_norm_eps.unwrap_or(1e-6), zero_centred }
    }

    /// Without a `head_dim`, heads share out the hidden size.
    pub fn attention(&self) -> Result<AttentionConfig> {
        let (hidden, heads) = (self.hidden_size.get() as usize, usize::from(self.num_attention_heads.get()));
        let kv_heads = self.num_key_value_heads.map_or(heads, |heads| heads.get().into());
        let head_dim = self.head_dim.map_or(hidden / heads, |dim| dim.get().into());
        AttentionConfig::plain(hidden, heads, kv_heads, head_dim)
    }

    /// For each layer, whether it is of the family's `other` type and not full attention. `layer_types` wins over
    /// the family's `pattern`.
    pub fn layers_are(&self, other: LayerType, pattern: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let layers = usize::from(self.num_hidden_layers.get());
        let Some(types) = &self.layer_types else { return Ok((0..layers).map(pattern).collect()) };
        ensure!(
            types.len() == layers,
            "config.json: layer_types has {} entries for {layers} layers",
            types.len()
        );
        if let Some(layer) = types.iter().position(|&kind| kind != LayerType::Full && kind != other) {
            bail!(
                "config.json: layer_types makes layer {layer} {:?}, which this architecture does not have",
                types[layer]
            );
        }
        Ok(types.iter().map(|&kind| kind == other).collect())
    }
}

pub fn activation(key: &str, name: &str) -> Result<ActFn> {
    match name {
        "silu" | "swish" => Ok(ActFn::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(ActFn::GeluTanh),
        other => bail!("config.json: {key} {other:?} is not supported; silu and gelu_pytorch_tanh are"),
    }
}

/// How a layer lets tokens see each other.
#[derive(Clone, Copy)]
pub enum Mixing {
    /// `rope` is an index into the design's.
    Attention { window: Option<usize>, rope: usize },
    /// If the shape carries a row, the model has a head for drafts, which keeps a hidden state there.
    Delta(DeltaShape),
}

/// All in which the families differ.
pub struct Design {
    /// The module that has all weights but the head's.
    pub root: &'static str,
    pub layers: Vec<Mixing>,
    pub attention: AttentionConfig,
    pub ropes: Vec<Rope>,
    pub max_len: usize,
    pub norm: NormConfig,
    pub activation: ActFn,
    pub mlp_bias: bool,
    pub tied: bool,
    /// Gemma scales its embeddings by the root of the hidden size, and norms the result of each half of a block.
    pub gemma: bool,
}
