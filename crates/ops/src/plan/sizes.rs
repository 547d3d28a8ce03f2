//! The sizes of the buffers that `cuda` makes.

use candle_core::{Result, bail};

use super::tiles::{DECODE, PREFILL, Tiler, partial_elements};
use super::{Capacity, DeviceInfo, Path, skinny};
use crate::abi::{
    CELL_BYTES, DELTA_DIM, DELTA_STEP_ROWS, DeltaTile, HISTORIES_PER_CELL, Merge, SKINNY_GEMM_TILE_SUMS, Tile,
};
use crate::{
    CacheShape, DeltaShape, EncoderWorkspace, FP4_GROUP, Footprint, KvGroup, PAGE_TOKENS, SCALE_BLOCK,
};

/// What NVIDIA recommends from Hopper on. Without its own, cuBLAS would allocate inside a graph.
pub(crate) const BLAS_WORKSPACE_BYTES: usize = 32 << 20;
/// Our own kernels keep their partial sums there too: two tiles for each block.
pub(crate) const MAX_SPLIT_BLOCKS: usize = BLAS_WORKSPACE_BYTES / (2 * 4 * SKINNY_GEMM_TILE_SUMS);
/// No kernel has more sets of blocks that add up their parts.
pub(crate) const COUNTERS: usize = 1 << 12;
/// The most partial sums of squares that a row of a fused norm may have.
pub(crate) const MAX_SQUARE_PARTS: usize = 1024;

/// One layer's share of a block. It has whole rows of every group, and room for a cell if there are states.
pub(crate) fn page_bytes(shape: &CacheShape) -> usize {
    let least = shape.page_bytes().max(if shape.delta.is_some() { CELL_BYTES } else { 0 });
    let fits = |bytes: &usize| {
        shape.groups.iter().all(|group| bytes.is_multiple_of(group.head_dim * shape.precision.bytes()))
    };
    (least..).step_by(16).find(fits).unwrap_or(least)
}

pub(crate) fn cells_per_layer(delta: DeltaShape) -> usize {
    delta.value_heads * DELTA_DIM / 16 + delta.value_heads.div_ceil(HISTORIES_PER_CELL)
}

pub fn footprint(shape: &CacheShape) -> Result<Footprint> {
    let block_bytes = shape.layers * page_bytes(shape);
    let Some(delta) = shape.delta else { return Ok(Footprint { block_bytes, state_blocks: 0 }) };
    let cells_per_block = page_bytes(shape) / CELL_BYTES * shape.layers;
    if (delta.key_dim, delta.value_dim) != (DELTA_DIM, DELTA_DIM) {
        bail!("on a GPU, linear attention needs heads of {DELTA_DIM}. Pass --device cpu");
    }
    Ok(Footprint {
        block_bytes,
        state_blocks: (delta.layers * cells_per_layer(delta) + (2 * delta.carried).div_ceil(CELL_BYTES))
            .div_ceil(cells_per_block),
    })
}

/// The most short and long spans of a model with states that a mixed batch's graph takes. Padding costs a block for each
/// head.
pub(crate) const MIXED_GRAPH_RUNS: [usize; 2] = [32, 4];

/// For the results of a graph's sample rows: 256 rows with 125 alternatives each.
pub(crate) const GRAPH_SAMPLED_WORDS: usize = 1 << 16;

/// The most changed words of resident lists that go up among a step's inputs.
pub(crate) const MAX_PATCHES: usize = 1024;
/// Room for 256 sequences with 6,000 different tokens each.
const MAX_HISTORY_WORDS: usize = 3 << 20;

/// The words to set aside for these many lists with these many words in all, so that each has room to grow.
pub(crate) fn resident_capacity(words: usize, lists: usize) -> usize {
    words.saturating_add(words / 8).saturating_add(16 * lists)
}

/// The room for the page tables, and for the histories of a graph's sample rows.
pub(crate) fn resident_words(capacity: &Capacity, shape: &CacheShape) -> usize {
    let sequences = capacity.sequences.min(capacity.rows).min(u32::MAX as usize);
    let tables = |KvGroup { window, .. }: &KvGroup| {
        let tokens = window
            .map_or(capacity.length, |window| window.saturating_add(capacity.rows).min(capacity.length));
        resident_capacity(sequences.saturating_mul(tokens / PAGE_TOKENS + 2), sequences)
    };
    let histories =
        (2 * sequences).saturating_mul(capacity.length.min(capacity.vocabulary)).min(MAX_HISTORY_WORDS);
    shape.groups.iter().map(tables).fold(resident_capacity(histories, sequences), usize::saturating_add)
}

