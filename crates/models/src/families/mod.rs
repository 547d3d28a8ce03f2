//! The model families, by the names that `config.json` gives them. Each is one file, and one line here.

mod bert;
mod gemma3;
mod gemma4;
mod gpt_oss;
mod llama;
mod mixtral;
mod phi3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod qwen3_vl;
pub mod sizes;

use anyhow::{Result, bail};
use candle_nn::VarBuilder;
use serde_json::Value;

use self::llama::Family;
use self::qwen3_5::DENSE;
use self::qwen3_5_moe::MOE;
use crate::causal_lm::CausalLm;
use crate::config::Config;
use crate::loader::{Head, Loader};

pub type Build = fn(&Config, &VarBuilder, &mut Loader) -> Result<CausalLm>;

/// The class name, the `model_type`, and the constructor.
const KNOWN: &[(&str, &str, Build)] = &[
    ("LlamaForCausalLM", "llama", |json, vb, cx| llama::load(Family::Llama, json, vb, cx)),
    ("MistralForCausalLM", "mistral", |json, vb, cx| llama::load(Family::Mistral, json, vb, cx)),
    ("MixtralForCausalLM", "mixtral", mixtral::load),
    ("Qwen2ForCausalLM", "qwen2", |json, vb, cx| llama::load(Family::Qwen2, json, vb, cx)),
    ("Qwen3ForCausalLM", "qwen3", |json, vb, cx| llama::load(Family::Qwen3, json, vb, cx)),
    ("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe::load),
    ("Gemma3ForCausalLM", "gemma3_text", gemma3::load),
    ("Gemma3ForConditionalGeneration", "gemma3", gemma3::load_with_vision),
    ("Gemma4ForCausalLM", "gemma4_text", gemma4::load),
    ("Gemma4ForConditionalGeneration", "gemma4", gemma4::load),
    ("Phi3ForCausalLM", "phi3", phi3::load),
    ("Qwen3_5ForConditionalGeneration", "qwen3_5", |json, vb, cx| {
        qwen3_5::load_with_vision(DENSE, json, vb, cx)
    }),
    ("Qwen3_5ForCausalLM", "qwen3_5_text", |json, vb, cx| qwen3_5::load(DENSE, json, vb, cx)),
    ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", |json, vb, cx| {
        qwen3_5::load_with_vision(MOE, json, vb, cx)
    }),
    ("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", |json, vb, cx| qwen3_5::load(MOE, json, vb, cx)),
    ("Qwen3VLForConditionalGeneration", "qwen3_vl", qwen3_vl::load_dense),
    ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", qwen3_vl::load_moe),
    ("GptOssForCausalLM", "gpt_oss", gpt_oss::load),
    ("BertModel", "bert", |json, vb, cx| bert::load(bert::Family::Bert, json, vb, cx)),
    ("RobertaModel", "roberta", |json, vb, cx| bert::load(bert::Family::Roberta, json, vb, cx)),
    ("XLMRobertaModel", "xlm-roberta", |json, vb, cx| bert::load(bert::Family::Roberta, json, vb, cx)),
];

/// The endings of class names, and the head that each stands for. An encoder's masked-LM head is not served.
const HEADS: [(&str, Head); 5] = [
    ("ForCausalLM", Head::Language),
    ("Model", Head::None),
    ("ForMaskedLM", Head::None),
    ("ForSequenceClassification", Head::SequenceClassifier),
    ("ForTokenClassification", Head::TokenClassifier),
];

fn class(config: &Config) -> &str {
    let class = config.get("architectures").and_then(|classes| classes.get(0));
    class.or(config.get("model_type")).and_then(Value::as_str).unwrap_or("(none)")
}

fn family_and_head(class: &str) -> (&str, Head) {
    let split = HEADS.iter().find_map(|&(ending, head)| Some((class.strip_suffix(ending)?, head)));
    split.unwrap_or((class, Head::Language))
}

/// The head of the class that the config names.
pub fn own_head(config: &Config) -> Head {
    let name = class(config);
    family_and_head(KNOWN.iter().find(|known| known.1 == name).map_or(name, |known| known.0)).1
}

pub fn find(config: &Config) -> Result<(&'static str, Build)> {
    let name = class(config);
    let is_named = |class| family_and_head(class).0 == family_and_head(name).0;
    match KNOWN.iter().copied().find(|&(class, model_type, _)| is_named(class) || name == model_type) {
        Some((class, _, build)) => Ok((class, build)),
        None => bail!(
            "the architecture {name} is not supported. Use a model of one of these: {}",
            Vec::from_iter(KNOWN.iter().map(|known| known.0)).join(", ")
        ),
    }
}
