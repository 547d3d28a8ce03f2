//! The flags for tool calls, reasoning and structured output.

use anyhow::{Result, anyhow, bail};
use clap::{Args, ValueEnum};

use super::values::json_object;

#[derive(Args, Debug)]
#[command(next_help_heading = "Tools, reasoning and structured output")]
pub struct Parsing {
    /// How the model writes tool calls; `auto` finds out from the chat template
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub tool_call_parser: ToolCallParser,
    /// Let the model decide whether to call a tool [default: on, if there is a parser]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub enable_auto_tool_choice: Option<bool>,
    /// How much of a call is constrained under tool_choice auto, even if no tool is strict
    #[arg(long, value_name = "LEVEL", default_value = "auto")]
    pub tool_strict_level: ToolStrictLevel,
    /// How the model writes reasoning; `auto` finds out from the chat template [default: auto]
    #[arg(long, value_name = "NAME")]
    pub reasoning_parser: Option<ReasoningParser>,
    /// With the keys disable_any_whitespace, disable_additional_properties, enable_in_reasoning and reasoning_parser
    #[arg(long, value_name = "JSON", value_parser = structured_outputs)]
    pub structured_outputs_config: Option<StructuredOutputs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ToolCallParser {
    Auto,
    None,
    Hermes,
    #[value(alias = "qwen3_coder")]
    Qwen3Xml,
    Functiongemma,
    #[value(alias = "llama4_json")]
    Llama3Json,
    Gemma4,
    Openai,
    Mistral,
    #[value(alias = "llama4_pythonic")]
    Pythonic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ReasoningParser {
    Auto,
    #[value(alias = "")]
    None,
    Qwen3,
    DeepseekR1,
    Gemma4,
    OpenaiGptoss,
    Mistral,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ToolStrictLevel {
    Auto,
    /// The call's markup and the tool's name
    Function,
    /// The arguments too
    Parameter,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StructuredOutputs {
    pub disable_any_whitespace: bool,
    pub disable_additional_properties: bool,
    pub enable_in_reasoning: bool,
    pub reasoning_parser: Option<ReasoningParser>,
}

fn structured_outputs(text: &str) -> Result<StructuredOutputs> {
    let mut config = StructuredOutputs::default();
    for (key, value) in json_object(text)? {
        let switch = || value.as_bool().ok_or_else(|| anyhow!("{key} must be true or false"));
        match key.as_str() {
            "disable_any_whitespace" => config.disable_any_whitespace = switch()?,
            "disable_additional_properties" => config.disable_additional_properties = switch()?,
            "enable_in_reasoning" => config.enable_in_reasoning = switch()?,
            "reasoning_parser" | "reasoning_parser_plugin" if value == "" => {}
            "reasoning_parser" => {
                let parser = value.as_str().and_then(|name| ReasoningParser::from_str(name, false).ok());
                config.reasoning_parser =
                    Some(parser.ok_or_else(|| anyhow!("{value} is no reasoning parser"))?);
            }
            // There is one back end, which takes whatever any of vLLM's does.
            "backend" | "disable_fallback" => {}
            _ => bail!("sconce does not support the key {key}"),
        }
    }
    Ok(config)
}
