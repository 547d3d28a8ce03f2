//! A band of rows times one panel of a weight, on AMX. One row takes the same tiles as many, and so gets the same bits.
//!
//! A run of a BF16 weight is two tiles as it is stored. A quantized weight is dequantized to such runs, a piece at a time.

use super::gemm::{PanelTask, RUNS_AHEAD, RUNS_PER_WIDE_PIECE, Scratch, store};
use super::pack::{Packed, Runs};
use super::qweight::{Code, Plain, RUN, Staging, affine};
use super::simd::amx::{Accumulator, AmxKernel, Instructions, halves};
use super::simd::{Element, GROUP, HALF, PairOps, Simd, store_halves};

/// Each of the weight's inputs is a pair.
pub struct DenseProduct<'a>(pub &'a Packed<Plain<f32>>, pub PanelTask<'a>);

impl AmxKernel for DenseProduct<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd, I: Instructions>(self) {
        let Self(weight, PanelTask { panel, tiles, band, target, scratch, .. }) = self;
        let (runs, mut accumulator) = (weight.piece(panel, 0..weight.runs), Accumulator::<I>::new());
        // Several tiles share the fetching of the next panel.
        let ahead = if tiles.len() == 1 { RUNS_AHEAD } else { weight.runs };
        let mut prefetch = runs.prefetch(ahead).shared(tiles.len());
        for tile in tiles {
            let x =
                &band[(tile.start - tiles[0].start) * weight.runs * RUN..][..weight.runs * tile.len() * RUN];
            let (sums, coming) = (&mut scratch.sums[..tile.len()], prefetch.take(weight.runs));
            // SAFETY: the caller vouches for `S` and `I`, loads stay within `x` and whole runs, and these rows of this panel
            // belong to this task alone.
            unsafe {
                accumulator.begin(tile.len(), None);
                for (run, x) in x.chunks_exact(tile.len() * RUN).enumerate() {
                    coming.ask_all::<S::Base>(run);
                    accumulator.add((x.as_ptr(), RUN), halves(runs.at(run)));
                }
                accumulator.store(sums.as_flattened_mut().as_mut_ptr(), GROUP);
                store(sums, target, weight.outputs, (tile.start, panel * GROUP));
            }
        }
    }
}

/// The band has a run of pairs for every two runs of the weight.
pub struct QuantizedProduct<'a, C>(pub &'a Packed<C>, pub PanelTask<'a>);

impl<C: Code> AmxKernel for QuantizedProduct<'_, C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd, I: Instructions>(self) {
        let Self(weight, PanelTask { panel, tiles, band, target, scratch: Scratch { sums, wide }, .. }) =
            self;
        let (wide_runs, mut accumulator) = (weight.runs.div_ceil(2), Accumulator::<I>::new());
        // BF16 holds FP8 and FP4 exactly, so a scale for a whole row is better applied to the sums.
        let scales_sums = C::MIDPOINT.is_none() && weight.scales.runs_per_stretch() >= weight.runs;
        for first in (0..wide_runs).step_by(RUNS_PER_WIDE_PIECE) {
            let piece = weight.piece(panel, 2 * first..weight.runs.min(2 * (first + RUNS_PER_WIDE_PIECE)));
            let wide = &mut wide[..piece.len().div_ceil(2)];
            // SAFETY: the caller vouches for `S`.
            unsafe { dequantize::<S, C>(&piece, !scales_sums, wide) };
            for tile in tiles {
                let row = tile.start - tiles[0].start;
                let x =
                    &band[(row * wide_runs + first * tile.len()) * RUN..][..wide.len() * tile.len() * RUN];
                let sums = sums[row..][..tile.len()].as_flattened_mut().as_mut_ptr();
                // SAFETY: the caller vouches for `I`, and loads and stores stay within `x`, `wide` and the tile's sums.
                unsafe {
                    accumulator.begin(tile.len(), (first > 0).then_some((sums.cast_const(), GROUP)));
                    for (x, wide) in x.chunks_exact(tile.len() * RUN).zip(&*wide) {
                        accumulator.add((x.as_ptr(), RUN), halves(wide.as_ptr()));
                    }
                    accumulator.store(sums, GROUP);
                }
            }
        }
        let rows = tiles[0].start..tiles[tiles.len() - 1].end;
        let sums = &mut sums[..rows.len()];
        // SAFETY: the caller vouches for `S`, loads and stores stay within a group, and these rows of this panel belong to
        // this task alone.
        unsafe {
            for lane in (0..HALF).step_by(S::LANES).filter(|_| scales_sums) {
                let factors = weight.scales.load::<S::Base, C>(panel, 0, lane);
                for sums in sums.iter_mut() {
                    let scaled = affine::<S::Base>(f32::load::<S::Base>(sums.as_ptr(), lane), factors);
                    store_halves::<S>(sums.as_mut_ptr().add(lane), scaled);
                }
            }
            store(sums, target, weight.outputs, (rows.start, panel * GROUP));
        }
    }
}

/// Makes a run of pairs from every two runs of the piece, and asks for the piece after it. Unless it `takes_scales`, it
/// applies only those that a run has itself.
///
/// # Safety
/// The processor has `S`.
#[inline(always)]
unsafe fn dequantize<S: Simd, C: Code>(piece: &Runs<C>, takes_scales: bool, wide: &mut [[f32; RUN * GROUP]]) {
    let (coming, mut staged) = (piece.prefetch(2 * RUNS_PER_WIDE_PIECE), Staging::EMPTY);
    let (own, padding) = wide.as_flattened_mut().split_at_mut(piece.len() * RUN / 2 * GROUP);
    padding.fill(0.0);
    for (run, pairs) in own.chunks_exact_mut(RUN / 2 * GROUP).enumerate() {
        // SAFETY: by the caller's promise, the run is one of the piece's, and the stores stay within `pairs`.
        unsafe {
            coming.ask_all::<S::Base>(run);
            let codes = piece.at(run);
            C::stage::<S::Base>(codes, &mut staged);
            for lane in (0..HALF).step_by(S::LANES) {
                let factors = match takes_scales {
                    true => piece.factors::<S::Base>(run, lane),
                    false => [C::refine::<S::Base>(codes, lane, [S::splat(1.0); 2]), [S::splat(0.0); 2]],
                };
                for step in 0..RUN / 2 {
                    let even = affine::<S::Base>(C::load::<S::Base>(codes, &staged, 2 * step, lane), factors);
                    let odd =
                        affine::<S::Base>(C::load::<S::Base>(codes, &staged, 2 * step + 1, lane), factors);
                    let both =
                        [S::Base::round_together(even[0], odd[0]), S::Base::round_together(even[1], odd[1])];
                    store_halves::<S>(pairs.as_mut_ptr().add(step * GROUP + lane), both);
                }
            }
        }
    }
}
