//! The kinds of cache that a model needs, and how many blocks they take.

use std::ops::Range;

/// Tokens in a page, whatever else the model keeps.
pub const PAGE_TOKENS: usize = 16;

/// Layers that share a block table. Blocks are of one size across groups, so any group can use any block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheGroup {
    /// A block for each page of the sequence.
    Full,
    /// The same, but a token sees only this many tokens, itself included, and older pages are freed.
    Window(usize),
    /// A recurrent state of this many blocks. A layout has at most one. A span that starts at 0 starts from zeros.
    State(usize),
}

impl CacheGroup {
    /// The entries of the table that must hold blocks to compute these `tokens`.
    pub(crate) fn entries(self, tokens: Range<usize>) -> Range<usize> {
        match self {
            Self::Full => 0..tokens.end.div_ceil(PAGE_TOKENS),
            Self::Window(window) => {
                (tokens.start + 1).saturating_sub(window) / PAGE_TOKENS..tokens.end.div_ceil(PAGE_TOKENS)
            }
            Self::State(blocks) => 0..blocks,
        }
    }

    /// The most blocks held at once on the way to `length` tokens, in steps of at most `chunk`.
    pub(crate) fn peak(self, length: usize, chunk: usize) -> usize {
        let all = self.entries(0..length).len();
        match self {
            // The tokens in view may begin and end inside a page.
            Self::Window(window) => all.min((window - 1).saturating_add(chunk).div_ceil(PAGE_TOKENS) + 1),
            Self::Full | Self::State(_) => all,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayout {
    pub groups: Vec<CacheGroup>,
    pub blocks: usize,
}

impl CacheLayout {
    /// The index of the group that holds the recurrent state, if there is one.
    pub fn state_group(&self) -> Option<usize> {
        self.groups.iter().position(|group| matches!(group, CacheGroup::State(_)))
    }

    /// The blocks of one recurrent state, or 0 without one.
    pub fn state_blocks(&self) -> usize {
        self.groups.iter().map(|group| if let CacheGroup::State(blocks) = group { *blocks } else { 0 }).sum()
    }

    /// The blocks that one sequence needs to reach `length` tokens, in steps of at most `chunk`.
    pub fn blocks_for(&self, length: usize, chunk: usize) -> usize {
        self.groups.iter().map(|group| group.peak(length, chunk)).sum()
    }

    /// The longest sequence that fits, up to `limit`.
    pub fn longest_sequence(&self, limit: usize, chunk: usize) -> usize {
        let (mut fits, mut max) = (0, limit);
        while fits < max {
            let middle = fits + (max - fits).div_ceil(2);
            if self.blocks_for(middle, chunk) <= self.blocks { fits = middle } else { max = middle - 1 }
        }
        fits
    }
}
