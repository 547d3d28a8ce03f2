//! Reads `config.json`, with the quantization settings that some exports keep in other files, and the flags' overrides.

use anyhow::Result;
use sconce_models::{Checkpoint, WITHOUT_OVERRIDES, merge_json, read_json};
use serde_json::Value;

use crate::args::values::Quantization;
use crate::args::{self, Object};
use crate::files::{CONFIG, MODELOPT_CONFIG};

pub fn read(checkpoint: &Checkpoint, args: &args::Loading) -> Result<Object> {
    let mut config = read_json(&checkpoint.required(CONFIG)?)?;
    add_modelopt_settings(checkpoint, &mut config)?;
    if args.quantization == Some(Quantization::Stored) {
        add_separate_settings(checkpoint, &mut config)?;
    }
    let own = config.clone();
    let mut overrides = args.hf_overrides.clone().unwrap_or_default();
    overrides.extend(args.rope_scaling.clone().map(|scaling| ("rope_scaling".into(), scaling.into())));
    overrides.extend(args.rope_theta.map(|theta| ("rope_theta".into(), theta.into())));
    // An override must win whichever spelling the checkpoint has, and a new kind of scaling replaces the old.
    if let Some(theta) = overrides.get("rope_theta") {
        let parameters = serde_json::json!({ "rope_theta": theta });
        merge_json(&mut config, [("rope_parameters".to_owned(), parameters)].into_iter().collect());
    }
    let names_a_kind = |key: &str| {
        overrides.get(key).is_some_and(|rope| rope.get("rope_type").or(rope.get("type")).is_some())
    };
    if names_a_kind("rope_scaling") || names_a_kind("rope_parameters") {
        config.remove("rope_scaling");
    }
    merge_json(&mut config, overrides);
    if config != own {
        config.insert(WITHOUT_OVERRIDES.into(), own.into());
    }
    Ok(config)
}

/// Older ModelOpt exports have their settings, or only their list of layers, in a file of their own.
fn add_modelopt_settings(checkpoint: &Checkpoint, config: &mut Object) -> Result<()> {
    let given = config.get("quantization_config").unwrap_or(&Value::Null);
    let is_whole = match given["quant_algo"].as_str() {
        Some("MIXED_PRECISION") => {
            given["quantized_layers"].as_object().is_some_and(|layers| !layers.is_empty())
        }
        Some(_) => true,
        None => given["quant_method"].as_str().is_some_and(|method| !method.starts_with("modelopt")),
    };
    if is_whole {
        return Ok(());
    }
    let mut file = checkpoint.optional_json(MODELOPT_CONFIG)?;
    let mut settings =
        if let Some(Value::Object(inner)) = file.remove("quantization") { inner } else { file };
    if !settings.is_empty() {
        let given = given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        merge_json(&mut settings, given.map(|(key, value)| (key.clone(), value.clone())).collect());
        config.insert("quantization_config".into(), settings.into());
    }
    Ok(())
}

/// Early GPTQ and AWQ exports have their settings in a file of their own. As in vLLM, it is read only with
/// `--quantization`.
fn add_separate_settings(checkpoint: &Checkpoint, config: &mut Object) -> Result<()> {
    for (file, method) in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")] {
        if config.get("quantization_config").is_some_and(|settings| !settings.is_null()) {
            break;
        }
        let mut settings = checkpoint.optional_json(file)?;
        if !settings.is_empty() {
            settings.entry("quant_method").or_insert(method.into());
            config.insert("quantization_config".into(), settings.into());
        }
    }
    Ok(())
}
