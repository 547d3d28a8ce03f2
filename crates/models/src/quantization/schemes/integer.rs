//! What the integer schemes share: each only says where its codes, scales and zero points are.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use sconce_ops::{Format, IntFormat, IntGroup, Quantized};

use crate::checkpoint::{Entry, WholeTensor};

/// For each of eight neighbouring outputs, its nibble in AWQ's word.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// `[outputs, inputs]` of unsigned codes in words, and `[outputs, groups]`, whose zero points are packed down the outputs.
    Packed,
    /// Like `Packed`, but with a signed byte for each code.
    Signed,
    /// Transposed, with words of neighbouring inputs. This number has been subtracted from each zero point.
    Gptq(u8),
    /// Transposed, with words of neighbouring outputs.
    Awq,
}

pub struct Tensors<'a> {
    pub qweight: Entry<'a>,
    /// A scale for each group, or a single one for all.
    pub scales: Entry<'a>,
    pub zero_points: Option<Entry<'a>>,
    /// The group of each input.
    pub group_indices: Option<Entry<'a>>,
}

pub struct Integer<'a> {
    format: IntFormat,
    shape: (usize, usize),
    layout: Layout,
    tensors: Tensors<'a>,
    input_order: OnceLock<Result<Option<Vec<u32>>, String>>,
    transposed: WholeTensor<u32>,
}

impl<'a> Integer<'a> {
    /// The tensors' types and shapes have been checked.
    pub fn boxed(
        format: IntFormat,
        shape: (usize, usize),
        layout: Layout,
        tensors: Tensors<'a>,
    ) -> Box<dyn Quantized + 'a> {
        let format = IntFormat { symmetric: tensors.zero_points.is_none(), ..format };
        Box::new(Self {
            format,
            shape,
            layout,
            tensors,
            input_order: OnceLock::new(),
            transposed: WholeTensor::default(),
        })
    }

    fn read_transposed(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        /// How many rows are made together, so that whole cache lines of the source are used.
        const TOGETHER: usize = 128;
        let outputs = self.shape.0;
        let words = self.transposed.get(rows.len(), outputs, || self.tensors.qweight.read_all())?;
        let (out, width) = (bytes.as_chunks_mut::<4>().0, self.shape.1 * self.format.bits / 32);
        for first in (rows.start / 8 * 8..rows.end).step_by(TOGETHER) {
            for column in 0..width {
                for octet in (first..rows.end.min(first + TOGETHER)).step_by(8) {
                    let eight: [u32; 8] = match self.layout {
                        Layout::Awq => {
                            let by_nibble = transpose_nibbles(std::array::from_fn(|at| {
                                words[((8 * column + at) * outputs + octet) / 8]
                            }));
                            AWQ_NIBBLES.map(|nibble| by_nibble[nibble])
                        }
                        _ => {
                            std::array::from_fn(|at| words[column * outputs + (octet + at).min(outputs - 1)])
                        }
                    };
                    for (row, word) in (octet..).zip(eight).filter(|(row, _)| rows.contains(row)) {
                        out[(row - rows.start) * width + column] = word.to_le_bytes();
                    }
                }
            }
        }
        Ok(())
    }

    /// The inputs sorted by group, or `None` if they are in that order already.
    fn order(&self) -> io::Result<Option<&[u32]>> {
        let find = || {
            let Some(entry) = &self.tensors.group_indices else { return Ok(None) };
            let groups: Vec<i32> =
                entry.read_all().map_err(|error| format!("cannot read {entry}: {error}"))?;
            let size = self.format.group_size.unwrap_or(groups.len());
            let is_regular = |at: usize, group: i32| usize::try_from(group) == Ok(at / size);
            // compressed-tensors fills one that is not used with -1.
            if groups.iter().enumerate().all(|(at, &group)| is_regular(at, group))
                || groups.iter().all(|&group| group == -1)
            {
                return Ok(None);
            }
            let mut order = Vec::from_iter(0..groups.len() as u32);
            order.sort_by_key(|&input| groups[input as usize]);
            match order.iter().enumerate().all(|(at, &input)| is_regular(at, groups[input as usize])) {
                true => Ok(Some(order)),
                false => Err(format!("{entry} does not put the inputs in groups of {size}")),
            }
        };
        self.input_order
            .get_or_init(find)
            .as_ref()
            .map(Option::as_deref)
            .map_err(|error| io::Error::other(error.clone()))
    }

    fn zero_point(&self, stored: &[u8], row: usize, group: usize) -> u8 {
        let (IntFormat { bits, .. }, groups) = (self.format, self.format.groups(self.shape.1));
        let (per_word, mask) = (32 / bits, u8::MAX >> (8 - bits));
        let field =
            |word: usize, index: usize| stored[4 * word + index * bits / 8] >> (index * bits % 8) & mask;
        let across = group * self.shape.0.div_ceil(per_word) + row / per_word;
        match self.layout {
            Layout::Gptq(less) => field(across, row % per_word).wrapping_add(less) & mask,
            Layout::Awq => field(across, AWQ_NIBBLES[row % 8]),
            _ if self.tensors.zero_points.as_ref().is_some_and(|entry| entry.dtype().bitsize() == 8) => {
                stored[(row * groups + group) % stored.len()].wrapping_add(self.format.midpoint())
            }
            _ => field(row / per_word * groups + group, row % per_word),
        }
    }
}

