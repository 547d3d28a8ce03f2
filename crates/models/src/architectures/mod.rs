//! The architectures, by the names that `config.json` gives them.

mod block;
mod decoder;
mod defaults;
mod design;
mod gemma3;
mod llama;
mod mtp;
mod qwen3_5;
mod tower;

use anyhow::{Result, bail};
use candle_core::Tensor;
use sconce_ops::{DeltaShape, Rows, Stage};
use serde_json::Value;

use self::llama::Family;
pub use self::tower::{FRAMES, MERGE, PATCH, PATCH_ELEMENTS, Tower};
use crate::cache_plan::CachePlan;
use crate::config::Config;
use crate::layers::{AttentionConfig, Pass};
use crate::weights::Weights;

pub trait Architecture: Send {
    /// Fills the cache, and returns the final hidden states of the rows that the pass wants.
    fn forward(&self, stage: Stage, pass: &mut Pass) -> candle_core::Result<Rows>;

    /// Apart from `forward`, so that the logits of many rows can be made a few rows at a time.
    fn logits(&self, stage: Stage, hidden: &Tensor) -> candle_core::Result<Rows>;
}

/// An architecture, and what the rest of the server has to know of it.
pub struct ModelSpec {
    pub network: Box<dyn Architecture>,
    pub vocab_size: usize,
    pub max_len: usize,
    pub attention: AttentionConfig,
    pub delta: Option<DeltaShape>,
    /// Whether its activations outgrow F16.
    pub overflows_f16: bool,
    pub tower: Option<Tower>,
    pub cache: CachePlan,
    /// An upper bound on the memory of a pass, in 16-bit numbers for each row: for each width, the most results
    /// of that width that are alive at once. A GPU refuses to start with less than the pass takes.
    pub elements_per_row: usize,
}

type Build = fn(&Config, &Weights) -> Result<ModelSpec>;

/// The class name, the `model_type`, and how to build it.
const KNOWN: [(&str, &str, Build); 7] = [
    ("LlamaForCausalLM", "llama", |config, weights| llama::build(Family::Llama, config, weights)),
    ("MistralForCausalLM", "mistral", |config, weights| llama::build(Family::Mistral, config, weights)),
    ("Qwen2ForCausalLM", "qwen2", |config, weights| llama::build(Family::Qwen2, config, weights)),
    ("Qwen3ForCausalLM", "qwen3", |config, weights| llama::build(Family::Qwen3, config, weights)),
    ("Gemma3ForCausalLM", "gemma3_text", gemma3::build),
    ("Qwen3_5ForConditionalGeneration", "qwen3_5", qwen3_5::build_with_tower),
    ("Qwen3_5ForCausalLM", "qwen3_5_text", qwen3_5::build),
];

pub fn find(config: &Config) -> Result<(&'static str, Build)> {
    let class = config.get("architectures").and_then(|classes| classes.get(0));
    let name = class.or(config.get("model_type")).and_then(Value::as_str).unwrap_or("(none)");
    match KNOWN.into_iter().find(|&(class, model_type, _)| name == class || name == model_type) {
        Some((class, _, build)) => Ok((class, build)),
        None => bail!(
            "the architecture {name} is not supported. Use a model of one of these: {}",
            KNOWN.map(|known| known.0).join(", ")
        ),
    }
}
