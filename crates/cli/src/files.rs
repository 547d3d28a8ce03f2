//! Finds the files of a model and of its tokenizer, in a folder or on the hub.

use anyhow::Result;
use sconce_chat::ChatTemplate;
use sconce_models::{Checkpoint, HubOptions, Shards};

use crate::args::{self, ServeArgs};
use crate::environment::Environment;
use crate::{sentence_transformers, text};

pub const CONFIG: &str = "config.json";
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";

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

/// The checkpoint may be a cached copy that the hub has not yet confirmed to be the latest.
pub fn open(name: &str, args: &args::Loading, environment: &Environment) -> Result<Checkpoint> {
    Checkpoint::open(name, CONFIG, &hub_options(args, environment, args.revision.clone()))
}

/// Waits for the hub's answer, and returns the newer checkpoint if there is one.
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
