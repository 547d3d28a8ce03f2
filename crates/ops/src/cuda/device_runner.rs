//! A step is one upload and then either a graph's replay, which goes as far as the tokens, or the network's own
//! launches. Nothing in it waits for the step before.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::{DType, Result, bail};

use super::arena::Claim;
use super::graph::Graph;
use super::graph_sampler::GraphSampler;
use super::host_blocks::HostBlocks;
use super::memory::Buffer;
use super::pages::{BatchCache, Pages};
use super::pinned::Pinned;
use super::sampler::Sampler;
use super::staging::{Layout, Padding, Section, Stager};
use super::{Cuda, lock, rowwise};
use crate::abi::PatchArgs;
use crate::plan::tiles::Tiler;
use crate::{
    Activation, Batch, BlockCopy, CacheShape, DeviceRunner, GREEDY, Inputs, LogprobsSpec, NeededLogits,
    Network, Networks, Replayed, SampleResults, SampleRow, Stage, TokenLogprobs,
};

/// Enough for cuBLAS to load its kernels for large GEMMs, and little enough to take no time.
const WARM_UP_ROWS: usize = 512;

/// Counts steps by their number of rows and, if a graph ran them, by the rows that they were padded to.
#[derive(Clone, Default)]
pub struct GraphUse(Arc<Mutex<StepCounts>>);

type StepCounts = BTreeMap<(usize, Option<usize>), u64>;

impl GraphUse {
    /// The counts since the last call.
    pub fn take(&self) -> StepCounts {
        std::mem::take(&mut lock(&self.0))
    }
}

/// What a graph runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Pass(Stage),
    /// With several ranks, a pass of the model whose rows all take their best token.
    Greedy,
    /// These many passes of the drafter, and then the model's. Its padding is that of the drafter's.
    Round(usize),
}

/// One of a graph's passes.
type Pass = (Stage, Padding);

struct CapturedGraph {
    graph: Graph,
    passes: Vec<Pass>,
    layouts: Vec<Layout>,
    /// The last pass's logits, or for a mixed batch its hidden states.
    result: Claim,
}

pub struct GpuRunner {
    /// Declared first so that they are dropped first: NCCL waits for them before it lets go of a communicator.
    graphs: BTreeMap<(Kind, Padding), CapturedGraph>,
    cuda: Cuda,
    /// Dropped before the pages, which its copies use.
    host_blocks: Option<HostBlocks>,
    pages: Pages,
    stager: Stager,
    outbox: Pinned,
    staged: Buffer,
    sampler: Sampler,
    graph_sampler: GraphSampler,
    /// How many rows the latest step has sampled in its graph.
    sampled_in_graph: usize,
}

impl GpuRunner {
    pub fn new(cuda: &Cuda, shape: &CacheShape, blocks: usize) -> Result<Self> {
        let tilers = Tiler::for_groups(&cuda.gpu.card, shape, &cuda.capacity)?;
        let pages = Pages::new(cuda, shape, blocks, &tilers)?;
        let stager = Stager::new(tilers, shape, blocks, cuda.capacity)?;
        let words = stager.device_words();
        Ok(Self {
            cuda: cuda.clone(),
            graphs: BTreeMap::new(),
            host_blocks: None,
            pages,
            stager,
            outbox: Pinned::new(&cuda.gpu, words)?,
            staged: Buffer::new(&cuda.gpu.device, DType::U32, words)?,
            sampler: Sampler::new(cuda)?,
            graph_sampler: GraphSampler::new(cuda)?,
            sampled_in_graph: 0,
        })
    }

    fn send(&mut self, passes: &[(&Batch, Option<Padding>)]) -> Result<Vec<Layout>> {
        let Some(layouts) = self.stager.stage(passes)? else {
            bail!("a step's inputs are more than were planned")
        };
        self.upload().map(|()| layouts)
    }

    fn upload(&mut self) -> Result<()> {
        // The last upload came before the last step's kernels, so this seldom waits.
        self.outbox.settled()?;
        let (words, resident) = self.stager.finish();
        for (at, words) in resident.into_iter().chain([(0, words)]) {
            // SAFETY: no copy of these places is under way.
            unsafe { self.outbox.send(at, words, &self.staged) }?;
        }
        Ok(())
    }

    /// Applies the changes of the resident lists and the choices. It has to be the first launch after an upload.
    fn apply_patches(&self) -> Result<()> {
        let args = PatchArgs { words: self.staged.address, sampled_id: self.sampler.sampled_id.address };
        // SAFETY: the stager has put the patches in these words, their places are within them, and it has checked the samples.
        unsafe { self.cuda.kernels.apply_patches.launch([1; 3], 256, args) }
    }

