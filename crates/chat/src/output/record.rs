//! What happened to a request and when, for the metrics. It is recorded here, not in the engine, because only
//! here is it known where a stop string ended a choice.

use std::time::{Duration, Instant};

use super::{End, Usage};

#[derive(Clone, Debug)]
pub struct ChoiceRecord {
    pub arrived: Instant,
    pub scheduled: Option<Instant>,
    pub first_token: Option<Instant>,
    pub last_token: Option<Instant>,
    pub usage: Usage,
    /// The cached tokens that have come from host memory.
    pub restored_tokens: usize,
    pub max_tokens: usize,
    pub preemptions: usize,
}

pub trait Recorder: Send + Sync {
    /// A prompt has been computed. It counts once, whatever `n`.
    fn prompt(&self, _record: &ChoiceRecord) {}
    /// `_wait` is the time since the request arrived for a choice's first token, and else since the token before.
    fn token(&self, _first: bool, _wait: Duration) {}
    fn choice_ended(&self, _record: &ChoiceRecord, _end: &End) {}
    fn request_ended(&self, _n: usize, _longest_output: usize) {}
}

impl Recorder for () {}
