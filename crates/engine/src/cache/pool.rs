//! The arena's blocks. Each is held by sequences, or kept only for its contents, or free.

use std::collections::{BTreeMap, HashMap};

use super::hash::PageHash;

/// The records of these many get their address space at once, since moving them later would stall a step.
const RESERVED_BLOCKS: usize = 1 << 21;

/// A block's contents, by the hash of all the tokens that led up to them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    /// Of this group.
    Page(usize, PageHash),
    /// This part of a snapshot.
    State(usize, PageHash),
}

#[derive(Default)]
struct Block {
    holders: u32,
    key: Option<Key>,
    /// Its place in `idle`.
    released_at: u64,
}

pub struct Pool {
    total: usize,
    /// Only those that have ever been used: the others cost no memory, here or in the arena.
    blocks: Vec<Block>,
    free: Vec<u32>,
    /// Cached blocks that nobody holds, least recently used first.
    idle: BTreeMap<u64, u32>,
    cached: HashMap<Key, u32>,
    clock: u64,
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
        }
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
        if let Some(key) = block.key.take() {
            self.cached.remove(&key);
        }
        block.holders = 1;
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

    /// Frees a cached block, unless someone holds it.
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

    /// Makes a block findable, unless someone holds another with the same contents.
    pub fn publish(&mut self, id: u32, key: Key) {
        self.forget(&key);
        if *self.cached.entry(key).or_insert(id) == id {
            self.blocks[id as usize].key = Some(key);
        }
    }

    pub fn release(&mut self, id: u32) {
        let block = &mut self.blocks[id as usize];
        block.holders -= 1;
        if block.holders == 0 && block.key.is_some() {
            self.clock += 1;
            block.released_at = self.clock;
            self.idle.insert(self.clock, id);
        } else if block.holders == 0 {
            self.free.push(id);
        }
    }
}
