//! Divides pieces of work so that each thread goes through consecutive ones, which keeps its stream from memory
//! unbroken, and yet all threads finish together.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Part `index` of `total` cut into nearly equal `parts`.
pub fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// On a cache line of its own, since it is mostly one thread's.
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: usize,
}

impl Share {
    /// A third of what is left: each claim stalls its thread, and only the last ones have to be small.
    fn claim(&self) -> Option<Range<usize>> {
        let after = |next: usize| next + (self.end - next).div_ceil(3);
        let first = self.next.fetch_update(Relaxed, Relaxed, |next| (next < self.end).then(|| after(next)));
        first.ok().map(|first| first..after(first))
    }
}

pub struct Shares(Vec<Share>);

impl Shares {
    pub fn new(pieces: usize, threads: usize) -> Self {
        let count = threads.min(pieces);
        let ranges = (0..count).map(|index| share(pieces, count, index));
        Self(ranges.map(|range| Share { next: range.start.into(), end: range.end }).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The pieces of share `own`, and then whatever is left of the others. Each goes to one caller.
    pub fn claims(&self, own: usize) -> impl Iterator<Item = usize> {
        let (before, from_own) = self.0.split_at(own);
        from_own.iter().chain(before).flat_map(|share| std::iter::from_fn(|| share.claim())).flatten()
    }
}
