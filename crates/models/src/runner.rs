//! Executes the engine's steps: spans become a batch, and logits become tokens and scores.

use anyhow::Context;
use candle_core::Tensor;
use sconce_engine::{
    CacheGroup, CacheLayout, Draw, Executor, Failure, Fault, Outcome, Scores, Scoring, Span, Token,
};
use sconce_ops::{
    self as ops, Backend, Batch, Fed, Filters, Inputs, Penalties, Pick, Report, Rows, Run, Stepper,
    Unpickable,
};

use crate::architectures::Architecture;
use crate::layers::Pass;

const _: () = assert!(sconce_engine::PAGE_TOKENS == ops::PAGE_TOKENS);

type PromptScores = Vec<(usize, Vec<Scores>)>;

/// What a forward pass leaves for sampling.
struct Forwarded {
    hidden: Rows,
    /// For each span that draws, the row of `hidden` to draw from. These come first, and in order.
    draw_rows: Vec<usize>,
    prompt_scores: PromptScores,
}

/// A step whose tokens the device may still be choosing.
struct Sampled {
    /// The span of each draw.
    spans: Vec<usize>,
    prompt_scores: PromptScores,
}

pub struct Runner {
    network: Box<dyn Architecture>,
    backend: Box<dyn Backend>,
    stepper: Box<dyn Stepper>,
    layout: CacheLayout,
    forwarded: Option<Forwarded>,
    sampled: Option<Sampled>,
}

impl Runner {
    pub(crate) fn new(
        network: Box<dyn Architecture>,
        backend: Box<dyn Backend>,
        stepper: Box<dyn Stepper>,
        layout: CacheLayout,
    ) -> Self {
        Self { network, backend, stepper, layout, forwarded: None, sampled: None }
    }

    /// Makes the device take all its memory, load all its kernels and record its graphs before any request comes.
    pub fn rehearse(&mut self) -> anyhow::Result<()> {
        let mut network = forward_pass(self.network.as_ref(), self.backend.as_ref());
        let hidden = self.stepper.rehearse(&mut network).context("the first forward pass has failed")?;
        drop(network);
        if let Some(hidden) = hidden {
            let tokens = vec![0; self.stepper.logit_rows()];
            self.score(&hidden, 0, Scoring { first_row: 0, tokens: &tokens, top: 0 })?;
        }
        Ok(())
    }

    fn score(
        &mut self,
        hidden: &Tensor,
        first_row: usize,
        scoring: Scoring,
    ) -> candle_core::Result<Vec<Scores>> {
        let report = Report { top: scoring.top, tokens: None, processed: false, normalised: true };
        let mut scores = Vec::new();
        for tokens in scoring.tokens.chunks(self.stepper.logit_rows()) {
            let logits = self.network.logits(&hidden.narrow(0, first_row + scores.len(), tokens.len())?)?;
            scores.extend(self.stepper.score(&logits, tokens, &report)?.into_iter().map(engine_scores));
        }
        Ok(scores)
    }
}

fn forward_pass(
    network: &dyn Architecture,
    backend: &dyn Backend,
) -> impl FnMut(Inputs) -> candle_core::Result<Rows> {
    move |Inputs { cache, tokens, positions, wanted }| {
        network.forward(&mut Pass { backend, inputs: Inputs { cache, tokens, positions, wanted } })
    }
}

impl Executor for Runner {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        let (mut batch, mut draw_rows, mut scored) = (Batch::default(), Vec::new(), Vec::new());
        for (index, span) in spans.iter().enumerate() {
            scored
                .extend(span.scoring.map(|scoring| (index, batch.tokens.len() + scoring.first_row, scoring)));
            batch
                .tokens
                .extend(span.tokens.iter().copied().map(Fed::Known).chain(span.drawn.map(Fed::Drawn)));
            draw_rows.push(batch.wanted.len());
            batch.wanted.extend(span.draws.then_some(batch.tokens.len() as u32 - 1));
        }
        let mut next_row = batch.wanted.len();
        for (_, first, scoring) in &scored {
            batch.wanted.extend((*first as u32..).take(scoring.tokens.len()));
        }
        if batch.wanted.is_empty() {
            // One spare row costs less than teaching every kernel about empty tensors.
            batch.wanted.push(0);
        }
        for (index, group) in self.layout.groups.iter().enumerate() {
            let paged = spans.iter().map(|span| ops::Span {
                start: span.start,
                rows: span.rows(),
                table: &span.tables[index],
            });
            match group {
                CacheGroup::State(_) => {
                    batch.runs = spans.iter().map(|span| run(span, &span.tables[index])).collect()
                }
                CacheGroup::Full | CacheGroup::Window(_) => batch.groups.push(paged.collect()),
            }
        }

