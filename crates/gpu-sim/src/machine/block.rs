//! The memory that a running block can reach.

use super::{
    Access, Census, Lanes, Mask, RecentWrites, Shared, Space, Trap, Writing, copied, lanes_of, per_lane,
};
use crate::error::fault;
use crate::memory::Memory;

#[inline(always)]
fn masked<const N: usize>(mut bytes: [u8; N], mask: u8) -> [u8; N] {
    bytes.iter_mut().for_each(|byte| *byte ^= mask);
    bytes
}

pub struct Block<'a> {
    pub memory: &'a mut Memory,
    pub shared: &'a mut Shared,
    pub census: Option<&'a mut Census>,
    pub parameters: &'a [u8],
    /// The local memory of each thread, one after another.
    pub local: Vec<u8>,
    pub local_per_thread: usize,
    /// Kept only on a card with programmatic dependent launch.
    pub recent_writes: Option<&'a mut RecentWrites>,
    /// Whether this launch may overlap those before it.
    pub overlaps: bool,
    /// The running warp's lanes that have run `griddepcontrol.wait`, and whether any thread of the launch has.
    pub waited: Mask,
    pub has_waited: bool,
}

impl Block<'_> {
    #[inline(always)]
    fn is_recently_written(&self, address: u64) -> bool {
        self.overlaps && self.recent_writes.as_ref().is_some_and(|writes| writes.has(address))
    }

    #[inline(always)]
    fn is_early(&self, thread: usize) -> bool {
        self.overlaps && self.waited >> (thread % 32) & 1 == 0
    }

    /// [`Census::count`], if one is being taken.
    #[inline(always)]
    pub fn count(&mut self, kind: (Space, Access, usize), addresses: (&Lanes, u64), active: Mask) {
        if let Some(census) = &mut self.census {
            census.count(kind, addresses, active);
        }
    }

    #[inline(always)]
    pub fn load<const N: usize>(
        &mut self,
        space: Space,
        address: u64,
        thread: usize,
        out: &mut [u8; N],
    ) -> Result<(), String> {
        match space.resolve(address, N)? {
            Space::Shared => *out = *self.shared.read(address as u32, thread, false)?,
            Space::Local => *out = *self.local(address, thread)?,
            Space::Parameter => {
                match self.parameters.get(address as u32 as usize..).and_then(<[u8]>::first_chunk) {
                    Some(bytes) => *out = *bytes,
                    None => fault!("out of bounds: {N} bytes at offset {} of the parameters", address as i32),
                }
            }
            _ if self.is_early(thread) && self.is_recently_written(address) => {
                fault!("reads what an earlier kernel writes, before griddepcontrol.wait")
            }
            _ => {
                let (stored, mask) = self.memory.stored(address, N)?;
                *out = masked(copied(stored), mask);
            }
        }
        Ok(())
    }

    /// Loads for each of the `active` lanes.
    #[inline(always)]
    pub fn load_lanes<const N: usize>(
        &mut self,
        (space, is_read_only): (Space, bool),
        (bases, offset): (&Lanes, u64),
        (first_thread, active): (usize, Mask),
        loaded: &mut [[u8; N]; 32],
    ) -> Result<(), Trap> {
        if space == Space::Global
            && active.count_ones() > 1
            && self.load_together((bases, offset), active, is_read_only, loaded).is_some()
        {
            return Ok(());
        }
        for lane in lanes_of(active) {
            let (address, trap) = (bases[lane].wrapping_add(offset), |cause| Trap { lane, cause });
            if is_read_only && self.is_recently_written(address) {
                return Err(trap("loads as read-only what an overlapping kernel writes".into()));
            }
            self.load(space, address, first_thread + lane, &mut loaded[lane]).map_err(trap)?;
        }
        Ok(())
    }

    /// The same from global memory with one check for all lanes, which gives `None` if any of them may fault.
    #[inline(always)]
    fn load_together<const N: usize>(
        &mut self,
        (bases, offset): (&Lanes, u64),
        active: Mask,
        is_read_only: bool,
        loaded: &mut [[u8; N]; 32],
    ) -> Option<()> {
        let first = bases[active.trailing_zeros() as usize % 32];
        let addresses =
            per_lane(|lane| if active >> lane & 1 == 1 { bases[lane] } else { first }.wrapping_add(offset));
        let (lowest, highest, bits) =
            addresses.iter().fold((u64::MAX, 0, 0), |(lowest, highest, bits), &at| {
                (lowest.min(at), highest.max(at), bits | at)
            });
        let may_be_early = self.overlaps && (is_read_only || active & !self.waited != 0);
        if !bits.is_multiple_of(N as u64)
            || (may_be_early && self.recent_writes.as_ref().is_some_and(|writes| writes.has_any_near(lowest)))
        {
            return None;
        }
        let (stored, mask) =
            self.memory.stored(lowest, ((highest - lowest) as usize).checked_add(N)?).ok()?;
        let stored = stored.as_chunks::<N>().0;
        for (bytes, address) in loaded.iter_mut().zip(addresses) {
            *bytes = masked(stored[(address - lowest) as usize / N], mask);
        }
        Some(())
    }

    /// Replaces `N` bytes with a function of them.
    #[inline(always)]
    pub fn update<const N: usize>(
        &mut self,
        space: Space,
        address: u64,
        thread: usize,
        writing: Writing,
        change: impl FnOnce([u8; N]) -> [u8; N],
    ) -> Result<(), String> {
        match space.resolve(address, N)? {
            Space::Shared => _ = self.shared.write(address as u32, thread, writing, change)?,
            Space::Local => self.local(address, thread).map(|bytes| *bytes = change(*bytes))?,
            Space::Parameter => fault!("a kernel's parameters are read-only"),
            _ if self.is_early(thread) => fault!("writes global memory before griddepcontrol.wait"),
            _ => {
                if let Some(writes) = &mut self.recent_writes {
                    writes.add(address);
                }
                let (stored, mask) = self.memory.stored(address, N)?;
                let new = change(masked(copied(stored), mask));
                stored.copy_from_slice(&masked(new, mask));
            }
        }
        Ok(())
    }

    fn local<const N: usize>(&mut self, address: u64, thread: usize) -> Result<&mut [u8; N], String> {
        let own = &mut self.local[thread * self.local_per_thread..][..self.local_per_thread];
        let bytes = own.get_mut(address as u32 as usize..).and_then(<[u8]>::first_chunk_mut);
        bytes.ok_or_else(|| format!("out of bounds: {N} bytes at offset {} of local memory", address as i32))
    }
}
