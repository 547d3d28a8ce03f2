//! The matrix product. One kernel serves one row and thousands: each output is summed input by input.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::memory::Output;
use super::pack::Packed;
use super::simd::{Element, GROUP, HALF, Kernel, Simd, accumulate, with_rows};
use super::{Cpu, Floats, NUMBERS_PER_TASK};

/// A tile's rows are interleaved in runs of this many inputs, so that one pointer reaches them all.
const RUN: usize = 16;
/// Rows that pass over a panel while it is in cache. They should fit in the second-level cache themselves.
const ROWS_PER_BAND: usize = 96;
const TASKS_PER_THREAD: usize = 4;
/// How far ahead a lone tile prefetches, in bytes.
const STREAM_AHEAD: usize = 4096;

/// Piece `index` of `total` cut into nearly equal `pieces`.
#[inline(always)]
fn share(total: usize, pieces: usize, index: usize) -> Range<usize> {
    total * index / pieces..total * (index + 1) / pieces
}

/// The activations, cut into tiles of rows that fit the registers.
struct Tiles {
    numbers: Vec<f32>,
    rows: usize,
    count: usize,
    padded_inputs: usize,
}

impl Tiles {
    fn new(cpu: &Cpu, x: &[f32], inputs: usize) -> Self {
        let (rows, padded_inputs) = (x.len() / inputs, inputs.next_multiple_of(RUN));
        let count = rows.div_ceil(cpu.isa.rows());
        let numbers = Output::new(rows * padded_inputs);
        let tasks = x.len().div_ceil(4 * NUMBERS_PER_TASK).min(count);
        cpu.team.run(tasks, &|task| {
            for tile in share(count, tasks, task).map(|tile| share(rows, count, tile)) {
                // SAFETY: each tile belongs to one task.
                let out = unsafe { numbers.part(tile.start * padded_inputs, tile.len() * padded_inputs) };
                let out = out.as_chunks_mut::<RUN>().0;
                for (row, source) in x[tile.start * inputs..tile.end * inputs].chunks(inputs).enumerate() {
                    let (runs, rest) = source.as_chunks::<RUN>();
                    for (index, run) in runs.iter().enumerate() {
                        out[index * tile.len() + row] = *run;
                    }
                    if !rest.is_empty() {
                        out[runs.len() * tile.len() + row][..rest.len()].copy_from_slice(rest);
                    }
                }
            }
        });
        // SAFETY: the tiles cover every row.
        Self { numbers: unsafe { numbers.finish() }, rows, count, padded_inputs }
    }
}

pub fn linear<E: Element>(weight: &Packed<E>, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let (cpu, (rows, inputs)) = (&weight.cpu, x.dims2()?);
    if inputs != weight.inputs || bias.is_some_and(|bias| bias.dims() != [weight.outputs]) {
        bail!("linear: the input or the bias does not fit a weight of {:?}", (weight.outputs, weight.inputs));
    }
    let bias = bias.map(Floats::of).transpose()?;
    let (bias, tiles) = (bias.as_deref(), &Tiles::new(cpu, &Floats::of(x)?, inputs));
    let out = Output::new(rows * weight.outputs);

    let (panels, bands) = (weight.outputs.div_ceil(GROUP), rows.div_ceil(ROWS_PER_BAND));
    let strips = (cpu.team.threads() * TASKS_PER_THREAD).min(panels);
    cpu.team.run(bands * strips, &|task| {
        let (band, strip) = (share(tiles.count, bands, task / strips), share(panels, strips, task % strips));
        cpu.isa.run(Product { weight, tiles, bias, out: &out, band, strip });
    });
    // SAFETY: the bands and strips cover every row and channel.
    Tensor::from_vec(unsafe { out.finish() }, (rows, weight.outputs), &Device::Cpu)
}

/// One task: a band of tiles times a strip of panels.
struct Product<'a, E> {
    weight: &'a Packed<E>,
    tiles: &'a Tiles,
    bias: Option<&'a [f32]>,
    out: &'a Output,
    band: Range<usize>,
    strip: Range<usize>,
}

