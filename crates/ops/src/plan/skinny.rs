//! Shares a weight out among the blocks of `skinny_gemm.cuh`.

use super::DeviceInfo;
use crate::abi::SKINNY_GEMM_STAGES;

/// The rows of each of the kernel's shapes.
pub const ROWS: [usize; 4] = [8, 16, 32, 64];
pub const MAX_ROWS: usize = ROWS[3];
/// Of a weight's elements.
pub const BITS: [usize; 3] = [16, 8, 4];
/// What the driver takes of shared memory for each block, and the kernel's own variables.
const RESERVED_SHARED_BYTES: usize = 1024 + 512;

/// One of the kernel's shapes.
#[derive(Clone, Copy)]
pub struct Shape {
    pub bits: usize,
    /// An index into [`ROWS`].
    pub size: usize,
    /// Of a tile.
    pub outputs: usize,
    /// Of a step, in 16 bytes of each row of the weight.
    chunks: usize,
}

pub struct Schedule {
    pub blocks: usize,
    pub steps_per_block: usize,
    pub stages: usize,
    pub shared_bytes: usize,
}

pub fn max_shared_bytes(card: &DeviceInfo) -> usize {
    card.shared_bytes_per_multiprocessor - RESERVED_SHARED_BYTES
}

impl Shape {
    pub fn new(bits: usize, rows: usize) -> Self {
        let size = ROWS.partition_point(|&max| max < rows);
        // As the `SHAPE` lines of the kernels have them.
        let (outputs, chunks) = match (bits, ROWS[size]) {
            (16 | 8, 8) | (16, 16) => (16, 64),
            (4, 8) | (8, 16) => (32, 32),
            (16, _) | (4, 16) => (64, 16),
            (4, 64) => (128, 4),
            _ => (128, 8),
        };
        Self { bits, size, outputs, chunks }
    }

    fn tiles(self, outputs: usize) -> usize {
        outputs.next_multiple_of(if self.bits == 4 { 128 } else { 1 }).div_ceil(self.outputs)
    }

    /// Whether a tile can pair each of these many gates with what it gates.
    pub fn pairs(self, gates: usize) -> bool {
        gates.is_multiple_of(if self.bits == 4 { 128 } else { self.outputs / 2 })
    }

    /// How many partial sums of squares a row of the result gets.
    pub fn square_parts(self, outputs: usize) -> usize {
        self.tiles(outputs) * self.outputs.div_ceil(64)
    }

    /// For a weight with these many outputs and `chunks` in a row, and about these many blocks.
    pub fn schedule(
        self,
        card: &DeviceInfo,
        (outputs, chunks): (usize, usize),
        rows: usize,
        blocks: usize,
    ) -> Schedule {
        let (tiles, steps) = (self.tiles(outputs), chunks.div_ceil(self.chunks));
        // Small tiles go whole, which spares them the partial sums. But dequantizing FP4 takes nearly all multiprocessors.
        let busy = tiles.div_ceil(tiles.div_ceil(blocks));
        let steps_per_block = match self.outputs <= 32 && (self.bits > 4 || 8 * busy >= 7 * blocks) {
            true => tiles.div_ceil(blocks) * steps,
            false => (tiles * steps).div_ceil(blocks).max(steps.min(4)),
        };
        let scales = match self.bits {
            4 => self.outputs * self.chunks / 8,
            8 => 8,
            _ => 0,
        };
        let stage_bytes = 16 * (self.outputs * self.chunks + scales + rows * self.chunks * 16 / self.bits);
        // Where the next kernel can start early, half of the shared memory is left for it.
        let room = card.shared_bytes_per_multiprocessor
            / if card.capability == 90 || card.capability == 100 { 2 } else { 1 };
        let stages = ((room - RESERVED_SHARED_BYTES) / stage_bytes)
            .min(steps_per_block + 1)
            .clamp(2, SKINNY_GEMM_STAGES);
        Schedule {
            blocks: (tiles * steps).div_ceil(steps_per_block),
            steps_per_block,
            stages,
            shared_bytes: stages * stage_bytes,
        }
    }
}
