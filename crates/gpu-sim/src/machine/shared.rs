//! Shared memory, which remembers who last wrote and read each byte so as to find races.

use std::ops::Range;

use super::copied;
use super::ordering::{Ordering, Stamp, WARPS};
use crate::memory::POISON;

/// Each variable has a range of addresses to itself, so that an overrun does not reach its neighbour.
const VARIABLE_BITS: u32 = 20;

/// `wgmma`'s reads are kept track of in these pieces.
pub const ASYNC_ROW_BYTES: usize = 128;

// An access's stamp has, from the high bits down: the clock, which ticks at every barrier; the manner; the thread.
const THREAD: Stamp = 0x3FF;
const WARP: Stamp = 0x3E0;
const MANNER: Stamp = 3 << 10;
const TICK: Stamp = 1 << 12;

// Manners of writing.
const ATOMIC: Stamp = 1 << 10;
/// The whole stamp of a byte that `cp.async` has yet to deliver.
const IN_FLIGHT: Stamp = Stamp::MAX;

// Manners of reading.
/// By `ldmatrix`, which no lane of the warp can overtake.
const IN_STEP: Stamp = 1 << 10;
const SEVERAL_LANES: Stamp = 2 << 10;
const SEVERAL_WARPS: Stamp = 3 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Writing {
    Plain,
    Atomic,
    Asynchronous,
}

#[derive(Default)]
pub struct Shared {
    /// Each variable's address and its place in `bytes`.
    variables: Vec<(u32, Range<usize>)>,
    bytes: Vec<u8>,
    dirty: bool,
    writes: Vec<Stamp>,
    reads: Vec<Stamp>,
    clock: Stamp,
    /// The time of the last block barrier, and of each thread's last warp barrier.
    block_met: Stamp,
    warp_met: Vec<Stamp>,
    block_began: Stamp,
    pub ordering: Ordering,
    /// For each row, when each warp's last `wgmma` on it has ended. Empty until the block starts one.
    async_reads: Vec<[Stamp; WARPS]>,
}

impl Shared {
    /// The address of a kernel's `index`th variable, which is no better aligned than was declared.
    pub fn address(index: usize, alignment: usize) -> u32 {
        ((index + 1) << VARIABLE_BITS | alignment) as u32
    }

    /// Makes room for variables, given as addresses and sizes.
    pub fn arrange(&mut self, variables: impl Iterator<Item = (u32, usize)>) {
        let mut end = 0;
        self.variables.clear();
        for (address, size) in variables {
            self.variables.push((address, end..end + size));
            end += size.next_multiple_of(16);
        }
        self.bytes.resize(end, POISON);
        // Stamps of earlier launches can stay: they are older than any block's start.
        self.writes.resize(end.max(self.writes.len()), 0);
        self.reads.resize(self.writes.len(), 0);
        self.warp_met.resize(THREAD as usize + 1, 0);
    }

    /// Whether the block has written anything.
    pub fn is_dirty(&self) -> bool {
        self.dirty
    }

    pub fn start_block(&mut self) {
        if std::mem::take(&mut self.dirty) {
            self.bytes.fill(POISON);
        }
        self.ordering.clear();
        self.async_reads.clear();
        self.block_barrier();
        self.block_began = self.block_met;
    }

    pub fn block_barrier(&mut self) {
        self.block_met = self.tick();
        self.ordering.block_barrier();
    }

    pub fn arrive(&mut self, mbarrier: u32, warp: usize) -> Result<(), String> {
        let now = self.tick();
        self.ordering.arrive(mbarrier, warp, now)
    }

    pub fn fence_proxy(&mut self, warp: usize) {
        let now = self.tick();
        self.ordering.fence_proxy(warp, now, self.block_met);
    }

