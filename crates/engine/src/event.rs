//! What the engine tells a request's sender.

use std::time::Instant;

use crate::OverBudget;

#[derive(Clone, Debug)]
pub struct Event {
    pub choice: usize,
    /// When it happened, so that a slow reader does not distort latencies.
    pub at: Instant,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum EventKind {
    /// The choice has left the queue for the first time.
    Scheduled {
        cached_tokens: usize,
        /// How many of the cached tokens have come from host memory.
        restored_tokens: usize,
    },
    Preempted,
    /// Scores of the prompt's next tokens, from its second on. They come to each prompt's first choice, and
    /// before any of that prompt's choices advances.
    PromptScores(Vec<TokenLogprobs>),
    /// A prompt's result, if the request has [`crate::Pooling`]. The choice then advances to its end.
    Pooled(Vec<f32>),
    /// `token` is `None` only if no output was asked for, or on [`Finish::Abort`].
    Advanced {
        token: Option<Token>,
        finish: Option<Finish>,
    },
    /// The choice has ended without a finish.
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub scores: Option<TokenLogprobs>,
}

/// How the model rated a token and its alternatives.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub logprob: f32,
    /// 1 for the best token.
    pub rank: u32,
    pub alternatives: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Eos,
    StopToken(u32),
    Length,
    Repetition,
    /// By an operator.
    Abort,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(
        "no token is left to choose: the grammar, allowed_token_ids, bad_words and min_tokens ban them all"
    )]
    AllTokensBanned,
    #[error("the grammar cannot be followed: {0}")]
    Constraint(String),
    #[error(transparent)]
    Memory(#[from] OverBudget),
    #[error("the model gave numbers that are not finite")]
    NotFinite,
    #[error("reading its output has crashed")]
    Panicked,
    #[error("the engine has stopped")]
    EngineStopped,
}
