//! From the engine's terms to those of the operations, and back.

use sconce_engine::{CacheGroup, CacheLayout, Drafts, ModelTraits, SampleRequest, Span, TokenLogprobs};
use sconce_models::{Model, VisionTower};
use sconce_ops::{
    self as ops, Batch, CacheShape, Filters, Footprint, LogprobsSpec, Penalties, PendingSpan, SampleRow,
    StateSpan,
};

use super::encoder::as_image;

/// The engine's groups for a cache of this shape. The state, if there is one, comes last.
pub fn cache_groups(shape: &CacheShape, footprint: Footprint) -> Vec<CacheGroup> {
    let paged = shape.groups.iter().map(|group| group.window.map_or(CacheGroup::Full, CacheGroup::Window));
    paged.chain(shape.delta.map(|_| CacheGroup::State(footprint.state_blocks))).collect()
}

pub fn model_traits(model: &Model) -> ModelTraits {
    ModelTraits {
        bidirectional_images: model.has_bidirectional_images(),
        bidirectional: model.is_bidirectional(),
        adapter_slots: model.adapter_slots(),
        host_blocks: 0,
    }
}

pub fn top_logprobs(top: usize) -> LogprobsSpec<'static> {
    LogprobsSpec { top, tokens: None, processed: false, normalised: true }
}

/// Gives the batch its positions, its share in each group of the cache, and its pending spans. `rows` are a span's
/// start and count.
pub fn place<'a>(
    (layout, tower): (&CacheLayout, Option<&dyn VisionTower>),
    batch: &mut Batch<'a>,
    spans: impl Iterator<Item = &'a Span<'a>> + Clone,
    rows: impl Fn(&Span) -> (usize, usize),
    state_span: impl Fn(&Span<'a>, &'a [u32]) -> StateSpan<'a>,
) {
    if let Some(tower) = tower.filter(|_| spans.clone().any(|span| !span.images.is_empty())) {
        for (span, (start, count)) in spans.clone().map(|span| (span, rows(span))) {
            let images = Vec::from_iter(span.images.iter().map(as_image));
            batch.positions.extend(tower.token_positions(&images, start..start + count));
        }
    }
    let state_group = layout.state_group();
    let run = |span: &Span<'a>, accepted| {
        state_group.map(|group| state_span(&span.after(accepted), &span.tables[group]))
    };
    batch.runs = spans.clone().filter_map(|span| run(span, 0)).collect();
    if spans.clone().any(|span| matches!(span.drafts, Drafts::Drafter(_))) {
        let pending = spans.clone().enumerate().filter_map(|(index, span)| {
            Some(PendingSpan {
                span: index,
                sample: span.sampled_id?,
                drafts: span.pending_drafts,
                is_fed: rows(span).0 == span.start,
                runs: (1..=span.pending_drafts).filter_map(|accepted| run(span, accepted)).collect(),
            })
        });
        batch.pending = pending.collect();
    }
    for index in (0..layout.groups.len()).filter(|&index| Some(index) != state_group) {
        let paged = |span: &'a Span| {
            let (start, rows) = rows(span);
            ops::Span { start, rows, table: &span.tables[index] }
        };
        batch.groups.push(spans.clone().map(paged).collect());
    }
}

/// Where a span reads its recurrent state, and after which rows it writes it. `own` is its sequence's state.
pub fn state_span<'a>(span: &Span<'a>, own: &'a [u32]) -> StateSpan<'a> {
    let snapshots = span.snapshots.iter().map(|snapshot| (snapshot.at - span.start, &snapshot.blocks[..]));
    let draft_states =
        (span.rows() - span.drafts.count()..span.rows()).zip(span.draft_states.iter().map(Vec::as_slice));
    let mut writes: Vec<_> = snapshots.chain(draft_states).chain([(span.rows(), own)]).collect();
    writes.sort_by_key(|write| write.0);
    StateSpan { source: span.source.or((span.start > 0).then_some(own)), writes }
}

pub fn sample_row<'a>(row: usize, request: &'a SampleRequest) -> SampleRow<'a> {
    let sampling = request.sampling;
    SampleRow {
        row,
        grammar: request.mask,
        allowed: sampling.allowed_token_ids.as_deref(),
        banned: &request.banned,
        bias: &sampling.logit_bias,
        penalties: Penalties {
            prompt: request.prompt,
            output: request.output,
            fed: 0,
            sequence: request.sequence,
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
        uniform: request.uniform,
        later_uniforms: &request.later_uniforms,
        draft: request.next_draft,
        report: sampling.logprobs.as_ref().map(|logprobs| LogprobsSpec {
            top: logprobs.top,
            tokens: logprobs.token_ids.as_deref(),
            processed: logprobs.mode.processed,
            normalised: !logprobs.mode.logits,
        }),
    }
}

/// A [`sample_row`] for a replayed graph, which finds the drafts and a token that the host has not seen in its batch.
pub fn replayed_sample_row<'a>(row: usize, request: &'a SampleRequest, span: &Span) -> SampleRow<'a> {
    let mut sample_row = sample_row(row, request);
    if let Drafts::Given(_) = span.drafts {
        sample_row.penalties.output = &request.output[..request.output.len() - request.drafts];
    }
    sample_row.penalties.fed = usize::from(span.sampled_id.is_some()) + request.drafts;
    sample_row
}

pub fn engine_scores(scores: ops::TokenLogprobs) -> TokenLogprobs {
    TokenLogprobs { logprob: scores.score, rank: scores.rank, alternatives: scores.alternatives }
}