/// Nibble `j` of word `i` becomes nibble `i` of word `j`.
fn transpose_nibbles(mut words: [u32; 8]) -> [u32; 8] {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for low in (0..8).filter(|low| low & distance == 0) {
            let differing = (words[low] >> (4 * distance) ^ words[low + distance]) & mask;
            words[low] ^= differing << (4 * distance);
            words[low + distance] ^= differing;
        }
    }
    words
}

impl Quantized for Integer<'_> {
    fn format(&self) -> Format {
        Format::Int(self.format)
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        match self.layout {
            Layout::Packed | Layout::Signed => self.tensors.qweight.read_rows(rows, bytes)?,
            Layout::Gptq(_) | Layout::Awq => self.read_transposed(rows, bytes)?,
        }
        if self.layout == Layout::Signed {
            bytes.iter_mut().for_each(|code| *code ^= 0x80);
        }
        let Some(order) = self.order()? else { return Ok(()) };
        let mut codes = Vec::new();
        for row in bytes.chunks_exact_mut(self.format().qweight_bytes(order.len())) {
            codes.clear();
            if self.format.bits == 8 {
                codes.extend_from_slice(row);
                row.iter_mut().zip(order).for_each(|(code, &input)| *code = codes[input as usize]);
            } else {
                codes.extend(row.iter().flat_map(|byte| [byte & 15, byte >> 4]));
                for (byte, &[low, high]) in row.iter_mut().zip(order.as_chunks().0) {
                    *byte = codes[low as usize] | codes[high as usize] << 4;
                }
            }
        }
        Ok(())
    }

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let (groups, scales) =
            (self.format.groups(self.shape.1), self.tensors.scales.elements().map_err(io::Error::other)?);
        let zero_points = self.tensors.zero_points.as_ref().map(Entry::read_all::<u8>).transpose()?;
        let (row_step, group_step) = match self.layout {
            _ if scales.len() == 1 => (0, 0),
            Layout::Packed | Layout::Signed => (groups, 1),
            Layout::Gptq(_) | Layout::Awq => (1, self.shape.0),
        };
        for (row, own) in rows.zip(bytemuck::cast_slice_mut(bytes).chunks_exact_mut(groups)) {
            for (group, own) in own.iter_mut().enumerate() {
                let zero_point = zero_points
                    .as_ref()
                    .map_or(self.format.midpoint(), |stored| self.zero_point(stored, row, group));
                *own = IntGroup { scale: scales[row * row_step + group * group_step], zero_point };
            }
        }
        Ok(())
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        Ok(vec![1.0])
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        Ok(None)
    }

    fn input_order(&self) -> io::Result<Option<Vec<u32>>> {
        Ok(self.order()?.map(<[u32]>::to_vec))
    }
}
