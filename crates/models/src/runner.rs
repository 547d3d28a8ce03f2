//! Executes the engine's steps: spans become tensors, and logits become tokens and scores.

use candle_core::Tensor;
use sconce_engine::{CacheLayout, Draw, Executor, Failure, Fault, Outcome, Scores, Scoring, Span, Token};
use sconce_ops::{self as ops, Backend, Filters, KvCache, Penalties, Pick, Report, Unpickable};

use crate::architectures::Architecture;
use crate::layers::Pass;

const _: () = assert!(sconce_engine::PAGE_TOKENS == ops::PAGE_TOKENS);

/// Logits exist for this many rows at a time, so their memory does not grow with a prompt or a batch.
const LOGIT_ROWS: usize = 64;

/// What a forward pass leaves for sampling.
struct Forwarded {
    hidden: Tensor,
    /// For each span that draws, the row of `hidden` to draw from.
    draw_rows: Vec<u32>,
    prompt_scores: Vec<(usize, Vec<Scores>)>,
}

pub struct Runner {
    network: Box<dyn Architecture>,
    backend: Box<dyn Backend>,
    cache: Box<dyn KvCache>,
    layout: CacheLayout,
    forwarded: Option<Forwarded>,
    sampled: Option<Outcome>,
    /// The tokens of the latest draws.
    drawn: Vec<u32>,
}

impl Runner {
    pub(crate) fn new(
        network: Box<dyn Architecture>,
        backend: Box<dyn Backend>,
        cache: Box<dyn KvCache>,
        layout: CacheLayout,
    ) -> Self {
        Self { network, backend, cache, layout, forwarded: None, sampled: None, drawn: Vec::new() }
    }

    fn score(&self, hidden: &Tensor, first_row: usize, scoring: Scoring) -> candle_core::Result<Vec<Scores>> {
        let report = Report { top: scoring.top, tokens: None, processed: false, normalised: true };
        let mut scores = Vec::new();
        for tokens in scoring.tokens.chunks(LOGIT_ROWS) {
            let logits = self.network.logits(&hidden.narrow(0, first_row + scores.len(), tokens.len())?)?;
            scores.extend(self.backend.score(&logits, tokens, &report)?.into_iter().map(engine_scores));
        }
        Ok(scores)
    }
}

impl Executor for Runner {
    fn cache_layout(&self) -> &CacheLayout {
        &self.layout
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        let (mut tokens, mut positions, mut wanted) = (Vec::<u32>::new(), Vec::new(), Vec::new());
        let (mut draw_rows, mut scorings) = (Vec::new(), Vec::new());
        for (index, span) in spans.iter().enumerate() {
            if let Some(scoring) = span.scoring {
                scorings.push((index, wanted.len(), scoring));
                wanted.extend(((tokens.len() + scoring.first_row) as u32..).take(scoring.tokens.len()));
            }
            tokens.extend(span.tokens.iter().chain(span.drawn.map(|draw| &self.drawn[draw])));
            positions.extend((span.start as u32..).take(span.rows()));
            draw_rows.push(wanted.len() as u32);
            wanted.extend(span.draws.then_some(tokens.len() as u32 - 1));
        }
        if wanted.is_empty() {
            // One spare row costs less than teaching every kernel about empty tensors.
            wanted.push(0);
        }

        let in_group = |group: usize| {
            spans
                .iter()
                .map(|span| ops::Span { start: span.start, rows: span.rows(), table: &span.tables[group] })
                .collect()
        };
        let device = self.backend.device();
        let hidden = self.network.forward(&mut Pass {
            backend: self.backend.as_ref(),
            cache: self.cache.as_mut(),
            spans: &(0..self.layout.groups.len()).map(in_group).collect::<Vec<_>>(),
            tokens: Tensor::new(tokens, device)?,
            positions: Tensor::new(positions, device)?,
            wanted: Tensor::new(wanted, device)?,
        })?;
        let scores =
            scorings.into_iter().map(|(span, row, scoring)| Ok((span, self.score(&hidden, row, scoring)?)));
        let prompt_scores = scores.collect::<candle_core::Result<_>>()?;
        self.forwarded = Some(Forwarded { hidden, draw_rows, prompt_scores });
        Ok(())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<(), Fault> {
        let Forwarded { hidden, draw_rows, prompt_scores } =
            self.forwarded.take().ok_or("nothing to sample from")?;
        let mut tokens = Vec::new();
        for draws in draws.chunks(LOGIT_ROWS) {
            let rows =
                Tensor::from_iter(draws.iter().map(|draw| draw_rows[draw.span]), self.backend.device())?;
            let logits = self.network.logits(&hidden.index_select(&rows, 0)?)?;
            let picks: Vec<Pick> = draws.iter().enumerate().map(|(row, draw)| pick(row, draw)).collect();
            let results = self.backend.sample(&logits, &picks)?.into_iter().map(|result| match result {
                Ok(picked) => Ok(Token { id: picked.token, scores: picked.scores.map(engine_scores) }),
                Err(Unpickable::NotFinite) => Err(Failure::NotFinite),
                Err(Unpickable::AllBanned) => Err(Failure::AllTokensBanned),
            });
            tokens.extend(draws.iter().map(|draw| draw.span).zip(results));
        }
        // A failed draw may be fed to one more step, whose result is dropped.
        self.drawn = tokens.iter().map(|(_, result)| result.as_ref().map_or(0, |token| token.id)).collect();
        self.sampled = Some(Outcome { prompt_scores, tokens });
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        Ok(self.sampled.take().ok_or("nothing to collect")?)
    }
}

fn pick<'a>(row: usize, draw: &'a Draw) -> Pick<'a> {
    let sampling = draw.sampling;
    Pick {
        row,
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
