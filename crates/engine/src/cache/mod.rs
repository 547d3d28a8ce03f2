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
mod events;
mod hash;
mod layout;
mod offload;
mod pool;
mod snapshots;

use std::collections::HashSet;
use std::ops::Range;

use self::events::EventLog;
pub use self::events::{CacheEvent, Contents, Medium, Pages};
use self::hash::ImageHashes;
pub use self::hash::PageHash;
pub(crate) use self::hash::{CacheScope, HashChain, image_hashes};
pub use self::layout::{CacheGroup, CacheLayout, PAGE_TOKENS};
pub(crate) use self::offload::Copies;
use self::offload::HostTier;
use self::pool::{Key, Pool};
pub use self::snapshots::Snapshot;
use self::snapshots::{Snapshots, page_start};

/// Stands in a table where a window has passed, or for a block that is yet to be restored. It is no block's number, so
/// a stray read fails loudly.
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
    /// The ticket of the copy that brings the last of its blocks from the host.
    filled_at: u64,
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
            filled_at: 0,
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
    /// How many of the tokens may come from the cache.
    pub reusable: usize,
    /// The lengths of the prefixes that other sequences are likely to begin with.
    pub shared_lengths: Vec<usize>,
}

/// How many of a sequence's tokens the cache has had.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub tokens: usize,
    /// How many of those tokens have pages that come from host memory.
    pub restored: usize,
}

pub(crate) struct Cache {
    layout: CacheLayout,
    pool: Pool,
    host: Option<HostTier>,
    was_cleared: bool,
    /// The snapshots that the step being planned is to write.
    coming: HashSet<PageHash>,
    /// The snapshots that were taken where a sequence left the others. Some may have been evicted.
    forks: HashSet<PageHash>,
    /// Counts the reservations of more than a page, for [`Self::still_refuses`].
    prefill_chunks: u64,
}

impl Cache {
    pub fn new(layout: CacheLayout, host_blocks: usize) -> Self {
        let mut pool = Pool::new(layout.blocks);
        let host = (host_blocks > 0).then(|| HostTier::new(Pool::new(host_blocks), layout.blocks));
        if host.is_some() {
            pool.keep_journal();
        }
        Self {
            pool,
            host,
            was_cleared: false,
            layout,
            coming: HashSet::new(),
            forks: HashSet::new(),
            prefill_chunks: 0,
        }
    }

    fn pools(&mut self) -> impl Iterator<Item = &mut Pool> {
        [&mut self.pool].into_iter().chain(self.host.as_mut().map(|host| &mut host.pool))
    }

    /// Forgets all that is cached. No sequence may hold a block.
    pub fn clear(&mut self) {
        self.pools().for_each(Pool::clear);
        self.forks.clear();
        self.was_cleared = true;
    }

    pub fn log_events(&mut self) {
        for (pool, medium) in self.pools().zip([Medium::Device, Medium::Host]) {
            pool.log = Some(EventLog { medium, events: Vec::new() });
        }
    }

    /// The events since the last call, if they are logged.
    pub fn take_events(&mut self) -> Vec<CacheEvent> {
        let cleared =
            (std::mem::take(&mut self.was_cleared) && self.pool.log.is_some()).then_some(CacheEvent::Cleared);
        let logs = self.pools().filter_map(|pool| pool.log.as_mut());
        cleared.into_iter().chain(logs.flat_map(|log| log.events.drain(..))).collect()
    }

    pub fn host(&mut self) -> Option<&mut HostTier> {
        self.host.as_mut()
    }

    /// The copies that a finished plan needs, if there is a tier in host memory.
    pub fn take_copies(&mut self, is_idle: bool) -> Option<Copies> {
        Some(self.host.as_mut()?.take_copies(&mut self.pool, is_idle))
    }

    /// The ticket that a sequence waits for, if some of its blocks are on their way from the host.
    pub fn awaited_copy(&self, block_tables: &BlockTables) -> Option<u64> {
        Some(block_tables.filled_at)
            .filter(|&ticket| self.host.as_ref().is_some_and(|host| host.is_pending(ticket)))
    }

