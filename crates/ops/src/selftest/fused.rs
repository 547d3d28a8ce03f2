//! A case for GEMMs that do part of the next one's prologue: a residual and one or two norms, and a gated activation.

use candle_core::Result;

use super::{Case, TestLimits, TestRun, format_name, linear, quant};
use crate::{ActFn, Format, LinearWeight, Norm, PostNorm, Prologue, Shard};

#[derive(Clone, Copy, Debug)]
pub struct FusedGemm {
    /// `None` for 16-bit weights.
    pub format: Option<Format>,
    pub hidden: usize,
    pub inner: usize,
    pub rows: &'static [usize],
}

impl FusedGemm {
    pub const fn small(format: Option<Format>) -> Self {
        Self { format, hidden: 160, inner: 128, rows: &[2, 19] }
    }

    /// A quantized weight is followed by `dense_outputs` in 16 bits.
    fn weight(
        &self,
        test: &mut TestRun,
        shape @ (outputs, inputs): (usize, usize),
        dense_outputs: usize,
    ) -> Result<Box<dyn LinearWeight>> {
        let quantized = self.format.map(|format| quant::Stored::new(&mut test.rng, format, shape));
        let rows = if quantized.is_some() { dense_outputs } else { outputs + dense_outputs };
        let elements = test.random(&[rows * inputs], (inputs as f32).powf(-0.5))?.to_vec1()?;
        let dense = linear::Stored { precision: test.precision, width: inputs, elements };
        let shards = quantized
            .iter()
            .map(|stored| Shard::Quantized(stored))
            .chain((rows > 0).then_some(Shard::Dense(&dense)));
        test.backend.linear_weight(&Vec::from_iter(shards), 0)
    }
}

impl Case for FusedGemm {
    fn name(&self) -> String {
        format!("fused GEMMs in {}", format_name(self.format))
    }

    fn limits(&self) -> TestLimits {
        let quantized_inputs = if self.format.is_some() { self.hidden.max(self.inner) } else { 0 };
        TestLimits { quantized_inputs, ..TestLimits::for_batches(self.rows) }
    }

    fn limit(&self) -> f32 {
        4e-5
    }

    /// A GEMM's input, which was rounded up to twice, and its result. Errors add up at random to about 0.35 of one
    /// rounding each time, which makes 2 in the worst of many sums.
    fn roundings(&self) -> f32 {
        4.0
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let (backend, Self { hidden, inner, .. }) = (test.backend, *self);
        let (down, gate_up) =
            (self.weight(test, (hidden, inner), 0)?, self.weight(test, (2 * inner, hidden), 0)?);
        let in_proj = self.weight(test, (128, hidden), 8)?;
        let (norm_weight, down_bias, up_bias) =
            (test.random_vector(hidden)?, test.random_vector(hidden)?, test.random_vector(2 * inner)?);
        for &rows in self.rows {
            let (x, norm) =
                (test.random_activations(&[rows, inner], 1.0)?, Norm { weight: &norm_weight, eps: 1e-6 });
            let mut residual = Some(test.random_activations(&[rows, hidden], 1.0)?).filter(|_| rows != 3);
            let next = Prologue::AddNorm { residual: &mut residual, norm, max_weight: 3.0 };
            let normed = down.gemm_before(backend, x.into(), Some(&down_bias), next)?;
            test.keep(&in_proj.gemm(backend, normed, Default::default())?)?;
            test.keep(&residual.ok_or_else(|| candle_core::Error::msg("the sum is lost"))?)?;

            let x = test.random_activations(&[rows, inner], 1.0)?;
            let mut residual = Some(test.random_activations(&[rows, hidden], 1.0)?);
            let post_norm = PostNorm {
                norm: Norm { weight: &down_bias, eps: 1e-5 },
                max_weight: 2.5,
                scaled_sum: residual.take_if(|_| rows % 2 == 0).map(|stream| (stream, 0.75)),
            };
            let next = Prologue::AddNorm { residual: &mut residual, norm, max_weight: 3.0 };
            let normed = down.gemm_post_norm(backend, x.into(), None, post_norm, next)?;
            test.keep(&in_proj.gemm(backend, normed, Default::default())?)?;
            test.keep(&residual.ok_or_else(|| candle_core::Error::msg("the sum is lost"))?)?;

            // Small, since an activation magnifies the rounding of a large gate.
            let x = test.random_activations(&[rows, hidden], 0.25)?;
            let act_fn = if rows % 2 == 0 { ActFn::Silu } else { ActFn::GeluTanh };
            let gated =
                gate_up.gemm_before(backend, x.into(), Some(&up_bias), Prologue::GatedActivation(act_fn))?;
            test.keep(&gated.compute(backend)?)?;
        }
        Ok(())
    }
}
