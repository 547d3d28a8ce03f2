//! The paged KV cache, and the two operations that write and read it.

use candle_core::{Result, Tensor};

use crate::{Norm, Precision};

/// Tokens in a page of the cache.
pub const PAGE_TOKENS: usize = 16;

/// What one block of the cache holds: a page of keys and values for each of `layers` layers.
#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub precision: Precision,
}

/// One sequence's consecutive rows in a ragged batch.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    /// The first row's index in its sequence.
    pub start: usize,
    pub rows: usize,
    /// The block of each page of the sequence. Entries that a window has left behind are never read.
    pub table: &'a [u32],
}

/// Where an attention layer keeps a batch's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    /// The layer's place within a block.
    pub layer: usize,
    pub spans: &'a [Span<'a>],
}

impl Site<'_> {
    /// Each row's block, and its slot in the page.
    pub(crate) fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(|span| {
            (span.start..span.start + span.rows)
                .map(|at| (span.table[at / PAGE_TOKENS] as usize, at % PAGE_TOKENS))
        })
    }
}

/// Rotary position embedding: dimension `i` turns with dimension `i + frequencies.len()`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// Multiplies both the cosines and the sines.
    pub magnitude: f32,
}

/// Per-head norms that come before the rotation.
#[derive(Clone, Copy)]
pub struct QkNorm<'a> {
    pub query: Norm<'a>,
    pub key: Norm<'a>,
}

pub trait KvCache: Send {
    /// Splits rows of queries, keys and values; norms and rotates the first two; stores the last two; and
    /// returns the queries.
    fn write(&mut self, site: Site, qkv: &Tensor, norm: Option<QkNorm>, rotations: &Tensor)
    -> Result<Tensor>;

    /// Causal attention of each row over its sequence's stored keys, or over the last `window` of them.
    fn attend(&self, site: Site, queries: &Tensor, scale: f32, window: Option<usize>) -> Result<Tensor>;
}
