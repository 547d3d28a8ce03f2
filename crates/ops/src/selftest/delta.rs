//! A case for the gated delta net, in ragged batches with shuffled blocks.

use candle_core::{Result, Tensor};

use super::{Case, TestLimits, TestRun, on_host};
use crate::{
    Batch, CacheShape, DELTA_TAPS, DeltaShape, DeltaWeights, InputToken, Norm, PAGE_TOKENS, Precision,
    StateSpan,
};

/// From one snapshot to the next.
const SNAPSHOT_TOKENS: usize = 3 * PAGE_TOKENS;
/// The rows that each sequence has after its last snapshot, when it resumes from there.
const RESUMED_ROWS: [usize; 2] = [1, 19];

/// Sequences take snapshots as they go, and in the end resume from their last.
#[derive(Clone, Copy, Debug)]
pub struct Delta<'a> {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub carried: usize,
    /// For each step, the rows of each of two sequences.
    pub steps: &'a [&'a [usize]],
}

impl Delta<'_> {
    pub const PLAIN: Self = Self {
        key_heads: 2,
        value_heads: 4,
        key_dim: 128,
        value_dim: 128,
        carried: 24,
        steps: &[&[1, 2], &[2, 45], &[1, 1], &[44, 17], &[1, 130], &[16, 1], &[3, 3], &[4, 4]],
    };

    fn length(&self, sequence: usize) -> usize {
        self.steps.iter().map(|rows| rows[sequence]).sum()
    }
}

impl Case for Delta<'_> {
    fn name(&self) -> String {
        "convolution and delta rule".into()
    }

    fn limits(&self) -> TestLimits {
        let rows =
            self.steps.iter().map(|rows| rows.iter().sum()).fold(RESUMED_ROWS.iter().sum(), usize::max);
        TestLimits { rows, ..TestLimits::MIN }
    }

    fn limit(&self) -> f32 {
        5e-5
    }

    /// On tensor cores: queries, keys, values, the state, two factors, what is written before and after its decay,
    /// what is read, and the result.
    fn roundings(&self) -> f32 {
        10.0
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let Self { key_heads, value_heads, key_dim, value_dim, .. } = *self;
        let delta =
            DeltaShape { layers: 2, key_heads, value_heads, key_dim, value_dim, carried: self.carried };
        let precision = if test.precision == Precision::F32 { Precision::F16 } else { test.precision };
        // Pages of two cells and a half, so that a state has gaps.
        let plain = CacheShape::plain(3, 2, 2, 160, precision);
        let shape = CacheShape { delta: Some(delta), ..plain };
        let snapshots = self.length(0).max(self.length(1)) / SNAPSHOT_TOKENS;
        let size = test.backend.footprint(&shape)?.state_blocks;
        let mut blocks: Vec<u32> = (0..(2 * (snapshots + 1) * size) as u32).collect();
        test.rng.fork().shuffle(&mut blocks);
        let mut device_runner = test.backend.device_runner(&shape, blocks.len())?;
        // A sequence's state 0 is its own, and the others are its snapshots.
        let table = |sequence: usize, state: usize| &blocks[(2 * state + sequence) * size..][..size];

        // From heads that hardly forget to heads that keep nothing.
        let a_log = (0..value_heads).map(|head| -7.0 + 11.0 * head as f32 / (value_heads - 1).max(1) as f32);
        let weights = DeltaWeights {
            conv_weight: &test.random_vector(DELTA_TAPS * delta.channels())?,
            a_log: &Tensor::from_iter(a_log, test.backend.device())?,
            dt_bias: &test.random_vector(value_heads)?,
            norm: Norm { weight: &test.random_vector(value_dim)?, eps: 1e-6 },
        };
        let [first, second] =
            [0, 1].map(|at| test.random(&[self.length(at) + RESUMED_ROWS[at], delta.projected_width()], 1.0));
        let (inputs, mut done, mut outputs) = ([first?, second?], [0, 0], [Vec::new(), Vec::new()]);

        for (step, rows) in self.steps.iter().chain([&&RESUMED_ROWS[..]]).enumerate() {
            let run = |at: usize| {
                let (own, taken) = (table(at, 0), done[at] / SNAPSHOT_TOKENS);
                if step == self.steps.len() {
                    return StateSpan { source: Some(table(at, taken)), writes: vec![(rows[at], own)] };
                }
                let later = (taken + 1..=(done[at] + rows[at]) / SNAPSHOT_TOKENS)
                    .map(|snapshot| (snapshot * SNAPSHOT_TOKENS - done[at], table(at, snapshot)));
                StateSpan {
                    source: (step > 0).then_some(own),
                    writes: later.chain([(rows[at], own)]).collect(),
                }
            };
            let tokens = vec![InputToken::Known(0); rows[0] + rows[1]];
            let batch =
                Batch { tokens, runs: vec![run(0), run(1)], logits_indices: vec![0], ..Batch::default() };
            let parts = [inputs[0].narrow(0, done[0], rows[0])?, inputs[1].narrow(0, done[1], rows[1])?];
            let projected = Tensor::cat(&parts, 0)?;
            let repeated = projected.repeat((1, self.carried.div_ceil(delta.projected_width())))?;
            let carried = test.activations(&repeated.narrow(1, 0, self.carried)?)?;
            let projected = test.activations(&projected)?;
            let results = device_runner.forward(&batch, &mut |inputs| {
                // The layer beside it must leave its state alone.
                inputs.cache.gated_delta_rule(
                    0,
                    &projected,
                    DeltaWeights { a_log: weights.dt_bias, ..weights },
                )?;
                let results =
                    [inputs.cache.gated_delta_rule(1, &projected, weights)?, inputs.cache.shift(&carried)?];
                Ok(Tensor::cat(&[on_host(&results[0])?, on_host(&results[1])?], 1)?.into())
            })?;
            for at in 0..2 {
                outputs[at].push(results.tensor().narrow(0, at * rows[0], rows[at])?);
                done[at] += rows[at];
            }
        }
        outputs.iter().try_for_each(|parts| test.keep(&Tensor::cat(parts, 0)?.into()))
    }
}
