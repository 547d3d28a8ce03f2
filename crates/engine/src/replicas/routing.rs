//! Which replica gets a request: the one that has most of its prompt cached, unless that one is far busier.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{CacheEvent, PageHash};

/// A prefix counts from this share of the prompt on. Less is a template's opening, which is cheap to have everywhere.
const LEAST_SHARE: usize = 4;
/// A replica with a prefix may have this many sequences more than the least loaded one, and half of that one's besides.
const SLACK: usize = 4;

/// The pages that one replica has, each with the number of groups and tiers that have it.
#[derive(Default)]
pub(crate) struct Directory(Mutex<HashMap<PageHash, usize>>);

impl Directory {
    fn pages(&self) -> MutexGuard<'_, HashMap<PageHash, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn update(&self, events: &[CacheEvent]) {
        let mut pages = self.pages();
        for event in events {
            match event {
                CacheEvent::Stored(stored, _) => {
                    stored.hashes.iter().for_each(|&hash| *pages.entry(hash).or_default() += 1)
                }
                CacheEvent::Removed(removed) => {
                    for &hash in &removed.hashes {
                        match pages.entry(hash) {
                            Entry::Occupied(count) if *count.get() == 1 => _ = count.remove(),
                            entry => _ = entry.and_modify(|count| *count -= 1),
                        }
                    }
                }
                CacheEvent::Cleared => pages.clear(),
            }
        }
    }

    /// Counts the pages up to the last that the replica has, since a sliding window needs none of the early ones.
    pub fn cached_pages(&self, hashes: &[PageHash]) -> usize {
        let pages = self.pages();
        hashes.iter().rposition(|hash| pages.contains_key(hash)).map_or(0, |last| last + 1)
    }
}

pub(super) struct Candidate {
    pub cached_pages: usize,
    pub load: usize,
}

/// The index of the best candidate for a prompt of this many `pages`. `turn` rotates among equal ones.
pub(super) fn choose(candidates: &[Candidate], pages: usize, turn: usize) -> usize {
    let least = candidates.iter().map(|candidate| candidate.load).min().unwrap_or(0);
    let merit = |&index: &usize| {
        let Candidate { cached_pages, load } = candidates[index];
        let counts = cached_pages * LEAST_SHARE >= pages && load <= least + least / 2 + SLACK;
        (std::cmp::Reverse(if counts { cached_pages } else { 0 }), load)
    };
    (0..candidates.len()).map(|index| (turn + index) % candidates.len()).min_by_key(merit).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_prefix_wins_until_its_replica_is_much_busier() {
        let chosen = |replicas: [(usize, usize); 3], turn| {
            choose(&replicas.map(|(cached_pages, load)| Candidate { cached_pages, load }), 100, turn)
        };
        assert_eq!(chosen([(0, 0), (90, 4), (30, 0)], 0), 1);
        assert_eq!(chosen([(0, 0), (90, 5), (30, 1)], 0), 2);
        assert_eq!(chosen([(0, 100), (90, 154), (0, 100)], 0), 1);
        assert_eq!(chosen([(24, 1), (0, 0), (0, 2)], 0), 1);
        assert_eq!([0, 1, 2, 3].map(|turn| chosen([(0, 0); 3], turn)), [0, 1, 2, 0]);
    }
}
