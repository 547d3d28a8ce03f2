//! Weights of 8 and 4 bits. FP8 is E4M3 without infinity, FP4 is E2M1, and integers are unsigned. Of two codes in a byte,
//! the even input has the low nibble.

use std::ops::Range;
use std::{fmt, io};

use candle_core::{Device, Result, Tensor};
use half::f16;

use crate::{RowSource, cut_columns};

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

/// Rounds to the nearest FP8 number, with ties to even, and saturates at [`FP8_MAX`].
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

/// A weight is `(code - zero point) · scale`, with one of each for every group of a row's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct IntFormat {
    /// 4 or 8.
    pub bits: usize,
    /// A power of two from [`Self::MIN_GROUP`] up, or `None` for the whole row.
    pub group_size: Option<usize>,
    /// Whether every zero point is [`Self::midpoint`].
    pub symmetric: bool,
}

impl IntFormat {
    pub const MIN_GROUP: usize = 32;

    pub fn midpoint(self) -> u8 {
        1 << (self.bits - 1)
    }

    /// How many groups a row has.
    pub fn groups(self, inputs: usize) -> usize {
        self.group_size.map_or(1, |size| inputs.div_ceil(size))
    }
}

/// What [`Quantized::read_group_scales`] gives for each group of an [`IntFormat`].
#[repr(C, packed)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct IntGroup {
    pub scale: f32,
    pub zero_point: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    /// With a scale for each row. A scale for the whole tensor is the same one many times.
    Fp8Rows,
    /// With a scale for each block of 128x128.
    Fp8Blocks,
    /// With an FP8 scale for each group of a row, and one scale for the whole.
    Nvfp4,
    Int(IntFormat),
}

impl Format {
    /// The formats that activations can be quantized to as well, in the order of `Span` in `quantize.cu`.
    pub const FLOATS: [Self; 3] = [Self::Fp8Rows, Self::Fp8Blocks, Self::Nvfp4];
    /// The commonest integer format.
    pub const INT4: Self = Self::Int(IntFormat { bits: 4, group_size: Some(128), symmetric: true });
    /// Enough to reach every kernel, with each way to scale.
    pub const ALL: [Self; 7] = [
        Self::Fp8Rows,
        Self::Fp8Blocks,
        Self::Nvfp4,
        Self::INT4,
        Self::Int(IntFormat { bits: 4, group_size: Some(32), symmetric: false }),
        Self::Int(IntFormat { bits: 8, group_size: Some(64), symmetric: false }),
        Self::Int(IntFormat { bits: 8, group_size: None, symmetric: true }),
    ];

    /// Its place among [`Self::FLOATS`].
    pub(crate) fn float_index(self) -> Option<usize> {
        Self::FLOATS.into_iter().position(|float| float == self)
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Fp8Rows | Self::Fp8Blocks => 8,
            Self::Nvfp4 => 4,
            Self::Int(int) => int.bits,
        }
    }

    /// The bytes of one row's codes.
    pub fn qweight_bytes(self, inputs: usize) -> usize {
        inputs / (8 / self.bits())
    }

    /// How many [`Quantized::scales`] a matrix of this shape has.
    pub(crate) fn scale_count(self, (rows, inputs): (usize, usize)) -> usize {
        match self {
            Self::Fp8Rows => rows,
            Self::Fp8Blocks => rows.div_ceil(SCALE_BLOCK) * inputs.div_ceil(SCALE_BLOCK),
            Self::Nvfp4 | Self::Int(_) => 1,
        }
    }

    /// What [`Quantized::read_group_scales`] gives for one row.
    pub fn group_scale_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Fp8Rows | Self::Fp8Blocks => 0,
            Self::Nvfp4 => inputs / FP4_GROUP,
            Self::Int(int) => int.groups(inputs) * size_of::<IntGroup>(),
        }
    }

    /// About what a row's scales take in memory.
    pub fn scale_bytes(self, inputs: usize) -> usize {
        match self {
            Self::Fp8Rows | Self::Fp8Blocks => 4,
            Self::Nvfp4 => 4 + inputs / FP4_GROUP,
            Self::Int(int) => {
                int.groups(inputs) * (2 + usize::from(!int.symmetric))
                    + 4 * usize::from(int.group_size.is_none())
            }
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Fp8Rows => write!(out, "FP8 by rows"),
            Self::Fp8Blocks => write!(out, "FP8 by blocks"),
            Self::Nvfp4 => write!(out, "NVFP4"),
            Self::Int(IntFormat { bits, group_size, symmetric }) => {
                let span = group_size.map_or("rows".into(), |size| format!("groups of {size}"));
                write!(out, "INT{bits} by {span}{}", if symmetric { "" } else { " with zero points" })
            }
        }
    }
}

