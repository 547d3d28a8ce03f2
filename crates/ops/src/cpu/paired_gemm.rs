//! A band of rows times one panel of a quantized weight, with dot products of BF16 pairs.
//!
//! The codes are multiplied as they are. After each block of a few runs, its sums are scaled and added to the totals. One
//! row and many have the same blocks, and so the same bits.

use super::gemm::{MAX_VECTORS, PanelTask, Scratch, store};
use super::pack::{PLANES, Packed, Runs};
use super::prefetch::Prefetch;
use super::qweight::{PairedCode, RUN, affine};
use super::simd::{Element, GROUP, HALF, Kernel, Simd, accumulate, store_halves, with_rows};

/// The pairs of inputs in a run.
pub const STEPS: usize = RUN / 2;
/// They are widened once for all tiles, and stay in the first-level cache.
const RUNS_PER_PIECE: usize = 16;
/// Even where the scales change less often. Each block is a chain of its own, which a processor overlaps with the next.
const MOST_RUNS_PER_BLOCK: usize = 4;

pub struct PairedProduct<'a, C>(pub &'a Packed<C>, pub PanelTask<'a>);

impl<C: PairedCode> Kernel for PairedProduct<'_, C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self(weight, PanelTask { panel, tiles, band, target, scratch: Scratch { sums, wide }, .. }) =
            self;
        let runs_per_block =
            if C::HAS_RUN_SCALES { 1 } else { weight.scales.runs_per_stretch().min(MOST_RUNS_PER_BLOCK) };
        let panel = Panel { weight, index: panel, runs: weight.piece(panel, 0..weight.runs), runs_per_block };
        let (rows, band) = (tiles[0].start..tiles[tiles.len() - 1].end, band.as_chunks::<STEPS>().0);
        let totals = &mut sums[..rows.len()];
        // SAFETY: the caller vouches for `S`, and these rows of this panel belong to this task alone.
        unsafe {
            if let [totals] = totals {
                panel.multiply_row::<S>(&band[..weight.runs], totals);
            } else {
                totals.fill([0.0; GROUP]);
                let (wide, mut scales) =
                    (wide.as_flattened_mut().as_chunks_mut().0, [[0.0; GROUP]; RUNS_PER_PIECE]);
                for first in (0..weight.runs).step_by(RUNS_PER_PIECE) {
                    let wide = &mut wide[..RUNS_PER_PIECE.min(weight.runs - first)];
                    panel.widen::<S>(first, wide, &mut scales);
                    let mut prefetch =
                        panel.runs.prefetch(first + RUNS_PER_PIECE).shared(tiles.len() * HALF / S::LANES);
                    for tile in tiles {
                        let row = tile.start - rows.start;
                        let work = Tile {
                            x: &band[row * weight.runs + first * tile.len()..][..wide.len() * tile.len()],
                            wide,
                            scales: &scales,
                            runs_per_block,
                            prefetch: &mut prefetch,
                            totals: &mut totals[row..][..tile.len()],
                        };
                        with_rows!(S, tile.len(), ROWS => S::apart(Blocks::<ROWS>(work)));
                    }
                }
            }
            store(totals, target, weight.outputs, (rows.start, panel.index * GROUP));
        }
    }
}

struct Panel<'a, C: PairedCode> {
    weight: &'a Packed<C>,
    index: usize,
    runs: Runs<'a, C>,
    runs_per_block: usize,
}

