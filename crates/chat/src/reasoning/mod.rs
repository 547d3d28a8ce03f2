//! Splits a model's reasoning from its answer.

pub(crate) mod harmony;
mod phase;
mod tagged;
#[cfg(test)]
mod tests;

use self::harmony::Channels;
pub use self::phase::Phase;
use self::tagged::Tagged;
use crate::tools::{gemma, hermes, mistral};

/// How reasoning is marked. The first byte of `close` and of `call` must come nowhere else in that tag.
pub struct Tags {
    pub open: &'static str,
    /// Text that may stand at the start of reasoning, and is no part of it.
    label: &'static str,
    pub close: &'static str,
    /// The tag that opens a tool call. Models sometimes go from reasoning straight to a call.
    pub call: &'static str,
    /// Templates put this many line feeds between the closing tag and the answer.
    gap: u8,
}

/// `<think>\nreasoning\n</think>\n\nanswer`, where the prompt may have the first tag.
pub const THINK: Tags =
    Tags { open: "<think>", label: "<think>", close: "</think>", call: hermes::OPEN, gap: 2 };
pub const GEMMA4: Tags =
    Tags { open: "<|channel>", label: "thought\n", close: "<channel|>", call: gemma::GEMMA4.open, gap: 0 };
pub const MISTRAL: Tags = Tags { open: "[THINK]", label: "", close: "[/THINK]", call: mistral::OPEN, gap: 0 };
/// Under a grammar, harmony's reasoning is exactly one message in the analysis channel.
const HARMONY: Tags = Tags { open: harmony::ANALYSIS, label: "", close: harmony::END, call: "", gap: 0 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningFormat {
    Qwen3,
    /// Qwen3's tags, but without `enable_thinking`, and only the closing tag ends reasoning.
    DeepseekR1,
    Gemma4,
    Mistral,
    Harmony,
}

impl ReasoningFormat {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Qwen3 => "qwen3",
            Self::DeepseekR1 => "deepseek_r1",
            Self::Gemma4 => "gemma4",
            Self::Mistral => "mistral",
            Self::Harmony => "openai_gptoss",
        }
    }

    pub(crate) fn tags(self) -> &'static Tags {
        match self {
            Self::Qwen3 | Self::DeepseekR1 => &THINK,
            Self::Gemma4 => &GEMMA4,
            Self::Mistral => &MISTRAL,
            Self::Harmony => &HARMONY,
        }
    }

    /// Whether output is the answer unless it begins with the opening tag.
    pub(crate) fn is_optional(self) -> bool {
        matches!(self, Self::Gemma4 | Self::Mistral)
    }

    /// `Some(true)` if a prompt ends just before or inside reasoning, `Some(false)` if just after it, and `None` if
    /// its end does not tell.
    pub(crate) fn left_open(self, prompt: &str) -> Option<bool> {
        let (prompt, Tags { open, label, close, .. }) = (prompt.trim_end(), self.tags());
        if self == Self::Harmony {
            return Some(prompt.ends_with(harmony::ASSISTANT));
        }
        let is_open = prompt.ends_with(open) || prompt.ends_with(&format!("{open}{}", label.trim_end()));
        (is_open || prompt.ends_with(close)).then_some(is_open)
    }
}

/// How the output after a prompt begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Answer,
    /// The model is free to open reasoning.
    Either,
    Reasoning,
}

/// How a request's reasoning is found.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub format: ReasoningFormat,
    pub phase: Phase,
    /// A grammar governs the answer, so all of it is text, whatever tags it spells.
    pub is_constrained: bool,
}

impl Split {
    pub fn splitter(self) -> Box<dyn Splitter> {
        match self.format {
            ReasoningFormat::Harmony => Box::new(Channels::new(self.is_constrained)),
            format => Box::new(Tagged::new(format.tags(), self.phase)),
        }
    }
}

pub trait Splitter: Send + Sync {
    fn is_reasoning(&self) -> bool;
    /// Adds the reasoning in `piece` to `reasoning`, and returns the answer in it.
    fn push(&mut self, piece: &str, reasoning: &mut String) -> String;
    /// Does the same as `push` for the text that is still held back.
    fn finish(&mut self, reasoning: &mut String) -> String;
}
