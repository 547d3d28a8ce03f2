//! Cases for a CPU whose dot products round their inputs to BF16.

use candle_core::Result;

use super::{Attention, Case, Linear, QuantLinear, TestLimits, TestRun};
use crate::{Bf16Dot, Format, Precision};

/// A case on numbers that BF16 holds exactly.
#[derive(Debug)]
pub struct InBf16<C> {
    case: C,
    /// Whether it makes numbers of its own that are rounded. Those may be off as far as on a GPU.
    rounds: bool,
}

impl<C> InBf16<C> {
    pub fn exact(case: C) -> Self {
        Self { case, rounds: false }
    }

    pub fn rounding(case: C) -> Self {
        Self { case, rounds: true }
    }

    /// For a GEMM with a quantized weight.
    pub fn quantized(case: C, dot: Bf16Dot) -> Self {
        Self { case, rounds: dot.rounds_dequantized_weights() }
    }
}

impl<C: Case> Case for InBf16<C> {
    fn name(&self) -> String {
        format!("{}, with BF16 dot products", self.case.name())
    }

    fn limits(&self) -> TestLimits {
        self.case.limits()
    }

    fn limit(&self) -> f32 {
        self.case.limit() + if self.rounds { self.case.roundings() / 256.0 } else { 0.0 }
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        test.precision = Precision::Bf16;
        self.case.run(test)
    }
}

/// For a model with quantized weights in these `formats`. They are tiny, since every start waits for them.
pub fn bf16_self_tests(dot: Bf16Dot, formats: impl IntoIterator<Item = Format>) -> Vec<Box<dyn Case>> {
    let (outputs, rows) = ([33, 7], &[1, 2, 19]);
    let linear = Linear { stored: [Precision::Bf16; 2], outputs, inputs: 70, offloaded_rows: 0, rows };
    let attention = Attention {
        kv_heads: 1,
        precision: Precision::Bf16,
        context: &[0],
        steps: &[&[19], &[1]],
        ..Attention::PLAIN
    };
    let quantized = |format| {
        Box::new(InBf16::quantized(
            QuantLinear { outputs, inputs: 256, rows, ..QuantLinear::unrounded(format) },
            dot,
        )) as _
    };
    let plain: [Box<dyn Case>; 2] = [Box::new(InBf16::exact(linear)), Box::new(InBf16::rounding(attention))];
    plain.into_iter().chain(formats.into_iter().map(quantized)).collect()
}