    fn passes(&self, kind: Kind, padding: Padding) -> Vec<Pass> {
        match kind {
            Kind::Pass(stage) => vec![(stage, padding)],
            Kind::Greedy => vec![(Stage::Main, padding)],
            Kind::Round(drafts) => {
                // The size of one of the model's own graphs, whose launches have been rehearsed.
                let (needed, sizes) =
                    ((1 + drafts) * padding.rows, self.cuda.capacity.graph_rows(Stage::Main));
                let rows = sizes.into_iter().find(|&rows| rows >= needed).unwrap_or(needed);
                let main = (Stage::Main, Padding { rows, ..padding });
                std::iter::repeat_n((Stage::Draft, padding), drafts).chain([main]).collect()
            }
        }
    }

    fn launch(&self, layout: &Layout, network: Network) -> Result<Activation> {
        let view = |section: Section| self.staged.tensor.narrow(0, section.at, section.count);
        let tokens = view(layout.tokens)?;
        // SAFETY: staging has checked that the sampled tokens are among the places that the sampler has.
        unsafe { rowwise::feed_sampled(&self.cuda, &tokens, self.sampler.sampled_id.address) }?;
        let inputs = Inputs {
            cache: &mut BatchCache { cuda: &self.cuda, pages: &self.pages, staged: &self.staged, layout },
            tokens,
            positions: view(Section { count: 3 * layout.positions.count, ..layout.positions })?
                .reshape(((), 3))?,
            adapters: view(layout.adapters)?,
            logits_indices: view(layout.logits_indices)?,
        };
        self.cuda.live_rows.store(self.staged.at(layout.live_rows.at), Ordering::Relaxed);
        let hidden = network(inputs);
        self.cuda.live_rows.store(0, Ordering::Relaxed);
        hidden
    }

    /// Sends one pass and launches it kernel by kernel.
    fn run_eagerly(
        &mut self,
        batch: &Batch,
        padding: Option<Padding>,
        network: Network,
    ) -> Result<Activation> {
        let layouts = self.send(&[(batch, padding)])?;
        self.apply_patches()?;
        self.launch(&layouts[0], network)
    }

    /// Launches all that a graph records. Few of a mixed batch's rows need logits, so its graph ends before them.
    fn launch_whole(
        &self,
        kind: Kind,
        passes: &[Pass],
        layouts: &[Layout],
        model: Networks,
    ) -> Result<Activation> {
        self.apply_patches()?;
        let mut result = None;
        for (&(stage, _), layout) in passes.iter().zip(layouts) {
            drop(result.take());
            if matches!(kind, Kind::Round(_)) && stage == Stage::Main && self.is_capturing()? {
                self.graph_sampler.capture_end_of_drafts()?;
            }
            let hidden = self.launch(layout, &mut |inputs| (model.forward)(stage, inputs))?;
            if !layout.only_decodes {
                return Ok(hidden);
            }
            let needed = if kind == Kind::Greedy || stage == Stage::Draft {
                NeededLogits::Best
            } else {
                NeededLogits::All
            };
            let logits = result.insert((model.logits)(stage, &hidden, needed)?);
            if kind != Kind::Pass(Stage::Draft) {
                self.graph_sampler.launch(
                    logits.tensor(),
                    &self.staged,
                    layout.sample_rows,
                    &self.sampler.sampled_id,
                )?;
            }
        }
        result.ok_or_else(|| candle_core::Error::msg("a graph has no pass"))
    }

    fn is_capturing(&self) -> Result<bool> {
        Ok(self.cuda.gpu.stream.capture_status().w()?
            == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE)
    }

