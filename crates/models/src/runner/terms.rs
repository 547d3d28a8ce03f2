//! From the engine's terms to those of the operations, and back.

use sconce_engine::{CacheGroup, CacheLayout, SampleRequest, Span, TokenLogprobs};
use sconce_ops::{self as ops, Batch, Filters, LogprobsSpec, Penalties, SampleRow, StateSpan};

use crate::images::positions;

pub fn best(top: usize) -> LogprobsSpec<'static> {
    LogprobsSpec { top, tokens: None, processed: false, normalised: true }
}

/// Gives the batch its positions, and its share in each group of the cache. `rows` are a span's start and count.
pub fn place<'a>(
    layout: &CacheLayout,
    batch: &mut Batch<'a>,
    spans: impl Iterator<Item = &'a Span<'a>> + Clone,
    rows: impl Fn(&Span) -> (usize, usize),
    run: impl Fn(&'a Span<'a>, &'a [u32]) -> StateSpan<'a>,
) {
    if spans.clone().any(|span| !span.images.is_empty()) {
        for (span, (start, count)) in spans.clone().map(|span| (span, rows(span))) {
            batch.positions.extend(positions(span.images, start..start + count));
        }
    }
    for (index, group) in layout.groups.iter().enumerate() {
        let paged = |span: &'a Span| {
            let (start, rows) = rows(span);
            ops::Span { start, rows, table: &span.tables[index] }
        };
        match group {
            CacheGroup::State(_) => {
                batch.runs = spans.clone().map(|span| run(span, &span.tables[index])).collect()
            }
            CacheGroup::Full | CacheGroup::Window(_) => batch.groups.push(spans.clone().map(paged).collect()),
        }
    }
}

pub fn run<'a>(span: &'a Span, own: &'a [u32]) -> StateSpan<'a> {
    let snapshots = span.snapshots.iter().map(|snapshot| (snapshot.at - span.start, &snapshot.blocks[..]));
    let draft_states = (span.rows() - span.drafts.count()..).zip(span.draft_states.iter().map(Vec::as_slice));
    let mut writes: Vec<_> = snapshots.chain(draft_states).chain([(span.rows(), own)]).collect();
    writes.sort_by_key(|stop| stop.0);
    StateSpan { source: span.source.or((span.start > 0).then_some(own)), writes }
}

pub fn pick<'a>(row: usize, draw: &'a SampleRequest) -> SampleRow<'a> {
    let sampling = draw.sampling;
    SampleRow {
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
        report: sampling.logprobs.as_ref().map(|logprobs| LogprobsSpec {
            top: logprobs.top,
            tokens: logprobs.token_ids.as_deref(),
            processed: logprobs.mode.processed,
            normalised: !logprobs.mode.logits,
        }),
    }
}

pub fn engine_scores(scores: ops::TokenLogprobs) -> TokenLogprobs {
    TokenLogprobs { logprob: scores.score, rank: scores.rank, alternatives: scores.alternatives }
}
