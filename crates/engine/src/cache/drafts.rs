//! Room for drafts. Their pages need no undoing: the right tokens overwrite them. A recurrent state cannot be cut
//! back, so a step leaves a copy from before each draft, and one of those may take the state's place.

use std::ops::Range;

use super::{BlockTables, Cache};

impl Cache {
    /// Gets the blocks for as many of these drafts as there is room for, in a step that starts no earlier than `start`.
    /// Returns how many.
    pub fn reserve_drafts(
        &mut self,
        block_tables: &mut BlockTables,
        start: usize,
        drafts: Range<usize>,
    ) -> usize {
        let size = self.layout.state_blocks();
        for (count, end) in (drafts.start + 1..=drafts.end).enumerate() {
            // An overlapped round takes over the draft states of the round before.
            let missing = if count < block_tables.draft_states.len() { 0 } else { size };
            if !self.reserve(block_tables, start..end) || self.pool.available() < missing {
                return count;
            }
            if missing > 0 {
                block_tables.draft_states.push((0..size).filter_map(|_| self.pool.allocate()).collect());
            }
        }
        drafts.len()
    }

    /// Makes the state the one before the first draft that was wrong, if any was, and lets go of the others.
    pub fn settle_drafts(&mut self, block_tables: &mut BlockTables, first_wrong: Option<usize>) {
        let before = first_wrong.and_then(|draft| block_tables.draft_states.get_mut(draft));
        if let (Some(group), Some(before)) = (self.layout.state_group(), before) {
            std::mem::swap(&mut block_tables.tables[group], before);
        }
        block_tables.draft_states.drain(..).flatten().for_each(|block| self.pool.release(block));
    }
}
