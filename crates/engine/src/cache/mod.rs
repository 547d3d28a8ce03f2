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

mod drafts;
mod hash;
mod layout;
mod pool;
mod snapshots;

use std::collections::HashSet;
use std::ops::Range;

pub(crate) use self::hash::CacheScope;
use self::hash::{HashChain, ImageHashes, PageHash};
pub use self::layout::{CacheGroup, CacheLayout, PAGE_TOKENS};
use self::pool::{Key, Pool};
pub use self::snapshots::Snapshot;
use self::snapshots::{Snapshots, page_start};

/// Stands in a table where a window has passed. It is no block's number, so a stray read fails loudly.
const RELEASED: u32 = u32::MAX;

/// One sequence's blocks.
pub(crate) struct BlockTables {
    /// For each group, the block of each page or of each part of the state. Empty while the sequence waits.
    tables: Vec<Vec<u32>>,
    published_pages: usize,
    /// `None` if nobody could share these pages.
    chain: Option<HashChain>,
    snapshots: Snapshots,
    /// During a step with drafts, the state before each.
    draft_states: Vec<Vec<u32>>,
    /// If admission has lacked blocks: the cache's count of prefill chunks then, and its available blocks.
    refused_at: Option<(u64, usize)>,
}

impl BlockTables {
    pub fn new(cache_scope: Option<CacheScope>, images: &ImageHashes) -> Self {
        Self {
            tables: Vec::new(),
            published_pages: 0,
            chain: cache_scope.map(|cache_scope| HashChain::new(cache_scope, images.clone())),
            snapshots: Snapshots::default(),
            draft_states: Vec::new(),
            refused_at: None,
        }
    }

    pub fn tables(&self) -> &[Vec<u32>] {
        &self.tables
    }

    pub fn draft_states(&self) -> &[Vec<u32>] {
        &self.draft_states
    }

    pub fn source(&self) -> Option<&[u32]> {
        Some(&self.snapshots.source[..]).filter(|blocks| !blocks.is_empty())
    }

    pub fn snapshots(&self) -> &[Snapshot] {
        &self.snapshots.written
    }
}

/// A sequence that asks to start.
pub(crate) struct Arrival<'a> {
    pub tokens: &'a [u32],
    /// How many of them may come from the cache.
    pub reusable: usize,
    /// How many of them other sequences are likely to begin with.
    pub shared_lengths: Vec<usize>,
}

pub(crate) struct Cache {
    layout: CacheLayout,
    pool: Pool,
    /// The snapshots that the step being planned is to write.
    coming: HashSet<PageHash>,
    /// The snapshots that were taken where a sequence left the others. Some may have been evicted.
    forks: HashSet<PageHash>,
    prefill_chunks: u64,
}

impl Cache {
    pub fn new(layout: CacheLayout) -> Self {
        Self {
            pool: Pool::new(layout.blocks),
            layout,
            coming: HashSet::new(),
            forks: HashSet::new(),
            prefill_chunks: 0,
        }
    }

    /// Nothing may be held.
    pub fn clear(&mut self) {
        *self = Self::new(self.layout.clone());
    }

    pub fn begin_step(&mut self) {
        self.coming.clear();
    }

    pub fn usage(&self) -> f64 {
        1.0 - self.pool.available() as f64 / self.layout.blocks as f64
    }

    /// Whether nothing has happened that could admit a sequence which has lacked blocks: none has become available, and
    /// no prompt has been computed that it might share. Finding out by [`Self::admit`] walks its whole prefix.
    pub fn still_refuses(&self, block_tables: &BlockTables) -> bool {
        let unchanged =
            |(chunks, available)| chunks == self.prefill_chunks && self.pool.available() <= available;
        block_tables.refused_at.is_some_and(unchanged)
    }

    /// Starts a sequence on the longest cached beginning of its tokens, and returns that length. Holds nothing, and
    /// returns `None`, unless the rest fits too, in steps of `chunk`; or if the next step would find more.
    pub fn admit(&mut self, block_tables: &mut BlockTables, arrival: Arrival, chunk: usize) -> Option<usize> {
        let Arrival { tokens, reusable, shared_lengths } = arrival;
        block_tables.refused_at = None;
        let hashes =
            block_tables.chain.as_mut().map_or(Vec::new(), |chain| chain.of(&tokens[..reusable]).to_vec());
        let with_pages = self.cached_pages(&hashes);
        let mut pages =
            with_pages.iter().copied().rfind(|&pages| self.has_snapshot(hashes[pages - 1])).unwrap_or(0);
        if !self.coming.is_empty() && hashes[pages..].iter().any(|hash| self.coming.contains(hash)) {
            return None;
        }
        let (needed, alone) = (self.layout.blocks_for(tokens.len(), chunk), self.usage() == 0.0);
        while self.hold(block_tables, &hashes[..pages]) + self.pool.available() < needed {
            self.release(block_tables);
            // A snapshot takes room beside the state that starts from it, and no wait would make more.
            if !alone || std::mem::take(&mut pages) == 0 {
                block_tables.refused_at = Some((self.prefill_chunks, self.pool.available()));
                return None;
            }
        }
        if self.layout.state_blocks() > 0 {
            // Where a sequence leaves what others have computed, the next one is likely to leave too.
            let fork = with_pages.last().map(|pages| pages * PAGE_TOKENS);
            block_tables.snapshots.marks = shared_lengths.into_iter().map(page_start).chain(fork).collect();
            block_tables.snapshots.fork = fork;
            // Those who share a fork, or a whole prompt, seldom come alone.
            if let Some(&hash) =
                hashes[..pages].last().filter(|hash| pages == hashes.len() || self.forks.contains(*hash))
            {
                self.pin_snapshot(hash, &mut block_tables.snapshots.pinned);
            }
            for &mark in
                block_tables.snapshots.marks.iter().filter(|&&mark| (1..=pages * PAGE_TOKENS).contains(&mark))
            {
                self.touch_snapshot(hashes[mark / PAGE_TOKENS - 1]);
            }
        }
        Some(pages * PAGE_TOKENS)
    }

