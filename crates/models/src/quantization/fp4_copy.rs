//! An NVFP4 copy of an FP8 head, made as it is read. Only drafts come from it, so its errors cost a little
//! acceptance and never change an output.

use std::io;
use std::ops::Range;

use sconce_ops::{FP4_GROUP, FP8_MAX, Format, Quantized, fp8_code, fp8_value, scale_at};

const FP4_MAX: f32 = 6.0;
/// The midpoints between neighbouring FP4 magnitudes.
const FP4_EDGES: [f32; 7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0];
const SIGN: u8 = 0x80;

pub struct Fp4Copy<'a> {
    source: Box<dyn Quantized + 'a>,
    source_scales: Vec<f32>,
    global_scale: f32,
}

impl<'a> Fp4Copy<'a> {
    pub fn new(source: Box<dyn Quantized + 'a>) -> io::Result<Self> {
        let source_scales = source.scales()?;
        let global_scale = source_scales.iter().copied().fold(f32::MIN_POSITIVE, f32::max) / FP4_MAX;
        Ok(Self { source, source_scales, global_scale })
    }

    /// Calls `write` for each group with: its share of `bytes`, its FP8 codes, its scale's code, and the FP8 value that
    /// becomes 1 in FP4.
    fn each_group(
        &self,
        rows: Range<usize>,
        bytes: &mut [u8],
        write: impl Fn(&mut [u8], &[u8; FP4_GROUP], u8, f32),
    ) -> io::Result<()> {
        let mut qweight = vec![0; self.shape().1];
        let mut shares = bytes.chunks_exact_mut(bytes.len() / (rows.len() * qweight.len() / FP4_GROUP));
        for row in rows {
            self.source.read_qweight(row..row + 1, &mut qweight)?;
            for (index, (group, share)) in qweight.as_chunks().0.iter().zip(&mut shares).enumerate() {
                let ratio = scale_at(self.source.as_ref(), &self.source_scales, row, index * FP4_GROUP)
                    / self.global_scale;
                let max = fp8_value(group.iter().map(|code| code & !SIGN).max().unwrap_or(0)).min(FP8_MAX);
                let scale = fp8_code(max * ratio / FP4_MAX);
                write(share, group, scale, fp8_value(scale) / ratio);
            }
        }
        Ok(())
    }
}

impl Quantized for Fp4Copy<'_> {
    fn format(&self) -> Format {
        Format::Nvfp4
    }

    fn shape(&self) -> (usize, usize) {
        self.source.shape()
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let sizes: [f32; 128] = std::array::from_fn(|code| fp8_value(code as u8));
        self.each_group(rows, bytes, |bytes, group, _, unit| {
            let (mut qweight, sizes) =
                (group.map(|code| (code & SIGN) >> 4), group.map(|code| sizes[usize::from(code & !SIGN)]));
            for edge in FP4_EDGES {
                qweight.iter_mut().zip(sizes).for_each(|(code, size)| *code += u8::from(size > edge * unit));
            }
            bytes
                .iter_mut()
                .zip(qweight.as_chunks().0)
                .for_each(|(byte, [low, high])| *byte = low | high << 4);
        })
    }

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        self.each_group(rows, bytes, |bytes, _, scale, _| bytes[0] = scale)
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        Ok(vec![self.global_scale])
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{Device, Tensor};
    use sconce_ops::{Backend, QuantizedNoise, Reference, Shard};

    use super::*;

    #[test]
    fn it_is_as_near_to_its_source_as_four_bits_allow() {
        for format in [Format::Fp8Rows, Format::Fp8Blocks] {
            let ids = Tensor::arange(0u32, 300, &Device::Cpu).unwrap();
            let elements = |part| {
                let weight = Reference.linear_weight(&[Shard::Quantized(part)], 0).unwrap();
                Reference.download(&weight.embedding(&ids, 0, 1.0).unwrap()).unwrap()
            };
            let copy = Fp4Copy::new(Box::new(QuantizedNoise::new(format, (300, 160), false))).unwrap();
            let (wide, quantized) = (elements(copy.source.as_ref()), elements(&copy));
            let squares = |x: &Tensor| x.sqr().unwrap().sum_all().unwrap().to_scalar::<f32>().unwrap();
            let error = (squares(&(&wide - quantized).unwrap()) / squares(&wide)).sqrt();
            assert!(error < 0.12, "{error}");
        }
    }
}
