//! Finds a model's files as the flags say, and reads its config.

use anyhow::Result;
use sconce_chat::ChatTemplate;
use sconce_models::{Checkpoint, HubOptions, Shards, WITHOUT_OVERRIDES, merge_json, read_json};
use serde_json::Value;

use crate::args::values::Quantization;
use crate::args::{self, Object, ServeArgs};
use crate::environment::Environment;
use crate::{sentence_transformers, text};

pub const CONFIG: &str = "config.json";
const MODELOPT_CONFIG: &str = "hf_quant_config.json";

/// The tokenizer's files, and the chat template.
pub fn fetch_text(
    checkpoint: &Checkpoint,
    model: &str,
    args: &ServeArgs,
    environment: &Environment,
) -> Result<(text::TokenizerFiles, ChatTemplate)> {
    let apart = open_tokenizer(model, &args.loading, environment)?;
    let shared_files = if apart.is_some() { &[][..] } else { &text::TEMPLATE_FILES };
    checkpoint.prefetch(&[shared_files, &[text::GENERATION_CONFIG, Shards::INDEX]].concat());
    let files = apart.as_ref().unwrap_or(checkpoint);
    let tokenizer = text::TokenizerFiles::read(files, &files.optional_json(CONFIG)?)?;
    let template = text::template(files, &tokenizer.config, &args.chat)?;
    apart.inspect(Checkpoint::update_ref);
    Ok((tokenizer, template))
}

/// It may be a cached copy that the hub has yet to confirm.
pub fn open(name: &str, args: &args::Loading, environment: &Environment) -> Result<Checkpoint> {
    Checkpoint::open(name, CONFIG, &hub_options(args, environment, args.revision.clone()))
}

pub fn confirmed(checkpoint: Checkpoint) -> Result<Checkpoint> {
    Ok(checkpoint.successor()?.unwrap_or(checkpoint))
}

pub fn hub_options(args: &args::Loading, environment: &Environment, revision: Option<String>) -> HubOptions {
    HubOptions {
        revision,
        token: args.hf_token.clone(),
        cache_dir: args.download_dir.clone(),
        settings: environment.hub.clone(),
        optional_files: [
            &text::TEMPLATE_FILES[..],
            &[text::GENERATION_CONFIG, Shards::INDEX, MODELOPT_CONFIG, sentence_transformers::MODULES],
        ]
        .concat(),
    }
}

/// `None` if the tokenizer is the checkpoint's own.
fn open_tokenizer(
    model: &str,
    args: &args::Loading,
    environment: &Environment,
) -> Result<Option<Checkpoint>> {
    let name = args.tokenizer.as_deref().unwrap_or(model);
    let mut options = hub_options(args, environment, args.tokenizer_revision.clone());
    options.optional_files.push(CONFIG);
    (name != model || options.revision.is_some())
        .then(|| Checkpoint::open(name, text::TOKENIZER, &options).and_then(confirmed))
        .transpose()
}

pub fn model_config(checkpoint: &Checkpoint, args: &args::Loading) -> Result<Object> {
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

/// Early GPTQ and AWQ exports have their settings in a file of their own. As in vLLM, it takes `--quantization` to look.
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