        let hidden =
            self.stepper.forward(&batch, &mut forward_pass(self.network.as_ref(), self.backend.as_ref()))?;
        let mut prompt_scores = Vec::new();
        for (span, _, scoring) in scored {
            prompt_scores.push((span, self.score(&hidden, next_row, scoring)?));
            next_row += scoring.tokens.len();
        }
        self.forwarded = Some(Forwarded { hidden, draw_rows, prompt_scores });
        Ok(())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), Fault> {
        let Forwarded { hidden, draw_rows, prompt_scores } =
            self.forwarded.take().ok_or("nothing to sample from")?;
        // A sequence that has just ended leaves a row that nobody draws from.
        let most = self.stepper.logit_rows();
        for draws in draws.chunk_by(|a, b| draw_rows[a.span] / most == draw_rows[b.span] / most) {
            let (first, last) = (draw_rows[draws[0].span], draw_rows[draws[draws.len() - 1].span]);
            let logits = self.network.logits(&hidden.narrow(0, first, last + 1 - first)?)?;
            let picks: Vec<Pick> =
                draws.iter().map(|draw| pick(draw_rows[draw.span] - first, draw)).collect();
            self.stepper.sample(&logits, &picks)?;
        }
        self.sampled = Some(Sampled { spans: draws.iter().map(|draw| draw.span).collect(), prompt_scores });
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        let Sampled { spans, prompt_scores } = self.sampled.take().ok_or("nothing to collect")?;
        let results = self.stepper.collect()?.into_iter().map(|result| match result {
            Ok(picked) => Ok(Token { id: picked.token, scores: picked.scores.map(engine_scores) }),
            Err(Unpickable::NotFinite) => Err(Failure::NotFinite),
            Err(Unpickable::AllBanned) => Err(Failure::AllTokensBanned),
        });
        Ok(Outcome { prompt_scores, tokens: spans.into_iter().zip(results).collect() })
    }
}

fn run<'a>(span: &'a Span, own: &'a [u32]) -> Run<'a> {
    let snapshots = span.snapshots.iter().map(|snapshot| (snapshot.at - span.start, &snapshot.blocks[..]));
    Run {
        source: span.source.or((span.start > 0).then_some(own)),
        stops: snapshots.chain([(span.rows(), own)]).collect(),
    }
}

fn pick<'a>(row: usize, draw: &'a Draw) -> Pick<'a> {
    let sampling = draw.sampling;
    Pick {
        row,
        grammar: draw.mask,
        allowed: sampling.allowed_token_ids.as_deref(),
        banned: &draw.banned,
        bias: &sampling.logit_bias,
        penalties: Penalties {
            prompt: draw.prompt,
            output: draw.output,
            repetition: sampling.repetition_penalty,
            frequency: sampling.frequency_penalty,
            presence: sampling.presence_penalty,
        },
        filters: (sampling.temperature > 0.0).then_some(Filters {
            temperature: sampling.temperature,
            min_p: sampling.min_p,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
        }),
        uniform: draw.uniform,
        report: sampling.logprobs.as_ref().map(|logprobs| Report {
            top: logprobs.top,
            tokens: logprobs.token_ids.as_deref(),
            processed: logprobs.mode.processed,
            normalised: !logprobs.mode.logits,
        }),
    }
}

fn engine_scores(scores: ops::Scores) -> Scores {
    Scores { logprob: scores.score, rank: scores.rank, alternatives: scores.alternatives }
}
