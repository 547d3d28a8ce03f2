//! A step is one upload and then either a graph's replay, which goes as far as the tokens, or the network's own
//! launches. Nothing in it waits for the step before.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use candle_core::cuda::WrapErr;
use candle_core::{DType, Result, bail};

use super::arena::Claim;
use super::cache::{BatchCache, Pages};
use super::graph::Graph;
use super::graph_sampler::GraphSampler;
use super::memory::{Buffer, Pinned};
use super::sampler::Sampler;
use super::staging::{Layout, Section, Stager};
use super::{Cuda, lock, rowwise};
use crate::plan::tiles::Tiler;
use crate::{
    Activation, Batch, CacheShape, DeviceRunner, Head, Inputs, LogprobsSpec, Network, Replayed,
    SampleResults, SampleRow, Stage, TokenLogprobs,
};

/// Enough for cuBLAS to load its kernels for large GEMMs, and little enough to take no time.
const WARM_UP_ROWS: usize = 512;

/// How many steps have had each number of rows, and which graph's, if one ran them.
#[derive(Clone, Default)]
pub struct GraphUse(Arc<Mutex<StepCounts>>);

type StepCounts = BTreeMap<(usize, Option<usize>), u64>;

impl GraphUse {
    /// The counts since the last call.
    pub fn take(&self) -> StepCounts {
        std::mem::take(&mut lock(&self.0))
    }
}

struct CapturedGraph {
    graph: Graph,
    layout: Layout,
    logits: Claim,
}

pub struct GpuRunner {
    cuda: Cuda,
    /// By their stage and their rows.
    graphs: BTreeMap<(Stage, usize), CapturedGraph>,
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
        let words = crate::plan::staged_words(&cuda.capacity, &tilers, shape)?;
        Ok(Self {
            cuda: cuda.clone(),
            graphs: BTreeMap::new(),
            pages: Pages::new(cuda, shape, blocks, &tilers)?,
            stager: Stager::new(tilers, shape, blocks, cuda.capacity)?,
            outbox: Pinned::new(&cuda.gpu, words)?,
            staged: Buffer::new(&cuda.gpu.device, DType::U32, words)?,
            sampler: Sampler::new(cuda)?,
            graph_sampler: GraphSampler::new(cuda)?,
            sampled_in_graph: 0,
        })
    }

    fn send(&mut self, batch: &Batch, padded: Option<usize>) -> Result<Layout> {
        let layout = self.stager.stage(batch, padded)?;
        self.upload().map(|()| layout)
    }

    fn upload(&mut self) -> Result<()> {
        // The last upload came before the last step's kernels, so this seldom waits.
        self.outbox.settled()?;
        // SAFETY: no copy is under way.
        unsafe { self.outbox.send(0, &self.stager.words, &self.staged) }
    }

    fn launch(&self, layout: &Layout, network: Network) -> Result<Activation> {
        let view = |section: Section| self.staged.tensor.narrow(0, section.at, section.count);
        let tokens = view(layout.tokens)?;
        // SAFETY: staging has checked that the draws are among the places that the sampler has.
        unsafe { rowwise::feed_sampled(&self.cuda, &tokens, self.sampler.sampled_id.address) }?;
        network(Inputs {
            cache: &mut BatchCache { cuda: &self.cuda, pages: &self.pages, staged: &self.staged, layout },
            tokens,
            positions: view(Section { count: 3 * layout.positions.count, ..layout.positions })?
                .reshape(((), 3))?,
            logits_indices: view(layout.logits_indices)?,
        })
    }

    /// All that a graph does. Returns the logits.
    fn launch_whole(
        &self,
        stage: Stage,
        layout: &Layout,
        network: Network,
        head: Head,
    ) -> Result<Activation> {
        let logits = head(&self.launch(layout, network)?)?;
        if stage == Stage::Main {
            self.graph_sampler.launch(
                logits.tensor(),
                &self.staged,
                layout.sample_rows,
                &self.sampler.sampled_id,
            )?;
        }
        Ok(logits)
    }

    fn count(&self, batch: &Batch, padded: Option<usize>) {
        *lock(&self.cuda.graph_use.0).entry((batch.tokens.len(), padded)).or_default() += 1;
    }
}

