//! The softmax over one segment of the keys, and the merging of segments.

use std::ops::Range;

use crate::cpu::math;
use crate::cpu::simd::{GROUP, HALF, MAX_ROWS, Simd};

const _: () = assert!(MAX_ROWS <= HALF, "a tile's queries fit the lanes of a vector");

/// A tile's attention over some of the keys, not yet divided by the sum of its weights.
#[derive(Clone, Default)]
pub struct Partial {
    /// Each query's largest score, and the sum of its weights relative to that.
    pub maxes: [f32; HALF],
    pub sums: [f32; HALF],
    pub values: Vec<f32>,
}

impl Partial {
    /// Makes it one over no keys.
    #[inline(always)]
    pub fn reset(&mut self, queries: usize, dim: usize) {
        (self.maxes, self.sums) = ([f32::NEG_INFINITY; _], [0.0; _]);
        self.values.clear();
        self.values.resize(queries * dim, 0.0);
    }

    /// Turns each query's scores into weights, which are exactly 0 outside its `visible` keys. `end` is a whole number of groups.
    #[inline(always)]
    pub fn softmax<S: Simd, const ROWS: usize, const STRIDE: usize>(
        &mut self,
        scores: &mut [[f32; STRIDE]; ROWS],
        visible: &[Range<usize>; ROWS],
        end: usize,
    ) {
        // A pass over all queries for each stage, so that their reductions overlap.
        for ((scores, visible), max) in scores.iter_mut().zip(visible).zip(&mut self.maxes) {
            scores[..visible.start.min(end)].fill(f32::NEG_INFINITY);
            scores[visible.end.min(end)..end].fill(f32::NEG_INFINITY);
            *max = math::max(&scores[..end]);
        }
        for ((scores, visible), max) in scores.iter_mut().zip(visible).zip(self.maxes) {
            let max = if visible.is_empty() { 0.0 } else { max };
            for group in scores[..end].as_chunks_mut::<GROUP>().0 {
                for score in group {
                    let x = *score - max;
                    *score =
                        if S::PAIRS { math::exp_for_bf16(x, S::FUSES) } else { math::exp_by(x, S::FUSES) };
                }
            }
        }
        for (weights, sum) in scores.iter().zip(&mut self.sums) {
            *sum = math::sum(&weights[..end]);
        }
    }

    /// `dim` is a whole number of groups.
    #[inline(always)]
    pub fn merge(&mut self, later: &Self, dim: usize) {
        let (mut tops, mut keeps, mut adds) = ([0.0; HALF], [0.0; HALF], [0.0; HALF]);
        for row in 0..HALF {
            tops[row] = self.maxes[row].max(later.maxes[row]);
            keeps[row] = math::exp(self.maxes[row] - tops[row]);
            adds[row] = math::exp(later.maxes[row] - tops[row]);
        }
        let rows = self.values.chunks_exact_mut(dim).zip(later.values.chunks_exact(dim));
        for (row, (values, more)) in rows.enumerate().filter(|&(row, _)| later.sums[row] != 0.0) {
            let (keep, add) = (keeps[row], adds[row]);
            (self.maxes[row], self.sums[row]) = (tops[row], self.sums[row] * keep + later.sums[row] * add);
            for (values, &more) in
                values.as_chunks_mut::<GROUP>().0.iter_mut().zip(more.as_chunks::<GROUP>().0)
            {
                for lane in 0..GROUP {
                    values[lane] = values[lane] * keep + more[lane] * add;
                }
            }
        }
    }
}
