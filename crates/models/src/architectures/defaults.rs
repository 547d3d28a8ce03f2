//! The sizes that each family's configuration class in transformers 5.19 has for absent keys.

use serde_json::{Value, json};

use crate::config::Config;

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
/// A size that follows from the others.
const DERIVED: u32 = 0;

/// A value for each of [`KEYS`].
pub type Defaults = [u32; KEYS.len()];

pub const LLAMA: Defaults = [32_000, 4096, 11_008, 32, 32, DERIVED, DERIVED, 2048];
pub const MISTRAL: Defaults = [32_000, 4096, 14_336, 32, 32, 8, DERIVED, 131_072];
pub const QWEN2: Defaults = [151_936, 4096, 22_016, 32, 32, 32, DERIVED, 32_768];
pub const QWEN3: Defaults = [151_936, 4096, 22_016, 32, 32, 32, 128, 32_768];
pub const GEMMA3: Defaults = [262_208, 2304, 9216, 26, 8, 4, 256, 131_072];
pub const QWEN3_5: Defaults = [248_320, 4096, 12_288, 32, 16, 4, 256, 32_768];

pub fn with_sizes(config: &Config, defaults: Defaults) -> Config {
    let sizes = KEYS.into_iter().zip(defaults).filter(|&(_, size)| size != DERIVED);
    filled(config, sizes.map(|(key, size)| (key, Value::from(size))).collect())
}

/// Of the delta net, and of the vision tower if there is one.
pub fn with_qwen3_5_parts(config: &Config) -> Config {
    let own = json!({
        "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "image_token_id": 248_056,
    });
    let tower = json!({
        "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "num_position_embeddings": 2304,
        "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": "gelu_pytorch_tanh",
    });
    let mut config = filled(config, own);
    if let Some(Value::Object(vision)) = config.get_mut("vision_config") {
        *vision = filled(vision, tower);
    }
    config
}

/// Null counts as absent, except that for `num_key_value_heads` it means one for each head.
fn filled(config: &Config, defaults: Value) -> Config {
    let mut config = config.clone();
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if config.get(key).is_none_or(|given| given.is_null() && key != "num_key_value_heads") {
            config.insert(key.clone(), default.clone());
        }
    }
    config
}
