//! From a step's spans to the batches of its passes: those of the drafter, and the model's.

use std::collections::BTreeMap;

use sconce_engine::{Drafts, Fault, SampleRequest, Scoring, Span};
use sconce_ops::{Batch, InputToken, SampleRow, Stage, StateSpan};

use super::terms::{place, replayed_sample_row, state_span};
use super::{Runner, pooling};

pub(super) struct Batches<'a> {
    /// Each pass is fed the tokens that the one before has sampled, without the host seeing them.
    pub draft_passes: Vec<Batch<'a>>,
    /// The span of each draft, in the order in which those passes sample them.
    pub drafted: Vec<usize>,
    pub main: Batch<'a>,
    /// For each span that samples, the first logits row to sample from. These come first, and in order.
    pub first_rows: Vec<usize>,
    /// The spans whose prompts are scored. Their logits rows come next, from `first_scored` on, and then those to be
    /// pooled.
    pub scored: Vec<(usize, Scoring<'a>)>,
    pub first_scored: usize,
}

impl Batches<'_> {
    /// The sample rows for a graph that samples as well.
    pub fn sample_rows<'a>(&self, spans: &[Span], requests: &'a [SampleRequest]) -> Vec<SampleRow<'a>> {
        let sample_row = |request: &'a SampleRequest| {
            replayed_sample_row(self.first_rows[request.span] + request.drafts, request, &spans[request.span])
        };
        requests.iter().map(sample_row).collect()
    }
}

fn fed_tokens(span: &Span) -> impl Iterator<Item = InputToken> {
    span.tokens.iter().copied().map(InputToken::Known).chain(span.sampled_id.map(InputToken::OnDevice))
}

impl Runner {
    pub(super) fn batches<'a>(&mut self, spans: &'a [Span]) -> Result<Batches<'a>, Fault> {
        let (mut drafted, mut drafts) = (Vec::new(), BTreeMap::<usize, Vec<InputToken>>::new());
        let mut draft_passes = Vec::new();
        for depth in 0.. {
            let wants =
                |&index: &usize| matches!(spans[index].drafts, Drafts::Drafter(count) if count > depth);
            let indices = Vec::from_iter((0..spans.len()).filter(wants));
            if indices.is_empty() {
                break;
            }
            let fed = |index: &usize| match drafts.get(index) {
                Some(drafts) => drafts.last().copied(),
                None => fed_tokens(&spans[*index]).last(),
            };
            let tokens = indices.iter().filter_map(fed).collect();
            draft_passes.push(self.draft_pass(tokens, indices.iter().map(|&index| &spans[index]), depth));
            for index in indices {
                drafts.entry(index).or_default().push(InputToken::OnDevice(drafted.len()));
                drafted.push(index);
            }
        }

        let (mut main, mut first_rows) = (Batch::default(), Vec::new());
        let (mut scored, mut scored_rows) = (Vec::new(), Vec::new());
        for (index, span) in spans.iter().enumerate() {
            if let Some(scoring) = span.scoring {
                scored.push((index, scoring));
                scored_rows
                    .extend(((main.tokens.len() + scoring.first_row) as u32..).take(scoring.tokens.len()));
            }
            main.tokens.extend(fed_tokens(span));
            let first_sampling = main.tokens.len() as u32 - 1;
            match span.drafts {
                Drafts::Given(tokens) => main.tokens.extend(tokens.iter().copied().map(InputToken::Known)),
                Drafts::Drafter(_) => main.tokens.extend(drafts.remove(&index).into_iter().flatten()),
            }
            first_rows.push(main.logits_indices.len());
            main.logits_indices.extend((first_sampling..main.tokens.len() as u32).filter(|_| span.samples));
        }
        let first_scored = main.logits_indices.len();
        main.logits_indices.extend(scored_rows);
        pooling::select(&self.network, spans, &mut main);
        main.adapters = self.slots.assign(spans, &self.network)?;
        if main.logits_indices.is_empty() {
            // One spare row costs less than teaching every kernel about empty tensors.
            main.logits_indices.push(0);
        }
        let model = (&self.layout, self.network.vision.as_deref());
        place(model, &mut main, spans.iter(), |span| (span.start, span.rows()), state_span);
        Ok(Batches { draft_passes, drafted, main, first_rows, scored, first_scored })
    }

    /// The drafter's batch for spans that have `depth` drafts so far.
    fn draft_pass<'a>(
        &self,
        tokens: Vec<InputToken>,
        spans: impl Iterator<Item = &'a Span<'a>> + Clone,
        depth: usize,
    ) -> Batch<'a> {
        let logits_indices = (0..tokens.len() as u32).collect();
        let mut batch = Batch { stage: Stage::Draft, tokens, logits_indices, ..Batch::default() };
        let run = |span: &Span<'a>, own: &'a [u32]| {
            // The model's pass writes all these states later, so until then any but its source can carry the drafter's.
            let (source, first) = (span.source.unwrap_or(own), &span.draft_states[0][..]);
            let spare = if std::ptr::eq(source, first) { own } else { first };
            StateSpan { source: Some(if depth == 0 { source } else { spare }), writes: vec![(1, spare)] }
        };
        let model = (&self.layout, self.network.vision.as_deref());
        place(model, &mut batch, spans, |span| (span.start + depth, 1), run);
        batch
    }
}
