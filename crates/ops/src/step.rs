//! One step on a device: a ragged batch goes in, and tokens come out. A device may run behind its caller, so only
//! the calls that return host values wait for it.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};

use crate::{
    Activation, KvCache, LogprobsSpec, NeededLogits, Position, SampleResults, SampleRow, Span, StateSpan,
    TokenLogprobs,
};

/// A row's token.
#[derive(Clone, Copy, Debug)]
pub enum InputToken {
    Known(u32),
    /// What one of the latest sample rows gave, counted as `collect` returns them. The host need not have seen it.
    OnDevice(usize),
}

/// Which of a model's networks a batch is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Main,
    /// The drafter. Each span has one row.
    Draft,
}

/// A span whose sequence had drafts in the step before, where the host has not yet seen how many were accepted. The
/// batch has the span as if none were. Each accepted draft moves it one position on, and its table has room for that.
#[derive(Debug)]
pub struct PendingSpan<'a> {
    /// Its index among the batch's spans.
    pub span: usize,
    /// The sequence's first sample row in the step before, which has one more for each of its `drafts`.
    pub sample: usize,
    pub drafts: usize,
    /// Whether its first token is the last that those sample rows give.
    pub is_fed: bool,
    /// With a recurrent state, its run if one draft is accepted, if two are, and so on.
    pub runs: Vec<StateSpan<'a>>,
}

#[derive(Debug, Default)]
pub struct Batch<'a> {
    pub stage: Stage,
    pub tokens: Vec<InputToken>,
    /// One for each row, or none if each row's is its index in its sequence.
    pub positions: Vec<Position>,
    /// The same spans, with their tables in each group of the cache.
    pub groups: Vec<Vec<Span<'a>>>,
    /// The same again, if the model has a recurrent state.
    pub runs: Vec<StateSpan<'a>>,
    /// The rows of each image, in order, where those see each other. None reaches from one span into the next.
    pub images: Vec<Range<usize>>,
    /// For each row, the slot of its adapter plus 1, or 0. It may be empty if no row has one.
    pub adapters: Vec<u32>,
    /// The rows whose final hidden states are needed: at least one, and at most as many as there are rows.
    pub logits_indices: Vec<u32>,
    /// In the order of their spans. Only a graph can run a batch that has any, and only after one that has sampled.
    pub pending: Vec<PendingSpan<'a>>,
}

impl Batch<'_> {
    pub(crate) fn positions(&self) -> impl Iterator<Item = Position> {
        let spans = self.groups.iter().take(self.positions.is_empty().into()).flatten();
        let indices = spans.flat_map(|span| (span.start as u32..).take(span.rows));
        indices.map(|index| [index; 3]).chain(self.positions.iter().copied())
    }

    pub(crate) fn adapters(&self) -> impl Iterator<Item = u32> {
        self.adapters.iter().copied().chain(std::iter::repeat(0)).take(self.tokens.len())
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn pending(&self, span: usize) -> Option<&PendingSpan<'_>> {
        self.pending
            .binary_search_by_key(&span, |pending| pending.span)
            .ok()
            .map(|index| &self.pending[index])
    }

    /// Each pending span's rows in the batch, and the span.
    #[cfg(feature = "cuda")]
    pub(crate) fn pending_rows(&self) -> Vec<(Range<usize>, &PendingSpan<'_>)> {
        let lengths = match self.groups.first() {
            _ if self.pending.is_empty() => Vec::new(),
            Some(spans) => Vec::from_iter(spans.iter().map(|span| span.rows)),
            None => Vec::from_iter(self.runs.iter().map(StateSpan::rows)),
        };
        let rows =
            lengths.into_iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end));
        rows.enumerate().filter_map(|(span, rows)| Some((rows, self.pending(span)?))).collect()
    }

    pub(crate) fn positions_on_host(&self) -> Result<Tensor> {
        Tensor::from_iter(self.positions().flatten(), &Device::Cpu)?.reshape(((), 3))
    }
}

/// A batch as the device has it. The tensors are U32, and may have padding at their ends.
pub struct Inputs<'a> {
    pub cache: &'a mut dyn KvCache,
    pub tokens: Tensor,
    /// `[rows, 3]`.
    pub positions: Tensor,
    pub logits_indices: Tensor,
    /// For each row, the slot of its adapter plus 1, or 0.
    pub adapters: Tensor,
}

/// A model's forward pass. Which operations it calls may depend on nothing but the lengths of its inputs, because
/// a device may record them once and replay them.
pub type Network<'a> = &'a mut dyn FnMut(Inputs) -> Result<Activation>;

