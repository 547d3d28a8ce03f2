//! One choice of one request.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;

use crate::cache::{Arrival, BlockTables, Found};
use crate::constraint::{GrammarState, Supervisor};
use crate::params::{banned_after, uniform};
use crate::queue::QueuePermit;
use crate::speculation::{Source, Speculator};
use crate::{
    Drafts, Event, EventKind, Failure, Finish, Mask, PAGE_TOKENS, Request, SampleRequest, Scoring, Span,
    Token,
};

/// A sequence with slow masks has them made before it is planned, until so many in a row have been quick.
const QUICK_MASKS: usize = 64;
const QUICK_MASK: Duration = Duration::from_millis(5);

/// What the choices of a request have in common.
pub(crate) struct Origin {
    pub request: Arc<Request>,
    pub number: u64,
    pub seed: u64,
    pub events: UnboundedSender<Event>,
}

/// A sequence's part in a planned step.
#[derive(Clone, Debug)]
pub(crate) struct Work {
    pub tokens: Range<usize>,
    /// The positions whose following token is to be scored, or which are to be pooled.
    scored: Range<usize>,
    /// Whether this closes the sequence's gap.
    pub closes: bool,
    pub drafts: Vec<u32>,
    /// The sequence's drafts in the step before, while it is unknown how many of them are accepted.
    pub pending_drafts: usize,
}

/// What came of a step's samples.
pub(crate) struct Taken {
    /// How many of the step's drafts were right.
    pub accepted: usize,
    pub ended: bool,
}

pub(crate) struct Sequence {
    origin: Arc<Origin>,
    choice: usize,
    /// The prompt and the output so far. Empty until [`Sequence::materialise`].
    tokens: Vec<u32>,
    /// How many of the last `tokens` are unchecked drafts. A step samples after each of them.
    assumed: usize,
    /// Tokens that are in the cache once the planned steps have run.
    computed: usize,
    /// Output tokens that planned steps sample, whether or not the host has them yet.
    promised: usize,
    /// Prompt positions that planned steps score or pool.
    scored: usize,
    /// The hidden states that have been pooled so far.
    pooled: Vec<f32>,
    /// The index of its first sample among those of the latest step, where the device finds its next token.
    pub latest_sample: usize,
    /// Counts it as queued until it first starts.
    permit: Option<QueuePermit>,
    pub block_tables: BlockTables,
    /// `None` without a grammar, and while another thread makes its masks.
    grammar_state: Option<Box<GrammarState>>,
    supervisor: Option<Supervisor>,
    /// How many of [`QUICK_MASKS`] are still to come.
    masks_ahead: usize,
    /// Where its drafts come from. With speculation, it is set by the first token.
    source: Option<Source>,
}

impl Sequence {
    pub fn new(origin: Arc<Origin>, choice: usize, block_tables: BlockTables, permit: QueuePermit) -> Self {
        let grammar_state =
            origin.request.grammar.clone().map(|grammar| Box::new(GrammarState::new(grammar)));
        Self {
            supervisor: grammar_state.as_deref().map(GrammarState::supervisor),
            grammar_state,
            masks_ahead: 0,
            origin,
            choice,
            tokens: Vec::new(),
            assumed: 0,
            source: None,
            computed: 0,
            promised: 0,
            scored: 0,
            pooled: Vec::new(),
            latest_sample: 0,
            permit: Some(permit),
            block_tables,
        }
    }

