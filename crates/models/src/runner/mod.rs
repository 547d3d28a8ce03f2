//! Executes the engine's steps: spans become a batch, and logits become tokens and scores.

mod terms;

use std::collections::{BTreeMap, VecDeque};

use anyhow::Context;
use candle_core::Tensor;
use sconce_engine::{
    CacheLayout, Drafts, Executor, Failure, Fault, Image, Outcome, SampleRequest, Scoring, Span, Token,
    TokenLogprobs,
};
use sconce_ops::{
    self as ops, Backend, Batch, CacheShape, DeviceRunner, GREEDY, InputToken, Inputs, Replayed, Rows,
    SampleError, SampleRow, Stage, StateSpan,
};

use self::terms::{best, engine_scores, pick, place, run};
use crate::architectures::Architecture;
use crate::images::Encoder;
use crate::layers::Pass;

const _: () = assert!(sconce_engine::PAGE_TOKENS == ops::PAGE_TOKENS);

type PromptScores = Vec<(usize, Vec<TokenLogprobs>)>;

/// The logits rows of a pass. A captured graph goes as far as their logits.
enum Selected {
    Hidden(Rows),
    Logits(Rows),
}

/// What a forward pass leaves for sampling.
struct Forwarded {
    logits_indices: Selected,
    /// For each span that draws, the first logits row to draw from. These come first, and in order.
    draw_rows: Vec<usize>,
    prompt_scores: PromptScores,
}

/// A step whose tokens the device may still be choosing.
struct Sampled {
    /// The span of each draw.
    spans: Vec<usize>,
    prompt_scores: PromptScores,
    /// Whether a captured graph has made the sample rows.
    replayed: bool,
}

pub struct Runner {
    network: Box<dyn Architecture>,
    backend: Box<dyn Backend>,
    device_runner: Box<dyn DeviceRunner>,
    encoder: Option<Encoder>,
    layout: CacheLayout,
    has_mtp: bool,
    /// The span of each sample row that has made a draft for the latest step.
    drafted: Vec<usize>,
    forwarded: Option<Forwarded>,
    sampled: VecDeque<Sampled>,
}

impl Runner {
    pub(crate) fn new(
        network: Box<dyn Architecture>,
        backend: Box<dyn Backend>,
        device_runner: Box<dyn DeviceRunner>,
        encoder: Option<Encoder>,
        layout: CacheLayout,
        has_mtp: bool,
    ) -> Self {
        Self {
            network,
            backend,
            device_runner,
            encoder,
            layout,
            has_mtp,
            drafted: Vec::new(),
            forwarded: None,
            sampled: VecDeque::new(),
        }
    }

    /// Replaces the cache with an empty one, which has to be warmed up.
    pub fn resize_cache(&mut self, shape: &CacheShape, blocks: usize) -> anyhow::Result<()> {
        self.device_runner = self.backend.device_runner(shape, blocks).context("cannot make the KV cache")?;
        self.layout.blocks = blocks;
        Ok(())
    }

    /// Makes the device take all its memory, load all its kernels and record its graphs before any request comes.
    pub fn warm_up(&mut self) -> anyhow::Result<()> {
        for stage in [Stage::Main].into_iter().chain(self.has_mtp.then_some(Stage::Draft)) {
            let mut network = forward_pass(stage, self.network.as_ref(), self.backend.as_ref(), &[]);
            let head = |hidden: &Tensor| self.network.logits(stage, hidden);
            let hidden = self
                .device_runner
                .warm_up(stage, &mut network, &head)
                .context("the first forward pass has failed")?;
            if let Some(hidden) = hidden {
                let rows = self.device_runner.logit_rows();
                let logits = self.network.logits(stage, &hidden.narrow(0, 0, rows)?)?;
                self.device_runner.score(&logits, &vec![0; rows], &best(0))?;
                if let Some(encoder) = self.encoder.as_mut().filter(|_| stage == Stage::Main) {
                    encoder.warm_up((self.backend.as_ref(), rows)).context("the first image has failed")?;
                }
            }
        }
        Ok(())
    }

