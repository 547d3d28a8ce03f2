//! Reads the stored parts that are stacked in one allocation, as kernels want their codes and scales.

use std::ops::Range;

use candle_core::{Result, bail};

use crate::cuda::Cuda;
use crate::{Format, IntFormat, IntGroup, Precision, SCALE_BLOCK, Shard, scale_at};

/// How many rows have their group scales side by side.
pub const BAND: usize = 8;

/// Some rows of a stored part.
pub struct Piece<'a> {
    pub part: Shard<'a>,
    pub rows: Range<usize>,
    pub on_host: bool,
}

impl Piece<'_> {
    /// Whether `next` can follow it in one segment.
    pub fn joins(&self, next: &Self) -> Result<bool> {
        let whole_blocks = self.rows.len().is_multiple_of(SCALE_BLOCK);
        Ok(self.on_host == next.on_host
            && match (self.part, next.part) {
                (Shard::Dense(_), Shard::Dense(_)) => true,
                (Shard::Quantized(a), Shard::Quantized(b)) => {
                    (a.format(), a.activation_scale()?) == (b.format(), b.activation_scale()?)
                        && match a.format() {
                            Format::Fp8Rows => true,
                            Format::Fp8Blocks => whole_blocks,
                            Format::Nvfp4 => whole_blocks && a.scales()? == b.scales()?,
                            Format::Int(_) => a.input_order()? == b.input_order()?,
                        }
                }
                _ => false,
            })
    }
}

/// The bytes of a row's codes, which have to be a multiple of 16.
pub fn row_bytes(format: Option<Format>, inputs: usize) -> Result<usize> {
    let multiple = 128 / format.map_or(16, Format::bits);
    if !inputs.is_multiple_of(multiple) {
        let name = format.map_or("a weight".into(), |format| format.to_string());
        bail!("on a GPU, {name} needs a multiple of {multiple} inputs, not {inputs}. Pass --device cpu");
    }
    Ok(inputs / multiple * 16)
}

/// Calls `read` for each piece that has some of these `rows` of the stack: with its part's rows, and their share of
/// `bytes`.
pub fn read_pieces(
    pieces: &[Piece],
    rows: Range<usize>,
    bytes: &mut [u8],
    read: impl Fn(Shard, Range<usize>, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let (width, mut first) = (bytes.len() / rows.len(), 0);
    for piece in pieces {
        let (start, end) = (rows.start.max(first), rows.end.min(first + piece.rows.len()));
        if start < end {
            let own = piece.rows.start + start - first..piece.rows.start + end - first;
            read(piece.part, own, &mut bytes[(start - rows.start) * width..(end - rows.start) * width])?;
        }
        first += piece.rows.len();
    }
    Ok(())
}

/// These rows of the stack, row-major. What is not quantized gets the activations' type.
pub fn read_codes(cuda: &Cuda, pieces: &[Piece], rows: Range<usize>, bytes: &mut [u8]) -> Result<()> {
    read_pieces(pieces, rows, bytes, |part, rows, bytes| {
        match part {
            Shard::Dense(source) if source.precision() == cuda.precision => source.read(rows, bytes)?,
            Shard::Dense(source) => {
                cuda.precision.encode(source.upcast(rows)?.flatten_all()?.to_vec1()?, bytes)
            }
            Shard::Quantized(source) => {
                source.read_qweight(rows, bytes)?;
                if let Format::Int(int) = source.format() {
                    part_even_and_odd(bytes, int.bits);
                }
            }
        }
        Ok(())
    })
}

/// Moves the even codes of each word to its low half, and the odd ones to the other.
fn part_even_and_odd(bytes: &mut [u8], bits: usize) {
    let swap = |word: u32, mask: u32, distance: u32| {
        let differing = (word ^ word >> distance) & mask;
        word ^ differing ^ differing << distance
    };
    let nibbles = if bits == 4 { 0x00f0_00f0 } else { 0 };
    for word in bytes.as_chunks_mut().0 {
        *word = swap(swap(u32::from_le_bytes(*word), nibbles, 4), 0xff00, 8).to_le_bytes();
    }
}

/// The F32 scales: one for each row if `stride` is 0, and otherwise that many for each row of blocks.
pub fn float_scales(pieces: &[Piece], inputs: usize, stride: usize) -> Result<Vec<f32>> {
    let mut scales = Vec::new();
    for piece in pieces {
        let source = piece.part.quantized()?;
        let own = source.scales()?;
        for row in piece.rows.clone().step_by(if stride > 0 { SCALE_BLOCK } else { 1 }) {
            let at = |block: usize| scale_at(source, &own, row, (block * SCALE_BLOCK).min(inputs - 1));
            scales.extend((0..stride.max(1)).map(at));
        }
    }
    Ok(scales)
}

/// The bits of a number in the activations' type.
pub fn half_bits(precision: Precision, number: f32) -> u16 {
    match precision {
        Precision::F16 => half::f16::from_f32(number).to_bits(),
        _ => half::bf16::from_f32(number).to_bits(),
    }
}

/// A stack's scales, as `QuantWeight` has those of integers. A list that is not needed is empty.
#[derive(Default)]
pub struct BandedScales {
    pub group_scales: Vec<u16>,
    pub zero_points: Vec<u8>,
    pub row_scales: Vec<f32>,
    /// How many groups a row has.
    pub groups: usize,
    pub group_shift: u32,
}

impl BandedScales {
    pub fn place(&self, row: usize, group: usize) -> usize {
        (row / BAND * self.groups + group) * BAND + row % BAND
    }

    /// The scale of a whole row stays F32, and is applied to the sums.
    pub fn of_integers(
        cuda: &Cuda,
        int: IntFormat,
        pieces: &[Piece],
        (rows, inputs): (usize, usize),
    ) -> Result<Self> {
        let (groups, mut row) = (int.groups(inputs), 0);
        let count = rows.next_multiple_of(BAND) * groups;
        let mut banded = Self {
            group_scales: vec![0; count],
            zero_points: vec![0; if int.symmetric { 0 } else { count }],
            row_scales: Vec::new(),
            groups,
            group_shift: int.group_size.map_or(30, |size| (size * int.bits / 128).ilog2()),
        };
        for piece in pieces {
            let mut stored = vec![IntGroup { scale: 0.0, zero_point: 0 }; piece.rows.len() * groups];
            piece
                .part
                .quantized()?
                .read_group_scales(piece.rows.clone(), bytemuck::cast_slice_mut(&mut stored))?;
            for own in stored.chunks(groups) {
                banded.row_scales.extend(int.group_size.is_none().then_some(own[0].scale));
                for (group, &IntGroup { scale, zero_point }) in own.iter().enumerate() {
                    let place = banded.place(row, group);
                    banded.group_scales[place] =
                        half_bits(cuda.precision, int.group_size.map_or(1.0, |_| scale));
                    if !int.symmetric {
                        banded.zero_points[place] = zero_point;
                    }
                }
                row += 1;
            }
        }
        Ok(banded)
    }
}
