//! A band of rows times one panel of a weight. Each output is summed input by input, however the work is cut.

use std::ops::Range;

use super::memory::Output;
use super::pack::{PLANES, Packed, Runs, place};
use super::prefetch::Prefetch;
use super::qweight::{Code, Plain, RUN, Staging, affine};
use super::simd::{Element, GROUP, HALF, Kernel, Simd, accumulate, with_rows};

/// Rows that pass over a panel while it is in cache. They should fit in the second-level cache themselves.
pub const ROWS_PER_BAND: usize = 96;
/// Tiles take turns over a piece of a panel, which stays in the second-level cache beside the piece after it.
const RUNS_PER_PIECE: usize = 64;
/// The same for a piece that stays in the first-level cache: one that is dequantized first, or that dot products take.
pub const RUNS_PER_WIDE_PIECE: usize = 8;
/// The most in such a piece of a compressed weight, whose runs are smaller.
const RUNS_PER_COMPRESSED_PIECE: usize = 12;
/// How far ahead a lone pass prefetches.
pub const RUNS_AHEAD: usize = 8;
/// The same for a compressed weight, which is 4% faster than with twice as many.
const COMPRESSED_RUNS_AHEAD: usize = 4;
/// Of the inner loop, which the compiler would not unroll. Each turn prefetches from one plane.
const INPUTS_PER_TURN: usize = RUN / PLANES;
/// Vectors in half a group, at most.
pub const MAX_VECTORS: usize = 4;

#[repr(C, align(64))]
#[derive(Clone, Copy, bytemuck::Zeroable)]
pub struct Scratch {
    pub sums: [[f32; GROUP]; ROWS_PER_BAND],
    pub wide: [[f32; RUN * GROUP]; RUNS_PER_WIDE_PIECE],
}

/// Where the results of a GEMM go.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub out: &'a Output,
    /// The place of its first row's first result, and the distance from one row to the next. The place may wrap around, for
    /// an output that has only one task's results.
    pub first: usize,
    pub stride: usize,
    pub bias: Option<&'a [f32]>,
}

impl Target<'_> {
    #[inline(always)]
    fn place(&self, row: usize, channel: usize) -> usize {
        self.first.wrapping_add(row * self.stride + channel)
    }

    /// Asks to own the results of these rows in a panel, which another core may have read last.
    #[inline(always)]
    pub fn prefetch(&self, rows: Range<usize>, panel: usize) {
        for row in rows {
            self.out.prefetch(self.place(row, panel * GROUP), GROUP);
        }
    }
}

pub struct PanelTask<'a> {
    pub panel: usize,
    /// From that one on. Only [`TwoPanelProduct`] takes two.
    pub panels: usize,
    pub tiles: &'a [Range<usize>],
    /// The tiles' rows, interleaved run by run.
    pub band: &'a [f32],
    pub target: Target<'a>,
    pub scratch: &'a mut Scratch,
}

pub struct Product<'a, C>(pub &'a Packed<C>, pub PanelTask<'a>);

impl<C: Code> Kernel for Product<'_, C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self(weight, PanelTask { panel, tiles, band, target, scratch: Scratch { sums, wide }, .. }) =
            self;
        let passes: usize = tiles.iter().map(|tile| passes::<S>(tile.len())).sum();
        // Scaling a weight anew for each tile would take half as long as the tile's GEMMs.
        let upcasts = C::SHORTFALL.is_some() && tiles.len() > 1;
        let evenly = |most: usize| weight.runs.div_ceil(weight.runs.div_ceil(most));
        let piece_len = match passes {
            1 => weight.runs,
            _ if C::HAS_CODEBOOKS => evenly(RUNS_PER_COMPRESSED_PIECE),
            _ if upcasts || S::PAIRS => RUNS_PER_WIDE_PIECE,
            _ => evenly(RUNS_PER_PIECE),
        };
        let ahead = match passes {
            1 if C::HAS_CODEBOOKS => COMPRESSED_RUNS_AHEAD,
            1 => RUNS_AHEAD,
            _ => piece_len,
        };
        for first in (0..weight.runs).step_by(piece_len) {
            let piece = weight.piece(panel, first..weight.runs.min(first + piece_len));
            let is_last = first + piece_len >= weight.runs;
            let mut prefetch = piece.prefetch(ahead).shared(passes);
            // SAFETY: the caller vouches for `S`, and a piece that is dequantized is no longer than its room.
            let upcast = if upcasts { Some(unsafe { upcast::<S, C>(&piece, wide) }) } else { None };
            for tile in tiles {
                let row = tile.start - tiles[0].start;
                let x =
                    &band.as_chunks().0[row * weight.runs + first * tile.len()..][..piece.len() * tile.len()];
                let sums = &mut sums[row..][..tile.len()];
                // SAFETY: the caller vouches for `S`, and these rows of this panel belong to this task alone.
                unsafe {
                    if is_last {
                        target.prefetch(tile.clone(), panel);
                    }
                    let work = Tile { x, prefetch: &mut prefetch, totals: sums, resumes: first > 0 };
                    with_rows!(S, tile.len(), ROWS => match &upcast {
                        Some(wide) => S::apart(Passes::<_, ROWS>(work, wide)),
                        None => S::apart(Passes::<C, ROWS>(work, &piece)),
                    });
                    if is_last {
                        store(sums, target, weight.outputs, (tile.start, panel * GROUP));
                    }
                }
            }
        }
    }
}

