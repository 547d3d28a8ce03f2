//! The way out: from the engine's events to text.

mod choice;
mod detokenizer;
mod generation;
mod record;
mod stop;
#[cfg(test)]
mod tests;

#[cfg(test)]
pub(crate) use self::choice::Pipeline;
pub(crate) use self::choice::Reading;
pub use self::generation::Generation;
pub use self::record::{ChoiceRecord, Recorder};
use crate::CallDelta;

#[derive(Clone, Debug, Default)]
pub struct OutputRules {
    /// The stop strings, none of which is empty.
    pub stop: Vec<String>,
    /// Show the stop string or stop token.
    pub include_stop: bool,
    pub skip_special_tokens: bool,
}

/// How much of a choice goes into one [`Delta`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Whole,
    /// The first token at once, and then this many at a time.
    Tokens(usize),
}

/// The next part of one choice.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Delta {
    pub choice: usize,
    pub first: bool,
    /// `reasoning`, `text` and `calls` were written in this order.
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<CallDelta>,
    /// The choice has ended before its reasoning did.
    pub unanswered: bool,
    pub token_ids: Vec<u32>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprob>,
    /// The pooled hidden states, if the request pools.
    pub pooled: Vec<f32>,
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Logprob {
    pub token: Candidate,
    pub rank: u32,
    pub alternatives: Vec<Candidate>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub id: u32,
    /// Empty if the token ends inside a character. The token that completes it carries it whole.
    pub text: String,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// Without a reason, it was the model's own end of text.
    Stop(Option<StopReason>),
    /// It has stopped after tool calls, all of which are complete.
    Calls,
    Length,
    Repetition,
    Abort,
    Error,
}

impl End {
    /// The finish reason in the metrics.
    pub const fn name(&self) -> &'static str {
        match self {
            Self::Stop(_) | Self::Calls => "stop",
            Self::Length => "length",
            Self::Repetition => "repetition",
            Self::Abort => "abort",
            Self::Error => "error",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StopReason {
    Text(String),
    Token(u32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub completion_tokens: usize,
    /// The completion tokens before the one that ended reasoning.
    pub reasoning_tokens: usize,
}
