//! Finds a model's files as the flags say, and reads its config.

use std::path::PathBuf;

use anyhow::Result;
use sconce_chat::ChatTemplate;
use sconce_models::{Checkpoint, HubOptions, Shards, merge_json, read_json};

use crate::args::{self, Object, ServeArgs};
use crate::environment::Environment;
use crate::text;

const CONFIG: &str = "config.json";
const MODELOPT_CONFIG: &str = "hf_quant_config.json";

/// The tokenizer's file, and the chat template.
pub fn fetch_text(
    checkpoint: &Checkpoint,
    model: &str,
    args: &ServeArgs,
    environment: &Environment,
) -> Result<(PathBuf, ChatTemplate)> {
    let apart = open_tokenizer(model, &args.loading, environment)?;
    let shared_files = if apart.is_some() { &[][..] } else { &text::TEMPLATE_FILES };
    checkpoint.prefetch(&[shared_files, &[text::GENERATION_CONFIG, Shards::INDEX]].concat());
    let files = apart.as_ref().unwrap_or(checkpoint);
    let text = (files.required(text::TOKENIZER)?, text::template(files, &args.chat)?);
    apart.inspect(Checkpoint::update_ref);
    Ok(text)
}

/// It may be a cached copy that the hub has yet to confirm.
pub fn open(name: &str, args: &args::Loading, environment: &Environment) -> Result<Checkpoint> {
    Checkpoint::open(name, CONFIG, &hub_options(args, environment, args.revision.clone()))
}

pub fn confirmed(checkpoint: Checkpoint) -> Result<Checkpoint> {
    Ok(checkpoint.successor()?.unwrap_or(checkpoint))
}

fn hub_options(args: &args::Loading, environment: &Environment, revision: Option<String>) -> HubOptions {
    HubOptions {
        revision,
        token: args.hf_token.clone(),
        cache_dir: args.download_dir.clone(),
        settings: environment.hub.clone(),
        optional_files: [
            &text::TEMPLATE_FILES[..],
            &[text::GENERATION_CONFIG, Shards::INDEX, MODELOPT_CONFIG],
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
    let options = hub_options(args, environment, args.tokenizer_revision.clone());
    (name != model || options.revision.is_some())
        .then(|| Checkpoint::open(name, text::TOKENIZER, &options).and_then(confirmed))
        .transpose()
}

pub fn model_config(checkpoint: &Checkpoint, args: &args::Loading) -> Result<Object> {
    let mut config = read_json(&checkpoint.required(CONFIG)?)?;
    // Older ModelOpt exports have their settings in a file of their own.
    if !config.contains_key("quantization_config") {
        let settings = checkpoint.optional_json(MODELOPT_CONFIG)?.remove("quantization");
        config.extend(settings.map(|settings| ("quantization_config".into(), settings)));
    }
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
    Ok(config)
}