    /// Records a graph, and returns whether larger ones are worth trying. It uses batches of nothing but padding, since
    /// no launch of a graph depends on what a batch holds.
    fn capture(&mut self, kind: Kind, padding: Padding, model: Networks) -> Result<bool> {
        let (passes, empty) = (self.passes(kind, padding), Batch::default());
        let layouts = self.send(&Vec::from_iter(passes.iter().map(|pass| (&empty, Some(pass.1)))))?;
        // It runs once before it is recorded, since a recording may not allocate or load anything. Rounds after the
        // first have only launches that other graphs have had.
        let launch = || self.launch_whole(kind, &passes, &layouts, model);
        self.cuda.has_waited.store(false, Ordering::Relaxed);
        if !self.graphs.keys().any(|(kind, _)| matches!(kind, Kind::Round(_))) {
            launch()?;
        }
        if self.cuda.has_waited.load(Ordering::Relaxed) {
            tracing::warn!(
                "The model has an operation without a GPU kernel. It runs on the host, and steps have no CUDA graphs"
            );
            return Ok(false);
        }
        let (graph, result) = match Graph::record(&self.cuda.gpu, launch) {
            // The ranks have to pad their batches alike.
            Err(error) if self.cuda.communicator.is_some() => {
                bail!("cannot capture a CUDA graph with collectives ({error}). Pass --enforce-eager")
            }
            Err(error) if !self.cuda.capacity.paths.strict => {
                tracing::warn!(
                    "Cannot capture a CUDA graph of {} rows ({error}), so such steps and larger ones are \
                     launched kernel by kernel",
                    padding.rows
                );
                return Ok(false);
            }
            recorded => recorded?,
        };
        let result = self.cuda.arena.claim(&result)?;
        self.graphs.insert((kind, padding), CapturedGraph { graph, passes, layouts, result });
        Ok(true)
    }

    /// Stages the batches for the smallest graph that has room for them, and returns its key.
    fn stage_for_graph(
        &mut self,
        kind: Kind,
        least: Padding,
        batches: &[&Batch],
    ) -> Result<Option<(Kind, Padding)>> {
        let most = Padding { rows: usize::MAX, ..least };
        if !batches.iter().all(|batch| self.stager.can_move(batch)) {
            return Ok(None);
        }
        let Some((&key, recorded)) = self.graphs.range((kind, least)..(kind, most)).next() else {
            return Ok(None);
        };
        let padded =
            Vec::from_iter(batches.iter().zip(&recorded.passes).map(|(&batch, pass)| (batch, Some(pass.1))));
        // They differ if a batch has more of some kind of work than the graph has room for.
        Ok((self.stager.stage(&padded)?.as_ref() == Some(&recorded.layouts)).then_some(key))
    }

    fn replay_staged(&mut self, key: (Kind, Padding), batches: &[&Batch]) -> Result<Activation> {
        for (batch, (_, padding)) in batches.iter().zip(&self.graphs[&key].passes) {
            self.count(batch, Some(padding.rows));
        }
        self.upload()?;
        self.cuda.arena.ensure_idle()?;
        let replay = || self.graphs[&key].graph.replay();
        self.cuda.communicator.as_ref().map_or_else(replay, |communicator| communicator.together(replay))?;
        self.graphs[&key].result.redeem()
    }

    fn count(&self, batch: &Batch, padded: Option<usize>) {
        *lock(&self.cuda.graph_use.0).entry((batch.tokens.len(), padded)).or_default() += 1;
    }
}

impl DeviceRunner for GpuRunner {
    fn logit_rows(&self) -> usize {
        self.cuda.capacity.logit_rows()
    }

