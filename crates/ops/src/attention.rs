//! The paged KV cache, and the operations that write and read it.

use std::ops::Range;

use candle_core::{Result, Tensor};

pub use crate::abi::PAGE_TOKENS;
use crate::{Activation, DeltaShape, DeltaWeights, Norm, Precision};

/// Which of the rows after it a row sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Causal,
    /// The later rows of its own image. See [`crate::Batch::images`].
    BidirectionalImages,
    /// All of its span.
    Bidirectional,
}

/// Attention layers of one shape, which share their block tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvGroup {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many of the latest keys a query sees, if not all.
    pub window: Option<usize>,
    /// Whether the projection has a gate of the same size after each query head.
    pub gated: bool,
    pub mask: Mask,
}

impl KvGroup {
    /// Ungated, causal attention over all keys.
    pub const fn plain(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, window: None, gated: false, mask: Mask::Causal }
    }

    /// The distance from one query head to the next in a row of the projection.
    pub(crate) fn query_stride(&self) -> usize {
        self.head_dim << usize::from(self.gated)
    }

    /// The width of a row of the projection.
    pub(crate) fn projected_width(&self, projected: Projected) -> usize {
        self.heads * self.query_stride() + projected as usize * self.kv_heads * self.head_dim
    }

    /// How many of its layers fit in the place of one of the widest of `groups`, on any device.
    pub fn packing(&self, groups: impl Iterator<Item = Self> + Clone) -> usize {
        let times = |padding: usize| {
            let width = |group: Self| group.kv_heads * group.head_dim.next_multiple_of(padding);
            groups.clone().map(width).max().unwrap_or(0) / width(*self).max(1)
        };
        times(1).min(times(HEAD_PADDING)).max(1)
    }
}

/// The CPU's cache pads a head to a multiple of this.
pub(crate) const HEAD_PADDING: usize = 32;

/// What follows the queries in a row of the projection. Its number is how many sets of KV heads that makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projected {
    /// Nothing: an earlier layer has filled the cache.
    OnlyQueries,
    /// Keys, which before their norm and rotation are the values too.
    KeysAsValues,
    KeysAndValues,
}

impl Mask {
    /// Cuts a span's rows where its images begin and end. Each piece comes with whether its rows all see each other.
    /// `images` are in order, and count the rows of the batch, in which the span begins at `first_row`.
    pub(crate) fn pieces(
        self,
        first_row: usize,
        rows: usize,
        images: &[Range<usize>],
    ) -> Vec<(Range<usize>, bool)> {
        let (mut pieces, mut done) = (Vec::new(), 0);
        let later = &images[images.partition_point(|image| image.start < first_row)..];
        let own = later.iter().take_while(|image| image.end <= first_row + rows);
        for image in own.filter(|_| self == Self::BidirectionalImages) {
            let image = image.start - first_row..image.end - first_row;
            pieces.extend([(done..image.start, false), (image.clone(), true)]);
            done = image.end;
        }
        pieces.push((done..rows, self == Self::Bidirectional));
        pieces.retain(|piece| !piece.0.is_empty());
        pieces
    }
}

/// A model's layers, as far as the cache depends on them. One block holds a page of keys and values for each of
/// `layers` layers of one group. All blocks have one size, so that any can serve any group.
#[derive(Clone, Debug)]
pub struct CacheShape {
    pub layers: usize,
    pub groups: Vec<KvGroup>,
    pub precision: Precision,
    /// The recurrent layers, whose states live in the same blocks.
    pub delta: Option<DeltaShape>,
}

impl CacheShape {
    /// A cache with one group and no recurrent layers.
    pub fn of(layers: usize, group: KvGroup, precision: Precision) -> Self {
        Self { layers, groups: vec![group], precision, delta: None }
    }

    pub fn plain(
        layers: usize,
        heads: usize,
        kv_heads: usize,
        head_dim: usize,
        precision: Precision,
    ) -> Self {
        Self::of(layers, KvGroup::plain(heads, kv_heads, head_dim), precision)
    }

