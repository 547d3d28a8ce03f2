//! Which blocks each sequence holds.
//!
//! ```text
//! |  released  |  published  |  private  |  this step's  |
//!  ^ only behind ^ full pages,  ^ the page being filled, and the state
//!    a window      shared and never written again
//! ```
//!
//! A page is published as soon as the step that fills it is planned, since a later span of that same step can
//! already read it. That is also how the choices of one request come to share its prompt.

mod hash;
mod layout;
mod pool;

use std::ops::Range;

pub(crate) use self::hash::Audience;
use self::hash::{HashChain, PageHash};
pub use self::layout::{CacheGroup, CacheLayout, PAGE_TOKENS};
use self::pool::Pool;

/// Stands in a table where a window has passed. It is no block's number, so a stray read fails loudly.
const RELEASED: u32 = u32::MAX;

/// One sequence's blocks.
pub(crate) struct Holding {
    /// For each group, the block of each page or of each part of the state. Empty while the sequence waits.
    tables: Vec<Vec<u32>>,
    published_pages: usize,
    /// `None` if nobody could share these pages.
    chain: Option<HashChain>,
}

impl Holding {
    pub fn new(audience: Option<Audience>) -> Self {
        Self { tables: Vec::new(), published_pages: 0, chain: audience.map(HashChain::new) }
    }

    pub fn tables(&self) -> &[Vec<u32>] {
        &self.tables
    }
}

pub(crate) struct Cache {
    layout: CacheLayout,
    pool: Pool,
}

impl Cache {
    pub fn new(layout: CacheLayout) -> Self {
        Self { pool: Pool::new(layout.blocks), layout }
    }

    pub fn usage(&self) -> f64 {
        1.0 - self.pool.available() as f64 / self.layout.blocks as f64
    }

    /// Starts a sequence on the longest cached beginning of `tokens[..reusable]`, and returns its length.
    /// Holds nothing, and returns `None`, unless the rest of `tokens` fits too, in steps of `chunk`.
    pub fn admit(
        &mut self,
        holding: &mut Holding,
        tokens: &[u32],
        reusable: usize,
        chunk: usize,
    ) -> Option<usize> {
        let hashes = holding.chain.as_mut().map_or(&[][..], |chain| chain.of(&tokens[..reusable]));
        let pages = self.cached_pages(hashes);
        let found = pages * PAGE_TOKENS;
        let mut held = 0;
        for (index, group) in self.layout.groups.iter().enumerate() {
            let first = group.entries(found..found).start;
            let shared = hashes[first..pages].iter().filter_map(|&hash| self.pool.share(&(index, hash)));
            holding.tables.push(std::iter::repeat_n(RELEASED, first).chain(shared).collect());
            held += pages - first;
        }
        holding.published_pages = pages;
        if held + self.pool.available() < self.layout.blocks_for(tokens.len(), chunk) {
            self.release(holding);
            return None;
        }
        Some(found)
    }

    /// The most pages after which every group has all that the next token reads.
    fn cached_pages(&self, hashes: &[PageHash]) -> usize {
        // A state can resume only from a snapshot, and none are taken.
        if self.layout.groups.iter().any(|group| matches!(group, CacheGroup::State(_))) {
            return 0;
        }
        let mut run_starts = vec![0; self.layout.groups.len()];
        let mut best = 0;
        for (pages, &hash) in (1..).zip(hashes) {
            let mut resumable = true;
            for (index, (group, run_start)) in self.layout.groups.iter().zip(&mut run_starts).enumerate() {
                if !self.pool.contains(&(index, hash)) {
                    if *group == CacheGroup::Full {
                        return best;
                    }
                    *run_start = pages;
                }
                resumable &= *run_start <= group.entries(pages * PAGE_TOKENS..pages * PAGE_TOKENS).start;
            }
            if resumable {
                best = pages;
            }
        }
        best
    }

    /// Gets the blocks with which to compute `tokens`, or says that there are too few.
    pub fn reserve(&mut self, holding: &mut Holding, tokens: Range<usize>) -> bool {
        let mut missing = 0;
        for (group, table) in self.layout.groups.iter().zip(&mut holding.tables) {
            let entries = group.entries(tokens.clone());
            for block in table[..entries.start].iter_mut().rev().take_while(|block| **block != RELEASED) {
                self.pool.release(std::mem::replace(block, RELEASED));
            }
            missing += entries.end - table.len();
        }
        if missing > self.pool.available() {
            return false;
        }
        for (group, table) in self.layout.groups.iter().zip(&mut holding.tables) {
            let wanted = group.entries(tokens.clone()).end - table.len();
            table.extend((0..wanted).filter_map(|_| self.pool.allocate()));
        }
        true
    }

    /// Offers the full pages of `computed` to other sequences.
    pub fn publish(&mut self, holding: &mut Holding, computed: &[u32]) {
        let Some(chain) = &mut holding.chain else { return };
        for (page, &hash) in chain.of(computed).iter().enumerate().skip(holding.published_pages) {
            for (index, (group, table)) in self.layout.groups.iter().zip(&holding.tables).enumerate() {
                if !matches!(group, CacheGroup::State(_)) && table[page] != RELEASED {
                    self.pool.publish(table[page], (index, hash));
                }
            }
            holding.published_pages = page + 1;
        }
    }

    /// Last pages first, so that beginnings, which are shared more, are evicted last.
    pub fn release(&mut self, holding: &mut Holding) {
        for entry in (0..holding.tables.iter().map(Vec::len).max().unwrap_or(0)).rev() {
            for &block in holding.tables.iter().filter_map(|table| table.get(entry)) {
                if block != RELEASED {
                    self.pool.release(block);
                }
            }
        }
        holding.tables.clear();
    }
}
