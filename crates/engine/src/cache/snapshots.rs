//! Copies of a recurrent state, from which a later sequence can resume.
//!
//! A state cannot be cut back, and is as large as many pages, so it is copied only at the page boundaries where
//! reuse happens. Each block of a snapshot is cached and evicted like a page, and the snapshot is there while they
//! all are. Unlike a page, one cannot be read in the step that writes it.
//!
//! Most take only memory that no sequence needs. But a busy cache evicts those within a few steps, so a sequence
//! holds on to the one at the end of a beginning that it shares with others, as it does to that beginning's pages.

use std::ops::Range;

use super::hash::PageHash;
use super::pool::Key;
use super::{BlockTables, Cache, PAGE_TOKENS, RELEASED};

/// Asks a step to keep the state as it is after the first `at` tokens of the sequence.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub at: usize,
    pub blocks: Vec<u32>,
    /// Whether it gives way to the next one of its reply.
    rolling: bool,
}

/// The snapshots that one sequence reads, writes and pins.
#[derive(Default)]
pub(super) struct Snapshots {
    /// What its first step reads in place of its own state.
    pub source: Vec<u32>,
    /// What its latest step writes.
    pub written: Vec<Snapshot>,
    /// Where others are likely to want one.
    pub marks: Vec<usize>,
    /// The mark where it leaves what others have computed.
    pub fork: Option<usize>,
    /// The snapshot that it keeps for those who share its beginning.
    pub pinned: Vec<u32>,
    /// The latest snapshot of its reply, which the next one replaces.
    rolling: Option<PageHash>,
}

pub(super) fn page_start(position: usize) -> usize {
    position / PAGE_TOKENS * PAGE_TOKENS
}

impl Cache {
    pub(super) fn snapshot_keys(&self, hash: PageHash) -> impl Iterator<Item = Key> + use<> {
        (0..self.layout.state_blocks()).map(move |part| Key::State(part, hash))
    }

    pub(super) fn has_snapshot(&self, hash: PageHash) -> bool {
        self.snapshot_keys(hash).all(|key| self.contains(&key))
    }

    /// Holds a snapshot, if it is there, in place of any that `pinned` holds.
    pub(super) fn pin_snapshot(&mut self, hash: PageHash, pinned: &mut Vec<u32>) {
        if self.has_snapshot(hash) {
            let blocks = self.snapshot_keys(hash).filter_map(|key| self.pool.share(&key)).collect();
            std::mem::replace(pinned, blocks).into_iter().for_each(|block| self.pool.release(block));
        }
    }

    /// Lets go of the sequence's pinned snapshot if nothing else holds it. Returns whether it did.
    pub fn unpin_lone_snapshot(&mut self, block_tables: &mut BlockTables) -> bool {
        let pinned = &mut block_tables.snapshots.pinned;
        let lone = pinned.first().is_some_and(|&block| self.pool.holders(block) == 1);
        if lone {
            pinned.drain(..).for_each(|block| self.pool.release(block));
        }
        lone
    }

    /// Whether there is such a snapshot, which then counts as just used.
    pub(super) fn touch_snapshot(&mut self, hash: PageHash) -> bool {
        let there = self.has_snapshot(hash);
        self.snapshot_keys(hash)
            .filter(|_| there)
            .for_each(|key| self.pools().for_each(|pool| pool.touch(&key)));
        there
    }

    /// Notes the snapshots of a step that computes `step`. `known` may lack its last token. A reply can end at
    /// any token, so `reply_end`, how far it has come, moves one snapshot along with it.
    pub fn want_snapshots(
        &mut self,
        block_tables: &mut BlockTables,
        known: &[u32],
        step: Range<usize>,
        reply_end: Option<usize>,
    ) {
        let Some(chain) = block_tables.chain.as_mut().filter(|_| self.layout.state_blocks() > 0) else {
            return;
        };
        let marked = block_tables.snapshots.marks.iter().map(|&at| (at, false));
        let mut wanted: Vec<_> = marked.chain(reply_end.map(|end| (page_start(end), true))).collect();
        wanted.retain(|&(at, _)| step.start < at && at <= step.end);
        wanted.sort_unstable();
        wanted.dedup_by_key(|&mut (at, _)| at);
        for (at, rolling) in wanted {
            let hash = chain.of(known).get(at / PAGE_TOKENS - 1);
            if hash.is_none_or(|&hash| !self.touch_snapshot(hash) && self.coming.insert(hash)) {
                block_tables.snapshots.written.push(Snapshot { at, blocks: Vec::new(), rolling });
            }
        }
    }