/// One row times this panel and the next, for scaled weights and vectors of half a group. In a single panel, each
/// multiply-add would wait for the one before.
pub struct TwoPanelProduct<'a, C>(pub &'a Packed<C>, pub PanelTask<'a>);

impl<C: Code> Kernel for TwoPanelProduct<'_, C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self(weight, PanelTask { panel, band, target, scratch, .. }) = self;
        assert!(S::LANES == HALF && C::SHORTFALL.is_some());
        let pieces = [0, 1].map(|side| weight.piece(panel + side, 0..weight.runs));
        let (coming, mut staged) =
            ([pieces[0].prefetch(RUNS_AHEAD), pieces[1].prefetch(RUNS_AHEAD)], [Staging::EMPTY; 2]);
        // SAFETY: the caller vouches for `S`, loads stay within whole runs, and both panels belong to this task alone.
        unsafe {
            let (mut sums, mut scales) = ([[[S::splat(0.0); 2]; 1]; 2], [[[S::splat(1.0); 2]; 2]; 2]);
            for (run, x) in band.as_chunks::<RUN>().0[..weight.runs].iter().enumerate() {
                let qweights = [pieces[0].at(run), pieces[1].at(run)];
                for side in 0..2 {
                    C::stage::<S>(qweights[side], &mut staged[side]);
                    scales[side] = pieces[side].factors::<S>(run, 0);
                }
                for turn in 0..RUN / INPUTS_PER_TURN {
                    coming[0].ask::<S>(run, turn);
                    coming[1].ask::<S>(run, turn);
                    for input in (0..INPUTS_PER_TURN).map(|at| turn * INPUTS_PER_TURN + at) {
                        for side in 0..2 {
                            let columns = affine::<S>(
                                C::load::<S>(qweights[side], &staged[side], input, 0),
                                scales[side],
                            );
                            accumulate::<S, 1>(&mut sums[side], x.as_ptr().add(input), RUN, columns);
                        }
                    }
                }
            }
            for (side, [[low, high]]) in sums.into_iter().enumerate() {
                S::store(scratch.sums[0].as_mut_ptr(), low);
                S::store(scratch.sums[0].as_mut_ptr().add(HALF), high);
                store(&mut scratch.sums[..1], target, weight.outputs, (0, (panel + side) * GROUP));
            }
        }
    }
}

/// Adds the bias to a tile's sums, which begin at this row and channel of the result, and writes them there.
///
/// # Safety
/// Nothing else writes these rows of these channels.
#[inline(always)]
pub unsafe fn store(
    sums: &mut [[f32; GROUP]],
    target @ Target { out, bias, .. }: Target,
    outputs: usize,
    (first_row, channel): (usize, usize),
) {
    for (row, sums) in (first_row..).zip(sums) {
        if let Some(bias) = bias {
            sums.iter_mut().zip(&bias[channel..]).for_each(|(sum, bias)| *sum += bias);
        }
        // SAFETY: by the caller's promise.
        let write = |sums: &[f32]| unsafe { out.write(target.place(row, channel), sums) };
        // Two calls, so that the usual one has a constant length.
        if channel + GROUP <= outputs { write(sums) } else { write(&sums[..outputs - channel]) }
    }
}

/// Narrow vectors take a panel in several passes, unless there are so few rows that all its sums fit at once.
#[inline(always)]
fn passes<S: Simd>(rows: usize) -> usize {
    if rows * HALF <= S::ROWS * S::LANES { 1 } else { HALF / S::LANES }
}

