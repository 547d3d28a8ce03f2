//! The model as the engine sees it.
//!
//! A step is three calls: [`Executor::forward`], [`Executor::sample`] and [`Executor::collect`]. When steps
//! overlap, the order is forward N+1, collect N, sample N+1: the device has work while the host digests tokens,
//! and `sample` still knows every earlier token. Calls take effect in the order in which they are made.
//! If its samples can do without those tokens, the first two calls may be one, which comes before collect N.
//!
//! The step after one with drafts starts where those stop being right. So it has to wait for that one's results, unless
//! the executor can find that place by itself, in [`Executor::start_next_round`].

use std::ops::Range;

use crate::{
    Adapter, CacheLayout, CommandError, Failure, Fault, Heartbeat, MediaItem, Sampling, Snapshot, Token,
    TokenLogprobs, WorkerCommand,
};

/// What the scheduler has to heed of a model.
#[derive(Clone, Copy, Debug, Default)]
pub struct ModelTraits {
    /// An image's tokens see each other. Then no span ends among them, and to reach the end of one a step may have more
    /// tokens than its budget.
    pub bidirectional_images: bool,
    /// All of a prompt's tokens see each other. Then it is one span, which the budget must hold, and shares no prefix.
    pub bidirectional: bool,
    /// How many adapters one step may have.
    pub adapter_slots: usize,
    /// The size of the cache's second tier, in host memory.
    pub host_blocks: usize,
}

/// Blocks to be copied to the cache's tier in host memory, or back.
#[derive(Clone, Debug)]
pub struct BlockCopy {
    /// Higher than any before it.
    pub ticket: u64,
    pub to_host: bool,
    /// A block on the device, and one on the host.
    pub pairs: Vec<[u32; 2]>,
}

pub trait Executor: Send {
    fn cache_layout(&self) -> &CacheLayout;

    /// Whether it has kept what it made of an image with the same pixels. No span reaches into any other image.
    fn knows(&self, _image: &MediaItem) -> bool {
        true
    }

    fn model_traits(&self) -> ModelTraits {
        ModelTraits::default()
    }

    /// Encodes the next slice of an image, which is to take no longer than a step of these many tokens. After the
    /// last it [knows](Self::knows) the image, at least until that has been used or another is encoded.
    fn encode(&mut self, _image: &MediaItem, _step_tokens: usize) -> Result<(), Fault> {
        Ok(())
    }

    /// A count that shows progress within a step. If it never changes, a step has to end within the watchdog's
    /// patience.
    fn heartbeat(&self) -> Heartbeat {
        Box::new(|| 0)
    }

    /// Forgets all that it [knows](Self::knows).
    fn drop_images(&mut self) {}

    fn change(&mut self, change: WorkerCommand) -> Result<(), CommandError> {
        Err(CommandError::Refused(format!("this model cannot do {change:?}")))
    }

    /// Starts copies, which run in their order and beside the steps. They come after the steps that were started
    /// before.
    fn copy_blocks(&mut self, _copies: &[BlockCopy]) -> Result<(), Fault> {
        Err("this model has no cache in host memory".into())
    }

    /// Makes later steps wait for the copies up to this ticket. The caller does not wait.
    fn await_copies(&mut self, _ticket: u64) -> Result<(), Fault> {
        Ok(())
    }

    /// The ticket of the first copy that has not ended.
    fn unfinished_copy(&mut self) -> Result<Option<u64>, Fault> {
        Ok(None)
    }

    /// Starts one flat, ragged batch. A span may read pages that an earlier span of the same step writes.
    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault>;

    /// [`Self::forward`], and [`Self::sample`] too if it returns true. A span's `sampled_id` token, and the drafts that
    /// the drafter is still to make, are missing from the end of its requests' `output`. The requests may leave out
    /// spans, such as those that wait for a mask. A later call of `sample` then adds their tokens after these, and
    /// `collect` gives them all.
    fn forward_and_sample(&mut self, spans: &[Span], _requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.forward(spans).map(|()| false)
    }

    /// [`Self::forward_and_sample`] for a round of the drafter's, right after a step for which either call
    /// has returned true and that has all its samples. Every span decodes, and one with a `sampled_id` may have
    /// `pending_drafts`. If it returns false, it has done nothing.
    fn start_next_round(&mut self, _spans: &[Span], _requests: &[SampleRequest]) -> Result<bool, Fault> {
        Ok(false)
    }

    /// Waits for the drafts that the drafter has made for the earliest step that is not collected, and for the rest of
    /// that step only if it has all its samples. Each is given with its span, and those of one span are in order.
    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault>;

