//! Reading `config.json`, whichever version of transformers wrote it.

use anyhow::{Result, anyhow};
use sconce_ops::Precision;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub type Config = Map<String, Value>;

/// The key under which an overridden config keeps the checkpoint's own. That tells which weights the overrides leave
/// unread on purpose.
pub const WITHOUT_OVERRIDES: &str = "_without_overrides";

/// Deserializes a config, with an error that names the key at fault.
pub fn parse<T: DeserializeOwned>(config: &Config) -> Result<T> {
    serde_path_to_error::deserialize(config).map_err(|error| anyhow!("config.json: {error}"))
}

/// Like [`parse`], for a `vision_config` with its class's defaults.
pub fn parse_vision<T: DeserializeOwned>(vision: &Config, defaults: Value) -> Result<T> {
    serde_path_to_error::deserialize(&with_defaults(vision, defaults))
        .map_err(|error| anyhow!("config.json: vision_config.{error}"))
}

/// Fills in absent keys. Null counts as absent, except that for `num_key_value_heads` it means one for each head.
pub fn with_defaults(config: &Config, defaults: Value) -> Config {
    let mut config = config.clone();
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if config.get(key).is_none_or(|given| given.is_null() && key != "num_key_value_heads") {
            config.insert(key.clone(), default.clone());
        }
    }
    config
}

/// The language model's settings. Where they are a section of their own, the top level's win over them: it has the
/// class and the tying of embeddings, and it is where a user's `--rope-scaling` lands.
pub fn text_model(config: &Config) -> Config {
    let mut text = config.get("text_config").and_then(Value::as_object).cloned().unwrap_or_default();
    for (key, value) in config {
        if !(value.is_null() && text.contains_key(key)) {
            merge_json(&mut text, [(key.clone(), value.clone())].into_iter().collect());
        }
    }
    text
}

/// The type that the config gives the weights. If it names none, transformers assumes F32, but gpt-oss names none and
/// is BF16.
pub fn precision(config: &Config) -> Precision {
    let name = ["dtype", "torch_dtype"].into_iter().find_map(|key| config.get(key)?.as_str());
    let name =
        name.or(config.get("model_type").filter(|&kind| kind == "gpt_oss").map(|_| Precision::Bf16.name()));
    [Precision::Bf16, Precision::F16]
        .into_iter()
        .find(|known| name == Some(known.name()))
        .unwrap_or(Precision::F32)
}

/// Lays `changes` over `base`. Objects merge, and anything else replaces.
pub fn merge_json(base: &mut Map<String, Value>, changes: Map<String, Value>) {
    for (key, change) in changes {
        match (base.entry(key).or_insert(Value::Null), change) {
            (Value::Object(inner), Value::Object(changes)) => merge_json(inner, changes),
            (value, change) => *value = change,
        }
    }
}