/// A stored row-major matrix of codes that is read a few rows at a time.
pub trait Quantized: Sync {
    fn format(&self) -> Format;
    /// Rows and columns.
    fn shape(&self) -> (usize, usize);
    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()>;
    /// FP8 codes for NVFP4, and [`IntGroup`]s for integers. FP8 has none.
    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()>;
    /// The factors for each row, for each block by rows of blocks, or for the whole. They may cost less once the
    /// codes have been read.
    fn scales(&self) -> io::Result<Vec<f32>>;
    /// If its activations may be quantized to its own format, their global scale, which is 1 for FP8.
    fn activation_scale(&self) -> io::Result<Option<f32>>;

    /// Reads only the bytes `columns` of each of these rows of codes.
    fn read_qweight_columns(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        let width = self.format().qweight_bytes(self.shape().1);
        cut_columns((rows, columns), width, bytes, |rows, whole| self.read_qweight(rows, whole))
    }

    /// If its columns are sorted by their groups (GPTQ's activation order), the input that each stands for.
    fn input_order(&self) -> io::Result<Option<Vec<u32>>> {
        Ok(None)
    }
}

/// Of a weight's [`Quantized::scales`], the one for this place.
pub fn scale_at(source: &dyn Quantized, scales: &[f32], row: usize, input: usize) -> f32 {
    match source.format() {
        Format::Fp8Rows => scales[row],
        Format::Fp8Blocks => {
            scales[row / SCALE_BLOCK * source.shape().1.div_ceil(SCALE_BLOCK) + input / SCALE_BLOCK]
        }
        Format::Nvfp4 | Format::Int(_) => scales[0],
    }
}

/// One of the stored matrices that a weight is stacked from.
#[derive(Clone, Copy)]
pub enum Shard<'a> {
    Dense(&'a dyn RowSource),
    Quantized(&'a dyn Quantized),
}

impl<'a> Shard<'a> {
    pub fn shape(self) -> (usize, usize) {
        match self {
            Self::Dense(source) => source.shape(),
            Self::Quantized(source) => source.shape(),
        }
    }

    pub fn format(self) -> Option<Format> {
        if let Self::Quantized(source) = self { Some(source.format()) } else { None }
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn quantized(self) -> Result<&'a dyn Quantized> {
        match self {
            Self::Quantized(source) => Ok(source),
            Self::Dense(_) => candle_core::bail!("parts that are packed together must have one format"),
        }
    }

    pub(crate) fn input_order(self) -> io::Result<Option<Vec<u32>>> {
        if let Self::Quantized(source) = self { source.input_order() } else { Ok(None) }
    }

    /// The whole matrix in F32.
    pub(crate) fn upcast(self) -> Result<Tensor> {
        let (source, format, (rows, inputs)) = match self {
            Self::Dense(source) => return source.upcast(0..source.shape().0),
            Self::Quantized(source) => (source, source.format(), source.shape()),
        };
        let mut qweight = vec![0; rows * format.qweight_bytes(inputs)];
        let mut group_scales = vec![0; rows * format.group_scale_bytes(inputs)];
        source.read_qweight(0..rows, &mut qweight)?;
        if !group_scales.is_empty() {
            source.read_group_scales(0..rows, &mut group_scales)?;
        }
        let (scales, order) = (source.scales()?, source.input_order()?);
        let mut elements = vec![0.0; rows * inputs];
        for index in 0..rows * inputs {
            let (row, column) = (index / inputs, index % inputs);
            let code =
                if format.bits() == 4 { qweight[index / 2] >> (index % 2 * 4) & 15 } else { qweight[index] };
            let value = match format {
                Format::Fp8Rows | Format::Fp8Blocks => fp8_value(code),
                Format::Nvfp4 => FP4_VALUES[usize::from(code)] * fp8_value(group_scales[index / FP4_GROUP]),
                Format::Int(int) => {
                    let place = row * int.groups(inputs) + column / int.group_size.unwrap_or(inputs);
                    let IntGroup { scale, zero_point } = bytemuck::cast_slice(&group_scales)[place];
                    (f32::from(code) - f32::from(zero_point)) * scale
                }
            };
            let input = order.as_ref().map_or(column, |order| order[column] as usize);
            elements[row * inputs + input] = value * scale_at(source, &scales, row, column);
        }
        Tensor::from_vec(elements, (rows, inputs), &Device::Cpu)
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