    /// Starts choosing tokens from the latest forward pass.
    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault>;

    /// Waits for the earliest step that is sampled and not collected.
    fn collect(&mut self) -> Result<Outcome, Fault>;
}

/// One sequence's share of a step.
#[derive(Clone, Debug)]
pub struct Span<'a> {
    /// The first row's index in its sequence.
    pub start: usize,
    pub tokens: &'a [u32],
    /// All of the sequence's images, since they shift the positions that follow them.
    pub images: &'a [MediaItem],
    /// One more row follows `tokens`: the token of this sample of the step before, which the host has not seen.
    pub sampled_id: Option<usize>,
    /// How many drafts the sequence has in the step before, if the host has not seen how many are accepted. The span is
    /// then one of those that [`Span::after`] gives, and its tables, snapshots and draft states serve them all.
    pub pending_drafts: usize,
    /// The last rows, after `tokens` and any sampled token.
    pub drafts: Drafts<'a>,
    /// With a recurrent state, where to keep it as it is before each draft. There may be more than drafts.
    pub draft_states: &'a [Vec<u32>],
    /// The sequence's blocks in each group of the cache layout.
    pub tables: &'a [Vec<u32>],
    /// The snapshot to take the recurrent state from, if the sequence's own blocks do not have it yet.
    pub source: Option<&'a [u32]>,
    /// In the order of their positions, which are after `start` and no later than the span's end.
    pub snapshots: &'a [Snapshot],
    /// Whether a token may be sampled from each row that only drafts follow.
    pub samples: bool,
    pub scoring: Option<Scoring<'a>>,
    /// Those of its rows whose final hidden states are wanted.
    pub pooled: Range<usize>,
    /// If the prompt is a pair of texts, the index of the first token with the token type 1.
    pub second_segment: Option<usize>,
    pub adapter: Option<&'a Adapter>,
}

#[derive(Clone, Copy, Debug)]
pub enum Drafts<'a> {
    Given(&'a [u32]),
    /// The executor's drafter is to make this many, after a span of one token.
    Drafter(usize),
}

impl Drafts<'_> {
    pub fn count(self) -> usize {
        match self {
            Self::Given(tokens) => tokens.len(),
            Self::Drafter(count) => count,
        }
    }
}

impl Span<'_> {
    /// The span as it is if so many of its pending drafts are accepted.
    pub fn after(&self, accepted: usize) -> Self {
        let start = self.start + accepted;
        let until = |end: usize| self.snapshots.partition_point(|snapshot| snapshot.at <= end);
        let before_wrong_draft = self.draft_states.get(accepted).filter(|_| accepted < self.pending_drafts);
        Self {
            start,
            sampled_id: self.sampled_id.map(|first| first + accepted),
            pending_drafts: 0,
            source: before_wrong_draft.map(Vec::as_slice).or(self.source),
            snapshots: &self.snapshots[until(start)..until(start + self.rows())],
            ..self.clone()
        }
    }

    pub fn rows(&self) -> usize {
        self.tokens.len() + usize::from(self.sampled_id.is_some()) + self.drafts.count()
    }
}

/// Asks how the span's rows, from `first_row` on, rate the prompt tokens that follow them.
#[derive(Clone, Copy, Debug)]
pub struct Scoring<'a> {
    pub first_row: usize,
    pub tokens: &'a [u32],
    pub top: usize,
}

#[derive(Debug)]
pub struct SampleRequest<'a> {
    pub span: usize,
    /// The request's number and the choice, which no other sequence ever has.
    pub sequence: (u64, usize),
    /// How many drafts come before it. `output` ends with them.
    pub drafts: usize,
    /// The draft after those, if there is one and the host knows it.
    pub next_draft: Option<u32>,
    pub sampling: &'a Sampling,
    pub prompt: &'a [u32],
    pub output: &'a [u32],
    /// The grammar's [`crate::Mask`]. It applies to the reported logprobs too.
    pub mask: Option<&'a [u32]>,
    pub banned: Vec<u32>,
    /// In `[0, 1)`: all the randomness that this sample may use.
    pub uniform: f64,
    /// What takes the place of `uniform` if one of the span's pending drafts is accepted, if two are, and so on.
    pub later_uniforms: Vec<f64>,
}

/// A step's results, each with the index of its span. Tokens are in the order of their samples.
#[derive(Debug, Default)]
pub struct Outcome {
    pub prompt_scores: Vec<(usize, Vec<TokenLogprobs>)>,
    /// The rows of [`Span::pooled`], one after the other.
    pub hidden_states: Vec<(usize, Vec<f32>)>,
    pub tokens: Vec<(usize, Result<Token, Failure>)>,
}
