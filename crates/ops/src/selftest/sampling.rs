//! A case for sampling batches in which every sample row has settings of its own.

use candle_core::{Device, Result, Tensor};
use fastrand::Rng;

use super::{Case, TestLimits, TestRun, sampler};
use crate::{Filters, GREEDY, LogprobsSpec, Penalties, SampleRow, SampledToken, TokenLogprobs};

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    pub vocabulary: usize,
    pub rounds: usize,
    pub requests: usize,
}

/// Token ids for a sample row to refer to.
struct Lists {
    grammar: Vec<u32>,
    allowed: Vec<u32>,
    banned: Vec<u32>,
    prompt: Vec<u32>,
    output: Vec<u32>,
    listed: Vec<u32>,
}

impl Lists {
    fn new(rng: &mut Rng, vocabulary: usize) -> Self {
        // From dense to a token or two, and both shorter and longer than the vocabulary.
        let (sparse, words) = (rng.bool(), vocabulary / 32 + rng.usize(..4));
        let word = |_| if sparse { u32::from(rng.usize(..words) < 2) << rng.u8(..32) } else { rng.u32(..) };
        let grammar = (1..words).map(word).collect();
        let mut tokens = |count| (0..count).map(|_| rng.u32(..vocabulary as u32)).collect();
        Self {
            grammar,
            allowed: tokens(40),
            banned: tokens(2),
            prompt: tokens(30),
            output: tokens(60),
            listed: tokens(3),
        }
    }

    fn report(&self, rng: &mut Rng) -> LogprobsSpec<'_> {
        let tokens = (rng.u8(..4) == 0).then_some(self.listed.as_slice());
        LogprobsSpec {
            top: [0, 1, 5, 64][rng.usize(..4)],
            tokens,
            processed: rng.bool(),
            normalised: rng.bool(),
        }
    }

    fn request(&self, rng: &mut Rng) -> SampleRow<'_> {
        let filters = Filters {
            temperature: [0.01, 0.7, 2.0][rng.usize(..3)],
            min_p: [0.0, 0.0, 0.05, 1.0][rng.usize(..4)],
            top_k: [None, None, Some(1), Some(20), Some(5000)][rng.usize(..5)],
            top_p: [1.0, 0.001, 0.613, 0.953][rng.usize(..4)],
        };
        let plain = SampleRow {
            row: rng.usize(..2),
            grammar: (rng.u8(..4) == 0).then_some(&self.grammar),
            filters: (rng.u8(..4) > 0).then_some(filters),
            uniform: rng.f64(),
            later_uniforms: &[],
            report: (rng.u8(..8) > 0).then(|| self.report(rng)),
            ..GREEDY
        };
        let adjusted = SampleRow {
            allowed: (rng.u8(..4) == 0).then_some(&self.allowed),
            banned: &self.banned,
            bias: &[(1, 2.5)],
            penalties: Penalties {
                fed: 0,
                sequence: (0, 0),
                prompt: &self.prompt,
                output: &self.output,
                repetition: [1.0, 1.3, 1e-38][rng.usize(..3)],
                frequency: [0.0, 0.4][rng.usize(..2)],
                presence: [0.0, -1.1][rng.usize(..2)],
            },
            ..plain
        };
        if rng.u8(..4) == 0 { plain } else { adjusted }
    }
}

impl TestRun<'_> {
    fn keep_scores(&mut self, scores: TokenLogprobs) {
        self.exact
            .extend(scores.alternatives.iter().map(|entry| entry.0 as usize).chain([scores.rank as usize]));
        self.elements.extend(scores.alternatives.iter().map(|entry| entry.1).chain([scores.score]));
    }
}

impl Case for Sampling {
    fn name(&self) -> String {
        "sampling and logprobs".into()
    }

    fn limits(&self) -> TestLimits {
        TestLimits { rows: self.requests.max(2), vocabulary: self.vocabulary, ..TestLimits::MIN }
    }

    fn limit(&self) -> f32 {
        2e-6
    }

    fn roundings(&self) -> f32 {
        0.0
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let (mut device_runner, mut rng) = (sampler(test.backend)?, test.rng.fork());
        for _ in 0..self.rounds {
            let mut logits: Vec<f32> = (0..2 * self.vocabulary).map(|_| rng.f32() * 12.0 - 6.0).collect();
            // Few distinct values in one row, so that ties fall on the filters' edges.
            logits[self.vocabulary..].iter_mut().for_each(|logit| *logit = logit.floor());
            let logits =
                test.on_device(&Tensor::from_vec(logits, (2, self.vocabulary), &Device::Cpu)?)?.into();
            let lists: Vec<Lists> =
                (0..self.requests).map(|_| Lists::new(&mut rng, self.vocabulary)).collect();
            let requests: Vec<SampleRow> = lists.iter().map(|lists| lists.request(&mut rng)).collect();

            // In the order of overlapped steps, where a prompt is scored before the last sample rows are collected.
            requests
                .chunks(self.requests.div_ceil(2))
                .try_for_each(|requests| device_runner.sample(&logits, requests))?;
            let rated = device_runner.score(&logits, &lists[0].banned, &lists[0].report(&mut rng))?;
            rated.into_iter().for_each(|scores| test.keep_scores(scores));
            for result in device_runner.collect()? {
                test.exact.push(result.as_ref().map_or(usize::MAX, |sampled| sampled.token as usize));
                if let Ok(SampledToken { scores: Some(scores), .. }) = result {
                    test.keep_scores(scores);
                }
            }
        }
        Ok(())
    }
}
