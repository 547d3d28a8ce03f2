//! Attention's two GEMMs on AMX, for a BF16 cache and heads of whole groups.
//!
//! A page of keys is tiles as it is stored. Values are first paired by token. Their sums go by fixed sets of 32 positions,
//! and a key that a query does not see adds exactly 0, so a query's bits do not depend on its neighbours.

use std::mem::MaybeUninit;

use super::{Products, QUERY_STRIDE, SCORES_STRIDE, SEGMENT, Segment, Segments, Task};
use crate::PAGE_TOKENS;
use crate::cpu::simd::amx::{Accumulator, AmxKernel, Instructions, halves};
use crate::cpu::simd::{Element, GROUP, HALF, PairOps, Simd, with_rows};

/// One group of dimensions of a segment's values, for each two tokens.
#[repr(align(64))]
struct PairedValues([MaybeUninit<[f32; GROUP]>; SEGMENT / 2]);

impl<E: Element> AmxKernel for Task<'_, E> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd, I: Instructions>(self) {
        let Self(task, workspace) = self;
        assert!(E::IS_BF16 && task.call.shape.head_dim.is_multiple_of(GROUP));
        // SAFETY: the caller vouches for `S` and `I`.
        with_rows!(S, task.tile.queries.len(), ROWS => unsafe { task.attend::<S, ROWS>(Accumulator::<I>::new(), workspace) })
    }
}

impl<I: Instructions> Products for Accumulator<I> {
    #[inline(always)]
    unsafe fn score<E: Element, S: Simd, const ROWS: usize>(
        &mut self,
        task: &Segments<E>,
        queries: &[[f32; QUERY_STRIDE]; ROWS],
        &Segment { table, ref keys, .. }: &Segment,
        scores: &mut [[f32; SCORES_STRIDE]; ROWS],
    ) {
        let page = |position: usize| task.page(table, position.min(keys.end - 1));
        for at in (keys.start / PAGE_TOKENS * PAGE_TOKENS..keys.end).step_by(2 * PAGE_TOKENS) {
            let [first, second, third, fourth] = [0, 1, 2, 3].map(|index| page(at + index * PAGE_TOKENS));
            // SAFETY: a page of keys has a group for each pair of dimensions, and a row of scores has room for two pages from
            // any page of the segment.
            unsafe {
                self.begin(ROWS, None);
                for pair in (0..task.call.shape.head_dim / 2).step_by(HALF) {
                    // These are wanted next, and the hardware cannot guess where pages lie.
                    for line in pair..pair + HALF {
                        for page in [third.0, fourth.0, first.1, second.1] {
                            S::Base::prefetch(page.as_ptr().add(line * GROUP).cast());
                        }
                    }
                    let columns =
                        [first.0, second.0].map(|keys| (keys.as_ptr().add(pair * GROUP).cast(), HALF));
                    self.add((queries.as_flattened().as_ptr().add(pair), QUERY_STRIDE), columns);
                }
                self.store(scores.as_flattened_mut().as_mut_ptr().add(at), SCORES_STRIDE);
            }
        }
    }

    #[inline(always)]
    unsafe fn weigh<E: Element, S: Simd, const ROWS: usize>(
        &mut self,
        task: &Segments<E>,
        weights: &[[f32; SCORES_STRIDE]; ROWS],
        &Segment { table, ref keys, .. }: &Segment,
        out: &mut [f32],
    ) {
        let (dim, mut paired) = (task.call.shape.head_dim, PairedValues([MaybeUninit::uninit(); _]));
        let (paired, out) = (paired.0.as_mut_ptr().cast::<f32>(), out[..ROWS * dim].as_mut_ptr());
        let pairs = keys.start / GROUP * HALF..keys.end.div_ceil(GROUP) * HALF;
        for group in 0..dim / GROUP {
            // SAFETY: a page of values has `dim / GROUP` groups for each token, the pairs lie in the segment, and all that
            // the tiles read of them has been written.
            unsafe {
                for first in pairs.clone().step_by(PAGE_TOKENS / 2) {
                    let page = task.page(table, (2 * first).clamp(keys.start, keys.end - 1)).1;
                    let values = page.as_ptr().add(group * PAGE_TOKENS * GROUP).cast::<f32>();
                    for slot in (0..PAGE_TOKENS).step_by(2) {
                        for lane in (0..HALF).step_by(S::LANES) {
                            // Any other slot may hold anything, which no weight of 0 would undo.
                            let is_seen = [slot, slot + 1].map(|slot| keys.contains(&(2 * first + slot)));
                            let from = values.add(slot * HALF + lane);
                            let even = if is_seen[0] { S::load_f32(from) } else { S::splat(0.0) };
                            let odd = if is_seen[1] { S::load_f32(from.add(HALF)) } else { S::splat(0.0) };
                            let ([low, high], to) = (
                                S::Base::transpose(even, odd),
                                paired.add((first + slot / 2) * GROUP + lane),
                            );
                            S::store(to, low);
                            S::store(to.add(HALF), high);
                        }
                    }
                }
                self.begin(ROWS, None);
                for pair in pairs.clone().step_by(HALF) {
                    self.add(
                        (weights.as_flattened().as_ptr().add(pair), SCORES_STRIDE),
                        halves(paired.add(pair * GROUP)),
                    );
                }
                self.store(out.add(group * GROUP), dim);
            }
        }
    }
}