    /// Reads 16 bytes for a `wgmma`, and returns their row too. A descriptor has room only for an offset, which is
    /// taken to be in the largest variable.
    pub fn read_async(&mut self, offset: u32, thread: usize) -> Result<([u8; 16], usize), String> {
        let largest =
            self.variables.iter().max_by_key(|(_, place)| place.len()).map_or(0, |variable| variable.0);
        let at = self.locate(largest >> VARIABLE_BITS << VARIABLE_BITS | offset, 16)?;
        // The bytes of one access have one stamp, and no store is narrower than an element.
        for &write in self.writes[at..][..16].iter().step_by(2).filter(|&&write| write >= self.block_began) {
            if write == IN_FLIGHT || self.races(write, thread) {
                return Err(race("reads", write, "wrote"));
            }
            if self.ordering.view(thread / 32).is_none_or(|view| write >= view.fenced[warp_of(write)]) {
                return Err(format!(
                    "reads what thread {} wrote, with no fence.proxy.async between",
                    write & THREAD
                ));
            }
        }
        self.async_reads.resize(self.bytes.len().div_ceil(ASYNC_ROW_BYTES), [0; WARPS]);
        self.async_reads[at / ASYNC_ROW_BYTES][thread / 32] = IN_FLIGHT;
        Ok((copied(&self.bytes[at..]), at / ASYNC_ROW_BYTES))
    }

    pub fn end_async_reads(
        &mut self,
        warp: usize,
        ended: impl Iterator<Item = usize>,
        held: impl Iterator<Item = usize>,
    ) {
        ended.for_each(|row| self.async_reads[row][warp] = self.clock);
        held.for_each(|row| self.async_reads[row][warp] = IN_FLIGHT);
    }

    fn check_async_reads(&self, at: usize, thread: usize) -> Result<(), String> {
        let is_unordered = |&(warp, &ended): &(usize, &Stamp)| {
            ended == IN_FLIGHT
                || (warp != thread / 32 && ended >= self.block_met && !self.is_ordered(ended, warp, thread))
        };
        match self
            .async_reads
            .get(at / ASYNC_ROW_BYTES)
            .and_then(|row| row.iter().enumerate().find(is_unordered))
        {
            Some((warp, _)) => Err(format!("overwrites what a wgmma of warp {warp} may still read")),
            None => Ok(()),
        }
    }

    /// Whether `mbarrier`s put what a warp did at an earlier time before what this thread does now.
    fn is_ordered(&self, earlier: Stamp, warp: usize, thread: usize) -> bool {
        self.ordering.view(thread / 32).is_some_and(|view| earlier < view.ordered[warp])
    }

    pub fn warp_barrier(&mut self, threads: impl Iterator<Item = usize>) {
        let now = self.tick();
        threads.for_each(|thread| self.warp_met[thread] = now);
    }

    fn tick(&mut self) -> Stamp {
        // Twice in a million barriers the clock starts over, though not under a block with `mbarrier`s. Forgetting can
        // hide a race, but not invent one.
        if self.clock >= IN_FLIGHT / 2 && !self.ordering.is_used() {
            let stamps = self.writes.iter_mut().chain(&mut self.reads).chain(&mut self.warp_met);
            stamps.filter(|stamp| **stamp != IN_FLIGHT).for_each(|stamp| *stamp = 0);
            (self.clock, self.block_met, self.block_began) = (0, TICK, TICK);
        }
        self.clock += TICK;
        self.clock
    }

    #[inline(always)]
    fn locate(&self, address: u32, size: usize) -> Result<usize, String> {
        let index = ((address >> VARIABLE_BITS) as usize).wrapping_sub(1);
        let Some((start, place)) = self.variables.get(index) else {
            return Err(format!("out of bounds: {address:#x} is in no shared variable"));
        };
        let offset = address.wrapping_sub(*start);
        if offset as usize + size > place.len() {
            let (offset, length) = (offset as i32, place.len());
            return Err(format!(
                "out of bounds: {size} bytes at offset {offset} of a shared variable of {length}"
            ));
        }
        Ok(place.start + offset as usize)
    }

    #[inline(always)]
    pub fn read<const N: usize>(
        &mut self,
        address: u32,
        thread: usize,
        in_step: bool,
    ) -> Result<&[u8; N], String> {
        let (at, block_met) = (self.locate(address, N)?, self.block_met);
        if latest(&self.writes[at..][..N]) >= block_met {
            self.check_read(at..at + N, thread)?;
        }
        let (now, warp_met) = (self.clock | thread as Stamp, self.warp_met[thread]);
        let (alone, with_lanes) = if in_step { (IN_STEP, IN_STEP) } else { (0, SEVERAL_LANES) };
        for stamp in &mut self.reads[at..][..N] {
            let (manner, differs) = (*stamp & MANNER, *stamp ^ now);
            let recent = *stamp >= block_met;
            let by_other_warp = recent & ((differs & WARP != 0) | (manner == SEVERAL_WARPS));
            let by_other_lane = recent
                & (*stamp >= warp_met)
                & (manner != IN_STEP)
                & ((differs & THREAD != 0) | (manner == SEVERAL_LANES));
            let in_warp = if by_other_lane { with_lanes } else { alone };
            *stamp = now | if by_other_warp { SEVERAL_WARPS } else { in_warp };
        }
        Ok(&self.bytes[at..][..N].as_chunks().0[0])
    }

