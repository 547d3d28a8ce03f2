//! Sample rows that are known before their step starts. They are uploaded with its inputs, and its graph samples them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, sys};
use candle_core::{DType, Result, Tensor, bail};

use super::Cuda;
use super::history::History;
use super::memory::Buffer;
use super::pinned::Pinned;
use super::resident::Key;
use super::sample_rows::{OutputRange, Packer, ROW_WORDS, Task};
use super::sampler::{Places, launch};
use super::staging::{Layout, Section, Stager};
use crate::plan::GRAPH_SAMPLED_WORDS;
use crate::{Batch, Penalties, SampleResults, SampleRow};

pub struct GraphSampler {
    cuda: Cuda,
    packer: Packer,
    /// The history of each sequence that had penalties in the latest step.
    histories: HashMap<(u64, usize), History>,
    sampled_tokens: Buffer,
    /// Buffers for results. There are two, since a step may end before the results of the one before have been read.
    spare: Vec<Pinned>,
    unread: VecDeque<(Pinned, Vec<OutputRange>)>,
    /// Only with a drafter.
    draft_reader: Option<DraftReader>,
}

/// Downloads a round's drafts while its graph goes on.
struct DraftReader {
    /// The graph records it after the drafter's last pass.
    drafted: CudaEvent,
    stream: Arc<CudaStream>,
    inbox: Pinned,
}

