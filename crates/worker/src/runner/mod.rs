//! Executes the engine's steps: spans become a batch, and logits become tokens and scores.

mod adapters;
mod batches;
mod encoder;
mod pooling;
mod terms;

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Context;
use candle_core::Tensor;
use sconce_engine::{
    BlockCopy, CacheLayout, Executor, Failure, Fault, MediaItem, ModelTraits, Outcome, SampleRequest,
    Scoring, Span, Token, TokenLogprobs,
};
use sconce_models::{CausalLm, Model, Step, TensorStore};
use sconce_ops::{
    self as ops, Activation, Backend, Batch, CacheShape, DeviceRunner, GREEDY, InputToken, Inputs,
    NeededLogits, Networks, Precision, Replayed, SampleError, SampleResults, SampleRow, Stage,
};

use self::adapters::Slots;
use self::batches::Batches;
use self::encoder::Encoder;
pub use self::terms::{cache_groups, model_traits};
use self::terms::{engine_scores, sample_row, top_logprobs};

const _: () = assert!(sconce_engine::PAGE_TOKENS == ops::PAGE_TOKENS);

/// The logits rows of a pass. A captured graph goes as far as their logits.
enum Selected {
    Hidden(Activation),
    Logits(Activation),
}

/// What a forward pass leaves for sampling.
struct Forwarded {
    selected: Selected,
    /// For each span that samples, the first logits row to sample from. These come first, and in order.
    first_rows: Vec<usize>,
    /// The step's results, still without tokens.
    outcome: Outcome,
    /// Whether a graph has sampled some of its rows already.
    is_partly_sampled: bool,
}

/// A step whose tokens the device may still be choosing.
#[derive(Default)]
struct Sampled {
    /// The span of each sample.
    spans: Vec<usize>,
    /// The step's results, still without tokens.
    outcome: Outcome,
    /// Whether the first samples are still to be collected from a captured graph.
    in_graph: bool,
    /// Whether the sampler has been called apart from any graph.
    after_graph: bool,
    /// The span of each draft that its graph makes.
    drafted: Vec<usize>,
    /// Whether that graph leaves rows to be sampled later, for which the host needs the drafts.
    leaves_rows: bool,
    /// The samples that came back together with those drafts.
    collected: SampleResults,
}

impl Sampled {
    fn in_graph(requests: &[SampleRequest]) -> Self {
        Self {
            spans: requests.iter().map(|request| request.span).collect(),
            in_graph: true,
            ..Self::default()
        }
    }
}

pub struct Runner {
    network: CausalLm,
    backend: Arc<dyn Backend>,
    device_runner: Box<dyn DeviceRunner>,
    encoder: Option<Encoder>,
    traits: ModelTraits,
    slots: Slots,
    layout: CacheLayout,
    /// The span of each draft of the latest step, if its passes were launched apart.
    drafted: Vec<usize>,
    forwarded: Option<Forwarded>,
    sampled: VecDeque<Sampled>,
}

impl Runner {
    /// Makes a cache of these many blocks and reads the weights. It is not warmed up.
    pub fn load(
        mut model: Model,
        store: &dyn TensorStore,
        backend: Box<dyn Backend>,
        cache: Precision,
        blocks: usize,
    ) -> anyhow::Result<Self> {
        let shape = model.cache_shape(cache);
        let layout = CacheLayout { groups: cache_groups(&shape, backend.footprint(&shape)?), blocks };
        let device_runner = backend.device_runner(&shape, blocks).context("cannot make the KV cache")?;
        let workspace =
            model.encoder_workspace(backend.precision()).map(|(size, _)| backend.encoder_workspace(size));
        let backends = [backend.as_ref(), workspace.as_deref().unwrap_or(backend.as_ref())];
        let network = model.load(store, backends, cache)?;
        let encoder = network
            .vision
            .clone()
            .zip(workspace)
            .map(|(tower, workspace)| Encoder::new(tower, workspace, model.image_room()));
        Ok(Self {
            network,
            backend: backend.into(),
            device_runner,
            encoder: encoder.transpose()?,
            traits: model_traits(&model),
            slots: Slots::new(model.adapter_slots()),
            layout,
            drafted: Vec::new(),
            forwarded: None,
            sampled: VecDeque::new(),
        })
    }