    fn warm_up(&mut self, stage: Stage, model: Networks) -> Result<Option<Activation>> {
        self.cuda.uploader.release();
        let capacity = self.cuda.capacity;
        // Each kind of graph, whether it is mixed, and its sizes.
        let mut kinds = vec![(Kind::Pass(stage), false, capacity.graph_rows(stage))];
        match stage {
            Stage::Main => kinds.push((Kind::Pass(stage), true, capacity.mixed_graph_rows())),
            Stage::Draft => {
                self.graph_sampler.prepare_for_rounds()?;
                let rounds = |drafts| (Kind::Round(drafts), false, capacity.round_graph_sequences(drafts));
                kinds.extend((1..=capacity.drafts).rev().map(rounds));
            }
        }
        if stage == Stage::Main && self.cuda.communicator.is_some() {
            kinds.push((Kind::Greedy, false, capacity.graph_rows(stage)));
        }
        'capturing: for (kind, is_mixed, sizes) in kinds {
            for rows in sizes {
                if !self.capture(kind, Padding { is_mixed, rows }, model)? {
                    break 'capturing;
                }
            }
        }
        let padding = Padding { is_mixed: true, rows: capacity.rows.min(WARM_UP_ROWS) };
        let hidden =
            self.run_eagerly(&Batch::default(), Some(padding), &mut |inputs| (model.forward)(stage, inputs))?;
        self.cuda.gpu.stream.synchronize().w()?;
        Ok(Some(hidden))
    }

    fn replay(&mut self, batch: &Batch, requests: Option<&[SampleRow]>) -> Result<Option<Replayed>> {
        let least = Padding { is_mixed: !self.stager.only_decodes(batch), rows: batch.tokens.len() };
        // A row without a request may yet be sampled in any way.
        let is_greedy = requests.is_some_and(|requests| {
            requests.len() == batch.logits_indices.len() && NeededLogits::by(requests) == NeededLogits::Best
        });
        let kind = match is_greedy && !least.is_mixed && self.cuda.communicator.is_some() {
            true => Kind::Greedy,
            false => Kind::Pass(batch.stage),
        };
        let Some(key) = self.stage_for_graph(kind, least, &[batch])? else {
            return Ok(None);
        };
        let output_ranges = match requests.filter(|_| batch.stage == Stage::Main && !least.is_mixed) {
            Some(requests) => self
                .graph_sampler
                .stage(&[(batch, &self.graphs[&key].layouts[0], requests)], &mut self.stager)?,
            None => None,
        };
        if output_ranges.is_none() && !batch.pending.is_empty() {
            bail!("a batch with pending spans has to be sampled in its graph");
        }
        self.sampled_in_graph = output_ranges.as_ref().map_or(0, Vec::len);
        let result = self.replay_staged(key, &[batch])?;
        Ok(Some(match output_ranges {
            Some(output_ranges) => {
                self.graph_sampler.fetch(output_ranges).map(|()| Replayed::Sampled(result))?
            }
            None if least.is_mixed => Replayed::Hidden(result),
            None => Replayed::Logits(result),
        }))
    }

    fn replay_round(
        &mut self,
        drafts: &[Batch],
        batch: &Batch,
        requests: &[SampleRow],
    ) -> Result<Option<Activation>> {
        let Some(first) = drafts.first() else { return Ok(None) };
        let rows = first.tokens.len().max(batch.tokens.len().div_ceil(1 + drafts.len()));
        let (batches, least) =
            (Vec::from_iter(drafts.iter().chain([batch])), Padding { is_mixed: false, rows });
        let Some(key) = self.stage_for_graph(Kind::Round(drafts.len()), least, &batches)? else {
            return Ok(None);
        };
        let greedy = Vec::from_iter((0..rows).map(|row| SampleRow { row, ..GREEDY }));
        let sample_rows = drafts.iter().map(|draft| &greedy[..draft.tokens.len()]).chain([requests]);
        let passes = batches.iter().zip(&self.graphs[&key].layouts).zip(sample_rows);
        let passes =
            Vec::from_iter(passes.map(|((&batch, layout), sample_rows)| (batch, layout, sample_rows)));
        let Some(output_ranges) = self.graph_sampler.stage(&passes, &mut self.stager)? else {
            return Ok(None);
        };
        self.sampled_in_graph = requests.len();
        let logits = self.replay_staged(key, &batches)?;
        self.graph_sampler.fetch(output_ranges).map(|()| Some(logits))
    }

    fn peek_drafts(&mut self, count: usize) -> Result<SampleResults> {
        self.graph_sampler.peek_drafts(count)
    }

    fn collect_replayed(&mut self) -> Result<SampleResults> {
        self.graph_sampler.collect()
    }

    fn add_host_blocks(&mut self, blocks: usize) -> Result<()> {
        self.host_blocks = Some(HostBlocks::new(&self.cuda, &self.pages, blocks)?);
        Ok(())
    }

    fn copy_blocks(&mut self, copy: BlockCopy) -> Result<()> {
        let Some(host_blocks) = &mut self.host_blocks else { bail!("the cache has no second tier") };
        host_blocks.copy(copy)
    }

    fn await_copies(&mut self, ticket: u64) -> Result<()> {
        self.host_blocks.iter().try_for_each(|host_blocks| host_blocks.await_copies(ticket))
    }

    fn unfinished_copy(&mut self) -> Result<Option<u64>> {
        self.host_blocks.as_mut().map_or(Ok(None), HostBlocks::unfinished_copy)
    }

    fn forward(&mut self, batch: &Batch, network: Network) -> Result<Activation> {
        self.count(batch, None);
        self.sampled_in_graph = 0;
        self.run_eagerly(batch, None, network)
    }

    fn sample(&mut self, logits: &Activation, requests: &[SampleRow]) -> Result<()> {
        self.sampler.sample(logits.tensor(), requests, self.sampled_in_graph)
    }

    fn collect(&mut self) -> Result<SampleResults> {
        self.sampler.collect()
    }

    fn score(
        &mut self,
        logits: &Activation,
        tokens: &[u32],
        report: &LogprobsSpec,
    ) -> Result<Vec<TokenLogprobs>> {
        self.sampler.score(logits.tensor(), tokens, report)
    }
}
