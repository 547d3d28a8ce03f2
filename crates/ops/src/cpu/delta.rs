//! The gated delta net, token by token, so that no result depends on where a step or a snapshot cuts a sequence.
//!
//! A state is F32, in cells that lie in the cache's blocks. A cell is a strip of one head, `[key_dim][16 values]`,
//! which stays in L1 for all of a run; a layer's last cells hold the convolution's history. The row
//! that a state carries comes after all layers.

use candle_core::{Result, Tensor, bail};

use super::memory::{Output, Region};
use super::simd::{HALF, Kernel, Simd};
use super::{Cpu, Floats, math};
use crate::{DELTA_TAPS, DeltaShape, DeltaWeights, StateSpan};

const STRIP: usize = HALF;
const HISTORY: usize = DELTA_TAPS - 1;
/// Sums that run side by side over the keys, to hide the latency of each.
const CHAINS: usize = 4;

/// Where a layer's cells are.
#[derive(Clone, Copy)]
pub struct Cells {
    shape: DeltaShape,
    block_len: usize,
    len: usize,
    strips: usize,
    per_layer: usize,
    first: usize,
}

impl Cells {
    pub fn new(shape: DeltaShape, block_bytes: usize) -> Result<Self> {
        let (len, block_len) = (STRIP * shape.key_dim, block_bytes / size_of::<f32>());
        if !shape.key_dim.is_multiple_of(CHAINS) || !shape.value_dim.is_multiple_of(STRIP) || len > block_len
        {
            bail!(
                "linear attention needs keys of a multiple of {CHAINS}, up to {}, and values of a multiple of {STRIP}, \
                 not {} and {}",
                block_len / STRIP,
                shape.key_dim,
                shape.value_dim
            );
        }
        let strips = shape.value_width() / STRIP;
        Ok(Self {
            shape,
            block_len,
            len,
            strips,
            per_layer: strips + (HISTORY * shape.channels()).div_ceil(len),
            first: 0,
        })
    }

    pub fn blocks(&self) -> usize {
        (self.shape.layers * self.per_layer + self.shape.carried.div_ceil(self.len))
            .div_ceil(self.block_len / self.len)
    }

    pub fn of_layer(self, layer: usize) -> Self {
        Self { first: layer * self.per_layer, ..self }
    }

    /// In F32 numbers from the arena's start.
    #[inline(always)]
    fn offset(&self, table: &[u32], cell: usize) -> usize {
        let (cell, per_block) = (self.first + cell, self.block_len / self.len);
        table[cell / per_block] as usize * self.block_len + cell % per_block * self.len
    }
}

/// The runs have been checked against the arena, and `x` against the cells.
pub fn shift(arena: &mut Region, cells: Cells, runs: &[StateSpan], x: &Tensor) -> Result<Tensor> {
    let (cells, width, elements) =
        (cells.of_layer(cells.shape.layers), cells.shape.carried, &*Floats::of(x)?);
    let mut out = Vec::with_capacity(elements.len());
    for run in runs {
        let (first, rows) = (out.len(), &elements[out.len()..][..run.rows() * width]);
        out.resize(first + width, 0.0);
        if let Some(table) = run.source {
            for (cell, part) in out[first..].chunks_mut(cells.len).enumerate() {
                part.copy_from_slice(&arena.as_slice()[cells.offset(table, cell)..][..part.len()]);
            }
        }
        out.extend(&rows[..rows.len() - width]);
        for &(end, table) in &run.writes {
            for (cell, part) in rows[(end - 1) * width..end * width].chunks(cells.len).enumerate() {
                let place = arena.start::<f32>().wrapping_add(cells.offset(table, cell));
                // SAFETY: the cell is in the arena, which we hold exclusively.
                unsafe { place.copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            }
        }
    }
    Tensor::from_vec(out, x.shape(), x.device())
}

/// One layer of one batch. Its runs have been checked against the arena.
struct Call<'a> {
    arena: &'a Region,
    cells: Cells,
    runs: &'a [StateSpan<'a>],
    first_rows: Vec<usize>,
    projected: &'a [f32],
    histories: Vec<Vec<f32>>,
}

