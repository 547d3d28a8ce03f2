//! Media in a prompt. The engine carries it to the executor unread, and keeps its pages apart from those of others.

use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub struct MediaItem {
    /// The index of its first token in the prompt.
    pub start: usize,
    grid: (usize, usize),
    payload: Arc<[u8]>,
    hash: [u8; 32],
}

impl MediaItem {
    /// `grid` is its rows and columns of tokens. Only the model's encoder knows what `payload` means.
    pub fn new(start: usize, grid: (usize, usize), payload: Arc<[u8]>) -> Self {
        let mut hasher = blake3::Hasher::new();
        let hash =
            hasher.update(&grid.0.to_le_bytes()).update(&grid.1.to_le_bytes()).update(&payload).finalize();
        Self { start, grid, payload, hash: hash.into() }
    }

    pub fn grid(&self) -> (usize, usize) {
        self.grid
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The hash of its grid and its payload.
    pub fn hash(&self) -> &[u8; 32] {
        &self.hash
    }

    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.grid.0.saturating_mul(self.grid.1))
    }
}

impl std::fmt::Debug for MediaItem {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("MediaItem")
            .field("start", &self.start)
            .field("grid", &self.grid)
            .finish_non_exhaustive()
    }
}
