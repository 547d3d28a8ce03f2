//! One choice of one request.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::mpsc::UnboundedSender;

use crate::cache::{Arrival, Holding};
use crate::constraint::Guide;
use crate::params::{banned_after, uniform};
use crate::{Draw, Event, EventKind, Finish, PAGE_TOKENS, Request, Scoring, Span};

/// What the choices of a request have in common.
pub(crate) struct Origin {
    pub request: Arc<Request>,
    pub seed: u64,
    pub events: UnboundedSender<Event>,
}

/// A sequence's part in a planned step.
#[derive(Clone, Debug)]
pub(crate) struct Work {
    pub tokens: Range<usize>,
    /// The positions whose following token is to be scored.
    scored: Range<usize>,
    /// Whether this closes the sequence's gap.
    pub closes: bool,
}

pub(crate) struct Sequence {
    origin: Arc<Origin>,
    choice: usize,
    /// The prompt and the output so far. Empty until [`Sequence::materialise`].
    tokens: Vec<u32>,
    /// Tokens that are in the cache once the planned steps have run.
    computed: usize,
    /// Output tokens that planned steps draw, whether or not the host has them yet.
    promised: usize,
    /// Prompt positions that planned steps score.
    scored: usize,
    latest_draw: usize,
    started: bool,
    pub holding: Holding,
    pub guide: Option<Box<Guide>>,
}

impl Sequence {
    pub fn new(origin: Arc<Origin>, choice: usize, holding: Holding) -> Self {
        Self {
            guide: origin.request.grammar.clone().map(|grammar| Box::new(Guide::new(grammar))),
            origin,
            choice,
            tokens: Vec::new(),
            computed: 0,
            promised: 0,
            scored: 0,
            latest_draw: 0,
            started: false,
            holding,
        }
    }

    fn request(&self) -> &Request {
        &self.origin.request
    }

    fn prompt(&self) -> &[u32] {
        self.request().prompt_of(self.choice)
    }

    fn output(&self) -> &[u32] {
        &self.tokens[self.prompt().len()..]
    }

    fn max_tokens(&self) -> usize {
        self.request().max_tokens_of(self.choice)
    }

    /// Which of its prompt's `n` samples this is.
    fn sample(&self) -> usize {
        self.choice % self.request().n
    }

    /// The prompt positions that are still to be scored.
    fn unscored(&self) -> Range<usize> {
        let scores = self.request().prompt_logprobs.is_some() && self.sample() == 0;
        self.scored..if scores { self.prompt().len() - 1 } else { 0 }
    }

    /// Gets ready to be admitted; copying the prompt only now keeps a long queue small.
    pub fn materialise(&mut self) -> (Arrival<'_>, &mut Holding) {
        if self.tokens.is_empty() {
            self.tokens = self.prompt().to_vec();
        }
        // Not the tokens whose logits are needed.
        let reusable = self.unscored().next().unwrap_or(self.tokens.len() - 1);
        let repeated = self.prompt().len() - 1;
        let lasting =
            self.request().lasting_tokens.into_iter().flatten().map(|lasting| lasting.min(repeated));
        let shared_lengths = lasting.chain([repeated]).collect();
        (Arrival { tokens: &self.tokens, reusable, shared_lengths }, &mut self.holding)
    }

    /// How far the sequence is computed once its gap is closed, if that is in its output.
    pub fn reply_end(&self) -> Option<usize> {
        Some(self.gap().end).filter(|&end| end / PAGE_TOKENS > self.prompt().len() / PAGE_TOKENS)
    }

    /// Returns the prompt's length if this was its first lookup in the prefix cache.
    pub fn resume_at(&mut self, cached_tokens: usize, at: Instant) -> Option<usize> {
        self.computed = cached_tokens;
        if std::mem::replace(&mut self.started, true) {
            return None;
        }
        self.tell(EventKind::Scheduled { cached_tokens }, at);
        (self.sample() == 0 && self.unscored().is_empty()).then_some(self.prompt().len())
    }

    /// The tokens to compute next. The last token of an output is never fed back.
    pub fn gap(&self) -> Range<usize> {
        self.computed..self.prompt().len() + self.promised.min(self.max_tokens().saturating_sub(1))
    }

    /// Counts the first `count` tokens of the gap as computed.
    pub fn plan(&mut self, count: usize) -> Work {
        let (tokens, unscored) = (self.computed..self.computed + count, self.unscored());
        let closes = tokens.end == self.gap().end;
        let scored = unscored.start..unscored.end.min(tokens.end).max(unscored.start);
        (self.computed, self.scored) = (tokens.end, scored.end);
        self.promised += usize::from(closes);
        Work { tokens, scored, closes }
    }

    /// The tokens that are both known and computed, and the holding whose pages they fill.
    pub fn settled(&mut self) -> (&[u32], &mut Holding) {
        (&self.tokens[..self.computed.min(self.tokens.len())], &mut self.holding)
    }

    pub fn draws(&self, work: &Work) -> bool {
        work.closes && self.max_tokens() > 0
    }

    pub fn span(&self, work: &Work) -> Span<'_> {
        let known = self.tokens.len();
        let scoring = self.request().prompt_logprobs.filter(|_| !work.scored.is_empty()).map(|top| Scoring {
            first_row: work.scored.start - work.tokens.start,
            tokens: &self.tokens[work.scored.start + 1..=work.scored.end],
            top,
        });
        Span {
            start: work.tokens.start,
            tokens: &self.tokens[work.tokens.start..work.tokens.end.min(known)],
            drawn: (work.tokens.end > known).then_some(self.latest_draw),
            tables: self.holding.tables(),
            source: self.holding.source(),
            snapshots: self.holding.snapshots(),
            draws: self.draws(work),
            scoring,
        }
    }

    /// Remembers where the next step will find this sequence's new token.
    pub fn note_draw(&mut self, index: usize) {
        self.latest_draw = index;
    }

    /// Hands out the guide, which is to make the masks of the next draw.
    pub fn send_guide(&mut self) -> Option<Box<Guide>> {
        let mut guide = self.guide.take()?;
        guide.tell(self.output(), &[]);
        Some(guide)
    }

    pub fn draw(&self, span: usize) -> Draw<'_> {
        let (request, output) = (self.request(), self.output());
        let mask = self.guide.as_ref().and_then(|guide| guide.masks.as_ref().ok()?[0].as_deref());
        Draw {
            span,
            sampling: &request.sampling,
            prompt: self.prompt(),
            output,
            mask,
            banned: banned_after(output, &request.sampling, &request.stopping, mask),
            uniform: uniform(self.origin.seed, self.sample(), output.len()),
        }
    }

    pub fn push(&mut self, token: u32) -> Option<Finish> {
        self.tokens.push(token);
        self.request().stopping.finish(self.output(), self.max_tokens())
    }

    pub fn tell(&self, kind: EventKind, at: Instant) {
        // A receiver that has gone has sent an abort, which is on its way.
        let _ = self.origin.events.send(Event { choice: self.choice, at, kind });
    }
}