/// All of a model that a graph may record, on the same terms.
#[derive(Clone, Copy)]
pub struct Networks<'a> {
    pub forward: &'a dyn Fn(Stage, Inputs) -> Result<Activation>,
    /// Makes logits from final hidden states.
    pub logits: &'a dyn Fn(Stage, &Activation, NeededLogits) -> Result<Activation>,
}

/// What a captured graph has made of a batch.
pub enum Replayed {
    /// The final hidden states of the logits rows, and perhaps of padding.
    Hidden(Activation),
    /// Their logits.
    Logits(Activation),
    /// The same, and it has also sampled the rows that it was given, for [`DeviceRunner::collect_replayed`]. Any that
    /// [`DeviceRunner::sample`] adds count after those.
    Sampled(Activation),
}

/// Blocks of the cache, to be copied to its tier in host memory or back. Copies run in order, beside the steps, and each
/// comes after the steps that were started before it.
#[derive(Clone, Copy, Debug)]
pub struct BlockCopy<'a> {
    /// Higher than any before it.
    pub ticket: u64,
    pub to_host: bool,
    /// A block on the device, and one on the host.
    pub pairs: &'a [[u32; 2]],
}

impl BlockCopy<'_> {
    /// Kernels do not check the blocks' numbers, so this does.
    pub(crate) fn check(&self, [blocks, host_blocks]: [usize; 2]) -> Result<()> {
        let fits = |&[block, host]: &[u32; 2]| (block as usize) < blocks && (host as usize) < host_blocks;
        if self.pairs.len() > blocks || !self.pairs.iter().all(fits) {
            candle_core::bail!("a copy does not fit {blocks} blocks, and {host_blocks} on the host");
        }
        Ok(())
    }
}

pub trait DeviceRunner: Send {
    /// The most rows of logits to make at a time, so that their memory does not grow with a prompt or a batch.
    fn logit_rows(&self) -> usize;

    /// Does all that would otherwise happen on a first request. If the logits need warming up too, it returns
    /// hidden states to make them from.
    fn warm_up(&mut self, _stage: Stage, _model: Networks) -> Result<Option<Activation>> {
        Ok(None)
    }

    /// Stands in for the warmed up network and head if it can, and perhaps for sampling too.
    fn replay(&mut self, _batch: &Batch, _sample_rows: Option<&[SampleRow]>) -> Result<Option<Replayed>> {
        Ok(None)
    }

    /// The same for the drafter's passes, each of whose rows is sampled greedily, and then the batch and its sample rows.
    /// The results begin with the drafts. It returns the logits as [`Replayed::Sampled`] does, or has done nothing.
    fn replay_round(
        &mut self,
        _drafts: &[Batch],
        _batch: &Batch,
        _sample_rows: &[SampleRow],
    ) -> Result<Option<Activation>> {
        Ok(None)
    }

    /// The latest round's `count` drafts, without waiting for the model's pass. They are among its results all the same.
    fn peek_drafts(&mut self, _count: usize) -> Result<SampleResults> {
        candle_core::bail!("no round was replayed")
    }

    /// The results of the earliest replay that has not been collected. Up to two may be waiting.
    fn collect_replayed(&mut self) -> Result<SampleResults> {
        candle_core::bail!("nothing was replayed")
    }

    /// Gives the cache a tier of these many blocks in host memory.
    fn add_host_blocks(&mut self, blocks: usize) -> Result<()>;

    fn copy_blocks(&mut self, copy: BlockCopy) -> Result<()>;

    /// Makes later steps wait for the copies up to this ticket. The caller does not wait.
    fn await_copies(&mut self, _ticket: u64) -> Result<()> {
        Ok(())
    }

    /// The ticket of the first copy that has not ended.
    fn unfinished_copy(&mut self) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Drop the result before the next call.
    fn forward(&mut self, batch: &Batch, network: Network) -> Result<Activation>;

    /// Starts choosing a token for each sample row from its row of the F32 `logits`. A step may call it several times.
    fn sample(&mut self, logits: &Activation, requests: &[SampleRow]) -> Result<()>;

    /// The results of all sample rows since the last call.
    fn collect(&mut self) -> Result<SampleResults>;

    /// How each row of `logits` rates the token of the same index. The score of a row that has NaN is NaN.
    fn score(
        &mut self,
        logits: &Activation,
        tokens: &[u32],
        report: &LogprobsSpec,
    ) -> Result<Vec<TokenLogprobs>>;
}