impl GraphSampler {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let inbox = || Pinned::new(&cuda.gpu, GRAPH_SAMPLED_WORDS);
        Ok(Self {
            cuda: cuda.clone(),
            packer: Packer::new(cuda.capacity.vocabulary),
            histories: HashMap::new(),
            sampled_tokens: Buffer::new(&cuda.gpu.device, DType::U32, GRAPH_SAMPLED_WORDS)?,
            spare: vec![inbox()?, inbox()?],
            unread: VecDeque::new(),
            draft_reader: None,
        })
    }

    /// Adds each pass's sample rows to a staged step, unless there is no room for them or for their results.
    ///
    /// In `sampled_id`, the tokens of the drafter's passes follow each other, and those of the last pass start again at
    /// 0.
    pub fn stage(
        &mut self,
        passes: &[(&Batch, &Layout, &[SampleRow])],
        stager: &mut Stager,
    ) -> Result<Option<Vec<OutputRange>>> {
        let (words_before, mut earlier) = (stager.words.len(), std::mem::take(&mut self.histories));
        let (mut output_ranges, mut filled) = (Vec::<OutputRange>::new(), Vec::new());
        for (pass, &(batch, layout, requests)) in passes.iter().enumerate() {
            let first_id = if pass + 1 == passes.len() { 0 } else { output_ranges.len() };
            let pending_rows = batch.pending_rows();
            for (index, request) in requests.iter().enumerate() {
                let Penalties { sequence, fed, .. } = request.penalties;
                let history = request.penalties.apply().then(|| {
                    let history = self
                        .histories
                        .entry(sequence)
                        .or_insert_with(|| earlier.remove(&sequence).unwrap_or_default());
                    history.follow(request.penalties);
                    &*history
                });
                let mut packed = self
                    .packer
                    .pack(Task::Choose(request, first_id + index, history), batch.logits_indices.len())?;
                let row = batch.logits_indices[request.row] as usize;
                let sampled_words = output_ranges.last().map_or(0, OutputRange::end);
                let mut fits = packed.words.len() <= stager.room()
                    && sampled_words + packed.sampled_words() <= GRAPH_SAMPLED_WORDS
                    && index < layout.sample_rows.count;
                if let Some(history) = history {
                    let (words, end) = (bytemuck::cast_slice(&history.entries), row + 1);
                    let Some(first) = end.checked_sub(fed) else {
                        bail!("row {end} does not follow {fed} tokens")
                    };
                    match stager.resident.put(Key::History(sequence), words) {
                        Some(at) => packed
                            .penalize(at..at + words.len(), layout.tokens.at + first..layout.tokens.at + end),
                        None => fits = false,
                    }
                }
                if !fits {
                    stager.words.truncate(words_before);
                    return Ok(None);
                }
                let (mut sample_row, output_range) = packed.place(stager.words.len(), sampled_words);
                // The kernel notes whether the next row's token, which may be a draft, is the one that it samples.
                if row + 1 < batch.tokens.len() {
                    sample_row.draft = (layout.tokens.at + row + 1) as i32;
                }
                let pending = pending_rows.get(pending_rows.partition_point(|(rows, _)| rows.end <= row));
                let pending = pending.filter(|(rows, _)| rows.contains(&row)).map(|&(_, pending)| pending);
                filled.push((layout.sample_rows.at + index * ROW_WORDS, sample_row, request, pending));
                output_ranges.push(output_range);
                stager.words.extend(&packed.words);
            }
        }
        // Only now, so that the sample rows are all still padding if one of them does not fit.
        for (at, sample_row, request, pending) in filled {
            stager.words[at..][..ROW_WORDS].copy_from_slice(bytemuck::cast_slice(&[sample_row]));
            if let Some(pending) = pending {
                stager.stage_pending_sample_row(request, at, pending)?;
            }
        }
        Ok(stager.choices_fit().then_some(output_ranges))
    }

    /// Launches the sampler for every row of the section, padding included, so that a graph can record it.
    pub fn launch(
        &self,
        logits: &Tensor,
        staged: &Buffer,
        sample_rows: Section,
        sampled_id: &Buffer,
    ) -> Result<()> {
        let places = Places {
            sample_rows: staged.at(sample_rows.at),
            words: staged.address,
            results: self.sampled_tokens.address,
            sampled_id: sampled_id.address,
        };
        // SAFETY: a row is padding, or `stage` has had it checked and has found room for it.
        unsafe { launch(&self.cuda, logits, sample_rows.count, places) }
    }

    pub fn fetch(&mut self, output_ranges: Vec<OutputRange>) -> Result<()> {
        let Some(mut inbox) = self.spare.pop() else {
            bail!("a third step has begun before the first is collected")
        };
        if let Some(last) = output_ranges.last() {
            inbox.fetch(0..last.end(), &self.sampled_tokens)?;
        }
        self.unread.push_back((inbox, output_ranges));
        Ok(())
    }

    /// Has to come before the capture of a round.
    pub fn prepare_for_rounds(&mut self) -> Result<()> {
        let (gpu, context) = (&self.cuda.gpu, self.cuda.gpu.stream.context());
        self.draft_reader = Some(DraftReader {
            drafted: context.new_event(None).w()?,
            stream: context.new_stream().w()?,
            inbox: Pinned::new(gpu, GRAPH_SAMPLED_WORDS)?,
        });
        Ok(())
    }

    /// Adds a node to the graph that is being captured, after which its drafts can be read.
    pub fn capture_end_of_drafts(&self) -> Result<()> {
        let Some(DraftReader { drafted, .. }) = &self.draft_reader else { bail!("no round is prepared") };
        let flags = sys::CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: the event outlives the graphs, which are dropped first.
        unsafe { sys::cuEventRecordWithFlags(drafted.cu_event(), self.cuda.gpu.bound()?, flags) }.result().w()
    }

    /// Waits only for the drafter's passes of the latest round, and returns their `count` results.
    pub fn peek_drafts(&mut self, count: usize) -> Result<SampleResults> {
        let drafts = self.unread.back().and_then(|(_, output_ranges)| output_ranges.get(..count));
        let (Some(DraftReader { drafted, stream, inbox }), Some(drafts @ [.., last])) =
            (&mut self.draft_reader, drafts)
        else {
            bail!("no round has made {count} drafts")
        };
        stream.wait(drafted).w()?;
        inbox.fetch_on(stream, 0..last.end(), &self.sampled_tokens)?;
        let sampled_tokens = inbox.settled()?;
        Ok(drafts.iter().map(|output_range| output_range.read(sampled_tokens)).collect())
    }

    pub fn collect(&mut self) -> Result<SampleResults> {
        let Some((mut inbox, output_ranges)) = self.unread.pop_front() else {
            bail!("no replay has sampled")
        };
        let sampled_tokens = inbox.settled()?;
        let results = output_ranges.iter().map(|output_range| output_range.read(sampled_tokens)).collect();
        self.spare.push(inbox);
        Ok(results)
    }
}