    pub fn request(&self) -> &Request {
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

    /// The prompt positions that are still to be scored or pooled.
    fn unscored(&self) -> Range<usize> {
        if let Some(pooling) = &self.request().pooling {
            let positions = pooling.kind.positions(self.prompt().len());
            return self.scored.max(positions.start)..positions.end;
        }
        let scores = self.request().prompt_logprobs.is_some() && self.sample() == 0;
        self.scored..if scores { self.prompt().len() - 1 } else { 0 }
    }

    /// Gets ready to be admitted; copying the prompt only now keeps a long queue small.
    pub fn materialise(&mut self) -> (Arrival<'_>, &mut BlockTables) {
        if self.tokens.is_empty() {
            // With room for output, or the first token would move a long prompt.
            self.tokens.reserve(self.prompt().len() + self.max_tokens().min(self.prompt().len()));
            self.tokens.extend(self.origin.request.prompt_of(self.choice));
        }
        // Tokens whose logits or hidden states are needed cannot come from the cache.
        let reusable = self.unscored().next().unwrap_or(self.tokens.len() - 1);
        let repeated = self.prompt().len() - 1;
        let prefix = self.request().stable_prefixes.into_iter().flatten().map(|prefix| prefix.min(repeated));
        let shared_lengths = prefix.chain([repeated]).collect();
        (Arrival { tokens: &self.tokens, reusable, shared_lengths }, &mut self.block_tables)
    }

    /// How far the sequence is computed once its gap is closed and these drafts hold, if that is in its output.
    pub fn reply_end(&self, drafts: usize) -> Option<usize> {
        Some(self.gap().end + drafts).filter(|&end| end / PAGE_TOKENS > self.prompt().len() / PAGE_TOKENS)
    }

    /// Returns the prompt's length if this was its first lookup in the prefix cache.
    pub fn resume_at(&mut self, found: Found, at: Instant) -> Option<usize> {
        self.computed = found.tokens;
        self.permit.take()?;
        self.tell(EventKind::Scheduled { cached_tokens: found.tokens, restored_tokens: found.restored }, at);
        (self.sample() == 0 && self.unscored().all(|position| position + 1 == self.prompt().len()))
            .then_some(self.prompt().len())
    }

    /// The tokens to compute next. The last token of an output is never fed back.
    pub fn gap(&self) -> Range<usize> {
        self.computed..self.prompt().len() + self.promised.min(self.max_tokens().saturating_sub(1))
    }

    /// Whether its next step is of one token.
    pub fn decodes(&self) -> bool {
        self.gap().len() == 1 && !self.awaits_masks()
    }

    /// Counts the first `count` tokens of the gap as computed.
    pub fn plan(&mut self, count: usize) -> Work {
        let (tokens, unscored) = (self.computed..self.computed + count, self.unscored());
        let closes = tokens.end == self.gap().end;
        let scored = unscored.start..unscored.end.min(tokens.end).max(unscored.start);
        (self.computed, self.scored) = (tokens.end, scored.end);
        self.promised += usize::from(closes);
        Work { tokens, scored, closes, drafts: Vec::new(), pending_drafts: 0 }
    }

    /// What [`Self::plan`] will give for one token if none of these many drafts in flight is accepted.
    pub fn peek_decode(&self, pending_drafts: usize) -> Work {
        let tokens = self.computed..self.computed + 1;
        Work { tokens, scored: 0..0, closes: true, drafts: Vec::new(), pending_drafts }
    }

    /// Like [`Self::drafting`] for the round after the step in flight, in which it may have `work`. `None` unless it
    /// just decodes however many drafts of that are accepted: the output goes on, and the same tokens are banned.
    pub fn drafting_ahead(&self, work: Option<&Work>, max_drafts: usize) -> Option<(&Source, usize)> {
        let (unseen, pending_drafts) = work.map_or((0, 0), |work| (1, work.drafts.len()));
        let (source, first_sample) = (self.source.as_ref()?, self.output().len() + unseen);
        let room = self.max_tokens().checked_sub(first_sample + pending_drafts + 1)?;
        let ban_ends = (first_sample + 1..=first_sample + pending_drafts + max_drafts)
            .contains(&self.request().stopping.min_tokens);
        let is_steady = self.promised == first_sample && self.computed + 1 == self.tokens.len() + unseen;
        (is_steady && !ban_ends && self.block_tables.source().is_none())
            .then_some((source, if self.has_slow_masks() { 0 } else { room }))
    }

    /// The tokens that are both known and computed, and the block tables whose pages they fill.
    pub fn settled(&mut self) -> (&[u32], &mut BlockTables) {
        (&self.tokens[..self.computed.min(self.tokens.len())], &mut self.block_tables)
    }

    pub fn samples(&self, work: &Work) -> bool {
        work.closes && self.max_tokens() > 0
    }

    /// Where its drafts come from, and how many its output has room for.
    pub fn drafting(&self) -> Option<(&Source, usize)> {
        Some((
            self.source.as_ref().filter(|_| !self.has_slow_masks())?,
            self.max_tokens() - self.output().len() - 1,
        ))
    }

    /// If its first token is being sampled, how many drafts its output will have room for after that.
    pub fn first_room(&self) -> Option<usize> {
        (self.source.is_none() && self.promised == 1).then(|| self.max_tokens().saturating_sub(2))
    }

    pub fn drafts(&self, count: usize) -> Vec<u32> {
        self.source.as_ref().map_or(Vec::new(), |source| source.drafts(&self.tokens, count))
    }

    /// Treats the drafts as output while the step's samples are prepared, short of any that would end it.
    pub fn assume(&mut self, drafts: &[u32]) {
        for &draft in drafts {
            if self.push(draft).is_some() {
                self.tokens.pop();
                break;
            }
            self.assumed += 1;
        }
    }

    /// Undoes [`Self::assume`].
    pub fn forget_drafts(&mut self) {
        self.tokens.truncate(self.tokens.len() - std::mem::take(&mut self.assumed));
    }

    pub fn span<'a>(&'a self, work: &'a Work, from_drafter: bool) -> Span<'a> {
        let known = self.tokens.len();
        let scoring = self.request().prompt_logprobs.filter(|_| !work.scored.is_empty()).map(|top| Scoring {
            first_row: work.scored.start - work.tokens.start,
            tokens: &self.tokens[work.scored.start + 1..=work.scored.end],
            top,
        });
        let pooling = self.request().pooling.as_ref();
        let pooled = pooling
            .filter(|_| !work.scored.is_empty())
            .map(|_| work.scored.start - work.tokens.start..work.scored.end - work.tokens.start);
        Span {
            pooled: pooled.unwrap_or_default(),
            second_segment: pooling.and_then(|pooling| *pooling.second_segments.get(self.choice)?),
            adapter: self.request().adapter.as_deref(),
            start: work.tokens.start,
            tokens: &self.tokens[work.tokens.start..work.tokens.end.min(known)],
            images: &self.request().images,
            sampled_id: (work.tokens.end > known).then_some(self.latest_sample),
            pending_drafts: work.pending_drafts,
            drafts: if from_drafter {
                Drafts::Drafter(work.drafts.len())
            } else {
                Drafts::Given(&work.drafts)
            },
            draft_states: self.block_tables.draft_states(),
            tables: self.block_tables.tables(),
            source: self.block_tables.source(),
            snapshots: self.block_tables.snapshots(),
            samples: self.samples(work),
            scoring,
        }
    }

    /// Takes the hidden states of the work's pooled rows. After the last, it returns what there is to tell.
    pub fn pool(&mut self, work: &Work, rows: &[f32]) -> Option<EventKind> {
        let (kind, length) = (self.request().pooling.as_ref()?.kind, self.prompt().len());
        kind.add(&mut self.pooled, rows, work.scored.len(), length);
        let pooled =
            (work.scored.end == kind.positions(length).end).then(|| std::mem::take(&mut self.pooled))?;
        Some(if pooled.iter().all(|value| value.is_finite()) {
            EventKind::Pooled(pooled)
        } else {
            EventKind::Failed(Failure::NotFinite)
        })
    }

    /// Whether it can be sampled before the host has seen its previous token. Penalties allow that, since the device
    /// counts that token itself.
    pub fn samples_in_graph(&self) -> bool {
        self.supervisor.is_none() && self.request().sampling.bad_words.iter().all(|word| word.len() <= 1)
    }

    /// Hands out the grammar state, which is to make the masks of the next samples.
    pub fn send_grammar_state(&mut self) -> Option<Box<GrammarState>> {
        let mut grammar_state = self.grammar_state.take()?;
        let (output, drafts) = self.output().split_at(self.output().len() - self.assumed);
        grammar_state.tell(output, drafts);
        Some(grammar_state)
    }

    pub fn return_grammar_state(&mut self, mut grammar_state: Box<GrammarState>) {
        if self.has_slow_masks() {
            self.masks_ahead =
                if grammar_state.took < QUICK_MASK { self.masks_ahead - 1 } else { QUICK_MASKS };
            // A late job may have made masks for drafts too, and a sequence with slow masks has no drafts.
            grammar_state.masks.iter_mut().for_each(|masks| masks.truncate(1));
        }
        self.grammar_state = Some(grammar_state);
    }

    /// Takes back the sample of the step under way, whose masks are late. It has to be preempted.
    pub fn withdraw(&mut self) {
        self.forget_drafts();
        (self.promised, self.masks_ahead) = (self.promised - 1, QUICK_MASKS);
    }

    pub fn has_slow_masks(&self) -> bool {
        self.masks_ahead > 0
    }

    /// Whether it cannot be planned until its grammar state has made the masks of its next sample.
    pub fn awaits_masks(&self) -> bool {
        self.has_slow_masks()
            && !self.grammar_state.as_ref().is_some_and(|grammar_state| grammar_state.is_at(self.promised))
    }

    /// Whether the masks that it awaits can be begun, because the tokens before its next sample are known.
    pub fn wants_masks(&self) -> bool {
        self.awaits_masks() && self.grammar_state.is_some() && self.output().len() == self.promised
    }

    /// If its grammar state is away, for how long that has been at work.
    pub fn mask_time(&self) -> Option<Duration> {
        self.supervisor.as_ref().filter(|_| self.grammar_state.is_none()).map(Supervisor::elapsed)
    }

    fn masks(&self) -> Option<&Vec<Option<Mask>>> {
        self.grammar_state.as_ref()?.masks.as_ref().ok()
    }

    /// One sample after the output, and one after each draft that may hold. With `awaits_drafts`, the drafter has yet
    /// to make the drafts.
    pub fn sample_count(&self, work: &Work, awaits_drafts: bool) -> usize {
        let most_drafts = if awaits_drafts { work.drafts.len() } else { self.assumed };
        self.masks().map_or(most_drafts + 1, Vec::len)
    }

    pub fn sample_requests(
        &self,
        span: usize,
        work: &Work,
        awaits_drafts: bool,
    ) -> impl Iterator<Item = SampleRequest<'_>> {
        let unseen = usize::from(work.tokens.end > self.tokens.len());
        let (request, masks) = (self.request(), self.masks());
        let (uniform, pending_drafts) =
            (|position| uniform(self.origin.seed, self.sample(), position), work.pending_drafts);
        (0..self.sample_count(work, awaits_drafts)).map(move |drafts| {
            let certain = self.output().len() - self.assumed;
            let output = &self.output()[..certain + drafts.min(self.assumed)];
            let mask = masks.and_then(|masks| masks[drafts].as_deref());
            let position = certain + drafts + unseen;
            SampleRequest {
                span,
                sequence: (self.origin.number, self.choice),
                drafts,
                next_draft: self.output().get(certain + drafts).copied(),
                sampling: &request.sampling,
                prompt: self.prompt(),
                output,
                mask,
                banned: banned_after((output, position), &request.sampling, &request.stopping, mask),
                uniform: uniform(position),
                later_uniforms: (position + 1..=position + pending_drafts).map(uniform).collect(),
            }
        })
    }

