//! Reads a checkpoint's text side: tokenizer, chat template and sampling defaults.

use std::path::Path;

use anyhow::{Context, Result, bail};
use sconce_chat::{ChatTemplate, ContentFormat, Defaults, TemplateSettings, Tokenizer};
use sconce_engine::Limits;
use sconce_models::{Checkpoint, read_json, read_text};
use serde_json::Value;

use crate::args::{self, Object};

pub const TOKENIZER: &str = "tokenizer.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TEMPLATE_FILES: [&str; 3] =
    ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

pub fn tokenizer(path: &Path) -> Result<Tokenizer> {
    Tokenizer::new(&read_text(path)?).with_context(|| format!("cannot use {}", path.display()))
}

pub fn template(checkpoint: &Checkpoint, args: &args::Chat) -> Result<ChatTemplate> {
    let [config, special_tokens, template] = TEMPLATE_FILES;
    let mut tokenizer_config = checkpoint.optional_json(special_tokens)?;
    tokenizer_config.extend(checkpoint.optional_json(config)?);
    let source = match &args.chat_template {
        Some(file) if Path::new(file).exists() => Some(read_text(Path::new(file))?),
        Some(source) if source.contains('{') => Some(source.clone()),
        Some(file) => bail!("--chat-template {file} is neither a file nor a Jinja template. Check the path"),
        None => checkpoint.file(template)?.as_deref().map(read_text).transpose()?,
    };
    let content_format = match args.chat_template_content_format {
        args::ContentFormat::Auto => None,
        args::ContentFormat::String => Some(ContentFormat::Text),
        args::ContentFormat::Openai => Some(ContentFormat::Parts),
    };
    let variables = args.default_chat_template_kwargs.clone().unwrap_or_default();
    let template =
        ChatTemplate::new(TemplateSettings { tokenizer_config, source, content_format, variables });
    match template.problem() {
        Some(problem) if args.chat_template.is_some() => bail!("--chat-template: {problem}"),
        Some(problem) => tracing::warn!("Chats will be refused: {problem}"),
        None => {}
    }
    Ok(template)
}

/// `config` is the model's `config.json`, whose EOS counts when there is no generation config.
pub fn defaults(
    checkpoint: &Checkpoint,
    config: &Object,
    args: &args::Chat,
    limits: &Limits,
) -> Result<Defaults> {
    let (mut defaults, own) = (Defaults::default(), checkpoint.optional_json(GENERATION_CONFIG)?);
    defaults.adopt_eos(if own.contains_key("eos_token_id") { &own } else { config });
    let (chosen, binding) = match args.generation_config.as_str() {
        "auto" => (own, false),
        "vllm" => (Object::new(), false),
        folder => {
            (read_json(&Path::new(folder).join(GENERATION_CONFIG)).context("--generation-config")?, true)
        }
    };
    let overrides = args.override_generation_config.clone().unwrap_or_default();
    let mut adopted = Object::new();
    for (source, config, binding) in
        [(GENERATION_CONFIG, chosen, binding), ("--override-generation-config", overrides, true)]
    {
        adopted.extend(defaults.adopt(&config, binding).context(source)?);
        defaults.adopt_eos(&config);
    }
    let remedy =
        "the sampling defaults are unusable (see --override-generation-config and --generation-config vllm)";
    defaults.sampling.check(limits).context(remedy)?;
    if !adopted.is_empty() {
        let adopted = Value::Object(adopted);
        tracing::warn!(
            "The default sampling parameters are {adopted}. --generation-config vllm turns the model's off"
        );
    }
    Ok(defaults)
}
