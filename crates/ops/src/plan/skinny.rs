//! Shares a weight out among the blocks of `skinny_gemm.cuh`.

use super::DeviceInfo;
use crate::Format;
use crate::abi::SKINNY_GEMM_STAGES;

/// The rows of each of the kernel's shapes.
pub const ROWS: [usize; 4] = [8, 16, 32, 64];
pub const MAX_ROWS: usize = ROWS[3];
/// What the driver takes of shared memory for each block, and the kernel's own variables.
const RESERVED_SHARED_BYTES: usize = 1024 + 512;

/// What a kernel has to know of a weight's format, as in `quant.cuh`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Code {
    Wide,
    Fp8,
    Fp4,
    Int4,
    Int8,
}

impl Code {
    /// In the order of the codes.
    pub const NAMES: [&str; 5] = ["16bit", "fp8", "fp4", "int4", "int8"];

    pub fn of(format: Option<Format>) -> Self {
        match format {
            None => Self::Wide,
            Some(Format::Fp8Rows | Format::Fp8Blocks) => Self::Fp8,
            Some(Format::Nvfp4) => Self::Fp4,
            Some(Format::Int(int)) if int.bits == 4 => Self::Int4,
            Some(Format::Int(_)) => Self::Int8,
        }
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Wide => 16,
            Self::Fp8 | Self::Int8 => 8,
            Self::Fp4 | Self::Int4 => 4,
        }
    }
}

/// One of the kernel's shapes.
#[derive(Clone, Copy)]
pub struct Shape {
    pub code: Code,
    /// An index into [`ROWS`].
    pub size: usize,
    /// How many outputs a tile has.
    pub outputs: usize,
    /// How many 16-byte chunks of each row of the weight a step takes.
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
    pub fn new(code: Code, rows: usize) -> Self {
        let size = ROWS.partition_point(|&max| max < rows);
        // As the `SHAPE` lines of the kernels have them.
        let (outputs, chunks) = match (code.bits(), ROWS[size]) {
            (16 | 8, 8) | (16, 16) => (16, 64),
            (4, 8) | (8, 16) => (32, 32),
            (16, _) | (4, 16) => (64, 16),
            (4, 64) => (128, 4),
            _ => (128, 8),
        };
        Self { code, size, outputs, chunks }
    }

    fn tiles(self, outputs: usize) -> usize {
        outputs.next_multiple_of(if self.code == Code::Fp4 { 128 } else { 1 }).div_ceil(self.outputs)
    }

    /// Whether a tile can pair each of these many gates with what it gates.
    pub fn pairs(self, gates: usize) -> bool {
        gates.is_multiple_of(if self.code == Code::Fp4 { 128 } else { self.outputs / 2 })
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
        // Small tiles go whole, which spares them the partial sums. But dequantizing 4 bits takes nearly all multiprocessors.
        let busy = tiles.div_ceil(tiles.div_ceil(blocks));
        let steps_per_block = match self.outputs <= 32 && (self.code.bits() > 4 || 8 * busy >= 7 * blocks) {
            true => tiles.div_ceil(blocks) * steps,
            false => (tiles * steps).div_ceil(blocks).max(steps.min(4)),
        };
        let scales = match self.code {
            Code::Wide => 0,
            Code::Fp8 => 8,
            Code::Fp4 => self.outputs * self.chunks / 8,
            Code::Int4 | Code::Int8 => self.outputs * self.chunks * 3 / 16,
        };
        let stage_bytes =
            16 * (self.outputs * self.chunks + scales + rows * self.chunks * 16 / self.code.bits());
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
