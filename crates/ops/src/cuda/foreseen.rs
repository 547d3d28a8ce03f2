//! Picks that are known before their step starts. They go up with its inputs, and its graph makes them.

use std::collections::VecDeque;

use candle_core::{DType, Result, Tensor, bail};

use super::Cuda;
use super::jobs::{Clerk, JOB_WORDS, Receipt, Task};
use super::memory::{Buffer, Pinned};
use super::sampler::{Places, launch};
use super::staging::{Layout, Section};
use crate::plan::FORESEEN_VERDICT_WORDS;
use crate::{Batch, Fed, Pick, PickResults};

pub struct ForeseenPicks {
    cuda: Cuda,
    clerk: Clerk,
    verdicts: Buffer,
    /// A step's verdicts may come back before those of the step before it have been read.
    spare: Vec<Pinned>,
    unread: VecDeque<(Pinned, Vec<Receipt>)>,
}

impl ForeseenPicks {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let inbox = || Pinned::new(&cuda.gpu, FORESEEN_VERDICT_WORDS);
        Ok(Self {
            cuda: cuda.clone(),
            clerk: Clerk::new(cuda.capacity.vocabulary),
            verdicts: Buffer::new(&cuda.gpu.device, DType::U32, FORESEEN_VERDICT_WORDS)?,
            spare: vec![inbox()?, inbox()?],
            unread: VecDeque::new(),
        })
    }

    /// Adds the picks to a staged batch, unless they need more than `room` words in all, or too many for their verdicts.
    pub fn stage(
        &mut self,
        batch: &Batch,
        picks: &[Pick],
        layout: &Layout,
        words: &mut Vec<u32>,
        room: usize,
    ) -> Result<Option<Vec<Receipt>>> {
        let (without, mut verdict_words) = (words.len(), 0);
        let (mut jobs, mut receipts) = (Vec::with_capacity(picks.len()), Vec::with_capacity(picks.len()));
        for (drawn, pick) in picks.iter().enumerate() {
            let mut order = self.clerk.order(Task::Choose(pick, drawn), batch.wanted.len())?;
            if words.len() + order.words.len() > room
                || verdict_words + order.verdict_words() > FORESEEN_VERDICT_WORDS
                || drawn == layout.jobs.count
            {
                words.truncate(without);
                return Ok(None);
            }
            let row = batch.wanted[pick.row] as usize;
            if pick.penalties.apply() && matches!(batch.tokens[row], Fed::Drawn(_)) {
                order.also_penalise(layout.tokens.at + row);
            }
            let (job, receipt) = order.place(words.len(), verdict_words);
            jobs.push(job);
            receipts.push(receipt);
            words.extend(&order.words);
            verdict_words += order.verdict_words();
        }
        words[layout.jobs.at..][..jobs.len() * JOB_WORDS].copy_from_slice(bytemuck::cast_slice(&jobs));
        Ok(Some(receipts))
    }

    /// With a block for each job that there may be.
    pub fn launch(&self, logits: &Tensor, staged: &Buffer, jobs: Section, drawn: &Buffer) -> Result<()> {
        let places = Places {
            jobs: staged.at(jobs.at),
            words: staged.address,
            results: self.verdicts.address,
            drawn: drawn.address,
        };
        // SAFETY: a job is padding, or `stage` has had it checked and has found room for it.
        unsafe { launch(&self.cuda, logits, jobs.count, places) }
    }

    pub fn fetch(&mut self, receipts: Vec<Receipt>) -> Result<()> {
        let Some(mut inbox) = self.spare.pop() else {
            bail!("a third step has begun before the first is collected")
        };
        if let Some(last) = receipts.last() {
            inbox.fetch(0..last.end(), &self.verdicts)?;
        }
        self.unread.push_back((inbox, receipts));
        Ok(())
    }

    pub fn collect(&mut self) -> Result<PickResults> {
        let Some((mut inbox, receipts)) = self.unread.pop_front() else { bail!("no replay has made picks") };
        let verdicts = inbox.settled()?;
        let results = receipts.iter().map(|receipt| receipt.read(verdicts)).collect();
        self.spare.push(inbox);
        Ok(results)
    }
}
