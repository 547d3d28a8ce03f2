//! A weight whose GEMMs round their rows to BF16, and multiply both in pairs of inputs.

use candle_core::{Result, Tensor};

use super::amx_gemm::{DenseProduct, QuantizedProduct};
use super::compress::Compressed;
use super::gemm::{PanelTask, Product};
use super::linear::Segment;
use super::pack::Packed;
use super::paired_gemm::{PairedProduct, STEPS};
use super::qweight::{Code, PairedCode, Plain, RUN};
use super::simd::amx::AMX_ROWS;
use super::simd::dot::Bf16Dot;
use super::simd::pairs::{Round, unpack};

pub struct Bf16Linear<C> {
    packed: Packed<C>,
    dot: Bf16Dot,
    /// A prepared row has so many runs of so many pairs.
    runs: usize,
    steps: usize,
    multiply: fn(&Self, PanelTask),
}

impl Bf16Linear<Plain<f32>> {
    /// Each of its inputs is a pair.
    pub fn dense(packed: Packed<Plain<f32>>, dot: Bf16Dot) -> Self {
        let multiply = |weight: &Self, task: PanelTask| match weight.dot.amx() {
            Some(amx) => amx.run(DenseProduct(&weight.packed, task)),
            None => weight.dot.run(Product(&weight.packed, task)),
        };
        Self { runs: packed.runs, steps: RUN, packed, dot, multiply }
    }
}

impl Bf16Linear<Compressed> {
    /// The same, but not for AMX.
    pub fn compressed(packed: Packed<Compressed>, dot: Bf16Dot) -> Self {
        let multiply = |weight: &Self, task: PanelTask| weight.dot.run(Product(&weight.packed, task));
        Self { runs: packed.runs, steps: RUN, packed, dot, multiply }
    }
}

impl<C: PairedCode> Bf16Linear<C> {
    /// Its runs are arranged in pairs, unless the dot product [rounds](Bf16Dot::rounds_dequantized_weights) them.
    pub fn quantized(packed: Packed<C>, dot: Bf16Dot) -> Self {
        let multiply = |weight: &Self, task: PanelTask| match weight.dot.amx() {
            Some(amx) => amx.run(QuantizedProduct(&weight.packed, task)),
            None => weight.dot.run(PairedProduct(&weight.packed, task)),
        };
        let (runs, steps) =
            if dot.amx().is_some() { (packed.runs.div_ceil(2), RUN) } else { (packed.runs, STEPS) };
        Self { packed, dot, runs, steps, multiply }
    }
}

impl<C: Code> Segment for Bf16Linear<C> {
    fn outputs(&self) -> usize {
        self.packed.outputs
    }

    fn runs(&self) -> usize {
        self.runs
    }

    fn steps(&self) -> usize {
        self.steps
    }

    fn tile_rows(&self) -> usize {
        if self.dot.amx().is_some() { AMX_ROWS } else { self.dot.rows() }
    }

    fn prepare<'a>(&self, row: &'a [f32], [ordered, pairs]: &'a mut [Vec<f32>; 2]) -> &'a [f32] {
        pairs.resize(row.len() / 2, 0.0);
        self.dot.run(Round { numbers: self.packed.in_order(row, ordered), pairs });
        pairs
    }

    fn takes_two_panels(&self) -> bool {
        false
    }

    fn prefetch(&self, panel: usize) {
        self.packed.prefetch(panel);
    }

    fn multiply(&self, task: PanelTask) {
        (self.multiply)(self, task);
    }

    fn embedding(&self, ids: &[u32], scale: f32) -> Result<Tensor> {
        self.packed.gather(ids, |pair| unpack(pair).map(|number| number * scale))
    }
}