    /// Whether either tier has these contents.
    fn contains(&self, key: &Key) -> bool {
        self.pool.contains(key) || self.host.as_ref().is_some_and(|host| host.pool.contains(key))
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
    pub fn admit(&mut self, block_tables: &mut BlockTables, arrival: Arrival, chunk: usize) -> Option<Found> {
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
        while self.hold(block_tables, &hashes[..pages]) < needed {
            self.release(block_tables);
            // A snapshot takes room beside the state that starts from it, and no wait would make more.
            if !alone || std::mem::take(&mut pages) == 0 {
                block_tables.refused_at = Some((self.prefill_chunks, self.pool.available()));
                return None;
            }
        }
        let restored = self.restore(block_tables, tokens, &hashes[..pages]);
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
        Some(Found { tokens: pages * PAGE_TOKENS, restored: restored * PAGE_TOKENS })
    }

    /// Holds all that the token after these pages reads, as far as the device has it. Returns how many blocks the
    /// sequence could then have, its snapshot aside.
    fn hold(&mut self, block_tables: &mut BlockTables, hashes: &[PageHash]) -> usize {
        let (found, mut held) = (hashes.len() * PAGE_TOKENS, 0);
        for (index, group) in self.layout.groups.iter().enumerate() {
            let first = group.entries(found..found).start;
            let hashes = if matches!(group, CacheGroup::State(_)) { &[] } else { &hashes[first..] };
            let shared = hashes.iter().map(|&hash| self.pool.share(&Key::Page(index, hash)));
            let shared = shared
                .inspect(|block| held += usize::from(block.is_some()))
                .map(|block| block.unwrap_or(RELEASED));
            block_tables.tables.push(std::iter::repeat_n(RELEASED, first).chain(shared).collect());
        }
        let source = &mut block_tables.snapshots.source;
        if let Some(&last) = hashes.last() {
            *source = self.snapshot_keys(last).map(|key| self.pool.share(&key).unwrap_or(RELEASED)).collect();
        }
        block_tables.published_pages = hashes.len();
        (held + self.pool.available())
            .saturating_sub(source.iter().filter(|&&block| block == RELEASED).count())
    }

    /// Plans the copies of what [`Self::hold`] has left out. Returns how many of the pages have any.
    fn restore(&mut self, block_tables: &mut BlockTables, tokens: &[u32], hashes: &[PageHash]) -> usize {
        let snapshot_keys =
            Vec::from_iter(hashes.last().into_iter().flat_map(|&last| self.snapshot_keys(last)));
        let (Some(host), Some(chain)) = (&mut self.host, &block_tables.chain) else { return 0 };
        let (found, mut restored, mut filled_at) = (hashes.len() * PAGE_TOKENS, HashSet::new(), 0);
        let mut fill = |pool: &mut Pool, block: &mut u32, key: Key| {
            let is_missing = *block == RELEASED;
            if is_missing {
                *block = host.restore(pool, key).expect("admission has checked both tiers");
            }
            filled_at = filled_at.max(host.filled_at(*block));
            is_missing
        };
        for (index, (group, table)) in self.layout.groups.iter().zip(&mut block_tables.tables).enumerate() {
            let pages = group.entries(found..found).start..table.len();
            let new = Vec::from_iter(
                pages.filter(|&page| fill(&mut self.pool, &mut table[page], Key::Page(index, hashes[page]))),
            );
            log_stored(&mut self.pool, index, chain, tokens, &new);
            restored.extend(new);
        }
        block_tables
            .snapshots
            .source
            .iter_mut()
            .zip(snapshot_keys)
            .for_each(|(block, key)| _ = fill(&mut self.pool, block, key));
        block_tables.filled_at = filled_at;
        restored.len()
    }

    /// Each number of pages after which the cache has all the pages that the next token reads, rising.
    fn cached_pages(&self, hashes: &[PageHash]) -> Vec<usize> {
        let (mut run_starts, mut counts) = (vec![0; self.layout.groups.len()], Vec::new());
        for (pages, &hash) in (1..).zip(hashes) {
            let mut resumable = true;
            for (index, (group, run_start)) in self.layout.groups.iter().zip(&mut run_starts).enumerate() {
                match group {
                    CacheGroup::State(_) => {}
                    _ if self.contains(&Key::Page(index, hash)) => {}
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
        let pages = block_tables.published_pages..chain.of(computed).len();
        block_tables.published_pages = pages.end.max(pages.start);
        for (index, (group, table)) in self.layout.groups.iter().zip(&block_tables.tables).enumerate() {
            let held = pages
                .clone()
                .filter(|&page| !matches!(group, CacheGroup::State(_)) && table[page] != RELEASED);
            let new = Vec::from_iter(
                held.filter(|&page| self.pool.publish(table[page], Key::Page(index, chain.known()[page]))),
            );
            log_stored(&mut self.pool, index, chain, computed, &new);
        }
    }

    /// Last pages first, so that beginnings, which are shared more, are evicted last.
    pub fn release(&mut self, block_tables: &mut BlockTables) {
        self.settle_snapshots(block_tables, &[]);
        self.release_snapshots(block_tables);
        self.settle_drafts(block_tables, None);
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

/// Logs an event for each run of consecutive `pages`, which are in rising order.
fn log_stored(pool: &mut Pool, group: usize, chain: &HashChain, tokens: &[u32], pages: &[usize]) {
    let Some(log) = &mut pool.log else { return };
    for run in pages.chunk_by(|a, b| a + 1 == *b) {
        log.stored(group, chain, tokens, run[0]..run[0] + run.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_sequence_is_looked_up_again_only_after_a_release_or_a_prefill() {
        let mut cache = Cache::new(CacheLayout { groups: vec![CacheGroup::Full], blocks: 10 }, 0);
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
