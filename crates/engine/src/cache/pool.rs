//! The arena's blocks. Each is held by sequences, or kept only for its contents, or free.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::events::EventLog;
use super::hash::PageHash;

/// The records of this many blocks get their address space at once, since moving them later would stall a step.
const RESERVED_BLOCKS: usize = 1 << 21;

/// A block's contents, by the hash of all the tokens that led up to them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    /// A page of the group with this index.
    Page(usize, PageHash),
    /// The part of a snapshot with this index.
    State(usize, PageHash),
}

#[derive(Default)]
struct Block {
    holders: u32,
    key: Option<Key>,
    /// Its place in `idle`.
    released_at: u64,
    /// Whether its contents are soon to be replaced by later ones, and so are not worth offloading.
    is_transient: bool,
}

/// What a tier below has yet to hear of.
#[derive(Default)]
struct Journal {
    /// Blocks that were allocated, each with the contents that it has lost.
    allocated: Vec<(u32, Option<Key>)>,
    /// Cached blocks that have lost their last holder.
    released: VecDeque<u32>,
}

pub struct Pool {
    total: usize,
    /// Only the blocks that have ever been used: the others cost no memory, here or in the arena.
    blocks: Vec<Block>,
    free: Vec<u32>,
    /// Cached blocks that nobody holds, least recently used first.
    idle: BTreeMap<u64, u32>,
    cached: HashMap<Key, u32>,
    clock: u64,
    journal: Option<Journal>,
    pub log: Option<EventLog>,
}

impl Pool {
    pub fn new(total: usize) -> Self {
        Self {
            total,
            blocks: Vec::with_capacity(total.min(RESERVED_BLOCKS)),
            free: Vec::new(),
            idle: BTreeMap::new(),
            cached: HashMap::new(),
            clock: 0,
            journal: None,
            log: None,
        }
    }

    pub fn keep_journal(&mut self) {
        self.journal = Some(Journal::default());
    }

    /// Frees all blocks, none of which may be held. Any journal and log are emptied and go on.
    pub fn clear(&mut self) {
        let mut log = self.log.take();
        log.iter_mut().for_each(|log| log.events.clear());
        *self =
            Self { journal: self.journal.as_ref().map(|_| Journal::default()), log, ..Self::new(self.total) };
    }

    pub fn cached(&self) -> usize {
        self.cached.len()
    }

    /// Since the last call: each block that was allocated, with any contents that it has lost and that are worth
    /// keeping.
    pub fn take_allocations(&mut self) -> Vec<(u32, Option<Key>)> {
        self.journal.as_mut().map_or(Vec::new(), |journal| std::mem::take(&mut journal.allocated))
    }

    /// At most this many blocks are to come from [`Self::next_released`].
    pub fn released(&self) -> usize {
        self.journal.as_ref().map_or(0, |journal| journal.released.len())
    }

    /// Cached blocks that nobody holds, in the order in which they became so.
    pub fn next_released(&mut self) -> Option<(u32, Key)> {
        let released = &mut self.journal.as_mut()?.released;
        std::iter::from_fn(|| released.pop_front()).find_map(|id| {
            let block = &self.blocks[id as usize];
            Some((id, block.key.filter(|_| block.holders == 0 && !block.is_transient)?))
        })
    }

    pub fn set_transient(&mut self, key: &Key, is_transient: bool) {
        self.cached.get(key).into_iter().for_each(|&id| self.blocks[id as usize].is_transient = is_transient);
    }

    pub fn available(&self) -> usize {
        self.total - self.blocks.len() + self.free.len() + self.idle.len()
    }

    /// Prefers a block that is already backed by memory, and evicts only when there is nothing else.
    pub fn allocate(&mut self) -> Option<u32> {
        let id = if let Some(id) = self.free.pop() {
            id
        } else if self.blocks.len() < self.total {
            self.blocks.push(Block::default());
            self.blocks.len() as u32 - 1
        } else {
            self.idle.pop_first()?.1
        };
        let block = &mut self.blocks[id as usize];
        if let Some(key) = block.key {
            self.cached.remove(&key);
            self.log.iter_mut().for_each(|log| log.removed(key));
        }
        let lost = block.key.filter(|_| !block.is_transient);
        self.journal.iter_mut().for_each(|journal| journal.allocated.push((id, lost)));
        *block = Block { holders: 1, ..Block::default() };
        Some(id)
    }

    pub fn holders(&self, id: u32) -> u32 {
        self.blocks[id as usize].holders
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.cached.contains_key(key)
    }

    /// Holds the cached block with these contents.
    pub fn share(&mut self, key: &Key) -> Option<u32> {
        let id = *self.cached.get(key)?;
        let block = &mut self.blocks[id as usize];
        if block.holders == 0 {
            self.idle.remove(&block.released_at);
        }
        block.holders += 1;
        Some(id)
    }

    /// Makes a cached block the last to be evicted.
    pub fn touch(&mut self, key: &Key) {
        self.share(key).into_iter().for_each(|id| self.release(id));
    }

    /// Frees a cached block, unless someone holds it. It logs no event.
    pub fn forget(&mut self, key: &Key) {
        let Some(&id) = self.cached.get(key).filter(|&&id| self.blocks[id as usize].holders == 0) else {
            return;
        };
        let block = &mut self.blocks[id as usize];
        block.key = None;
        self.cached.remove(key);
        self.idle.remove(&block.released_at);
        self.free.push(id);
    }

    /// Makes a block findable, unless someone holds another with the same contents. Returns whether those are new.
    pub fn publish(&mut self, id: u32, key: Key) -> bool {
        let is_new = !self.contains(&key);
        self.forget(&key);
        if *self.cached.entry(key).or_insert(id) == id {
            self.blocks[id as usize].key = Some(key);
        }
        is_new
    }

    pub fn release(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        if block.holders == 0 && block.key.is_some() {
            self.clock += 1;
            block.released_at = self.clock;
            self.idle.insert(self.clock, id);
            self.journal
                .iter_mut()
                .filter(|_| !block.is_transient)
                .for_each(|journal| journal.released.push_back(id));
        } else if block.holders == 0 {
            self.free.push(id);
        }
    }
}