pub fn gated_delta_rule(
    cpu: &Cpu,
    arena: &mut Region,
    cells: Cells,
    runs: &[StateSpan],
    projected: &Tensor,
    weights: DeltaWeights,
) -> Result<Tensor> {
    let (shape, rows) = (cells.shape, projected.dim(0)?);
    let first_rows =
        runs.iter().scan(0, |next, run| Some(std::mem::replace(next, *next + run.rows()))).collect();
    let mut call =
        Call { arena, cells, runs, first_rows, projected: &Floats::of(projected)?, histories: Vec::new() };
    call.histories = cpu.pool.map(runs.len(), |run| call.first_history(&runs[run]));

    let vectors = [weights.conv_weight, weights.a_log, weights.dt_bias].map(Floats::of);
    let [conv_weight, a_log, dt_bias] = vectors;
    let (conv_weight, a_log, dt_bias) = (&*conv_weight?, &*a_log?, &*dt_bias?);
    let [mixed] = cpu.by_rows(
        (rows, shape.channels() + 2 * shape.value_heads),
        #[inline(always)]
        |row, [out]| {
            let (mixed, scalars) = out.split_at_mut(shape.channels());
            call.convolve(row, conv_weight, mixed);
            let (betas, decays) =
                call.row(row)[shape.channels() + shape.value_width()..].split_at(shape.value_heads);
            for (head, scalars) in scalars.chunks_exact_mut(2).enumerate() {
                let x = decays[head] + dt_bias[head];
                let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
                scalars
                    .copy_from_slice(&[math::sigmoid(betas[head]), math::exp(-a_log[head].exp() * softplus)]);
            }
        },
    )?;

    let (mixed, read, tasks) =
        (&*Floats::of(&mixed)?, Output::new(rows * shape.value_width()), shape.value_heads + 1);
    cpu.pool.run(runs.len() * tasks, &|task| match (task / tasks, task % tasks) {
        (run, 0) => call.keep_histories(run),
        (run, head) => cpu.isa.run(Head { call: &call, run, head: head - 1, mixed, read: &read }),
    });
    // SAFETY: the runs cover all rows, and each of their heads was a task.
    let (read, weight) = (unsafe { read.finish() }, &*Floats::of(weights.norm.weight)?);
    let [out] = cpu.by_rows(
        (rows, shape.value_width()),
        #[inline(always)]
        |row, [out]| {
            let heads = read[row * out.len()..].chunks_exact(shape.value_dim);
            for (out, read) in out.chunks_exact_mut(shape.value_dim).zip(heads) {
                math::rms_norm(read, weight, weights.norm.eps, out);
            }
            for (out, &gate) in out.iter_mut().zip(&call.row(row)[shape.channels()..]) {
                *out *= gate * math::sigmoid(gate);
            }
        },
    )?;
    Ok(out)
}

impl Call<'_> {
    #[inline(always)]
    fn row(&self, row: usize) -> &[f32] {
        let width = self.cells.shape.projected_width();
        &self.projected[row * width..][..width]
    }

    #[inline(always)]
    fn cell(&self, table: &[u32], cell: usize) -> *mut f32 {
        self.arena.start::<f32>().wrapping_add(self.cells.offset(table, cell))
    }

    fn first_history(&self, run: &StateSpan) -> Vec<f32> {
        let mut history = vec![0.0; HISTORY * self.cells.shape.channels()];
        if let Some(table) = run.source {
            for (part, cell) in history.chunks_mut(self.cells.len).zip(self.cells.strips..) {
                part.copy_from_slice(&self.arena.as_slice()[self.cells.offset(table, cell)..][..part.len()]);
            }
        }
        history
    }

    /// The convolution's inputs in a run, counted from the start of its history.
    #[inline(always)]
    fn input(&self, run: usize, index: usize) -> &[f32] {
        let channels = self.cells.shape.channels();
        match index.checked_sub(HISTORY) {
            Some(row) => &self.row(self.first_rows[run] + row)[..channels],
            None => &self.histories[run][index * channels..][..channels],
        }
    }

    fn keep_histories(&self, run: usize) {
        for &(rows, table) in &self.runs[run].writes {
            let history = std::array::from_fn::<_, HISTORY, _>(|age| self.input(run, rows + age)).concat();
            for (part, cell) in history.chunks(self.cells.len).zip(self.cells.strips..) {
                // SAFETY: the cell is in the arena, and only this task of this run writes it.
                unsafe { self.cell(table, cell).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            }
        }
    }

    /// `mixed` starts as zeros, and ends as the token's queries, keys and values.
    #[inline(always)]
    fn convolve(&self, row: usize, conv_weight: &[f32], mixed: &mut [f32]) {
        let DeltaShape { key_heads, key_dim, .. } = self.cells.shape;
        let run = self.first_rows.partition_point(|&first| first <= row) - 1;
        for (tap, weights) in conv_weight.chunks_exact(mixed.len()).enumerate() {
            for ((sum, weight), x) in
                mixed.iter_mut().zip(weights).zip(self.input(run, row - self.first_rows[run] + tap))
            {
                *sum += weight * x;
            }
        }
        for x in mixed.iter_mut() {
            *x *= math::sigmoid(*x);
        }
        for (index, head) in mixed.chunks_exact_mut(key_dim).take(2 * key_heads).enumerate() {
            let length = if index < key_heads { key_dim as f32 } else { 1.0 };
            let scale = 1.0 / ((math::squares(head) + 1e-6) * length).sqrt();
            for x in head {
                *x *= scale;
            }
        }
    }
}