    /// Gives the wanted snapshots their blocks, or drops them. It is called once all of the step's sequences have their
    /// own blocks. Snapshots past the `certain` tokens depend on drafts.
    pub fn grant_snapshots(&mut self, block_tables: &mut BlockTables, certain: usize) {
        let (Snapshots { written, rolling, .. }, size) =
            (&mut block_tables.snapshots, self.layout.state_blocks());
        written.retain_mut(|snapshot| {
            // It was granted to the round in flight. The next round writes it again if the accepted drafts end before
            // it.
            if !snapshot.blocks.is_empty() {
                return true;
            }
            if self.pool.available() < size {
                return false;
            }
            if let Some(earlier) = rolling.take_if(|_| snapshot.rolling && snapshot.at <= certain) {
                self.snapshot_keys(earlier).for_each(|key| self.pool.forget(&key));
            }
            snapshot.blocks.extend((0..size).filter_map(|_| self.pool.allocate()));
            true
        });
    }

    /// Lets go of a sequence's snapshots as it ends or is preempted. Its reply's snapshot is then the last, and worth
    /// offloading.
    pub(super) fn release_snapshots(&mut self, block_tables: &mut BlockTables) {
        let Snapshots { source, pinned, rolling, .. } = &mut block_tables.snapshots;
        source
            .drain(..)
            .chain(pinned.drain(..))
            .filter(|&block| block != RELEASED)
            .for_each(|block| self.pool.release(block));
        if let Some(hash) = rolling.filter(|_| self.host.is_some()) {
            for key in self.snapshot_keys(hash) {
                self.pool.set_transient(&key, false);
                self.pool.touch(&key);
            }
        }
    }

    /// Once no more is planned for the sequence's latest step: offers what it writes, and lets go of what it reads.
    pub fn settle_snapshots(&mut self, block_tables: &mut BlockTables, computed: &[u32]) {
        self.settle_snapshots_before_drafts(block_tables, computed, 0);
    }

    /// [`Self::settle_snapshots`], except for the snapshots that depend on the `drafts` after the computed tokens.
    pub fn settle_snapshots_before_drafts(
        &mut self,
        block_tables: &mut BlockTables,
        computed: &[u32],
        drafts: usize,
    ) {
        let snapshots = &mut block_tables.snapshots;
        // A sequence that has had to wait for its first step has no state of its own yet.
        let own_state = self.layout.state_group().and_then(|group| block_tables.tables.get(group));
        if own_state.is_some_and(|blocks| !blocks.is_empty()) {
            snapshots.source.drain(..).for_each(|block| self.pool.release(block));
        }
        let open = computed.len() + 1..=computed.len() + drafts;
        for Snapshot { at, blocks, rolling } in
            snapshots.written.extract_if(.., |snapshot| !open.contains(&snapshot.at))
        {
            let chain = block_tables.chain.as_mut();
            if let Some(&hash) = chain.and_then(|chain| chain.of(computed).get(at / PAGE_TOKENS - 1)) {
                for (key, &block) in self.snapshot_keys(hash).zip(&blocks) {
                    self.pool.publish(block, key);
                    self.pool.set_transient(&key, rolling);
                }
                if rolling && let Some(earlier) = snapshots.rolling.replace(hash) {
                    self.snapshot_keys(earlier).for_each(|key| self.pool.forget(&key));
                }
                if snapshots.fork == Some(at) {
                    let known = std::mem::take(&mut self.forks).into_iter();
                    self.forks = known.filter(|&fork| self.has_snapshot(fork)).chain([hash]).collect();
                    self.pin_snapshot(hash, &mut snapshots.pinned);
                }
            }
            blocks.into_iter().for_each(|block| self.pool.release(block));
        }
    }
}