impl<C: PairedCode> Panel<'_, C> {
    /// The scales and the zero points of the block that begins with this run.
    ///
    /// # Safety
    /// The processor has `S`, `run` is the panel's, and `lane + S::LANES <= HALF`.
    #[inline(always)]
    unsafe fn block<S: Simd>(&self, run: usize, lane: usize) -> [[S::Vector; 2]; 2] {
        let zero_points = self.weight.scales.zero_points::<C>(self.index, run);
        // SAFETY: by the caller's promise.
        unsafe { [self.runs.factors::<S::Base>(run, lane)[0], C::zero_points::<S::Base>(zero_points, lane)] }
    }

    /// # Safety
    /// The processor has `S`, and `x` has the panel's runs.
    #[inline(always)]
    unsafe fn multiply_row<S: Simd>(&self, x: &[[f32; STEPS]], out: &mut [f32; GROUP]) {
        // SAFETY: by the caller's promise, and the stores stay within a group.
        unsafe {
            let (mut totals, coming) =
                ([[S::splat(0.0); 2]; MAX_VECTORS], self.runs.prefetch(RUNS_PER_PIECE));
            for (block, x) in x.chunks(self.runs_per_block).enumerate() {
                let first = block * self.runs_per_block;
                for (totals, lane) in totals.iter_mut().zip((0..HALF).step_by(S::LANES)) {
                    let ([scales, zero_points], mut sums) =
                        (self.block::<S>(first, lane), [[S::splat(0.0); 2]]);
                    for (run, x) in (first..).zip(x) {
                        let codes = self.runs.at(run);
                        for step in 0..STEPS {
                            if lane == 0 && step.is_multiple_of(STEPS / PLANES) {
                                coming.ask_ends::<S>(run, step / (STEPS / PLANES));
                            }
                            accumulate::<S, 1>(
                                &mut sums,
                                x.as_ptr().add(step),
                                0,
                                C::pairs::<S::Base>(codes, step, lane, zero_points),
                            );
                        }
                    }
                    *totals = affine::<S::Base>(sums[0], [scales, *totals]);
                }
            }
            for (totals, lane) in totals.into_iter().zip((0..HALF).step_by(S::LANES)) {
                store_halves::<S>(out.as_mut_ptr().add(lane), totals);
            }
        }
    }

    /// Makes pairs of the runs from `first` on, and notes the scales of their blocks.
    ///
    /// # Safety
    /// The processor has `S`, and the panel has those runs.
    #[inline(always)]
    unsafe fn widen<S: Simd>(
        &self,
        first: usize,
        wide: &mut [[f32; STEPS * GROUP]],
        scales: &mut [[f32; GROUP]],
    ) {
        for (block, wide) in wide.chunks_mut(self.runs_per_block).enumerate() {
            let first = first + block * self.runs_per_block;
            for lane in (0..HALF).step_by(S::LANES) {
                // SAFETY: by the caller's promise, and the stores stay within a group.
                unsafe {
                    let [own, zero_points] = self.block::<S>(first, lane);
                    store_halves::<S>(scales[block].as_mut_ptr().add(lane), own);
                    for (run, wide) in (first..).zip(&mut *wide) {
                        let codes = self.runs.at(run);
                        for step in 0..STEPS {
                            store_halves::<S>(
                                wide.as_mut_ptr().add(step * GROUP + lane),
                                C::pairs::<S::Base>(codes, step, lane, zero_points),
                            );
                        }
                    }
                }
            }
        }
    }
}

struct Tile<'a> {
    /// Interleaved rows, as long as the piece.
    x: &'a [[f32; STEPS]],
    wide: &'a [[f32; STEPS * GROUP]],
    /// For each block.
    scales: &'a [[f32; GROUP]],
    runs_per_block: usize,
    prefetch: &'a mut Prefetch,
    totals: &'a mut [[f32; GROUP]],
}

/// A tile of `ROWS` rows times a piece.
struct Blocks<'a, const ROWS: usize>(Tile<'a>);

impl<const ROWS: usize> Kernel for Blocks<'_, ROWS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Tile { x, wide, scales, runs_per_block, prefetch, totals } = self.0;
        assert!(totals.len() == ROWS && x.len() == ROWS * wide.len());
        let (x, totals) = (x.as_flattened().as_ptr(), totals.as_flattened_mut().as_mut_ptr());
        for lane in (0..HALF).step_by(S::LANES) {
            let coming = prefetch.take(wide.len());
            for (block, (runs, scales)) in wide.chunks(runs_per_block).zip(scales).enumerate() {
                // SAFETY: loads stay within `x` and whole groups, and stores within a row of `totals`.
                unsafe {
                    let mut sums = [[S::splat(0.0); 2]; ROWS];
                    for (run, pairs) in (block * runs_per_block..).zip(runs) {
                        for step in 0..STEPS {
                            if step.is_multiple_of(STEPS / PLANES) {
                                coming.ask_ends::<S>(run, step / (STEPS / PLANES));
                            }
                            let columns = f32::load::<S>(pairs.as_ptr().add(step * GROUP), lane);
                            accumulate::<S, ROWS>(
                                &mut sums,
                                x.add(run * ROWS * STEPS + step),
                                STEPS,
                                columns,
                            );
                        }
                    }
                    let scales = f32::load::<S>(scales.as_ptr(), lane);
                    for (row, sums) in sums.into_iter().enumerate() {
                        let total = totals.add(row * GROUP);
                        store_halves::<S>(
                            total.add(lane),
                            affine::<S::Base>(sums, [scales, f32::load::<S>(total, lane)]),
                        );
                    }
                }
            }
        }
    }
}
