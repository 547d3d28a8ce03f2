//! gpt-oss's experts: E2M1 weights, two in a byte, with a power of two for each 32.
//!
//! They are served as NVFP4, whose scales hold the 18 largest powers of a weight exactly. A group under those becomes 0.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use anyhow::Result;
use safetensors::Dtype;
use sconce_ops::{FP4_GROUP, Format, Quantized, fp8_code};

use super::StoredLinear;
use crate::checkpoint::Entry;

const GROUP: usize = 32;
const EXPONENT_BIAS: i32 = 127;
/// The exponent of the largest power of two in FP8.
const FP8_MAX_EXPONENT: i32 = 8;

struct Mxfp4<'a> {
    shape: (usize, usize),
    blocks: Entry<'a>,
    exponents: Entry<'a>,
    is_interleaved: bool,
    largest_exponent: OnceLock<u8>,
}

pub fn open<'a>(layer: &StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>> {
    let Some(blocks) = layer.optional("blocks") else { return Ok(None) };
    let shape @ (rows, inputs) = layer.shape;
    anyhow::ensure!(
        inputs.is_multiple_of(GROUP),
        "{blocks} cannot have the {inputs} inputs that config.json implies"
    );
    Ok(Some(Box::new(Mxfp4 {
        shape,
        blocks: blocks.typed(Dtype::U8)?.shaped(&[rows, inputs / GROUP, GROUP / 2])?,
        exponents: layer.needed("scales")?.typed(Dtype::U8)?.shaped(&[rows, inputs / GROUP])?,
        is_interleaved: layer.is_interleaved,
        largest_exponent: OnceLock::new(),
    })))
}

impl Mxfp4<'_> {
    /// Reads rows of the weight from `entry`, of whose rows `each` make one, and undoes any interleaving.
    fn read(&self, (entry, each): (&Entry, usize), rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        if !self.is_interleaved || rows.is_empty() {
            return entry.read_rows(rows.start * each..rows.end * each, bytes);
        }
        let (half, width) = (self.shape.0 / 2, bytes.len() / rows.len());
        let mut targets = bytes.chunks_exact_mut(width);
        for second in [0, 1] {
            let [start, end] = [rows.start, rows.end].map(|row| row.saturating_sub(second * half).min(half));
            let mut pairs = vec![0; 2 * (end - start) * width];
            entry.read_rows(2 * start * each..2 * end * each, &mut pairs)?;
            for (pair, target) in pairs.chunks_exact(2 * width).zip(&mut targets) {
                target.copy_from_slice(&pair[second * width..][..width]);
            }
        }
        Ok(())
    }

    /// The exponent of NVFP4's global scale, which makes the largest group's scale the largest power of two in FP8.
    fn global_exponent(&self) -> io::Result<i32> {
        let largest = match self.largest_exponent.get() {
            Some(&largest) => largest,
            None => self.exponents.read_all::<u8>()?.into_iter().max().unwrap_or(0),
        };
        match *self.largest_exponent.get_or_init(|| largest) {
            u8::MAX => Err(io::Error::other(format!("{} has a scale that is NaN", self.exponents))),
            largest => Ok(i32::from(largest) - EXPONENT_BIAS - FP8_MAX_EXPONENT),
        }
    }
}

impl Quantized for Mxfp4<'_> {
    fn format(&self) -> Format {
        Format::Nvfp4
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        self.read((&self.blocks, self.shape.1 / GROUP), rows, bytes)
    }

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let (global, mut exponents) = (self.global_exponent()?, vec![0; bytes.len() * FP4_GROUP / GROUP]);
        self.read((&self.exponents, 1), rows, &mut exponents)?;
        let codes: [u8; 256] =
            std::array::from_fn(|stored| fp8_code(2f32.powi(stored as i32 - EXPONENT_BIAS - global)));
        for (scales, exponent) in bytes.chunks_exact_mut(GROUP / FP4_GROUP).zip(exponents) {
            scales.fill(codes[usize::from(exponent)]);
        }
        Ok(())
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        Ok(vec![2f32.powi(self.global_exponent()?)])
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        Ok(None)
    }
}
