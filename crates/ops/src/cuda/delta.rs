//! The gated delta net of `delta.cuh`, and the shift of rows. `states.cuh` says how a state lies in the cache.

use candle_core::{DType, Result, Tensor, bail};

use super::cache::BatchCache;
use super::memory::address;
use super::rowwise::chunks;
use super::staging::Section;
use crate::abi::{CELL_BYTES, DELTA_STEP_ROWS, DeltaArgs, ShiftArgs, StateSpan as DeviceSpan, States};
use crate::plan::{Capacity, Path, cells_per_layer, page_bytes};
use crate::{Activation, DeltaShape, DeltaWeights, StateSpan};

const THREADS: usize = 256;
/// How many blocks share out the rows of a long run that is shifted.
const SHIFTING_BLOCKS: usize = 64;

/// The runs of a token and its drafts, and the longer ones. Their tables and stops are appended to `words`.
///
/// Without `delta_chunks`, each longer one is cut into pieces that `delta_step` takes one after another.
pub fn describe(runs: &[StateSpan], capacity: &Capacity, words: &mut Vec<u32>) -> [Vec<DeviceSpan>; 2] {
    let (mut work, mut first_row) = ([Vec::new(), Vec::new()], 0);
    let (few, whole) = (DELTA_STEP_ROWS.min(1 + capacity.drafts), capacity.paths.uses(Path::DeltaChunks));
    let mut append = |part: &[u32]| {
        words.extend(part);
        (words.len() - part.len()) as u32
    };
    for run in runs {
        let writes: Vec<[u32; 2]> =
            run.writes.iter().map(|&(rows, table)| [rows as u32, append(table)]).collect();
        let (Some(&(_, own)), Some(&[rows, own_at])) = (run.writes.last(), writes.last()) else { continue };
        let mut source = run.source.map(|table| if table == own { own_at } else { append(table) });
        let piece = if whole { rows.max(1) } else { DELTA_STEP_ROWS as u32 };
        for begin in (0..rows).step_by(piece as usize) {
            let end = rows.min(begin + piece);
            let within = writes.iter().filter(|stop| (begin + 1..=end).contains(&stop[0]));
            let writes: Vec<u32> = within
                .chain((end < rows).then_some(&[end, own_at]))
                .flat_map(|&[at, table]| [at - begin, table])
                .collect();
            work[usize::from(run.rows() > few)].push(DeviceSpan {
                first_row: first_row + begin as i32,
                rows: (end - begin) as i32,
                source: source.replace(own_at).map_or(-1, |at| at as i32),
                writes: append(&writes) as i32,
                stop_count: writes.len() as i32 / 2,
            });
        }
        first_row += rows as i32;
    }
    if whole {
        // A block's time goes with its rows, and blocks start in order.
        work[1].sort_by_key(|work| std::cmp::Reverse(work.rows));
    }
    work
}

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
            words: staged.at(layout.tables),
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
        bail!("recur: {projected:?} does not fit the batch");
    }
    let (result, out) = cuda.output(layout.tokens.count, delta.value_width())?;
    for (runs, long) in launches(cache) {
        let chunked = long || !cuda.capacity.paths.uses(Path::DeltaStep);
        let kernel = if chunked { &cuda.kernels.delta_chunks } else { &cuda.kernels.delta_step };
        let args = DeltaArgs {
            projected: cuda.input(projected)?,
            conv_weight: address(weights.conv_weight, DType::F32)?,
            a_log: address(weights.a_log, DType::F32)?,
            dt_bias: address(weights.dt_bias, DType::F32)?,
            norm_weight: address(weights.norm.weight, DType::F32)?,
            out,
            states: States::new(cache, runs, delta, layer),
            key_heads: delta.key_heads as i32,
            value_heads: delta.value_heads as i32,
            eps: weights.norm.eps,
        };
        // SAFETY: the tensors have been checked against the shape, and the runs as the batch was staged.
        unsafe { kernel.launch([runs.count, delta.value_heads, 1], THREADS, args) }?;
    }
    Ok(result)
}
