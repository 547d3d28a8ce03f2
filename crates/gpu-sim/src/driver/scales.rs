//! Where cuBLASLt finds the scales of an input. A line is a row of A or a column of B: `k` numbers.

use crate::memory::Memory;
use crate::minifloat::from_e4m3;

/// The side of the blocks of the FP8 modes.
const BLOCK: usize = 128;
/// The numbers that share a scale in NVFP4.
const GROUP: usize = 16;
const TILE_LINES: usize = 128;
const TILE_GROUPS: usize = 4;
const TILE_BYTES: usize = TILE_LINES * TILE_GROUPS;

/// `cublasLtMatmulMatrixScale_t`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ScaleMode {
    #[default]
    Scalar,
    OuterVector,
    Vector128,
    Block128x128,
    Vector16,
}

/// The default, a scalar at the null address, scales nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Scales {
    pub mode: ScaleMode,
    pub address: u64,
}

impl Scales {
    /// The size of all scales, with the padding that the layout calls for.
    pub(super) fn bytes(self, lines: usize, k: usize) -> usize {
        match self.mode {
            ScaleMode::Scalar if self.address == 0 => 0,
            ScaleMode::Scalar => 4,
            ScaleMode::OuterVector => 4 * lines,
            ScaleMode::Vector128 => 4 * lines * k.div_ceil(BLOCK),
            ScaleMode::Block128x128 => 4 * lines.div_ceil(BLOCK) * padded_blocks(k),
            ScaleMode::Vector16 => lines.div_ceil(TILE_LINES) * tiles_across(k) * TILE_BYTES,
        }
    }

    /// Scales the numbers of one line out of `lines`.
    pub(super) fn apply(
        self,
        memory: &mut Memory,
        line: usize,
        lines: usize,
        numbers: &mut [f32],
    ) -> Result<(), String> {
        let k = numbers.len();
        let (first, step, span) = match self.mode {
            ScaleMode::Scalar if self.address == 0 => return Ok(()),
            ScaleMode::Scalar => (0, 0, k),
            ScaleMode::OuterVector => (line, 0, k),
            ScaleMode::Vector128 => (line, lines, BLOCK),
            ScaleMode::Block128x128 => (line / BLOCK * padded_blocks(k), 1, BLOCK),
            ScaleMode::Vector16 => return self.apply_tiled(memory, line, lines, numbers),
        };
        let (stored, mask) = memory.stored(self.address, self.bytes(lines, k))?;
        for (index, run) in numbers.chunks_mut(span).enumerate() {
            let bytes = stored.as_chunks().0[first + index * step];
            multiply(run, f32::from_le_bytes(bytes.map(|byte| byte ^ mask)));
        }
        Ok(())
    }

    fn apply_tiled(
        self,
        memory: &mut Memory,
        line: usize,
        lines: usize,
        numbers: &mut [f32],
    ) -> Result<(), String> {
        let (k, tiles) = (numbers.len(), tiles_across(numbers.len()));
        let (stored, mask) = memory.stored(self.address, self.bytes(lines, k))?;
        let first = line / TILE_LINES * tiles * TILE_BYTES + line % 32 * 16 + line % TILE_LINES / 32 * 4;
        let scale = |group: usize| {
            // The format is unsigned, and ignores the top bit.
            from_e4m3((stored[first + group / TILE_GROUPS * TILE_BYTES + group % TILE_GROUPS] ^ mask) & 0x7F)
        };
        for (group, run) in numbers.chunks_mut(GROUP).enumerate() {
            multiply(run, scale(group));
        }
        // A tensor core takes a tile's four scales at once, with zeros for the numbers past `k`.
        for group in k.div_ceil(GROUP)..tiles * TILE_GROUPS {
            numbers[0] += 0.0 * scale(group);
        }
        Ok(())
    }
}

fn padded_blocks(k: usize) -> usize {
    k.div_ceil(BLOCK).next_multiple_of(4)
}

fn tiles_across(k: usize) -> usize {
    k.div_ceil(GROUP * TILE_GROUPS)
}

fn multiply(numbers: &mut [f32], scale: f32) {
    numbers.iter_mut().for_each(|number| *number *= scale);
}