    /// Starts the head's passes, each of which is fed the sample rows of the one before without the host seeing them.
    /// Returns the drafts by their spans.
    fn draft(&mut self, spans: &[Span]) -> candle_core::Result<BTreeMap<usize, Vec<InputToken>>> {
        let mut drafts = BTreeMap::<usize, Vec<InputToken>>::new();
        for depth in 0.. {
            let wants = |&index: &usize| matches!(spans[index].drafts, Drafts::Mtp(count) if count > depth);
            let indices: Vec<usize> = (0..spans.len()).filter(wants).collect();
            if indices.is_empty() {
                break;
            }
            let fed = |index: &usize| {
                drafts.get(index).map_or(InputToken::Known(spans[*index].tokens[0]), |fed| fed[depth - 1])
            };
            let mut batch = Batch {
                stage: Stage::Draft,
                tokens: indices.iter().map(fed).collect(),
                logits_indices: (0..indices.len() as u32).collect(),
                ..Batch::default()
            };
            let spans = indices.iter().map(|&index| &spans[index]);
            place(
                &self.layout,
                &mut batch,
                spans,
                |span| (span.start + depth, 1),
                |span, own| {
                    // The step writes that fallback only later, so until then it can carry the head's result.
                    let spare = &span.draft_states[0][..];
                    StateSpan { source: Some(if depth == 0 { own } else { spare }), writes: vec![(1, spare)] }
                },
            );
            let logits_indices = match self.device_runner.replay(&batch, None)? {
                Some(Replayed::Logits(logits)) => Selected::Logits(logits),
                _ => Selected::Hidden(self.compute(&batch, &[])?),
            };
            self.choose(
                Stage::Draft,
                &logits_indices,
                (0..indices.len()).map(|row| SampleRow { row, ..GREEDY }).collect(),
            )?;
            for index in indices {
                drafts.entry(index).or_default().push(InputToken::OnDevice(self.drafted.len()));
                self.drafted.push(index);
            }
        }
        Ok(drafts)
    }

    /// Returns whether a captured graph has made the `draws` too.
    fn start(&mut self, spans: &[Span], draws: Option<&[SampleRequest]>) -> Result<bool, Fault> {
        let features = self.encoder.as_mut().map_or(Ok(Vec::new()), |encoder| encoder.features(spans))?;
        let mut drafts = self.draft(spans)?;
        let (mut batch, mut draw_rows, mut scored) = (Batch::default(), Vec::new(), Vec::new());
        for (index, span) in spans.iter().enumerate() {
            scored
                .extend(span.scoring.map(|scoring| (index, batch.tokens.len() + scoring.first_row, scoring)));
            batch.tokens.extend(
                span.tokens
                    .iter()
                    .copied()
                    .map(InputToken::Known)
                    .chain(span.drawn.map(InputToken::OnDevice)),
            );
            let first_drawing = batch.tokens.len() as u32 - 1;
            match span.drafts {
                Drafts::Given(tokens) => batch.tokens.extend(tokens.iter().copied().map(InputToken::Known)),
                Drafts::Mtp(_) => batch.tokens.extend(drafts.remove(&index).into_iter().flatten()),
            }
            draw_rows.push(batch.logits_indices.len());
            batch.logits_indices.extend((first_drawing..batch.tokens.len() as u32).filter(|_| span.draws));
        }
        let mut next_row = batch.logits_indices.len();
        for (_, first, scoring) in &scored {
            batch.logits_indices.extend((*first as u32..).take(scoring.tokens.len()));
        }
        if batch.logits_indices.is_empty() {
            // One spare row costs less than teaching every kernel about empty tensors.
            batch.logits_indices.push(0);
        }
        place(&self.layout, &mut batch, spans.iter(), |span| (span.start, span.rows()), run);

        let picks = draws.map(|draws| picks(draws, &draw_rows));
        let is_plain = features.is_empty() && scored.is_empty();
        let replayed = if is_plain { self.device_runner.replay(&batch, picks.as_deref())? } else { None };
        let mut prompt_scores = Vec::new();
        let logits_indices = match replayed {
            Some(Replayed::Picks) => {
                let spans = draws.into_iter().flatten().map(|draw| draw.span).collect();
                self.sampled.push_back(Sampled { spans, prompt_scores, replayed: true });
                return Ok(true);
            }
            Some(Replayed::Logits(logits)) => Selected::Logits(logits),
            None => {
                let hidden = self.compute(&batch, &features)?;
                for (span, _, scoring) in scored {
                    prompt_scores.push((span, self.score(&hidden, next_row, scoring)?));
                    next_row += scoring.tokens.len();
                }
                Selected::Hidden(hidden)
            }
        };
        self.forwarded = Some(Forwarded { logits_indices, draw_rows, prompt_scores });
        Ok(false)
    }

