//! Vision towers, which turn an image into the rows that stand in for its tokens' embeddings.

mod gemma4;
mod mrope;
mod patches;
mod qwen;
mod siglip;
mod vit;

use std::ops::Range;

use candle_core::{Result, bail};
use sconce_ops::{Activation, Backend, CacheShape, KvGroup, KvLayer, Mask, Position, Precision};

pub use self::gemma4::Gemma4Tower;
use self::patches::Patching;
pub use self::qwen::QwenTower;
pub use self::siglip::SiglipTower;
use crate::config::Config;
use crate::layers::Step;
use crate::loader::Loader;

/// All of a tower's layers reuse a cache of one layer.
const KV_LAYER: KvLayer = KvLayer::new(0, 0);

/// The model's `vision_config`, if it has one and images are wanted.
pub fn wanted_config<'a>(json: &'a Config, cx: &Loader) -> Option<&'a Config> {
    json.get("vision_config")?.as_object().filter(|_| cx.wanted.vision)
}

/// The ids of the tokens that mark images in a prompt.
#[derive(Clone, Copy, Debug)]
pub struct VisionTokens {
    /// The placeholders whose embeddings are replaced by features.
    pub image: u32,
    pub video: Option<u32>,
    /// The tokens before and after a run of placeholders.
    pub start: u32,
    pub end: u32,
}

/// How a family's image processor picks the size at which the tower sees an image.
#[derive(Clone, Copy, Debug)]
pub enum Resizing {
    /// The nearest size within bounds on the area.
    WithinArea,
    /// A square of so many tokens along a side.
    Square { tokens: usize, token_side: usize },
    /// The largest size that has no more than `max_soft_tokens`.
    SoftTokens { token_side: usize },
}

#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// The index of its first token in its sequence.
    pub start: usize,
    /// Its rows and columns of tokens.
    pub grid: (usize, usize),
    /// 8-bit RGB, row by row. A part of a video has two frames.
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
    fn tokens(&self) -> VisionTokens;

    fn patching(&self) -> Patching;

    fn resizing(&self) -> Resizing;

    /// The most tokens that one image may have.
    fn max_tokens(&self) -> usize {
        usize::MAX
    }

    fn depth(&self) -> usize;

    /// The number of attention heads, and their size.
    fn heads(&self) -> (usize, usize);

    fn cache_shape(&self, precision: Precision) -> CacheShape {
        let (heads, head_dim) = self.heads();
        CacheShape::of(
            1,
            KvGroup { mask: Mask::Bidirectional, ..KvGroup::plain(heads, heads, head_dim) },
            precision,
        )
    }

    /// The language model's positions for the tokens at these indices, in a sequence that has these images.
    fn token_positions(&self, _images: &[Image], indices: Range<usize>) -> Vec<Position> {
        indices.map(|index| [index as u32; 3]).collect()
    }

    fn embed(&self, step: &Step, image: &Image) -> Result<Stream>;

    fn forward(&self, step: &mut Step, stream: Stream, layers: Range<usize>) -> Result<Stream>;

    fn finish(&self, step: &Step, stream: Stream) -> Result<Activation>;

    /// Makes tokens of the tower's rows, on the language model's back end.
    fn merge(&self, backend: &dyn Backend, patches: &Activation) -> Result<Activation>;

    /// DeepStack: the numbers of layers after which the rows make further features, ascending and below the depth.
    fn deepstack_depths(&self) -> &[usize] {
        &[]
    }

    /// Like [`Self::merge`], for the rows at entry `index` of [`Self::deepstack_depths`].
    fn merge_deepstack(&self, _backend: &dyn Backend, index: usize, _stream: &Stream) -> Result<Activation> {
        bail!("the tower has no DeepStack merger {index}")
    }
}