impl DeviceRunner for GpuRunner {
    fn logit_rows(&self) -> usize {
        self.cuda.capacity.logit_rows()
    }

    /// Batches of nothing but padding do, since no launch of a graph depends on what a batch holds.
    fn warm_up(&mut self, stage: Stage, network: Network, head: Head) -> Result<Option<Activation>> {
        self.cuda.uploader.release();
        for rows in self.cuda.capacity.graph_rows(stage) {
            let layout = self.send(&Batch::default(), Some(rows))?;
            // For real first, so that whatever has to be allocated or loaded is.
            let mut launch = || self.launch_whole(stage, &layout, network, head);
            self.cuda.has_waited.store(false, Ordering::Relaxed);
            launch()?;
            if self.cuda.has_waited.load(Ordering::Relaxed) {
                tracing::warn!(
                    "The model has an operation without a GPU kernel. It runs on the host, and steps have no CUDA graphs"
                );
                break;
            }
            let (graph, logits) = match Graph::record(&self.cuda.gpu, launch) {
                Err(error) if !self.cuda.capacity.paths.strict => {
                    tracing::warn!(
                        "Cannot capture a CUDA graph of {rows} rows ({error}), so such steps and larger ones are \
                         launched kernel by kernel"
                    );
                    break;
                }
                recorded => recorded?,
            };
            self.graphs.insert(
                (stage, rows),
                CapturedGraph { graph, layout, logits: self.cuda.arena.claim(&logits)? },
            );
        }
        let layout = self.send(&Batch::default(), Some(self.cuda.capacity.rows.min(WARM_UP_ROWS)))?;
        let hidden = self.launch(&layout, network)?;
        self.cuda.gpu.stream.synchronize().w()?;
        Ok(Some(hidden))
    }

    fn replay(&mut self, batch: &Batch, requests: Option<&[SampleRow]>) -> Result<Option<Replayed>> {
        let decodes = batch.groups.iter().flatten().all(|span| span.rows <= 1 + self.cuda.capacity.drafts);
        let mut large_enough =
            self.graphs.range((batch.stage, batch.tokens.len())..(batch.stage, usize::MAX));
        let Some((&key @ (_, padded), recorded)) = large_enough.next().filter(|_| decodes) else {
            return Ok(None);
        };
        let layout = self.stager.stage(batch, Some(padded))?;
        if layout != recorded.layout {
            bail!("a batch is laid out as {layout:?}, and its graph as {:?}", recorded.layout);
        }
        let room = self.staged.tensor.elem_count();
        let output_ranges = match requests.filter(|_| batch.stage == Stage::Main) {
            Some(requests) => {
                self.graph_sampler.stage(batch, requests, &layout, &mut self.stager.words, room)?
            }
            None => None,
        };
        self.count(batch, Some(padded));
        self.upload()?;
        self.cuda.arena.ensure_idle()?;
        self.graphs[&key].graph.replay()?;
        self.sampled_in_graph = output_ranges.as_ref().map_or(0, Vec::len);
        let logits = self.graphs[&key].logits.redeem()?;
        Ok(Some(match output_ranges {
            Some(output_ranges) => {
                self.graph_sampler.fetch(output_ranges).map(|()| Replayed::Sampled(logits))?
            }
            None => Replayed::Logits(logits),
        }))
    }

    fn collect_replayed(&mut self) -> Result<SampleResults> {
        self.graph_sampler.collect()
    }

    fn forward(&mut self, batch: &Batch, network: Network) -> Result<Activation> {
        self.count(batch, None);
        self.sampled_in_graph = 0;
        let layout = self.send(batch, None)?;
        self.launch(&layout, network)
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
