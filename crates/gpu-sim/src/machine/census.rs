//! Counts what a launch does with memory. Unlike a time, that is the same here as on a card.

use std::collections::HashMap;
use std::fmt;

use super::{Lanes, Mask, Space, lanes_of};

/// Global memory moves in pieces of these many bytes.
const SECTOR: u64 = 32;
/// The banks of shared memory. Each gives one word in a turn.
const BANKS: u64 = 32;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Default)]
pub struct Census {
    /// The sectors that were read, and those that were written, as a bit in a word for every 64.
    sectors: [HashMap<u64, u64>; 2],
    /// Bytes that threads have asked of global memory. A warp that asks for one address counts once.
    loaded: usize,
    /// The part of `loaded` that came 16 bytes at a time.
    loaded_wide: usize,
    /// Turns of shared memory, and how many of them only bank conflicts have caused.
    turns: usize,
    conflicts: usize,
}

impl Census {
    /// One instruction of one warp, in which each active lane touches `size` bytes at its base plus `offset`.
    pub fn count(
        &mut self,
        (space, access, size): (Space, Access, usize),
        (bases, offset): (&Lanes, u64),
        active: Mask,
    ) {
        let addresses = |lanes: Mask| lanes_of(lanes).map(|lane| bases[lane].wrapping_add(offset));
        let Some(first) = addresses(active).next() else { return };
        match space.resolve(first, 1) {
            Ok(Space::Global) => {
                for sector in addresses(active).map(|address| address / SECTOR) {
                    *self.sectors[access as usize].entry(sector / 64).or_default() |= 1 << (sector % 64);
                }
                if access == Access::Read {
                    let is_uniform = addresses(active).all(|address| address == first);
                    let bytes = size * if is_uniform { 1 } else { active.count_ones() as usize };
                    self.loaded += bytes;
                    self.loaded_wide += if size == 16 { bytes } else { 0 };
                }
            }
            Ok(Space::Shared) => {
                // Wide accesses go half or a quarter of a warp at a time.
                let together = (4 * BANKS as usize / size).min(32);
                for start in (0..32).step_by(together) {
                    let turns = turns(addresses(active & (Mask::MAX >> (32 - together)) << start), size);
                    self.turns += turns;
                    self.conflicts += turns.saturating_sub(1);
                }
            }
            _ => {}
        }
    }
}

/// The most different words that any one bank is asked for.
fn turns(addresses: impl Iterator<Item = u64>, size: usize) -> usize {
    let mut words: Vec<u64> = addresses.flat_map(|address| (address / 4..).take(size.div_ceil(4))).collect();
    words.sort_unstable_by_key(|&word| (word % BANKS, word));
    words.dedup();
    words.chunk_by(|a, b| a % BANKS == b % BANKS).map(<[u64]>::len).max().unwrap_or(0)
}

impl fmt::Display for Census {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { loaded, loaded_wide, turns, conflicts, .. } = self;
        let bytes = |sectors: &HashMap<u64, u64>| {
            SECTOR * sectors.values().map(|bits| u64::from(bits.count_ones())).sum::<u64>()
        };
        let [read, written] = self.sectors.each_ref().map(bytes);
        write!(out, "read={read} written={written} loaded={loaded} wide={loaded_wide} ")?;
        write!(out, "turns={turns} conflicts={conflicts}")
    }
}
