//! What the families' configs have in common.

use std::num::{NonZeroU16, NonZeroU32};

use anyhow::{Result, bail, ensure};
use sconce_ops::{ActFn, KvGroup};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{self, Config, with_defaults};
use crate::layers::NormConfig;

const KEYS: [&str; 8] = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
];
/// Stands for a size that follows from the others.
pub const DERIVED: u32 = 0;

/// The default for each of [`KEYS`], in that order, from the family's configuration class in transformers.
pub type Defaults = [u32; KEYS.len()];

#[derive(Deserialize)]
pub struct Sizes {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU32,
    intermediate_size: NonZeroU32,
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
        let sizes = KEYS.into_iter().zip(defaults).filter(|&(_, size)| size != DERIVED);
        config::parse(&with_defaults(json, sizes.map(|(key, size)| (key, Value::from(size))).collect()))
    }

    pub fn hidden(&self) -> usize {
        self.hidden_size.get() as usize
    }

    pub fn intermediate(&self) -> usize {
        self.intermediate_size.get() as usize
    }

    /// The hidden size and the intermediate size.
    pub fn mlp(&self) -> (usize, usize) {
        (self.hidden(), self.intermediate())
    }

    pub fn layers(&self) -> usize {
        self.num_hidden_layers.get().into()
    }

    /// The embedding's shape.
    pub fn table(&self) -> (usize, usize) {
        (self.vocab_size.get() as usize, self.hidden())
    }

    pub fn positions(&self) -> usize {
        self.max_position_embeddings.get() as usize
    }

    pub fn norm(&self, zero_centred: bool) -> NormConfig {
        NormConfig { width: self.hidden(), eps: self.rms_norm_eps.unwrap_or(1e-6), zero_centred }
    }

    /// Without a `head_dim`, heads share out the hidden size.
    pub fn heads(&self) -> Result<KvGroup> {
        let (hidden, heads) = (self.hidden(), usize::from(self.num_attention_heads.get()));
        let kv_heads = self.num_key_value_heads.map_or(heads, |heads| heads.get().into());
        let head_dim = self.head_dim.map_or(hidden / heads, |dim| dim.get().into());
        ensure!(
            heads.is_multiple_of(kv_heads),
            "config.json: {heads} heads cannot share {kv_heads} KV heads evenly"
        );
        Ok(KvGroup::plain(heads, kv_heads, head_dim))
    }

    /// For each layer, whether it is of the family's `other` type and not full attention. `layer_types` wins over
    /// the family's `pattern`.
    pub fn layers_are(&self, other: LayerType, pattern: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let layers = self.layers();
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

pub fn act_fn(key: &str, name: &str) -> Result<ActFn> {
    match name {
        "silu" | "swish" => Ok(ActFn::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(ActFn::GeluTanh),
        other => bail!("config.json: {key} {other:?} is not supported; silu and gelu_pytorch_tanh are"),
    }
}