/// Addresses to ask memory for, one per input, while a tile is computed.
#[derive(Clone, Copy)]
struct Prefetch {
    from: *const u8,
    step: usize,
}

impl<E: Element> Kernel for Product<'_, E> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let step = GROUP * size_of::<E>() / self.band.len();
        for index in self.strip.clone() {
            let panel = self.weight.panel(index);
            // Several tiles share the fetching of the next panel, so that memory is busy while they compute.
            let ahead = if self.band.len() == 1 { STREAM_AHEAD } else { size_of_val(panel) };
            let mut prefetch = Prefetch { from: panel.as_ptr().cast::<u8>().wrapping_add(ahead), step };
            for tile in self.band.clone() {
                let rows = share(self.tiles.rows, self.tiles.count, tile);
                let x = &self.tiles.numbers
                    [rows.start * self.tiles.padded_inputs..rows.end * self.tiles.padded_inputs];
                with_rows!(S, rows.len(), ROWS => {
                    // SAFETY: the caller vouches for `S`, and `x` is a tile of `ROWS` rows as long as the panel.
                    let sums = unsafe { multiply::<S, E, ROWS>(x, panel, prefetch) };
                    self.store(&sums, rows.start, index * GROUP)
                });
                prefetch.from = prefetch.from.wrapping_add(step * self.weight.inputs);
            }
        }
    }
}

impl<E> Product<'_, E> {
    #[inline(always)]
    fn store(&self, sums: &[[f32; GROUP]], first_row: usize, channel: usize) {
        let outputs = self.weight.outputs;
        for (row, sums) in (first_row..).zip(sums) {
            let at = row * outputs + channel;
            // SAFETY: this row and panel belong to this task alone.
            let part = |len: usize| unsafe { self.out.part(at, len) };
            match self.bias {
                None if channel + GROUP <= outputs => part(GROUP).copy_from_slice(sums),
                bias => {
                    for (index, out) in part(GROUP.min(outputs - channel)).iter_mut().enumerate() {
                        *out = bias.map_or(sums[index], |bias| sums[index] + bias[channel + index]);
                    }
                }
            }
        }
    }
}

/// # Safety
/// The processor has `S`, and `x` holds `ROWS` interleaved rows with an input for each group of the panel.
#[inline(always)]
unsafe fn multiply<S: Simd, E: Element, const ROWS: usize>(
    x: &[f32],
    panel: &[E],
    mut prefetch: Prefetch,
) -> [[f32; GROUP]; ROWS] {
    const NARROWEST: usize = 4;
    // Narrow vectors take a panel in several passes, unless there are so few rows that all its sums fit at once.
    let passes = if ROWS * HALF <= S::ROWS * S::LANES { 1 } else { HALF / S::LANES };
    let vectors = HALF / S::LANES / passes;
    let mut out = [[0.0; GROUP]; ROWS];
    for pass in 0..passes {
        // SAFETY: loads stay within `x` and whole groups of `panel`, and stores within a row of `out`.
        unsafe {
            let mut sums = [[[S::splat(0.0); 2]; ROWS]; HALF / NARROWEST];
            let mut run = x.as_ptr();
            for groups in panel.as_chunks::<GROUP>().0.chunks(RUN) {
                for (input, group) in groups.iter().enumerate() {
                    S::prefetch(prefetch.from);
                    prefetch.from = prefetch.from.wrapping_add(prefetch.step / passes);
                    for (vector, sums) in sums[..vectors].iter_mut().enumerate() {
                        let columns = E::load::<S>(group.as_ptr(), (pass + vector) * S::LANES);
                        accumulate::<S, ROWS>(sums, run.add(input), RUN, columns);
                    }
                }
                run = run.add(ROWS * RUN);
            }
            for (vector, sums) in sums[..vectors].iter().enumerate() {
                for row in 0..ROWS {
                    let lanes = out[row].as_mut_ptr().add((pass + vector) * S::LANES);
                    S::store(lanes, sums[row][0]);
                    S::store(lanes.add(HALF), sums[row][1]);
                }
            }
        }
    }
    out
}
