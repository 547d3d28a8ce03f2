//! Room for drafts. Their pages need no undoing: the right tokens overwrite them. A recurrent state cannot be cut
//! back, so a step leaves a copy from before each draft, and one of those may take the state's place.

use std::ops::Range;

use super::{BlockTables, Cache, CacheGroup};

impl Cache {
    /// Gets the blocks for as many of these drafts, which follow one token, as there is room for. Returns how many.
    pub fn reserve_drafts(&mut self, block_tables: &mut BlockTables, drafts: Range<usize>) -> usize {
        let size = self.layout.state_blocks();
        for (count, end) in (drafts.start + 1..=drafts.end).enumerate() {
            if !self.reserve(block_tables, drafts.start - 1..end) || self.pool.available() < size {
                return count;
            }
            block_tables
                .draft_states
                .extend((size > 0).then(|| (0..size).filter_map(|_| self.pool.allocate()).collect()));
        }
        drafts.len()
    }

    /// Makes the state the one after the drafts that are `kept`.
    pub fn settle_drafts(&mut self, block_tables: &mut BlockTables, kept: usize) {
        let group = self.layout.groups.iter().position(|group| matches!(group, CacheGroup::State(_)));
        if let (Some(group), Some(fallback)) = (group, block_tables.draft_states.get_mut(kept)) {
            std::mem::swap(&mut block_tables.tables[group], fallback);
        }
        block_tables.draft_states.drain(..).flatten().for_each(|block| self.pool.release(block));
    }
}
