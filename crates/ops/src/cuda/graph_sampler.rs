//! Sample rows that are known before their step starts. They go up with its inputs, and its graph makes them.

use std::collections::VecDeque;

use candle_core::{DType, Result, Tensor, bail};

use super::Cuda;
use super::memory::{Buffer, Pinned};
use super::sample_rows::{OutputRange, Packer, ROW_WORDS, Task};
use super::sampler::{Places, launch};
use super::staging::{Layout, Section};
use crate::plan::GRAPH_SAMPLED_WORDS;
use crate::{Batch, InputToken, SampleResults, SampleRow};

pub struct GraphSampler {
    cuda: Cuda,
    packer: Packer,
    sampled_tokens: Buffer,
    /// A step's results may come back before those of the step before it have been read.
    spare: Vec<Pinned>,
    unread: VecDeque<(Pinned, Vec<OutputRange>)>,
}

impl GraphSampler {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let inbox = || Pinned::new(&cuda.gpu, GRAPH_SAMPLED_WORDS);
        Ok(Self {
            cuda: cuda.clone(),
            packer: Packer::new(cuda.capacity.vocabulary),
            sampled_tokens: Buffer::new(&cuda.gpu.device, DType::U32, GRAPH_SAMPLED_WORDS)?,
            spare: vec![inbox()?, inbox()?],
            unread: VecDeque::new(),
        })
    }

    /// Adds the sample rows to a staged batch, unless they need more than `room` words in all, or too many for their results.
    pub fn stage(
        &mut self,
        batch: &Batch,
        requests: &[SampleRow],
        layout: &Layout,
        words: &mut Vec<u32>,
        room: usize,
    ) -> Result<Option<Vec<OutputRange>>> {
        let (without, mut sampled_words) = (words.len(), 0);
        let (mut sample_rows, mut output_ranges) =
            (Vec::with_capacity(requests.len()), Vec::with_capacity(requests.len()));
        for (sampled_id, request) in requests.iter().enumerate() {
            let mut packed =
                self.packer.pack(Task::Choose(request, sampled_id), batch.logits_indices.len())?;
            if words.len() + packed.words.len() > room
                || sampled_words + packed.sampled_words() > GRAPH_SAMPLED_WORDS
                || sampled_id == layout.sample_rows.count
            {
                words.truncate(without);
                return Ok(None);
            }
            let row = batch.logits_indices[request.row] as usize;
            if request.penalties.apply() && matches!(batch.tokens[row], InputToken::OnDevice(_)) {
                packed.also_penalise(layout.tokens.at + row);
            }
            let (sample_row, output_range) = packed.place(words.len(), sampled_words);
            sample_rows.push(sample_row);
            output_ranges.push(output_range);
            words.extend(&packed.words);
            sampled_words += packed.sampled_words();
        }
        words[layout.sample_rows.at..][..sample_rows.len() * ROW_WORDS]
            .copy_from_slice(bytemuck::cast_slice(&sample_rows));
        Ok(Some(output_ranges))
    }

    /// With a block for each row that there may be.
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