/// The room for a step's inputs, with its sample rows.
pub(crate) fn staged_words(capacity: &Capacity, tilers: &[Tiler], shape: &CacheShape) -> Result<usize> {
    let rows = capacity.rows.min(u32::MAX as usize);
    let group = |tiler: &Tiler| {
        let work = [DECODE, PREFILL]
            .map(|form| tiler.max(form, rows))
            .map(|(tiles, merges)| (tiles * size_of::<Tile>() + merges * size_of::<Merge>()) / 4);
        2 * rows + work[DECODE] + work[PREFILL] + 16
    };
    // A run has a source and its own state, and may end at a snapshot. Any others are a page apart, or come before
    // a draft.
    let (sequences, state_blocks) = (capacity.sequences.min(rows), footprint(shape)?.state_blocks);
    let runs = if state_blocks == 0 {
        0
    } else {
        (3 * sequences + rows / PAGE_TOKENS + rows.min(sequences * capacity.drafts)) * (state_blocks + 2)
            + 5 * (sequences + MIXED_GRAPH_RUNS[1])
            + 2 * rows * size_of::<DeltaTile>() / 4
    };
    // Each piece of a long run is then a run, with a stop of its own.
    let pieces =
        if capacity.paths.uses(Path::DeltaChunks) { 0 } else { 7 * (rows / DELTA_STEP_ROWS + sequences) };
    Ok(6 * rows
        + runs
        + pieces
        + tilers.iter().map(group).sum::<usize>()
        + packed_words(capacity)
        + 2 * MAX_PATCHES
        + 56)
}

/// Room for the largest packed sample row, with words to spare.
pub(crate) fn packed_words(capacity: &Capacity) -> usize {
    5 * capacity.vocabulary + (1 << 16)
}

/// Room for a result that lists the whole vocabulary, with words to spare.
pub(crate) fn sampled_words(capacity: &Capacity) -> usize {
    2 * capacity.vocabulary + (1 << 16)
}

fn sampler_words(capacity: &Capacity) -> usize {
    packed_words(capacity) + sampled_words(capacity) + GRAPH_SAMPLED_WORDS + capacity.rows
}

/// The sizes of the buffers that quantized weights need: for a dequantized slab, and for the values and the scales of
/// quantized activations. A slab of 5,120 rows is as much as cuBLAS needs to run at full speed.
pub(crate) fn scratch_bytes(capacity: &Capacity) -> [usize; 3] {
    let (inputs, rows) = (capacity.quantized_inputs, capacity.rows.next_multiple_of(SCALE_BLOCK));
    let wide = (2 * inputs * 5120).min(192 << 20).max(2 * inputs * SCALE_BLOCK);
    [wide, rows.saturating_mul(inputs), rows.saturating_mul(inputs) / FP4_GROUP]
}

/// What an encoder workspace shares with its model.
const SHARED_BYTES: usize = BLAS_WORKSPACE_BYTES + 4 * (COUNTERS + skinny::MAX_ROWS * MAX_SQUARE_PARTS);

impl Capacity {
    /// All device memory but the weights and the cache. It refuses a shape that the kernels do not have.
    pub fn working_bytes(&self, card: &DeviceInfo, shape: &CacheShape) -> Result<usize> {
        let tilers = Tiler::for_groups(card, shape, self)?;
        // Kernels count positions and places in a step's inputs in 32 bits.
        let staged = staged_words(self, &tilers, shape)?.saturating_add(resident_words(self, shape));
        if staged.max(self.length) > 1 << 29 {
            bail!(
                "{} sequences of {} tokens in steps of {} are too many. Lower --max-num-seqs or --max-model-len",
                self.sequences,
                self.length,
                self.rows
            );
        }
        let words = staged + partial_elements(&tilers) + sampler_words(self);
        let others = [self.arena_bytes(), 4 * words, SHARED_BYTES];
        Ok(scratch_bytes(self).into_iter().chain(others).fold(0, usize::saturating_add))
    }

    /// All that an encoder workspace takes beside its weights.
    pub fn encoder_workspace_bytes(
        &self,
        card: &DeviceInfo,
        encoder_workspace: EncoderWorkspace,
        shape: &CacheShape,
    ) -> Result<usize> {
        let cache = encoder_workspace.rows.div_ceil(PAGE_TOKENS) * footprint(shape)?.block_bytes;
        Ok(self.encoder_workspace(encoder_workspace).working_bytes(card, shape)? - SHARED_BYTES + cache)
    }
}