    /// Replaces the cache with an empty one, which has to be warmed up.
    pub fn resize_cache(&mut self, shape: &CacheShape, blocks: usize) -> anyhow::Result<()> {
        self.forwarded = None;
        self.device_runner = self.backend.device_runner(shape, blocks).context("cannot make the KV cache")?;
        self.layout.blocks = blocks;
        Ok(())
    }

    pub(crate) fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Gives the cache a tier of these many blocks in host memory.
    pub fn add_host_blocks(&mut self, blocks: usize) -> anyhow::Result<()> {
        self.traits.host_blocks = blocks;
        self.device_runner.add_host_blocks(blocks).context("cannot make room for --kv-offloading-size")
    }

    /// Makes the device take all its memory, load all its kernels and record its graphs before any request comes.
    pub fn warm_up(&mut self) -> anyhow::Result<()> {
        for stage in self.network.stages() {
            let model = Networks {
                forward: &|stage, inputs| {
                    forward_pass(stage, &self.network, self.backend.as_ref(), &[])(inputs)
                },
                logits: &|stage, hidden, needed| {
                    self.network.logits(self.backend.as_ref(), stage, hidden, needed)
                },
            };
            let hidden =
                self.device_runner.warm_up(stage, model).context("the first forward pass has failed")?;
            if let Some(hidden) = hidden.filter(|_| self.network.has_lm_head()) {
                let rows = self.device_runner.logit_rows();
                let logits = |needed| {
                    self.network.logits(self.backend.as_ref(), stage, &hidden.narrow(0..rows)?, needed)
                };
                if self.network.partial_logits() > 0 {
                    logits(NeededLogits::Best)?;
                }
                let logits = logits(NeededLogits::All)?;
                self.device_runner.score(&logits, &vec![0; rows], &top_logprobs(0))?;
                if let Some(encoder) = self.encoder.as_mut().filter(|_| stage == Stage::Main) {
                    encoder.warm_up((self.backend.as_ref(), rows)).context("the first image has failed")?;
                }
            }
        }
        Ok(())
    }

    /// Runs one pass of the drafter, and samples it greedily.
    fn draft(&mut self, batch: &Batch) -> candle_core::Result<()> {
        let selected = match self.device_runner.replay(batch, None)? {
            Some(Replayed::Logits(logits)) => Selected::Logits(logits),
            Some(Replayed::Hidden(hidden)) => Selected::Hidden(hidden),
            _ => Selected::Hidden(self.compute(batch, &[])?),
        };
        let greedy = (0..batch.tokens.len()).map(|row| SampleRow { row, ..GREEDY });
        self.sample_rows(Stage::Draft, &selected, greedy.collect())
    }

    /// Starts a step's passes. Returns whether a captured graph has sampled the `requests` too.
    fn start(&mut self, spans: &[Span], requests: Option<&[SampleRequest]>) -> Result<bool, Fault> {
        // Logits that a graph has sampled in full are still held.
        self.forwarded = None;
        let features = self.encoder.as_mut().map_or(Ok(Vec::new()), |encoder| encoder.features(spans))?;
        let mut batches = self.batches(spans)?;
        for rows in features.iter().map(|(first, rows)| *first..first + rows.dims()[0]) {
            // Gemma 4's per-layer inputs look them up, as its pad token.
            batches.main.tokens[rows.clone()].fill(InputToken::Known(0));
            batches.main.images.extend(self.traits.bidirectional_images.then_some(rows));
        }
        let is_plain = features.is_empty()
            && batches.scored.is_empty()
            && spans.iter().all(|span| span.pooled.is_empty());
        let mut requests = requests.filter(|_| is_plain);
        if let Some(requests) = requests.take_if(|_| !batches.draft_passes.is_empty())
            && self.replay_round(&batches, spans, requests)?
        {
            return Ok(true);
        }
        let sample_rows = requests.map(|requests| batches.sample_rows(spans, requests));
        let Batches { draft_passes, drafted, main: batch, first_rows, scored, first_scored: mut next_row } =
            batches;
        self.drafted = drafted;
        draft_passes.iter().try_for_each(|batch| self.draft(batch))?;
        let replayed =
            if is_plain { self.device_runner.replay(&batch, sample_rows.as_deref())? } else { None };
        let (mut outcome, is_partly_sampled) =
            (Outcome::default(), matches!(replayed, Some(Replayed::Sampled(_))));
        let selected = match replayed {
            Some(Replayed::Sampled(logits)) => {
                self.sampled.push_back(Sampled::in_graph(requests.unwrap_or_default()));
                Selected::Logits(logits)
            }
            Some(Replayed::Logits(logits)) => Selected::Logits(logits),
            Some(Replayed::Hidden(hidden)) => Selected::Hidden(hidden),
            None => {
                let hidden = self.compute(&batch, &features)?;
                for (span, scoring) in scored {
                    outcome.prompt_scores.push((span, self.score(&hidden, next_row, scoring)?));
                    next_row += scoring.tokens.len();
                }
                outcome.hidden_states =
                    pooling::hidden_states((&self.network, self.backend.as_ref()), spans, &hidden, next_row)?;
                Selected::Hidden(hidden)
            }
        };
        self.forwarded = Some(Forwarded { selected, first_rows, outcome, is_partly_sampled });
        Ok(is_partly_sampled)
    }

