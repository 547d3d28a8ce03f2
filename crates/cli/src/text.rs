//! Reads a checkpoint's text side: tokenizer, chat template, parsers and sampling defaults.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use sconce_chat::{
    ChatTemplate, ContentFormat, Defaults, JsonStyle, Parsers, ReasoningFormat, StrictLevel,
    TemplateSettings, Tokenizer, TokenizerConfig, ToolFormat,
};
use sconce_engine::Limits;
use sconce_models::{Checkpoint, read_json, read_text};
use serde_json::{Value, json};

use crate::args::parsing::{Parsing, ReasoningParser, ToolCallParser, ToolStrictLevel};
use crate::args::{self, Object};

pub const TOKENIZER: &str = "tokenizer.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub const TEMPLATE_FILES: [&str; 5] =
    [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TEMPLATE, TOOL_TEMPLATE];

pub struct TokenizerFiles {
    path: PathBuf,
    pub config: TokenizerConfig,
}

impl TokenizerFiles {
    /// `model_config` is the `config.json` beside the tokenizer.
    pub fn read(checkpoint: &Checkpoint, model_config: &Object) -> Result<Self> {
        Ok(Self {
            path: checkpoint.required(TOKENIZER)?,
            config: tokenizer_config(checkpoint, model_config)?,
        })
    }
}

pub fn tokenizer_config(checkpoint: &Checkpoint, model_config: &Object) -> Result<TokenizerConfig> {
    let [settings, special_tokens, added_tokens] =
        [TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS].map(|name| checkpoint.optional_json(name));
    Ok(TokenizerConfig::new(settings?, special_tokens?, added_tokens?, model_config))
}

pub fn tokenizer(TokenizerFiles { path, config }: &TokenizerFiles) -> Result<Tokenizer> {
    Tokenizer::with_config(&read_text(path)?, config)
        .with_context(|| format!("cannot use {}", path.display()))
}

pub fn template(
    checkpoint: &Checkpoint,
    config: &TokenizerConfig,
    args: &args::Chat,
) -> Result<ChatTemplate> {
    let (mut tokenizer_config, mut named) = (config.settings().clone(), Vec::new());
    for (name, file) in [("default", TEMPLATE), ("tool_use", TOOL_TEMPLATE)] {
        if let Some(path) = checkpoint.file(file)?.filter(|_| args.chat_template.is_none()) {
            named.push(json!({ "name": name, "template": read_text(&path)? }));
        }
    }
    if !named.is_empty() {
        tokenizer_config.insert("chat_template".into(), named.into());
    }
    let source = match &args.chat_template {
        Some(file) if Path::new(file).exists() => Some(read_text(Path::new(file))?),
        Some(source) if source.contains('{') => Some(source.clone()),
        Some(file) => bail!("--chat-template {file} is neither a file nor a Jinja template. Check the path"),
        None => None,
    };
    let content_format = match args.chat_template_content_format {
        args::ContentFormat::Auto => None,
        args::ContentFormat::String => Some(ContentFormat::Text),
        args::ContentFormat::Openai => Some(ContentFormat::Parts),
    };
    let variables = args.default_chat_template_kwargs.clone().unwrap_or_default();
    let template =
        ChatTemplate::new(TemplateSettings { tokenizer_config, source, content_format, variables });
    if let Some(problem) = template.problem().filter(|_| args.chat_template.is_some()) {
        bail!("--chat-template: {problem}");
    }
    Ok(template)
}

/// The parsers that the flags name, or else those that the template calls for.
pub fn parsers(template: &ChatTemplate, args: &Parsing) -> Result<Parsers> {
    template.problem().inspect(|problem| tracing::warn!("Chats will be refused: {problem}"));
    let config = args.structured_outputs_config.unwrap_or_default();
    let tools = match args.tool_call_parser {
        ToolCallParser::Auto => ToolFormat::of_template(template),
        ToolCallParser::None => None,
        ToolCallParser::Hermes => Some(ToolFormat::Hermes),
        ToolCallParser::Qwen3Xml => Some(ToolFormat::QwenXml),
        ToolCallParser::Functiongemma => Some(ToolFormat::FunctionGemma),
        ToolCallParser::Llama3Json => Some(ToolFormat::LlamaJson),
        ToolCallParser::Gemma4 => Some(ToolFormat::Gemma4),
        ToolCallParser::Openai => Some(ToolFormat::Harmony),
        ToolCallParser::Mistral => Some(ToolFormat::Mistral),
        ToolCallParser::Pythonic => Some(ToolFormat::Pythonic),
    };
    if tools.is_none() && args.enable_auto_tool_choice == Some(true) {
        bail!("--enable-auto-tool-choice needs a --tool-call-parser, and the chat template points to none");
    }
    let reasoning_parser = args.reasoning_parser.or(config.reasoning_parser).unwrap_or(ReasoningParser::Auto);
    let reasoning = match reasoning_parser {
        ReasoningParser::Auto if tools == Some(ToolFormat::Harmony) => Some(ReasoningFormat::Harmony),
        ReasoningParser::Auto => ReasoningFormat::of_template(template),
        ReasoningParser::None => None,
        ReasoningParser::Qwen3 => Some(ReasoningFormat::Qwen3),
        ReasoningParser::DeepseekR1 => Some(ReasoningFormat::DeepseekR1),
        ReasoningParser::Gemma4 => Some(ReasoningFormat::Gemma4),
        ReasoningParser::OpenaiGptoss => Some(ReasoningFormat::Harmony),
        ReasoningParser::Mistral => Some(ReasoningFormat::Mistral),
    };
    if tools.is_some()
        && (tools == Some(ToolFormat::Harmony)) != (reasoning == Some(ReasoningFormat::Harmony))
    {
        bail!(
            "--tool-call-parser openai and --reasoning-parser openai_gptoss read one format, so neither goes with another"
        );
    }
    for (kind, name, found) in [
        ("Tool call", tools.map(ToolFormat::name), args.tool_call_parser == ToolCallParser::Auto),
        ("Reasoning", reasoning.map(ReasoningFormat::name), reasoning_parser == ReasoningParser::Auto),
    ] {
        let origin = if found { "from the chat template" } else { "as given" };
        tracing::info!("{kind} parser: {}, {origin}", name.unwrap_or("none"));
    }
    Ok(Parsers {
        tools,
        refuse_auto_choice: args.enable_auto_tool_choice == Some(false),
        strict_level: match args.tool_strict_level {
            ToolStrictLevel::Auto => StrictLevel::Auto,
            ToolStrictLevel::Function => StrictLevel::Function,
            ToolStrictLevel::Parameter => StrictLevel::Parameter,
        },
        reasoning,
        constrain_reasoning: config.enable_in_reasoning,
        json_style: JsonStyle {
            fixed_whitespace: config.disable_any_whitespace,
            closed_objects: config.disable_additional_properties,
            whitespace_pattern: None,
        },
    })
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
