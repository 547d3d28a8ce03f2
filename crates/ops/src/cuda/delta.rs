//! The gated delta net of `delta.cuh`, and the shift of rows. `states.cuh` says how a state lies in the cache.

use candle_core::{DType, Result, Tensor, bail};

use super::memory::address;
use super::pages::BatchCache;
use super::rowwise::chunks;
use super::staging::Section;
use crate::abi::{CELL_BYTES, DELTA_SCAN_BLOCKS, DeltaArgs, ShiftArgs, StateSpan as DeviceSpan, States};
use crate::plan::{Path, cells_per_layer, page_bytes};
use crate::{Activation, DeltaShape, DeltaWeights};

const THREADS: usize = 256;
/// How many strips of 16 values a head's state has.
const STRIPS: usize = 8;
/// How many blocks share out the rows of a long run that is shifted.
const SHIFTING_BLOCKS: usize = 64;

/// The runs of each launch, and whether they may be long.
fn launches(cache: &BatchCache) -> impl Iterator<Item = (Section, bool)> {
    let ([short, long], whole) = (cache.layout.runs, cache.cuda.capacity.paths.uses(Path::DeltaChunks));
    let count = if whole { long.count.max(1) } else { 1 };
    let at = move |index: usize| long.at + index * size_of::<DeviceSpan>() / 4;
    let longer = (0..long.count).step_by(count).map(move |index| (Section { at: at(index), count }, whole));
    longer.chain((short.count > 0).then_some((short, false)))
}

impl States {
    /// The carried row comes after the last layer.
    fn new(cache: &BatchCache, runs: Section, delta: DeltaShape, layer: usize) -> Self {
        let BatchCache { pages, staged, layout, .. } = *cache;
        let (page_bytes, layers) = (page_bytes(&pages.shape), pages.shape.layers);
        Self {
            runs: staged.at(runs.at),
            words: staged.at(layout.states),
            cache: pages.arena.address,
            layer_bytes: (pages.arena.tensor.elem_count() / layers) as u64,
            page_bytes: page_bytes as i32,
            cells_per_page: (page_bytes / CELL_BYTES) as i32,
            cells_per_block: (page_bytes / CELL_BYTES * layers) as i32,
            first_cell: (layer * cells_per_layer(delta)) as i32,
        }
    }
}

pub fn shift(cache: &BatchCache, x: &Tensor) -> Result<Activation> {
    let BatchCache { cuda, pages, layout, .. } = *cache;
    let delta = DeltaShape::carrying(pages.shape.delta, x)?;
    if x.dim(0)? != layout.tokens.count {
        bail!("shift: {x:?} does not fit the batch");
    }
    let (chunks, (result, out)) = (chunks(delta.carried)?, cuda.output(layout.tokens.count, delta.carried)?);
    for (runs, long) in launches(cache) {
        let depth = if long { SHIFTING_BLOCKS } else { 1 };
        let states = States::new(cache, runs, delta, delta.layers);
        let args = ShiftArgs { x: cuda.input(x)?, out, states, chunks: chunks as i32 };
        // SAFETY: `x` has been checked against the shape, and the runs as the batch was staged.
        unsafe { cuda.kernels.shift.launch([runs.count, chunks.div_ceil(THREADS), depth], THREADS, args) }?;
    }
    Ok(result)
}

pub fn gated_delta_rule(
    cache: &BatchCache,
    layer: usize,
    projected: &Tensor,
    weights: DeltaWeights,
) -> Result<Activation> {
    let BatchCache { cuda, pages, layout, .. } = *cache;
    let delta = DeltaShape::checked(pages.shape.delta, layer, projected, weights)?;
    if projected.dim(0)? != layout.tokens.count {
        bail!("gated_delta_rule: {projected:?} does not fit the batch");
    }
    let (result, out) = cuda.output(layout.tokens.count, delta.value_width())?;
    let (_loan, prepared) = cuda.output(layout.tokens.count, delta.prepared_width())?;
    for (runs, long) in launches(cache) {
        let (tiles, kernels) = (layout.delta_tiles[usize::from(long)], &cuda.kernels);
        let args = DeltaArgs {
            projected: cuda.input(projected)?,
            conv_weight: address(weights.conv_weight, DType::F32)?,
            a_log: address(weights.a_log, DType::F32)?,
            dt_bias: address(weights.dt_bias, DType::F32)?,
            norm_weight: address(weights.norm.weight, DType::F32)?,
            out,
            states: States::new(cache, runs, delta, layer),
            tiles: cache.staged.at(tiles.at),
            prepared,
            reads: cuda.gpu.workspace.address,
            counters: cuda.reductions.counters.address,
            prepared_chunks: delta.prepared_width() as i32 / 8,
            key_heads: delta.key_heads as i32,
            value_heads: delta.value_heads as i32,
            eps: weights.norm.eps,
        };
        let room = if cuda.capacity.paths.choices.splits_delta { cuda.gpu.card.multiprocessors } else { 1 };
        let split = room.div_ceil(runs.count * delta.value_heads).next_power_of_two().min(STRIPS);
        // SAFETY: the tensors have been checked against the shape, and the runs as the batch was staged. Heads are split
        // only if they are fewer than the multiprocessors, so the workspace and the counters have room.
        unsafe {
            if long || !cuda.uses(Path::DeltaStep) {
                kernels.delta_prepare.launch([tiles.count, delta.key_heads, 1], THREADS, args)?;
                let grid = [runs.count, delta.value_heads, DELTA_SCAN_BLOCKS];
                kernels.delta_scan.launch(grid, THREADS / DELTA_SCAN_BLOCKS, args)?;
                kernels.delta_finish.launch([tiles.count, delta.value_heads, 1], THREADS, args)?;
            } else {
                kernels.delta_step.launch([runs.count, delta.value_heads, split], THREADS, args)?;
            }
        }
    }
    Ok(result)
}
