//! Weights of 8 and 4 bits. FP8 is E4M3 without infinity, and FP4 is E2M1 with the even input in the low nibble.

use std::io;
use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use half::f16;

use crate::RowSource;

pub const FP8_MAX: f32 = 448.0;
/// The side of a block that shares a scale.
pub const SCALE_BLOCK: usize = 128;
/// The inputs that share an FP8 scale in NVFP4.
pub const FP4_GROUP: usize = 16;
pub const FP4_VALUES: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// An FP8 number's bits in an F16's places, which makes it 256 times too small. The code for NaN reads as 480.
#[inline(always)]
pub(crate) fn fp8_as_f16(code: u8) -> f16 {
    f16::from_bits((i16::from(code.cast_signed()) << 7).cast_unsigned() & 0xbf80)
}

pub fn fp8_value(code: u8) -> f32 {
    fp8_as_f16(code).to_f32() * 256.0
}

/// The nearest, or the even one of two, up to the largest.
#[inline(always)]
pub fn fp8_code(x: f32) -> u8 {
    /// Its last bit is worth the least subnormal.
    const ROUNDER: f32 = 16384.0;
    let size = x.abs().min(FP8_MAX);
    let bits = size.to_bits();
    let normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    let code = if size < 1.0 / 64.0 { (size + ROUNDER).to_bits() } else { normal };
    code as u8 | (x.to_bits() >> 24) as u8 & 0x80
}

/// In the order of `Span` in `quantize.cu`, which is given one as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// With a scale for each row. A scale for the whole tensor is the same one many times.
    Fp8Rows,
    /// With a scale for each block of 128x128.
    Fp8Blocks,
    /// With an FP8 scale for each group of a row, and one scale for the whole.
    Nvfp4,
}

impl Format {
    pub const ALL: [Self; 3] = [Self::Fp8Rows, Self::Fp8Blocks, Self::Nvfp4];

    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8Rows => "FP8 by rows",
            Self::Fp8Blocks => "FP8 by blocks",
            Self::Nvfp4 => "NVFP4",
        }
    }

    /// Of one row.
    pub fn qweight_bytes(self, inputs: usize) -> usize {
        if self == Self::Nvfp4 { inputs / 2 } else { inputs }
    }

    /// How many [`Quantized::scales`] a matrix of this shape has.
    pub(crate) fn scale_count(self, (rows, inputs): (usize, usize)) -> usize {
        match self {
            Self::Fp8Rows => rows,
            Self::Fp8Blocks => rows.div_ceil(SCALE_BLOCK) * inputs.div_ceil(SCALE_BLOCK),
            Self::Nvfp4 => 1,
        }
    }

    /// About what a row's scales take.
    pub fn scale_bytes(self, inputs: usize) -> usize {
        4 + if self == Self::Nvfp4 { inputs / FP4_GROUP } else { 0 }
    }
}

/// A stored row-major FP8 or FP4 matrix that is read a few rows at a time.
pub trait Quantized: Sync {
    fn format(&self) -> Format;
    /// Activation and columns.
    fn shape(&self) -> (usize, usize);
    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()>;
    /// Only NVFP4 has them.
    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()>;
    /// The factors for each row, for each block by rows of blocks, or for the whole. They may cost less once the
    /// codes have been read.
    fn scales(&self) -> io::Result<Vec<f32>>;
    /// If its activations may be quantized to its own format, their global scale, which is 1 for FP8.
    fn activation_scale(&self) -> io::Result<Option<f32>>;
}

/// Of a weight's [`Quantized::scales`], the one for this place.
pub fn scale_at(source: &dyn Quantized, scales: &[f32], row: usize, input: usize) -> f32 {
    match source.format() {
        Format::Fp8Rows => scales[row],
        Format::Fp8Blocks => {
            scales[row / SCALE_BLOCK * source.shape().1.div_ceil(SCALE_BLOCK) + input / SCALE_BLOCK]
        }
        Format::Nvfp4 => scales[0],
    }
}

/// One of the stored matrices that a weight is stacked from.
#[derive(Clone, Copy)]
pub enum Shard<'a> {
    Dense(&'a dyn RowSource),
    Quantized(&'a dyn Quantized),
}

impl Shard<'_> {
    pub fn shape(self) -> (usize, usize) {
        match self {
            Self::Dense(source) => source.shape(),
            Self::Quantized(source) => source.shape(),
        }
    }

    pub fn format(self) -> Option<Format> {
        if let Self::Quantized(source) = self { Some(source.format()) } else { None }
    }

    /// The whole matrix in F32.
    pub(crate) fn upcast(self) -> Result<Tensor> {
        let (source, (rows, inputs)) = match self {
            Self::Dense(source) => return source.upcast(0..source.shape().0),
            Self::Quantized(source) => (source, source.shape()),
        };
        let fp4 = source.format() == Format::Nvfp4;
        let mut qweight = vec![0; rows * source.format().qweight_bytes(inputs)];
        let mut group_scales = vec![0; rows * inputs / FP4_GROUP];
        source.read_qweight(0..rows, &mut qweight)?;
        if fp4 {
            source.read_group_scales(0..rows, &mut group_scales)?;
        }
        let scales = source.scales()?;
        let number = |index: usize| {
            let scale = scale_at(source, &scales, index / inputs, index % inputs);
            if fp4 {
                let code = qweight[index / 2] >> (index % 2 * 4) & 15;
                FP4_VALUES[usize::from(code)] * fp8_value(group_scales[index / FP4_GROUP]) * scale
            } else {
                fp8_value(qweight[index]) * scale
            }
        };
        Tensor::from_vec((0..rows * inputs).map(number).collect(), (rows, inputs), &Device::Cpu)
    }
}

/// How a GEMM wants its activations: in its weight's format, with a scale for each row, for each 128 inputs, or
/// for each 16 under this global one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ActQuant {
    pub format: Format,
    pub global_scale: f32,
}

#[cfg(test)]
mod tests {
    use candle_core::DType;

    use super::*;

    #[test]
    fn fp8_agrees_with_candle_on_every_f16() {
        let elements: Vec<f32> =
            (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|x| x.abs() <= FP8_MAX).collect();
        let narrowed =
            Tensor::new(elements.as_slice(), &Device::Cpu).unwrap().to_dtype(DType::F8E4M3).unwrap();
        let expected = narrowed.to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap();
        for (number, expected) in elements.into_iter().zip(expected) {
            assert_eq!(fp8_value(fp8_code(number)), expected, "{number}");
        }
        assert_eq!([1e9, f32::NEG_INFINITY, 465.0].map(fp8_code), [0x7e, 0xfe, 0x7e]);
    }
}
