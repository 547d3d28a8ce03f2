//! A BF16 weight whose GEMMs round their rows to BF16 too, and multiply both in pairs of inputs.

use candle_core::{Result, Tensor, bail};

use super::Floats;
use super::linear::linear;
use super::pack::Packed;
use super::qweight::Plain;
use super::simd::dot::{Bf16Dot, pack, unpack};
use crate::{Activation, LinearWeight};

pub struct Bf16Linear {
    /// Each of its inputs is a pair.
    pub pairs: Packed<Plain<f32>>,
    pub dot: Bf16Dot,
}

impl LinearWeight for Bf16Linear {
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation> {
        let (Self { pairs, dot }, (rows, inputs)) = (self, x.tensor().dims2()?);
        if inputs != 2 * pairs.inputs {
            bail!("linear: the input does not fit a weight of {:?}", (pairs.outputs, 2 * pairs.inputs));
        }
        let x = &*Floats::of(x.tensor())?;
        let [rounded] = pairs.cpu.by_rows(
            (rows, pairs.inputs),
            #[inline(always)]
            |row, [out]| {
                let source = x[row * inputs..][..inputs].as_chunks().0;
                out.iter_mut().zip(source).for_each(|(out, &pair)| *out = pack(pair));
            },
        )?;
        Ok(linear(pairs, &rounded, bias, dot.rows(), |product| dot.run(product))?.into())
    }

    fn embedding(&self, ids: &Tensor, scale: f32) -> Result<Activation> {
        self.pairs.gather(ids, |pair| unpack(pair).map(|number| number * scale)).map(Activation::from)
    }
}
