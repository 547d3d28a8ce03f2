//! Attention's two GEMMs in vector registers, with multiply-adds or with dot products of BF16 pairs.

use super::{Products, QUERY_STRIDE, SCORES_STRIDE, Segment, Segments};
use crate::PAGE_TOKENS;
use crate::cpu::simd::{Element, GROUP, HALF, PairOps, Simd, accumulate};

pub struct Vectors;

impl Products for Vectors {
    #[inline(always)]
    unsafe fn score<E: Element, S: Simd, const ROWS: usize>(
        &mut self,
        task: &Segments<E>,
        queries: &[[f32; QUERY_STRIDE]; ROWS],
        &Segment { table, ref keys, .. }: &Segment,
        scores: &mut [[f32; SCORES_STRIDE]; ROWS],
    ) {
        let last = (keys.end - 1) / S::LANES * S::LANES;
        for at in (keys.start / S::LANES * S::LANES..keys.end).step_by(2 * S::LANES) {
            let next = last.min(at + S::LANES);
            let [(first, first_values), (second, second_values)] =
                [task.page(table, at), task.page(table, next)];
            let coming = [2, 3].map(|ahead| task.page(table, last.min(at + ahead * S::LANES)).0);
            let coming = [coming[0], first_values, coming[1], second_values];
            // SAFETY: a page of keys has a group for each pair of dimensions, and a row of scores has room for
            // two vectors from any position in the segment.
            unsafe {
                let mut sums = [[S::splat(0.0); 2]; ROWS];
                for pair in 0..task.call.shape.head_dim / 2 {
                    // These are wanted next, and the hardware cannot guess where pages lie.
                    for page in &coming[..if S::LANES < PAGE_TOKENS { 2 } else { 4 }] {
                        S::prefetch(page.as_ptr().add(pair * GROUP).cast());
                    }
                    if S::PAIRS {
                        let a =
                            S::load_f32(first.as_ptr().add(pair * GROUP).cast::<f32>().add(at % PAGE_TOKENS));
                        let b = S::load_f32(
                            second.as_ptr().add(pair * GROUP).cast::<f32>().add(next % PAGE_TOKENS),
                        );
                        accumulate::<S, ROWS>(
                            &mut sums,
                            queries.as_flattened().as_ptr().add(pair),
                            QUERY_STRIDE,
                            [a, b],
                        );
                        continue;
                    }
                    let query = queries.as_flattened().as_ptr().add(2 * pair);
                    let a = E::load::<S>(first.as_ptr().add(pair * GROUP), at % PAGE_TOKENS);
                    let b = E::load::<S>(second.as_ptr().add(pair * GROUP), next % PAGE_TOKENS);
                    accumulate::<S, ROWS>(&mut sums, query, QUERY_STRIDE, [a[0], b[0]]);
                    accumulate::<S, ROWS>(&mut sums, query.add(1), QUERY_STRIDE, [a[1], b[1]]);
                }
                for row in 0..ROWS {
                    S::store(scores[row].as_mut_ptr().add(at), sums[row][0]);
                    S::store(scores[row].as_mut_ptr().add(at + S::LANES), sums[row][1]);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn weigh<E: Element, S: Simd, const ROWS: usize>(
        &mut self,
        task: &Segments<E>,
        weights: &[[f32; SCORES_STRIDE]; ROWS],
        &Segment { table, ref keys, next: (next_head, next_blocks) }: &Segment,
        out: &mut [f32],
    ) {
        let (dim, weights) = (task.call.padded_dim(), weights.as_flattened().as_ptr());
        for pass in 0..dim / (2 * S::LANES) {
            let (group, lane) = (pass * S::LANES / HALF, pass * S::LANES % HALF);
            // SAFETY: a page of values has `dim / GROUP` groups for each token, and `keys` lie in the segment.
            unsafe {
                let mut sums = [[S::splat(0.0); 2]; ROWS];
                let starts = (keys.start / PAGE_TOKENS * PAGE_TOKENS..keys.end).step_by(PAGE_TOKENS);
                for (index, start) in starts.enumerate() {
                    let values = task.page(table, start).1.as_ptr().add(group * PAGE_TOKENS * GROUP);
                    // A full tile mostly has neighbours, which have read those keys already.
                    let coming = match next_blocks.get(index) {
                        Some(&block) if ROWS < S::ROWS => task.call.page(block, next_head).0.as_ptr(),
                        _ => values,
                    };
                    let (each, end) = (1 + usize::from(S::PAIRS), keys.end.min(start + PAGE_TOKENS));
                    for step in keys.start.max(start) / each..end.div_ceil(each) {
                        let slot = step * each - start;
                        for slot in (slot..slot + each).filter(|_| ROWS < S::ROWS) {
                            S::prefetch(coming.add((pass * PAGE_TOKENS + slot) * 2 * S::LANES).cast());
                        }
                        let token = values.add(slot * GROUP);
                        let columns = if S::PAIRS {
                            // A slot that has not been written may hold anything, which no weight of 0 would undo.
                            let second = if start + slot + 1 < end { token.add(GROUP) } else { token };
                            S::Base::transpose(
                                S::load_f32(token.cast::<f32>().add(lane)),
                                S::load_f32(second.cast::<f32>().add(lane)),
                            )
                        } else {
                            E::load::<S>(token, lane)
                        };
                        accumulate::<S, ROWS>(&mut sums, weights.add(step), SCORES_STRIDE, columns);
                    }
                }
                for row in 0..ROWS {
                    let lanes = out[row * dim + group * GROUP..][..GROUP].as_mut_ptr().add(lane);
                    S::store(lanes, sums[row][0]);
                    S::store(lanes.add(HALF), sums[row][1]);
                }
            }
        }
    }
}
