//! The paged KV cache, and the two operations that write and read it.

use candle_core::{Result, Tensor};

use crate::{Norm, Precision, Rows};

/// Tokens in a page of the cache.
pub const PAGE_TOKENS: usize = 16;

/// A model's attention, as far as the cache depends on it. One block holds a page of keys and values for each of
/// `layers` layers.
#[derive(Clone, Debug)]
pub struct CacheShape {
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub precision: Precision,
    /// For each group of layers with tables of its own, how many of the latest keys a query sees, if not all.
    pub windows: Vec<Option<usize>>,
}

impl CacheShape {
    /// The size of a block without any padding.
    pub fn block_bytes(&self) -> usize {
        2 * self.layers * self.kv_heads * self.head_dim * PAGE_TOKENS * self.precision.bytes()
    }
}

/// Where one layer keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub group: usize,
    /// The layer's place within the group's blocks.
    pub layer: usize,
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

impl Span<'_> {
    /// Each row's block, and its slot in the page.
    pub(crate) fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        (self.start..self.start + self.rows)
            .map(|at| (self.table[at / PAGE_TOKENS] as usize, at % PAGE_TOKENS))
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

/// The cache, as one batch sees it.
pub trait KvCache {
    /// Splits rows of queries, keys and values; norms and rotates the first two; stores the last two; and
    /// returns the queries.
    fn write(&mut self, seat: Seat, qkv: &Tensor, norm: Option<QkNorm>, rotations: &Tensor) -> Result<Rows>;

    /// Causal attention of each row over its sequence's stored keys, within the window of the seat's group.
    fn attend(&self, seat: Seat, queries: &Tensor, scale: f32) -> Result<Rows>;
}
