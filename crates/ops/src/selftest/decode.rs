//! A case for whole decode steps, each of which is fed the tokens that the one before has sampled.

use candle_core::Result;

use super::linear::Stored;
use super::{Case, TestLimits, TestRun};
use crate::{
    Batch, CacheShape, GREEDY, InputToken, Inputs, Networks, PendingSpan, Replayed, SampleRow, Shard, Span,
    Stage,
};

const VOCABULARY: usize = 64;
const ROWS: usize = 12;
/// A token and its drafts. The last would be right if the one before it were.
const DRAFTS: [u32; 5] = [1, 8, 15, 40, 47];
const ACCEPTED: usize = 2;

/// The model's next token is always 7 further on, by a margin that no rounding can upset.
#[derive(Clone, Copy, Debug)]
pub struct Decode {
    pub graphs: bool,
}

impl Case for Decode {
    fn name(&self) -> String {
        format!("decode steps{}", if self.graphs { " in CUDA graphs" } else { "" })
    }

    fn limits(&self) -> TestLimits {
        TestLimits { rows: ROWS, vocabulary: VOCABULARY, graphs: self.graphs, ..TestLimits::MIN }
    }

    fn limit(&self) -> f32 {
        0.0
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let backend = test.backend;
        let shifted_identity = |shift: usize| {
            let is_one = |index: usize| (index % VOCABULARY + shift) % VOCABULARY == index / VOCABULARY;
            let elements = (0..VOCABULARY * VOCABULARY).map(|index| f32::from(is_one(index))).collect();
            backend.linear_weight(
                &[Shard::Dense(&Stored { precision: test.precision, width: VOCABULARY, elements })],
                0,
            )
        };
        let (embedding, head) = (shifted_identity(0)?, shifted_identity(7)?);
        let mut network = |inputs: Inputs| {
            backend.select(&embedding.embedding(&inputs.tokens, 0, 1.0)?, &inputs.logits_indices)
        };
        let mut device_runner =
            backend.device_runner(&CacheShape::plain(1, 1, 1, 8, backend.precision()), ROWS)?;
        let model =
            Networks { forward: &|_, inputs| network(inputs), logits: &|_, hidden, _| head.logits(hidden) };
        device_runner.warm_up(Stage::Main, model)?;

        let blocks: Vec<u32> = (0..ROWS as u32).collect();
        let mut has_sampled_in_graph = false;
        for (step, rows) in [ROWS, ROWS, 3, DRAFTS.len(), 1].into_iter().enumerate() {
            let is_pending = step == 4 && has_sampled_in_graph;
            let token = |row| match step {
                0 => InputToken::Known(5 * row as u32),
                1 | 2 => InputToken::OnDevice(ROWS - 1 - row),
                3 => InputToken::Known(DRAFTS[row]),
                _ => InputToken::OnDevice(if is_pending { 0 } else { ACCEPTED }),
            };
            let pending =
                PendingSpan { span: 0, sample: 0, drafts: DRAFTS.len() - 1, is_fed: true, runs: Vec::new() };
            let batch = Batch {
                tokens: (0..rows).map(token).collect(),
                groups: vec![
                    blocks[..rows].chunks(1).map(|table| Span { start: 0, rows: 1, table }).collect(),
                ],
                logits_indices: blocks[..rows].to_vec(),
                pending: Vec::from_iter(is_pending.then_some(pending)),
                ..Batch::default()
            };
            let requests: Vec<SampleRow> = (0..rows).map(|row| SampleRow { row, ..GREEDY }).collect();
            let logits = match device_runner.replay(&batch, Some(&requests))? {
                Some(Replayed::Sampled(_)) => None,
                Some(Replayed::Logits(logits)) => Some(logits),
                Some(Replayed::Hidden(hidden)) => Some(head.logits(&hidden)?),
                None => Some(head.logits(&device_runner.forward(&batch, &mut network)?)?),
            };
            has_sampled_in_graph = logits.is_none();
            let results = match logits {
                Some(logits) => {
                    device_runner.sample(&logits, &requests).and_then(|()| device_runner.collect())
                }
                None => device_runner.collect_replayed(),
            }?;
            let tokens = results
                .iter()
                .map(|result| result.as_ref().map_or(usize::MAX, |sampled| sampled.token as usize));
            test.exact.extend(tokens);
        }
        Ok(())
    }
}
