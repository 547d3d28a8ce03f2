//! A weight whose GEMMs round their rows to BF16, and multiply both in pairs of inputs.

use candle_core::{Result, Tensor};

use super::gemm::{PanelTask, Product};
use super::linear::Segment;
use super::pack::Packed;
use super::paired_gemm::{PairedProduct, STEPS};
use super::qweight::{Code, PairedCode, Plain, RUN};
use super::simd::dot::Bf16Dot;
use super::simd::pairs::{Round, unpack};

pub struct Bf16Linear<C> {
    pairs: Packed<C>,
    dot: Bf16Dot,
    steps: usize,
    multiply: fn(&Self, PanelTask),
}

impl Bf16Linear<Plain<f32>> {
    /// Each of its inputs is a pair.
    pub fn dense(pairs: Packed<Plain<f32>>, dot: Bf16Dot) -> Self {
        Self { pairs, dot, steps: RUN, multiply: |weight, task| weight.dot.run(Product(&weight.pairs, task)) }
    }
}

impl<C: PairedCode> Bf16Linear<C> {
    pub fn quantized(pairs: Packed<C>, dot: Bf16Dot) -> Self {
        Self {
            pairs,
            dot,
            steps: STEPS,
            multiply: |weight, task| weight.dot.run(PairedProduct(&weight.pairs, task)),
        }
    }
}

impl<C: Code> Segment for Bf16Linear<C> {
    fn outputs(&self) -> usize {
        self.pairs.outputs
    }

    fn runs(&self) -> usize {
        self.pairs.runs
    }

    fn steps(&self) -> usize {
        self.steps
    }

    fn tile_rows(&self) -> usize {
        self.dot.rows()
    }

    fn prepare<'a>(&self, row: &'a [f32], [ordered, pairs]: &'a mut [Vec<f32>; 2]) -> &'a [f32] {
        pairs.resize(row.len() / 2, 0.0);
        self.dot.run(Round { numbers: self.pairs.in_order(row, ordered), pairs });
        pairs
    }

    fn takes_two_panels(&self) -> bool {
        false
    }

    fn multiply(&self, task: PanelTask) {
        (self.multiply)(self, task);
    }

    fn embedding(&self, ids: &[u32], scale: f32) -> Result<Tensor> {
        self.pairs.gather(ids, |pair| unpack(pair).map(|number| number * scale))
    }
}