/// # Safety
/// The processor has `S`, and the piece has at most as many runs as there is room for.
#[inline(always)]
unsafe fn upcast<'a, S: Simd, C: Code>(
    piece: &Runs<C>,
    room: &'a mut [[f32; RUN * GROUP]; RUNS_PER_WIDE_PIECE],
) -> Runs<'a, Plain<f32>> {
    let (room, mut staged) = (room.as_flattened_mut(), Staging::EMPTY);
    for run in 0..piece.len() {
        // SAFETY: the run is one of the piece's.
        unsafe { C::stage::<S>(piece.at(run), &mut staged) };
        let start = place::<Plain<f32>>(run, room.len() / PLANES);
        let wide = room[start..][..RUN * GROUP].as_mut_ptr();
        for lane in (0..HALF).step_by(S::LANES) {
            // SAFETY: by the caller's promise, and the stores stay within a run.
            unsafe {
                let factors = piece.factors::<S>(run, lane);
                for input in 0..RUN {
                    let [low, high] = affine::<S>(C::load::<S>(piece.at(run), &staged, input, lane), factors);
                    S::store(wide.add(input * GROUP + lane), low);
                    S::store(wide.add(input * GROUP + HALF + lane), high);
                }
            }
        }
    }
    Runs::unscaled(room, piece.len())
}

struct Tile<'a> {
    /// Interleaved rows, as long as the piece.
    x: &'a [[f32; RUN]],
    prefetch: &'a mut Prefetch,
    totals: &'a mut [[f32; GROUP]],
    /// Whether the totals have those of earlier pieces.
    resumes: bool,
}

/// A tile of `ROWS` rows times a piece.
struct Passes<'a, C: Code, const ROWS: usize>(Tile<'a>, &'a Runs<'a, C>);

impl<C: Code, const ROWS: usize> Kernel for Passes<'_, C, ROWS> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self(Tile { x, prefetch, totals, resumes }, piece) = self;
        let (piece, mut staged) = (&piece.clone(), Staging::EMPTY);
        assert!(totals.len() == ROWS && x.len() == ROWS * piece.len());
        let (vectors, x) = (HALF / S::LANES / passes::<S>(ROWS), x.as_flattened().as_ptr());
        let totals = totals.as_flattened_mut().as_mut_ptr();
        for pass in 0..passes::<S>(ROWS) {
            let lane = |vector: usize| (pass + vector) * S::LANES;
            // SAFETY: loads stay within `x` and whole runs of the piece, and stores within a row of `totals`.
            unsafe {
                let mut sums = [[[S::splat(0.0); 2]; ROWS]; MAX_VECTORS];
                if resumes {
                    for (vector, sums) in sums[..vectors].iter_mut().enumerate() {
                        for (row, sum) in sums.iter_mut().enumerate() {
                            *sum = f32::load::<S>(totals.add(row * GROUP), lane(vector));
                        }
                    }
                }
                let coming = prefetch.take(piece.len());
                for run in 0..piece.len() {
                    let (qweight, mut scales) = (piece.at(run), [[[S::splat(1.0); 2]; 2]; MAX_VECTORS]);
                    if let Some(uncompressed) = piece.stage::<S>(run, &mut staged) {
                        coming.ask_all::<S>(run);
                        for input in 0..RUN {
                            for (vector, sums) in sums[..vectors].iter_mut().enumerate() {
                                let columns =
                                    f32::load::<S>(uncompressed.group(input).as_ptr(), lane(vector));
                                accumulate::<S, ROWS>(sums, x.add(run * ROWS * RUN + input), RUN, columns);
                            }
                        }
                        continue;
                    }
                    for (vector, scales) in scales[..vectors].iter_mut().enumerate() {
                        *scales = piece.factors::<S>(run, lane(vector));
                    }
                    for turn in 0..RUN / INPUTS_PER_TURN {
                        // Zen 3 and Zen 5 fetch one row's plain streams faster when they are left alone.
                        if ROWS > 1 || C::SHORTFALL.is_some() || C::HAS_CODEBOOKS {
                            coming.ask::<S>(run, turn);
                        }
                        for input in (0..INPUTS_PER_TURN).map(|at| turn * INPUTS_PER_TURN + at) {
                            for (vector, sums) in sums[..vectors].iter_mut().enumerate() {
                                let mut columns = C::load::<S>(qweight, &staged, input, lane(vector));
                                if C::SHORTFALL.is_some() {
                                    columns = affine::<S>(columns, scales[vector]);
                                }
                                accumulate::<S, ROWS>(sums, x.add(run * ROWS * RUN + input), RUN, columns);
                            }
                        }
                    }
                }
                for (vector, sums) in sums[..vectors].iter().enumerate() {
                    for (row, sum) in sums.iter().enumerate() {
                        S::store(totals.add(row * GROUP + lane(vector)), sum[0]);
                        S::store(totals.add(row * GROUP + HALF + lane(vector)), sum[1]);
                    }
                }
            }
        }
    }
}