    fn compute(&mut self, batch: &Batch, features: &[(usize, Tensor)]) -> candle_core::Result<Rows> {
        self.device_runner.forward(
            batch,
            &mut forward_pass(batch.stage, self.network.as_ref(), self.backend.as_ref(), features),
        )
    }

    /// The sample rows are in the order of their rows. A sequence that has just ended leaves a row without one.
    fn choose(
        &mut self,
        stage: Stage,
        logits_indices: &Selected,
        mut picks: Vec<SampleRow>,
    ) -> candle_core::Result<()> {
        let (max, hidden) = match logits_indices {
            Selected::Logits(logits) => return self.device_runner.sample(logits, &picks),
            Selected::Hidden(hidden) => (self.device_runner.logit_rows(), hidden),
        };
        for picks in picks.chunk_by_mut(|a, b| a.row / max == b.row / max) {
            let (first, last) = (picks[0].row, picks[picks.len() - 1].row);
            let logits = self.network.logits(stage, &hidden.narrow(0, first, last + 1 - first)?)?;
            picks.iter_mut().for_each(|pick| pick.row -= first);
            self.device_runner.sample(&logits, picks)?;
        }
        Ok(())
    }

    fn score(
        &mut self,
        hidden: &Tensor,
        first_row: usize,
        scoring: Scoring,
    ) -> candle_core::Result<Vec<TokenLogprobs>> {
        let (report, mut scores) = (best(scoring.top), Vec::new());
        for tokens in scoring.tokens.chunks(self.device_runner.logit_rows()) {
            let logits = self
                .network
                .logits(Stage::Main, &hidden.narrow(0, first_row + scores.len(), tokens.len())?)?;
            scores.extend(self.device_runner.score(&logits, tokens, &report)?.into_iter().map(engine_scores));
        }
        Ok(scores)
    }
}

fn picks<'a>(draws: &'a [SampleRequest], draw_rows: &[usize]) -> Vec<SampleRow<'a>> {
    draws.iter().map(|draw| pick(draw_rows[draw.span] + draw.drafts, draw)).collect()
}

fn forward_pass(
    stage: Stage,
    network: &dyn Architecture,
    backend: &dyn Backend,
    features: &[(usize, Tensor)],
) -> impl FnMut(Inputs) -> candle_core::Result<Rows> {
    move |inputs| network.forward(stage, &mut Pass::new(backend, inputs, features))
}

impl Executor for Runner {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn knows(&self, image: &Image) -> bool {
        self.encoder.as_ref().is_some_and(|encoder| encoder.knows(image))
    }

    fn encode(&mut self, image: &Image, step_tokens: usize) -> Result<(), Fault> {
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

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.start(spans, None).map(drop)
    }

    fn forward_and_sample(&mut self, spans: &[Span], draws: &[SampleRequest]) -> Result<bool, Fault> {
        self.start(spans, Some(draws))
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        // The device has fed token 0 where a sample row failed.
        let tokens =
            self.device_runner.collect()?.into_iter().map(|result| result.map_or(0, |picked| picked.token));
        Ok(self.drafted.drain(..).zip(tokens).collect())
    }

    fn sample(&mut self, draws: &[SampleRequest]) -> Result<(), Fault> {
        let Forwarded { logits_indices, draw_rows, prompt_scores } =
            self.forwarded.take().ok_or("nothing to sample from")?;
        self.choose(Stage::Main, &logits_indices, picks(draws, &draw_rows))?;
        let spans = draws.iter().map(|draw| draw.span).collect();
        self.sampled.push_back(Sampled { spans, prompt_scores, replayed: false });
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        let Sampled { spans, prompt_scores, replayed } =
            self.sampled.pop_front().ok_or("nothing to collect")?;
        let results =
            if replayed { self.device_runner.collect_replayed() } else { self.device_runner.collect() };
        let results = results?.into_iter().map(|result| match result {
            Ok(picked) => Ok(Token { id: picked.token, scores: picked.scores.map(engine_scores) }),
            Err(SampleError::NotFinite) => Err(Failure::NotFinite),
            Err(SampleError::AllBanned) => Err(Failure::AllTokensBanned),
        });
        Ok(Outcome { prompt_scores, tokens: spans.into_iter().zip(results).collect() })
    }
}
