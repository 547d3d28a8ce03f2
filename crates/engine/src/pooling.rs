//! Requests for a prompt's final hidden states, in place of output.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingType {
    Cls,
    Last,
    Mean,
    /// Every token's, one after the other.
    All,
}

impl PoolingType {
    /// The positions that it needs, of a prompt of this length.
    pub(crate) fn positions(self, length: usize) -> Range<usize> {
        match self {
            Self::Cls => 0..1,
            Self::Last => length - 1..length,
            Self::Mean | Self::All => 0..length,
        }
    }

    /// Takes `count` more rows into what it has `pooled` so far. A mean adds them in order, however they are chunked.
    pub(crate) fn add(self, pooled: &mut Vec<f32>, rows: &[f32], count: usize, length: usize) {
        if self != Self::Mean {
            return pooled.extend(rows);
        }
        pooled.resize(rows.len() / count, 0.0);
        for row in rows.chunks(pooled.len()) {
            pooled.iter_mut().zip(row).for_each(|(mean, value)| *mean += value / length as f32);
        }
    }
}

#[derive(Clone, Debug)]
pub struct Pooling {
    pub kind: PoolingType,
    /// For each prompt that is a pair of texts, the index of the first token with the token type 1.
    pub second_segments: Vec<Option<usize>>,
}