    fn push(&mut self, token: u32) -> Option<Finish> {
        self.tokens.push(token);
        self.request().stopping.finish(self.output(), self.max_tokens())
    }

    /// Takes the step's samples for as long as the `drafts` before them were right, and tells of each.
    pub fn take_samples(
        &mut self,
        samples: impl Iterator<Item = Result<Token, Failure>>,
        drafts: &[u32],
        mut speculator: Option<&mut Speculator>,
        at: Instant,
    ) -> Taken {
        self.forget_drafts();
        let mut accepted = 0;
        for sample in samples {
            let token = match sample.and_then(|token| Ok(self.request().charge_tokens(1).map(|()| token)?)) {
                Ok(token) => token,
                Err(failure) => {
                    self.tell(EventKind::Failed(failure), at);
                    return Taken { accepted, ended: true };
                }
            };
            let (draft, finish) = (drafts.get(accepted).copied(), self.push(token.id));
            let right = draft == Some(token.id);
            self.tell(EventKind::Advanced { token: Some(token), finish }, at);
            if finish.is_some() {
                return Taken { accepted: accepted + usize::from(right), ended: true };
            }
            if let Some(speculator) = &mut speculator {
                speculator.follow(&mut self.source, &self.tokens, draft);
            }
            if !right {
                break;
            }
            (accepted, self.computed, self.promised) = (accepted + 1, self.computed + 1, self.promised + 1);
        }
        Taken { accepted, ended: false }
    }

    pub fn tell_abort(&self) {
        self.tell(EventKind::Advanced { token: None, finish: Some(Finish::Abort) }, Instant::now());
    }

    /// Sends an event to the request's sender.
    pub fn tell(&self, kind: EventKind, at: Instant) {
        // A receiver that has gone has sent an abort, which is on its way.
        let _ = self.origin.events.send(Event { choice: self.choice, at, kind });
    }
}