    /// Runs the drafter's passes, the model's and the samples as one graph. If it returns false, it has done nothing.
    fn replay_round(
        &mut self,
        batches: &Batches,
        spans: &[Span],
        requests: &[SampleRequest],
    ) -> Result<bool, Fault> {
        let sample_rows = batches.sample_rows(spans, requests);
        let Some(logits) =
            self.device_runner.replay_round(&batches.draft_passes, &batches.main, &sample_rows)?
        else {
            return Ok(false);
        };
        self.sampled.push_back(Sampled {
            drafted: batches.drafted.clone(),
            leaves_rows: requests.len() < batches.main.logits_indices.len(),
            ..Sampled::in_graph(requests)
        });
        self.forwarded = Some(Forwarded {
            selected: Selected::Logits(logits),
            first_rows: batches.first_rows.clone(),
            outcome: Outcome::default(),
            is_partly_sampled: true,
        });
        Ok(true)
    }

    fn compute(&mut self, batch: &Batch, features: &[(usize, Tensor)]) -> candle_core::Result<Activation> {
        self.device_runner
            .forward(batch, &mut forward_pass(batch.stage, &self.network, self.backend.as_ref(), features))
    }

    /// The sample rows are in the order of their rows. A sequence that has just ended leaves a row without one.
    fn sample_rows(
        &mut self,
        stage: Stage,
        selected: &Selected,
        mut sample_rows: Vec<SampleRow>,
    ) -> candle_core::Result<()> {
        let (max, hidden) = match selected {
            Selected::Logits(logits) => return self.device_runner.sample(logits, &sample_rows),
            Selected::Hidden(hidden) => (self.device_runner.logit_rows(), hidden),
        };
        for sample_rows in sample_rows.chunk_by_mut(|a, b| a.row / max == b.row / max) {
            let (first, last) = (sample_rows[0].row, sample_rows[sample_rows.len() - 1].row);
            let logits = self.network.logits(
                self.backend.as_ref(),
                stage,
                &hidden.narrow(first..last + 1)?,
                NeededLogits::by(sample_rows),
            )?;
            sample_rows.iter_mut().for_each(|row| row.row -= first);
            self.device_runner.sample(&logits, sample_rows)?;
        }
        Ok(())
    }

    fn score(
        &mut self,
        hidden: &Activation,
        first_row: usize,
        scoring: Scoring,
    ) -> candle_core::Result<Vec<TokenLogprobs>> {
        let (report, mut scores) = (top_logprobs(scoring.top), Vec::new());
        for tokens in scoring.tokens.chunks(self.device_runner.logit_rows()) {
            let first = first_row + scores.len();
            let logits = self.network.logits(
                self.backend.as_ref(),
                Stage::Main,
                &hidden.narrow(first..first + tokens.len())?,
                NeededLogits::All,
            )?;
            scores.extend(self.device_runner.score(&logits, tokens, &report)?.into_iter().map(engine_scores));
        }
        Ok(scores)
    }
}