    /// Replaces `N` bytes with a function of them, and returns their place.
    #[inline(always)]
    pub fn write<const N: usize>(
        &mut self,
        address: u32,
        thread: usize,
        writing: Writing,
        change: impl FnOnce([u8; N]) -> [u8; N],
    ) -> Result<Range<usize>, String> {
        let at = self.locate(address, N)?;
        let new = change(copied(&self.bytes[at..]));
        if latest(&self.writes[at..][..N]).max(latest(&self.reads[at..][..N])) >= self.block_met {
            self.check_write(at, &new, thread, writing)?;
        }
        if !self.async_reads.is_empty() {
            self.check_async_reads(at, thread)?;
        }
        // Storing an asynchronous copy at once is safe, as any look at it before it lands is a fault.
        self.bytes[at..][..N].copy_from_slice(&new);
        self.writes[at..][..N].fill(match writing {
            Writing::Plain => self.clock | thread as Stamp,
            Writing::Atomic => self.clock | ATOMIC | thread as Stamp,
            Writing::Asynchronous => IN_FLIGHT,
        });
        self.dirty = true;
        Ok(at..at + N)
    }

    /// Completes an asynchronous copy, which from now on is a write by the thread that waited for it.
    pub fn land(&mut self, place: Range<usize>, thread: usize) {
        self.writes[place].fill(self.clock | thread as Stamp);
    }

    /// Whether no barrier separates an earlier access from what a thread does now.
    fn races(&self, earlier: Stamp, thread: usize) -> bool {
        let other = (earlier & THREAD) as usize;
        let met_in_warp =
            other / 32 == thread / 32 && earlier < self.warp_met[thread].min(self.warp_met[other]);
        earlier >= self.block_met
            && other != thread
            && !met_in_warp
            && !self.is_ordered(earlier, other / 32, thread)
    }

    fn check_read(&self, place: Range<usize>, thread: usize) -> Result<(), String> {
        match self.writes[place].iter().find(|&&write| write == IN_FLIGHT || self.races(write, thread)) {
            Some(&write) => Err(race("reads", write, "wrote")),
            None => Ok(()),
        }
    }

    fn check_write(&self, at: usize, new: &[u8], thread: usize, writing: Writing) -> Result<(), String> {
        for (at, &byte) in (at..).zip(new) {
            let (write, read, unchanged) = (self.writes[at], self.reads[at], self.bytes[at] == byte);
            let benign = match (write == IN_FLIGHT, write & MANNER == ATOMIC, writing) {
                (true, _, writing) => unchanged && writing == Writing::Asynchronous,
                (_, true, Writing::Atomic) => true,
                (_, false, Writing::Plain | Writing::Asynchronous) if unchanged => true,
                _ => !self.races(write, thread),
            };
            if !benign {
                return Err(race("overwrites", write, "wrote"));
            }
            let other_warp = (read ^ thread as Stamp) & WARP != 0;
            let unordered = match read & MANNER {
                IN_STEP => other_warp,
                SEVERAL_LANES => other_warp || read >= self.warp_met[thread],
                SEVERAL_WARPS => true,
                _ => self.races(read, thread),
            };
            if read >= self.block_met && unordered && !self.is_ordered(read, warp_of(read), thread) {
                return Err(race(
                    "overwrites",
                    read,
                    if read & SEVERAL_LANES == 0 { "read" } else { "and others read" },
                ));
            }
        }
        Ok(())
    }
}

fn warp_of(stamp: Stamp) -> usize {
    (stamp & THREAD) as usize / 32
}

#[inline(always)]
fn latest(stamps: &[Stamp]) -> Stamp {
    stamps.iter().fold(0, |latest, &stamp| latest.max(stamp))
}

#[cold]
fn race(does: &str, earlier: Stamp, did: &str) -> String {
    if earlier == IN_FLIGHT {
        return format!("{does} the destination of a cp.async that has not been waited for");
    }
    format!("shared-memory race: {does} what thread {} {did}, with no barrier between", earlier & THREAD)
}
