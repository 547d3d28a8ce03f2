//! Where each of a pass's inputs lies among the staged words, which is what its launches need to know.

use bytemuck::Pod;

/// A list in the words: the index of its first word, and its number of items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section {
    pub at: usize,
    pub count: usize,
}

impl Section {
    /// Reads the items back, each with the index of its first word.
    pub(super) fn items<'a, T: Pod>(self, words: &'a [u32]) -> impl Iterator<Item = (usize, T)> + 'a {
        let size = size_of::<T>() / 4;
        let items: &[T] = bytemuck::cast_slice(&words[self.at..][..self.count * size]);
        (self.at..).step_by(size).zip(items.iter().copied())
    }
}

/// The attention work of one group of the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupLayout {
    pub slot_mapping: Section,
    /// The tiles of the decode kernel, and those of the prefill kernel. `merges` has the same order.
    pub tiles: [Section; 2],
    pub merges: [Section; 2],
}

/// A graph can run any batch whose layout equals the one that it was recorded with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Whether every span is a token and its drafts, and reads no page that another writes.
    pub only_decodes: bool,
    /// One word: how many rows are not padding.
    pub live_rows: Section,
    pub tokens: Section,
    pub positions: Section,
    pub adapters: Section,
    pub logits_indices: Section,
    pub groups: Vec<GroupLayout>,
    /// The runs over recurrent states: those of a token and its drafts, and the longer ones.
    pub runs: [Section; 2],
    /// The tiles of each kind of run, if the chunked kernels take that kind.
    pub delta_tiles: [Section; 2],
    /// Room for a graph's sample rows, all padding until they are filled in.
    pub sample_rows: Section,
    /// Where the tables and stops of the runs begin. They come last, so that their length moves nothing else.
    pub states: usize,
}

/// What a batch is padded to, so that a graph can be recorded for it. Padding stores nothing and attends to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Padding {
    /// Whether it has room for spans of any length.
    pub is_mixed: bool,
    pub rows: usize,
}
