//! The cache's second tier, in host memory.
//!
//! A cached block is copied there soon after its last holder lets go of it, which is long before it is evicted. So a
//! step waits for a copy only if the cache is so full that it takes such a block at once. A sequence whose blocks are
//! on their way back is left out of the steps until they have come.

use std::collections::HashSet;

use super::pool::{Key, Pool};
use crate::{BlockCopy, OffloadStats};

/// Released blocks are stored in copies of this many. A step that needs one of them waits only for its copy.
const BLOCKS_PER_COPY: usize = 64;
/// The most stores that start beside one step. A restore may have to queue behind them.
const COPIES_AT_ONCE: usize = 4;

/// What an executor is to do before a step.
#[derive(Default)]
pub struct Copies {
    pub copies: Vec<BlockCopy>,
    /// The ticket that the step has to wait for.
    pub awaited: Option<u64>,
    pub stats: OffloadStats,
}

/// The latest copies that involve one of the device's blocks.
#[derive(Clone, Copy, Default)]
struct Tickets {
    /// The latest copy into the block.
    filled: u64,
    /// The latest copy into the block or out of it.
    used: u64,
}

pub struct HostTier {
    pub pool: Pool,
    tickets: Vec<Tickets>,
    /// A plan's first ticket is for the blocks that it has evicted, and its second for those that it restores.
    next_ticket: u64,
    /// No step has to wait for any copy before this one.
    first_pending: u64,
    loads: Vec<[u32; 2]>,
    /// Host blocks that are held until the plan is made, so that none of its copies overwrites what another is to read.
    held: Vec<u32>,
}

impl HostTier {
    pub fn new(pool: Pool, device_blocks: usize) -> Self {
        let (tickets, loads, held) = (vec![Tickets::default(); device_blocks], Vec::new(), Vec::new());
        Self { pool, tickets, next_ticket: 1, first_pending: 1, loads, held }
    }

    pub fn has_pending_copies(&self) -> bool {
        self.first_pending < self.next_ticket
    }

    pub fn is_pending(&self, ticket: u64) -> bool {
        ticket >= self.first_pending
    }

    /// Takes the answer of [`crate::Executor::unfinished_copy`].
    pub fn note_unfinished(&mut self, ticket: Option<u64>) {
        self.first_pending = self.first_pending.max(ticket.unwrap_or(self.next_ticket));
    }

    /// The ticket after which a cached block of the device can be read.
    pub fn filled_at(&self, block: u32) -> u64 {
        self.tickets[block as usize].filled
    }

    /// Gets a block of the `device` for contents that are here, and plans its copy.
    pub fn restore(&mut self, device: &mut Pool, key: Key) -> Option<u32> {
        let source = self.pool.share(&key)?;
        self.held.push(source);
        let (block, ticket) = (device.allocate()?, self.next_ticket + 1);
        device.publish(block, key);
        self.tickets[block as usize] = Tickets { filled: ticket, used: ticket };
        self.loads.push([block, source]);
        Some(block)
    }

    /// A block here for these contents, unless they are here already or there is no room.
    fn place(&mut self, key: Key) -> Option<u32> {
        if self.pool.contains(&key) {
            self.pool.touch(&key);
            return None;
        }
        let block = self.pool.allocate()?;
        self.pool.publish(block, key);
        self.pool.log.iter_mut().for_each(|log| log.stored_on_host(key));
        self.held.push(block);
        Some(block)
    }

    /// The copies that a finished plan needs. If the engine `is_idle`, nothing is left for later.
    pub fn take_copies(&mut self, device: &mut Pool, is_idle: bool) -> Copies {
        let (first, is_quiet) = (self.next_ticket, !self.has_pending_copies());
        let (mut rescued, mut awaited) = (Vec::new(), 0);
        let restored: HashSet<u32> = self.loads.iter().map(|pair| pair[0]).collect();
        for (block, evicted) in device.take_allocations() {
            let target = evicted.and_then(|key| self.place(key));
            rescued.extend(target.map(|target| [block, target]));
            // Copies are in order among themselves.
            if !restored.contains(&block) {
                awaited =
                    awaited.max(if target.is_some() { first } else { self.tickets[block as usize].used });
            }
        }
        let mut stores = Vec::new();
        let most = if is_idle { usize::MAX } else { COPIES_AT_ONCE * BLOCKS_PER_COPY };
        if is_idle || (is_quiet && device.released() >= BLOCKS_PER_COPY) {
            while stores.len() < most
                && let Some((block, key)) = device.next_released()
            {
                // Later copies may overwrite what earlier ones have stored, if the tier is that small.
                if stores.len().is_multiple_of(BLOCKS_PER_COPY) || self.pool.available() == 0 {
                    self.held.drain(..).for_each(|block| self.pool.release(block));
                    stores.resize(stores.len().next_multiple_of(BLOCKS_PER_COPY), None);
                }
                stores.extend(self.place(key).map(|target| Some([block, target])));
            }
        }
        self.held.drain(..).for_each(|block| self.pool.release(block));

        let stores =
            stores.chunks(BLOCKS_PER_COPY).map(|pairs| (true, pairs.iter().flatten().copied().collect()));
        let all = [(true, rescued), (false, std::mem::take(&mut self.loads))].into_iter().chain(stores);
        let copies =
            (first..).zip(all).map(|(ticket, (to_host, pairs))| BlockCopy { ticket, to_host, pairs });
        let copies = Vec::from_iter(copies.filter(|copy| !copy.pairs.is_empty()));
        let mut stats = OffloadStats { cached_blocks: self.pool.cached(), ..OffloadStats::default() };
        for BlockCopy { ticket, to_host, pairs } in &copies {
            pairs.iter().for_each(|pair| self.tickets[pair[0] as usize].used = *ticket);
            *if *to_host { &mut stats.stored_blocks } else { &mut stats.loaded_blocks } += pairs.len();
            self.next_ticket = ticket + 1;
        }
        Copies { copies, awaited: self.await_ticket(awaited), stats }
    }

    /// Returns the ticket if steps have yet to be made to wait for it, which the caller then has to do.
    pub fn await_ticket(&mut self, ticket: u64) -> Option<u64> {
        let pending = self.is_pending(ticket).then_some(ticket)?;
        self.first_pending = pending + 1;
        Some(pending)
    }
}