fn sample_rows<'a>(requests: &'a [SampleRequest], first_rows: &[usize]) -> Vec<SampleRow<'a>> {
    requests.iter().map(|request| sample_row(first_rows[request.span] + request.drafts, request)).collect()
}

fn forward_pass(
    stage: Stage,
    network: &CausalLm,
    backend: &dyn Backend,
    features: &[(usize, Tensor)],
) -> impl FnMut(Inputs) -> candle_core::Result<Activation> {
    move |inputs| network.forward(stage, &mut Step::new(backend, inputs, features))
}

impl Executor for Runner {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn model_traits(&self) -> ModelTraits {
        self.traits
    }

    fn knows(&self, image: &MediaItem) -> bool {
        self.encoder.as_ref().is_some_and(|encoder| encoder.knows(image))
    }

    fn encode(&mut self, image: &MediaItem, step_tokens: usize) -> Result<(), Fault> {
        let merging = (self.backend.as_ref(), self.device_runner.logit_rows());
        Ok(self.encoder.as_mut().ok_or("the model has no vision tower")?.encode(
            image,
            step_tokens,
            merging,
        )?)
    }

    fn drop_images(&mut self) {
        self.encoder.iter_mut().for_each(Encoder::forget);
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<(), Fault> {
        for BlockCopy { ticket, to_host, pairs } in copies {
            self.device_runner.copy_blocks(ops::BlockCopy { ticket: *ticket, to_host: *to_host, pairs })?;
        }
        Ok(())
    }

    fn await_copies(&mut self, ticket: u64) -> Result<(), Fault> {
        Ok(self.device_runner.await_copies(ticket)?)
    }

    fn unfinished_copy(&mut self) -> Result<Option<u64>, Fault> {
        Ok(self.device_runner.unfinished_copy()?)
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.start(spans, None).map(drop)
    }

    fn forward_and_sample(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.start(spans, Some(requests))
    }

    fn start_next_round(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.forwarded = None;
        let batches = self.batches(spans)?;
        self.replay_round(&batches, spans, requests)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        let (drafted, results) = match self.sampled.front_mut().filter(|sampled| sampled.in_graph) {
            Some(round) if round.leaves_rows => {
                (&round.drafted, self.device_runner.peek_drafts(round.drafted.len())?)
            }
            Some(round) => {
                let mut results = self.device_runner.collect_replayed()?;
                (round.collected, round.in_graph) = (results.split_off(round.drafted.len()), false);
                (&round.drafted, results)
            }
            None => (&self.drafted, self.device_runner.collect()?),
        };
        // The device has fed token 0 where a sample row failed.
        let tokens = results.into_iter().map(|result| result.map_or(0, |sampled| sampled.token));
        Ok(drafted.iter().copied().zip(tokens).collect())
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        let Forwarded { selected, first_rows, outcome, is_partly_sampled } =
            self.forwarded.take().ok_or("nothing to sample from")?;
        self.sample_rows(Stage::Main, &selected, sample_rows(requests, &first_rows))?;
        let spans = requests.iter().map(|request| request.span);
        match self.sampled.back_mut().filter(|_| is_partly_sampled) {
            Some(sampled) => {
                sampled.spans.extend(spans);
                sampled.after_graph = true;
            }
            None => self.sampled.push_back(Sampled {
                spans: spans.collect(),
                outcome,
                after_graph: true,
                ..Sampled::default()
            }),
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        let Sampled { spans, outcome, in_graph, after_graph, drafted, collected, .. } =
            self.sampled.pop_front().ok_or("nothing to collect")?;
        let mut results = if in_graph {
            self.device_runner.collect_replayed()?.split_off(drafted.len())
        } else {
            collected
        };
        if after_graph {
            results.extend(self.device_runner.collect()?);
        }
        let results = results.into_iter().map(|result| match result {
            Ok(sampled) => Ok(Token { id: sampled.token, scores: sampled.scores.map(engine_scores) }),
            Err(SampleError::NotFinite) => Err(Failure::NotFinite),
            Err(SampleError::AllBanned) => Err(Failure::AllTokensBanned),
        });
        Ok(Outcome { tokens: spans.into_iter().zip(results).collect(), ..outcome })
    }
}
