//! Vision towers, which turn an image into the rows that stand in for its tokens' embeddings.

mod mrope;
mod patches;
mod qwen;

use std::ops::Range;

use candle_core::Result;
use sconce_ops::{Activation, Backend, CacheShape, Position, Precision};

pub use self::qwen::{QwenTower, QwenTowerConfig};
use crate::layers::Step;

#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// The index of its first token in its sequence.
    pub start: usize,
    /// Its rows and columns of tokens.
    pub grid: (usize, usize),
    /// 8-bit RGB, row by row.
    pub pixels: &'a [u8],
}

impl Image<'_> {
    fn tokens(&self) -> Range<usize> {
        self.start..self.start + self.grid.0 * self.grid.1
    }
}

/// The rows between two layers, and the residual that is yet to be added to them.
pub type Stream = (Activation, Activation);

/// An image goes through `embed`, `forward`, `finish` and `merge`. The layers come a few at a time, so that decode steps
/// can run between them.
pub trait VisionTower: Send + Sync {
    /// The token whose place an image's take.
    fn image_token(&self) -> u32;

    /// In pixels.
    fn token_side(&self) -> usize;

    fn patches_per_token(&self) -> usize;

    fn depth(&self) -> usize;

    fn cache_shape(&self, precision: Precision) -> CacheShape;

    /// The position of each patch in the tower.
    fn patch_positions(&self, image: &Image) -> Vec<Position>;

    /// The language model's positions for the tokens at these indices, in a sequence that has these images.
    fn token_positions(&self, images: &[Image], indices: Range<usize>) -> Vec<Position>;

    fn embed(&self, step: &Step, image: &Image) -> Result<Stream>;

    fn forward(&self, step: &mut Step, stream: Stream, layers: Range<usize>) -> Result<Stream>;

    fn finish(&self, step: &Step, stream: Stream) -> Result<Activation>;

    /// Makes tokens of the tower's rows, on the language model's back end.
    fn merge(&self, backend: &dyn Backend, patches: &Activation) -> Result<Activation>;
}
