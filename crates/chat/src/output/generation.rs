//! A request in progress. Dropping it aborts what is left.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use sconce_engine::{Event, EventKind, Events, Failure, Finish, Request, TokenLogprobs};

use super::choice::{LogprobDecoder, Pipeline, Reading};
use super::{ChoiceRecord, Delta, End, Logprob, Pace, Recorder, Usage};
use crate::Tokenizer;

struct Choice {
    pipeline: Pipeline,
    /// What has not been handed out yet. `None` once the choice has ended.
    pending: Option<Delta>,
    record: ChoiceRecord,
}

pub struct Generation {
    events: Events,
    request: Arc<Request>,
    tokenizer: Arc<Tokenizer>,
    reading: Reading,
    pace: Pace,
    recorder: Arc<dyn Recorder>,
    choices: Vec<Choice>,
    unfinished: usize,
    prompt_scores: Vec<Vec<TokenLogprobs>>,
}

impl Generation {
    pub(crate) fn new(
        events: Events,
        request: Arc<Request>,
        tokenizer: Arc<Tokenizer>,
        reading: Reading,
        pace: Pace,
        recorder: Arc<dyn Recorder>,
        arrived: Instant,
    ) -> Self {
        let choice = |choice: usize| Choice {
            pipeline: Pipeline::new(&reading),
            pending: Some(Delta { choice, first: true, ..Delta::default() }),
            record: ChoiceRecord {
                arrived,
                scheduled: None,
                first_token: None,
                last_token: None,
                usage: Usage { prompt_tokens: request.prompt_of(choice).len(), ..Usage::default() },
                max_tokens: request.max_tokens_of(choice),
                restored_tokens: 0,
                preemptions: 0,
            },
        };
        let choices: Vec<Choice> = (0..request.choices()).map(choice).collect();
        let (unfinished, prompt_scores) = (choices.len(), vec![Vec::new(); request.prompts.len()]);
        Self { events, request, tokenizer, reading, pace, recorder, choices, unfinished, prompt_scores }
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    /// `None` once every choice has ended. One choice's failure ends them all.
    pub async fn next(&mut self) -> Result<Option<Delta>, Failure> {
        while self.unfinished > 0 {
            let event = self.events.next().await.ok_or(Failure::EngineStopped);
            let delta = event
                .and_then(|event| {
                    catch_unwind(AssertUnwindSafe(|| self.digest(event))).unwrap_or(Err(Failure::Panicked))
                })
                .inspect_err(|_| self.end_all(&End::Error))?;
            if delta.is_some() {
                return Ok(delta);
            }
        }
        Ok(None)
    }

    /// All the deltas that the recorded events of a replay make, whether or not the choices end.
    pub fn replayed(&mut self) -> Result<Vec<Delta>, Failure> {
        let events = Vec::from_iter(std::iter::from_fn(|| self.events.wait()));
        events.into_iter().filter_map(|event| self.digest(event).transpose()).collect()
    }

    fn digest(&mut self, Event { choice: index, at, kind }: Event) -> Result<Option<Delta>, Failure> {
        if let EventKind::Failed(failure @ Failure::EngineStopped) = kind {
            return Err(failure);
        }
        let Choice { pipeline, pending, record } = &mut self.choices[index];
        // The engine runs on until it hears of a stop string.
        let Some(delta) = pending else { return Ok(None) };
        match kind {
            EventKind::Scheduled { cached_tokens, restored_tokens } => {
                record.scheduled = Some(at);
                (record.usage.cached_tokens, record.restored_tokens) = (cached_tokens, restored_tokens);
            }
            EventKind::Preempted => record.preemptions += 1,
            EventKind::PromptScores(scores) => self.prompt_scores[index / self.request.n].extend(scores),
            EventKind::Pooled(pooled) => delta.pooled = pooled,
            EventKind::Failed(failure) => return Err(failure),
            EventKind::Advanced { token, finish } => {
                let computed = finish != Some(Finish::Abort);
                if computed && record.last_token.is_none() && index.is_multiple_of(self.request.n) {
                    self.recorder.prompt(record);
                }
                if token.is_some() {
                    let since = record.last_token.unwrap_or(record.arrived);
                    self.recorder.token(record.last_token.is_none(), at.saturating_duration_since(since));
                    record.usage.completion_tokens += 1;
                }
                if computed {
                    (record.first_token, record.last_token) = (record.first_token.or(Some(at)), Some(at));
                }
                let armed = record.usage.completion_tokens > self.request.stopping.min_tokens;
                let has_token = token.is_some();
                pipeline.advance(&self.tokenizer, &self.reading, token, finish, armed, delta);
                record.usage.reasoning_tokens += usize::from(has_token && pipeline.is_reasoning());

                if let Some(end) = &delta.end {
                    if finish.is_none() {
                        self.events.abort_choice(index);
                    }
                    self.recorder.choice_ended(record, end);
                    self.unfinished -= 1;
                    return Ok(pending.take());
                }
                if matches!(self.pace, Pace::Tokens(count) if delta.first || delta.token_ids.len() >= count) {
                    return Ok(pending.replace(Delta { choice: index, ..Delta::default() }));
                }
            }
        }
        Ok(None)
    }

    fn end_all(&mut self, end: &End) {
        for choice in &mut self.choices {
            if choice.pending.take().is_some() {
                self.recorder.choice_ended(&choice.record, end);
            }
        }
        self.unfinished = 0;
    }

    /// The choice's prompt with its scores, from the choice's first delta on. The first token has none: its
    /// logprob and rank are 0.
    pub fn prompt_logprobs(&self, choice: usize) -> Vec<Logprob> {
        let scores = [None].into_iter().chain(self.prompt_scores[choice / self.request.n].iter().map(Some));
        let mut decoder = LogprobDecoder::default();
        let tokens = self.request.prompt_of(choice).iter().zip(scores);
        tokens.map(|(&id, scores)| decoder.logprob(&self.tokenizer, id, scores)).collect()
    }

    pub fn records(&self) -> impl Iterator<Item = &ChoiceRecord> {
        self.choices.iter().map(|choice| &choice.record)
    }

    pub fn usage_of(&self, choice: usize) -> Usage {
        self.choices[choice].record.usage
    }

    /// The usage of all choices. Each prompt counts once, whatever `n`.
    pub fn usage(&self) -> Usage {
        let usages = || self.choices.iter().map(|choice| choice.record.usage);
        Usage {
            prompt_tokens: usages().step_by(self.request.n).map(|usage| usage.prompt_tokens).sum(),
            cached_tokens: usages().step_by(self.request.n).map(|usage| usage.cached_tokens).sum(),
            completion_tokens: usages().map(|usage| usage.completion_tokens).sum(),
            reasoning_tokens: usages().map(|usage| usage.reasoning_tokens).sum(),
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.end_all(&End::Abort);
        let longest = self.choices.iter().map(|choice| choice.record.usage.completion_tokens).max();
        self.recorder.request_ended(self.request.n, longest.unwrap_or(0));
    }
}