/// One value head of one run.
struct Head<'a> {
    call: &'a Call<'a>,
    run: usize,
    head: usize,
    /// Each row has its queries, keys and values, and then each head's strength and decay.
    mixed: &'a [f32],
    read: &'a Output,
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { call, head, mixed, .. } = self;
        let (shape, len, run) = (call.cells.shape, call.cells.len, &call.runs[self.run]);
        let (width, first_row) = (shape.channels() + 2 * shape.value_heads, call.first_rows[self.run]);
        let row = |index: usize| &mixed[(first_row + index.min(run.rows() - 1)) * width..][..width];
        let key_head = head * shape.key_heads / shape.value_heads;
        let query = |index: usize| &row(index)[key_head * shape.key_dim..][..shape.key_dim];
        let key = |index: usize| &row(index)[(shape.key_heads + key_head) * shape.key_dim..][..shape.key_dim];

        for column in (head * shape.value_dim..(head + 1) * shape.value_dim).step_by(STRIP) {
            let cell = |table: &[u32]| call.cell(table, column / STRIP);
            let (state, mut done) = (cell(run.writes[run.writes.len() - 1].1), 0);
            // SAFETY: the cells are in the arena, only this task writes them, and none writes the source unless it
            // is this state. The caller vouches for the processor.
            unsafe {
                match run.source.map(cell) {
                    Some(source) if source == state => {}
                    Some(source) => state.copy_from_nonoverlapping(source, len),
                    None => state.write_bytes(0, len),
                }
                let mut known = sweep::<S, false>(state, 1.0, [0.0; STRIP], [key(0); 3])[1];
                for &(end, table) in &run.writes {
                    for index in done..end {
                        let scalars = &row(index)[shape.channels() + 2 * head..];
                        let (beta, decay) = (scalars[0], scalars[1]);
                        let values = &row(index)[2 * shape.key_heads * shape.key_dim + column..][..STRIP];
                        for (known, value) in known.iter_mut().zip(values) {
                            *known = beta * (value - decay * *known);
                        }
                        let read;
                        [read, known] =
                            sweep::<S, true>(state, decay, known, [key(index), query(index), key(index + 1)]);
                        self.read.write((first_row + index) * shape.value_width() + column, &read);
                    }
                    done = end;
                    if cell(table) != state {
                        cell(table).copy_from_nonoverlapping(state, len);
                    }
                }
            }
        }
    }
}

/// One pass over a strip. If it `WRITES`, it first makes it `decay · state + key · changeᵀ`. It returns what the
/// strip then holds for `query`, and for the `next` token's key.
///
/// # Safety
/// The processor has `S`, and `state` is a strip with a row for each number of the vectors, that nothing else uses.
#[inline(always)]
unsafe fn sweep<S: Simd, const WRITES: bool>(
    state: *mut f32,
    decay: f32,
    change: [f32; STRIP],
    [key, query, next]: [&[f32]; 3],
) -> [[f32; STRIP]; 2] {
    let [key, query, next] = [key.as_chunks::<CHAINS>().0, query.as_chunks().0, next.as_chunks().0];
    let mut results = [[0.0; STRIP]; 2];
    for lane in (0..STRIP).step_by(S::LANES) {
        // SAFETY: by the caller's promise, and `lane + S::LANES <= STRIP`.
        unsafe {
            let (zero, one, decay) = (S::splat(0.0), S::splat(1.0), S::splat(decay));
            let (change, mut sums) = (S::load_f32(change.as_ptr().add(lane)), [[zero; CHAINS]; 2]);
            for (rows, ((key, query), next)) in key.iter().zip(query).zip(next).enumerate() {
                for chain in 0..CHAINS {
                    let place = state.add((rows * CHAINS + chain) * STRIP + lane);
                    let mut row = S::load_f32(place);
                    if WRITES {
                        row = S::mul_add(S::splat(key[chain]), change, S::mul_add(decay, row, zero));
                        S::store(place, row);
                        sums[0][chain] = S::mul_add(S::splat(query[chain]), row, sums[0][chain]);
                    }
                    sums[1][chain] = S::mul_add(S::splat(next[chain]), row, sums[1][chain]);
                }
            }
            for (result, [a, b, c, d]) in results.iter_mut().zip(sums) {
                S::store(
                    result.as_mut_ptr().add(lane),
                    S::mul_add(one, S::mul_add(one, a, b), S::mul_add(one, c, d)),
                );
            }
        }
    }
    results
}
