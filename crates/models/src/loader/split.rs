//! How the ranks of tensor parallelism share a weight.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

/// A rank's part of the vocabulary is a multiple of this, which keeps rows of logits aligned and blocks of scales
/// whole.
const VOCABULARY_PADDING: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Parallelism {
    pub ranks: usize,
    /// Whether each expert is whole on one rank, and not cut like an MLP.
    pub expert_parallel: bool,
    /// Whether whole experts are dealt out to the ranks in turn, and not in runs.
    pub round_robin: bool,
}

impl Default for Parallelism {
    fn default() -> Self {
        Self { ranks: 1, expert_parallel: false, round_robin: false }
    }
}

/// Why a model cannot have so many ranks.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Indivisible(pub String);

impl Parallelism {
    /// Shares out `count` of `what`.
    pub fn divide(self, count: usize, what: &str) -> Result<Part> {
        match count.is_multiple_of(self.ranks) {
            true => Ok(Part { len: count, each: count / self.ranks, copies: 1 }),
            false => Err(Indivisible(format!("cannot divide {count} {what}")).into()),
        }
    }

    /// Like [`Self::divide`], but if there are fewer than ranks, neighbouring ranks have copies of one.
    pub fn divide_or_copy(self, count: usize, what: &str) -> Result<Part> {
        match self.ranks.is_multiple_of(count) {
            true => Ok(Part { len: count, each: 1, copies: self.ranks / count }),
            false => self.divide(count, what),
        }
    }

    /// The last rank's part is padded. A vocabulary that would leave a rank nothing stays whole.
    pub fn divide_vocabulary(self, len: usize) -> Part {
        let each = len.div_ceil(self.ranks).next_multiple_of(VOCABULARY_PADDING);
        match self.ranks > 1 && (self.ranks - 1) * each < len {
            true => Part { len, each, copies: 1 },
            false => Part { len, each: len, copies: self.ranks },
        }
    }

    /// The rank that has `expert`, out of `experts` whole ones. The first ranks take the remainder.
    pub fn owner(self, expert: usize, experts: usize) -> usize {
        let (fewer, longer_runs) = (experts / self.ranks, experts % self.ranks);
        match expert.checked_sub(longer_runs * (fewer + 1)) {
            _ if self.round_robin => expert % self.ranks,
            None => expert / (fewer + 1),
            Some(beyond) => longer_runs + beyond / fewer,
        }
    }
}

/// A run of rows or of columns, of which each rank has a piece.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub len: usize,
    /// The length of a piece, with any padding.
    pub each: usize,
    /// How many ranks have the same piece.
    copies: usize,
}

impl Part {
    /// Scales the lengths, such as from heads to the rows that they have.
    pub fn times(self, size: usize) -> Self {
        Self { len: self.len * size, each: self.each * size, ..self }
    }

    pub fn is_whole(self) -> bool {
        self.each == self.len
    }

    pub fn of(self, rank: usize) -> Range<usize> {
        let first = rank / self.copies * self.each;
        first..self.len.min(first + self.each)
    }

    /// A rank's pieces of parts that follow each other.
    pub fn pieces(parts: &[Self], rank: usize) -> Vec<Range<usize>> {
        let firsts = parts.iter().scan(0, |next, part| Some(std::mem::replace(next, *next + part.len)));
        parts
            .iter()
            .zip(firsts)
            .map(|(part, first)| first + part.of(rank).start..first + part.of(rank).end)
            .collect()
    }

    /// Takes a rank's [`Self::pieces`] from dimension `dim` of a tensor on the host.
    pub fn take(parts: &[Self], rank: usize, whole: &Tensor, dim: usize) -> candle_core::Result<Tensor> {
        if parts.iter().all(|part| part.is_whole()) {
            return Ok(whole.clone());
        }
        let pieces =
            Self::pieces(parts, rank).into_iter().map(|piece| whole.narrow(dim, piece.start, piece.len()));
        // One piece would stay a view, whose start no kernel could count on being aligned.
        Tensor::cat(&pieces.collect::<candle_core::Result<Vec<_>>>()?, dim)?.force_contiguous()
    }
}

#[derive(Clone, Debug, Default)]
pub enum Split {
    /// Every rank has all of it.
    #[default]
    Whole,
    /// Each module's rows, by their parts.
    Rows(Vec<Vec<Part>>),
    Columns(Part),
    /// This rank has all of it, and the others nothing.
    Owned(usize),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_the_vocabulary_and_experts_go_where_vllm_puts_them() {
        let four = Parallelism { ranks: 4, ..Parallelism::default() };
        let of_all = |part: Part| [0, 1, 2, 3].map(|rank| part.of(rank));
        assert_eq!(of_all(four.divide_or_copy(2, "").unwrap().times(8)), [0..8, 0..8, 8..16, 8..16]);
        assert_eq!(of_all(four.divide_or_copy(8, "").unwrap()), [0..2, 2..4, 4..6, 6..8]);
        assert!(four.divide_or_copy(3, "").is_err() && four.divide_or_copy(6, "").is_err());
        assert_eq!(of_all(four.divide_vocabulary(1000)), [0..256, 256..512, 512..768, 768..1000]);
        assert!(four.divide_vocabulary(300).is_whole());
        assert_eq!([0, 1, 2, 3, 4, 5].map(|expert| four.owner(expert, 6)), [0, 0, 1, 1, 2, 3]);
        let in_turn = Parallelism { round_robin: true, ..four };
        assert_eq!([0, 1, 2, 3, 4, 5].map(|expert| in_turn.owner(expert, 6)), [0, 1, 2, 3, 0, 1]);
    }
}
