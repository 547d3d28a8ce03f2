//! Programmatic dependent launch. Kernels run one after another here, so the simulator checks what would go wrong if
//! they did overlap: any kernel since the stream's last ordinary boundary may still be running until a thread waits.

use std::collections::HashMap;
use std::ops::Range;

use crate::memory::allocation_of;

const GRAIN: u64 = 16;

/// The global memory that a stream's kernels have written since its last ordinary boundary.
#[derive(Default)]
pub struct RecentWrites {
    /// A bit for each grain, in words of 64.
    grains: HashMap<u64, u64>,
    /// The word that was written last, which is not in `grains` yet.
    latest: (u64, u64),
    /// The allocations that have been written to, sorted. Most reads are of weights, which this rules out quickly.
    allocations: Vec<usize>,
}

impl RecentWrites {
    #[inline]
    pub fn add(&mut self, address: u64) {
        let (word, bit) = (address / GRAIN / 64, 1 << (address / GRAIN % 64));
        if word != self.latest.0 {
            let (earlier, bits) = std::mem::replace(&mut self.latest, (word, 0));
            *self.grains.entry(earlier).or_default() |= bits;
            if let Err(place) = self.allocations.binary_search(&allocation_of(address)) {
                self.allocations.insert(place, allocation_of(address));
            }
        }
        self.latest.1 |= bit;
    }

    pub fn add_all(&mut self, addresses: Range<u64>) {
        addresses.step_by(GRAIN as usize).for_each(|address| self.add(address));
    }

    /// Whether any of the address's allocation has been written.
    #[inline]
    pub fn has_any_near(&self, address: u64) -> bool {
        self.allocations.binary_search(&allocation_of(address)).is_ok()
    }

    #[inline]
    pub fn has(&self, address: u64) -> bool {
        let (word, bit) = (address / GRAIN / 64, 1 << (address / GRAIN % 64));
        self.has_any_near(address)
            && ((word == self.latest.0 && self.latest.1 & bit != 0)
                || self.grains.get(&word).is_some_and(|bits| bits & bit != 0))
    }
}