    /// One layer's keys and values in a block of the widest group, without any padding.
    pub(crate) fn page_bytes(&self) -> usize {
        let widest = self.groups.iter().map(|group| group.kv_heads * group.head_dim).max();
        2 * widest.unwrap_or(0) * PAGE_TOKENS * self.precision.bytes()
    }
}

/// How a back end lays out a [`CacheShape`].
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    pub block_bytes: usize,
    /// How many blocks the recurrent state of one sequence takes.
    pub state_blocks: usize,
}

/// Where one layer keeps its keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvLayer {
    pub group: usize,
    /// The layer's place within the group's blocks.
    pub layer: usize,
    /// The KV heads of other layers that come before its own in that place. See [`KvGroup::packing`].
    pub first_head: usize,
    pub projected: Projected,
    /// What an FP8 cache divides its keys and its values by. Wider ones ignore them.
    pub scales: [f32; 2],
    /// Whether a sequence's first key is hidden. Its first row may then be written, but must not attend.
    pub skips_first: bool,
}

impl KvLayer {
    pub const fn new(group: usize, layer: usize) -> Self {
        Self {
            group,
            layer,
            first_head: 0,
            projected: Projected::KeysAndValues,
            scales: [1.0; 2],
            skips_first: false,
        }
    }

    pub(crate) fn scales_in(self, precision: Precision) -> [f32; 2] {
        if precision == Precision::Fp8 { self.scales } else { [1.0; 2] }
    }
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

/// A token's position in time, height and width, as M-RoPE has it. All three are the same outside images.
pub type Position = [u32; 3];

/// Rotary position embedding: dimension `i` turns with dimension `i + frequencies.len()`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    /// For each frequency, the part of a [`Position`] that it multiplies.
    pub axes: Vec<u32>,
    /// Multiplies both the cosines and the sines.
    pub magnitude: f32,
}

impl Rope {
    pub fn in_time(frequencies: Vec<f32>, magnitude: f32) -> Self {
        Self { axes: vec![0; frequencies.len()], frequencies, magnitude }
    }
}

/// Per-head norms that come before the rotation.
#[derive(Clone, Copy)]
pub struct QkNorm<'a> {
    pub query: Norm<'a>,
    pub key: Norm<'a>,
    /// Whether values are normed too, with the keys' epsilon and no weight.
    pub norms_values: bool,
}

/// How scores become the weights of values.
#[derive(Clone, Copy)]
pub struct Softmax<'a> {
    pub scale: f32,
    /// For each query head, one more score, which is not scaled and has no value.
    pub sinks: Option<&'a Tensor>,
}

impl From<f32> for Softmax<'_> {
    fn from(scale: f32) -> Self {
        Self { scale, sinks: None }
    }
}

/// The cache, as one batch sees it.
pub trait KvCache {
    /// Splits rows of queries, keys and values; norms and rotates the first two; stores the last two; and
    /// returns the queries.
    fn write(
        &mut self,
        kv_layer: KvLayer,
        qkv: &Activation,
        norm: Option<QkNorm>,
        cos_sin: &Activation,
    ) -> Result<Activation>;

    /// Attention of each row over its sequence's stored keys, within the window of the layer's group.
    fn attend(&self, kv_layer: KvLayer, queries: &Activation, softmax: Softmax) -> Result<Activation>;

    /// [`Self::write`], [`Self::attend`] and the output gates in one, where a device has that for this batch.
    fn fused_attention(
        &mut self,
        _kv_layer: KvLayer,
        _qkv: &Activation,
        _norm: Option<QkNorm>,
        _cos_sin: &Activation,
        _softmax: Softmax,
    ) -> Result<Option<Activation>> {
        Ok(None)
    }

    /// Takes the batch through this layer of the gated delta net, from and to the states that its runs name.
    fn gated_delta_rule(
        &mut self,
        layer: usize,
        projected: &Activation,
        weights: DeltaWeights,
    ) -> Result<Activation>;

    /// For each row the one before it in its sequence. A state carries the latest, which starts as zeros.
    fn shift(&mut self, x: &Activation) -> Result<Activation>;
}
