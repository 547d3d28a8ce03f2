//! Tool calls: what a request offers, and the parsers that find calls in an answer as it is written.

mod cursor;
pub(crate) mod custom;
pub(crate) mod gemma;
mod harmony;
pub(crate) mod hermes;
mod json_call;
mod json_writer;
pub(crate) mod llama_json;
mod machine;
pub(crate) mod mistral;
mod offer;
mod parser;
mod pythonic;
pub(crate) mod qwen_xml;
mod sink;
#[cfg(test)]
mod tests;
mod typed;

use std::collections::HashSet;

use serde_json::Value;

pub(crate) use self::cursor::MAX_WORD_BYTES;
pub use self::custom::as_function;
pub(crate) use self::offer::{Offer, Signature};
pub(crate) use self::parser::CallParser;

/// The name of a tool in OpenAI's form.
pub(crate) fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    Hermes,
    QwenXml,
    FunctionGemma,
    LlamaJson,
    Gemma4,
    Harmony,
    Mistral,
    Pythonic,
}

impl ToolFormat {
    pub const ALL: [Self; 8] = [
        Self::Hermes,
        Self::QwenXml,
        Self::FunctionGemma,
        Self::LlamaJson,
        Self::Gemma4,
        Self::Harmony,
        Self::Mistral,
        Self::Pythonic,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Hermes => "hermes",
            Self::QwenXml => "qwen3_xml",
            Self::FunctionGemma => "functiongemma",
            Self::LlamaJson => "llama3_json",
            Self::Gemma4 => "gemma4",
            Self::Harmony => "openai",
            Self::Mistral => "mistral",
            Self::Pythonic => "pythonic",
        }
    }

    /// The token with which the model asks for its calls' results. Not every checkpoint lists it as an EOS.
    pub(crate) const fn last_token(self) -> Option<&'static str> {
        match self {
            Self::Gemma4 => Some("<|tool_response>"),
            Self::Harmony => Some("<|call|>"),
            _ => None,
        }
    }
}

/// How the model may use a conversation's tools. Without this, it only reads about them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolUse {
    pub choice: ToolChoice,
    /// More than one call is allowed.
    pub parallel: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ToolChoice {
    Auto,
    Required,
    Named(String),
    /// Like `Auto` or `Required`, but only the named tools may be called.
    Among {
        names: HashSet<String>,
        required: bool,
    },
}

impl ToolChoice {
    /// The answer is nothing but calls.
    pub fn is_forced(&self) -> bool {
        !matches!(self, Self::Auto | Self::Among { required: false, .. })
    }
}

/// What is constrained in calls that the model chooses to make.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StrictLevel {
    /// Nothing, unless a tool is strict.
    #[default]
    Auto,
    /// Their markup and the tool's name.
    Function,
    /// Their arguments too.
    Parameter,
}

/// The next part of one call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallDelta {
    /// Counts a choice's calls from 0.
    pub index: usize,
    /// The tool's name, which only a call's first part has.
    pub name: Option<String>,
    /// The tool is a custom one.
    pub is_custom: bool,
    /// A piece of a JSON object's text, or of a custom tool's input.
    pub arguments: String,
}