    /// Holds all that the token after these pages reads. Returns how many of those blocks are pages.
    fn hold(&mut self, block_tables: &mut BlockTables, hashes: &[PageHash]) -> usize {
        let (found, mut held) = (hashes.len() * PAGE_TOKENS, 0);
        for (index, group) in self.layout.groups.iter().enumerate() {
            let first = group.entries(found..found).start;
            let hashes = if matches!(group, CacheGroup::State(_)) { &[] } else { &hashes[first..] };
            let shared = hashes.iter().filter_map(|&hash| self.pool.share(&Key::Page(index, hash)));
            block_tables.tables.push(std::iter::repeat_n(RELEASED, first).chain(shared).collect());
            held += hashes.len();
        }
        if let Some(&last) = hashes.last() {
            block_tables.snapshots.source =
                self.snapshot_keys(last).filter_map(|key| self.pool.share(&key)).collect();
        }
        block_tables.published_pages = hashes.len();
        held
    }

    /// Each number of pages after which the cache has all the pages that the next token reads, rising.
    fn cached_pages(&self, hashes: &[PageHash]) -> Vec<usize> {
        let (mut run_starts, mut counts) = (vec![0; self.layout.groups.len()], Vec::new());
        for (pages, &hash) in (1..).zip(hashes) {
            let mut resumable = true;
            for (index, (group, run_start)) in self.layout.groups.iter().zip(&mut run_starts).enumerate() {
                match group {
                    CacheGroup::State(_) => {}
                    _ if self.pool.contains(&Key::Page(index, hash)) => {}
                    CacheGroup::Full => return counts,
                    CacheGroup::Window(_) => *run_start = pages,
                }
                resumable &= *run_start <= group.entries(pages * PAGE_TOKENS..pages * PAGE_TOKENS).start;
            }
            counts.extend(resumable.then_some(pages));
        }
        counts
    }

    /// Gets the blocks with which to compute `tokens`, or says that there are too few.
    pub fn reserve(&mut self, block_tables: &mut BlockTables, tokens: Range<usize>) -> bool {
        self.prefill_chunks += u64::from(tokens.len() > PAGE_TOKENS);
        let mut missing = 0;
        for (group, table) in self.layout.groups.iter().zip(&mut block_tables.tables) {
            let entries = group.entries(tokens.clone());
            for block in table[..entries.start].iter_mut().rev().take_while(|block| **block != RELEASED) {
                self.pool.release(std::mem::replace(block, RELEASED));
            }
            // Rejected drafts may have left a page to spare.
            missing += entries.end.saturating_sub(table.len());
        }
        if missing > self.pool.available() {
            return false;
        }
        for (group, table) in self.layout.groups.iter().zip(&mut block_tables.tables) {
            let wanted = group.entries(tokens.clone()).end.saturating_sub(table.len());
            table.extend((0..wanted).filter_map(|_| self.pool.allocate()));
        }
        true
    }

    /// Offers the full pages of `computed` to other sequences.
    pub fn publish(&mut self, block_tables: &mut BlockTables, computed: &[u32]) {
        let Some(chain) = &mut block_tables.chain else { return };
        for (page, &hash) in chain.of(computed).iter().enumerate().skip(block_tables.published_pages) {
            for (index, (group, table)) in self.layout.groups.iter().zip(&block_tables.tables).enumerate() {
                if !matches!(group, CacheGroup::State(_)) && table[page] != RELEASED {
                    self.pool.publish(table[page], Key::Page(index, hash));
                }
            }
            block_tables.published_pages = page + 1;
        }
    }

    /// Last pages first, so that beginnings, which are shared more, are evicted last.
    pub fn release(&mut self, block_tables: &mut BlockTables) {
        self.settle_snapshots(block_tables, &[]);
        self.settle_drafts(block_tables, 0);
        block_tables.snapshots.pinned.drain(..).for_each(|block| self.pool.release(block));
        for entry in (0..block_tables.tables.iter().map(Vec::len).max().unwrap_or(0)).rev() {
            for &block in block_tables.tables.iter().filter_map(|table| table.get(entry)) {
                if block != RELEASED {
                    self.pool.release(block);
                }
            }
        }
        block_tables.tables.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_sequence_is_looked_up_again_only_after_a_release_or_a_prefill() {
        let mut cache = Cache::new(CacheLayout { groups: vec![CacheGroup::Full], blocks: 10 });
        let tokens = [0; 6 * PAGE_TOKENS];
        let admit = |cache: &mut Cache, tables: &mut BlockTables| {
            cache.admit(tables, Arrival { tokens: &tokens, reusable: 0, shared_lengths: Vec::new() }, 512)
        };
        let [mut running, mut waiting] = [(); 2].map(|()| BlockTables::new(None, &ImageHashes::default()));
        assert!(admit(&mut cache, &mut running).is_some() && cache.reserve(&mut running, 0..80));
        assert!(admit(&mut cache, &mut waiting).is_none());
        assert!(cache.reserve(&mut running, 80..81) && cache.still_refuses(&waiting));
        assert!(cache.reserve(&mut running, 81..100) && !cache.still_refuses(&waiting));
        assert!(admit(&mut cache, &mut waiting).is_none() && cache.still_refuses(&waiting));
        cache.release(&mut running);
        assert!(!cache.still_refuses(&waiting) && admit(&mut cache, &mut waiting).is_some());
    }
}
