//! The sizes of the buffers that `cuda` makes.

use candle_core::{Result, bail};

use super::tiles::Tiler;
use super::{Capacity, Path};
use crate::abi::{CELL_BYTES, DELTA_DIM, DELTA_STEP_ROWS, HISTORIES_PER_CELL, Merge, Tile};
use crate::{CacheShape, DeltaShape, FP4_GROUP, Footprint, KvGroup, PAGE_TOKENS, SCALE_BLOCK};

/// What NVIDIA recommends from Hopper on. Without its own, cuBLAS would allocate inside a graph.
pub(crate) const BLAS_WORKSPACE_BYTES: usize = 32 << 20;
/// Rows are padded to a multiple of it. cuBLASLt's manual asks for 4, but its block scales are known to need 8.
pub(crate) const CUBLASLT_ROWS: usize = 8;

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

/// For the results of a graph's sample rows: 256 rows with 125 alternatives each.
pub(crate) const GRAPH_SAMPLED_WORDS: usize = 1 << 16;

/// Of a step's inputs, with its sample rows.
pub(crate) fn staged_words(capacity: &Capacity, tilers: &[Tiler], shape: &CacheShape) -> Result<usize> {
    let rows = capacity.rows.min(u32::MAX as usize);
    let group = |(KvGroup { window, .. }, tiler): (&KvGroup, &Tiler)| {
        let work = [0, 1]
            .map(|form| tiler.max(form, rows))
            .map(|(tiles, merges)| (tiles * size_of::<Tile>() + merges * size_of::<Merge>()) / 4);
        let tokens =
            window.map_or(capacity.length, |window| window.saturating_add(rows).min(capacity.length));
        (2 * rows + work[0] + work[1] + 16)
            .saturating_add(capacity.sequences.min(rows).saturating_mul(tokens / PAGE_TOKENS + 2))
    };
    // A run has a source and its own state, and may end at a snapshot. Any others are a page apart, or come before
    // a draft.
    let (sequences, state_blocks) = (capacity.sequences.min(rows), footprint(shape)?.state_blocks);
    let runs = if state_blocks == 0 {
        0
    } else {
        (3 * sequences + rows / PAGE_TOKENS + rows.min(sequences * capacity.drafts)) * (state_blocks + 2)
            + 5 * sequences
    };
    // Each piece of a long run is then a run, with a stop of its own.
    let pieces =
        if capacity.paths.uses(Path::DeltaChunks) { 0 } else { 7 * (rows / DELTA_STEP_ROWS + sequences) };
    Ok(shape
        .groups
        .iter()
        .zip(tilers)
        .map(group)
        .fold(5 * rows + runs + pieces + packed_words(capacity) + 32, usize::saturating_add))
}

/// Room for the largest packed sample row, with words to spare.
pub(crate) fn packed_words(capacity: &Capacity) -> usize {
    5 * capacity.vocabulary + (1 << 16)
}

/// Room for a result that lists the whole vocabulary, with words to spare.
pub(crate) fn sampled_words(capacity: &Capacity) -> usize {
    2 * capacity.vocabulary + (1 << 16)
}

pub(super) fn sampler_words(capacity: &Capacity) -> usize {
    packed_words(capacity) + sampled_words(capacity) + GRAPH_SAMPLED_WORDS + capacity.rows
}

/// Of the buffers that quantized weights need: for a dequantized slab, and for the values and the scales of quantized
/// activations. A slab of 5,120 rows is as much as cuBLAS needs to run at full speed.
pub(crate) fn scratch_bytes(capacity: &Capacity) -> [usize; 3] {
    let (inputs, rows) = (capacity.quantized_inputs, capacity.rows.next_multiple_of(SCALE_BLOCK));
    let wide = (2 * inputs * 5120).min(192 << 20).max(2 * inputs * SCALE_BLOCK);
    [wide, rows.saturating_mul(inputs), rows.saturating_mul(inputs) / FP4_GROUP]
}
