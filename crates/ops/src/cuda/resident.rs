//! Lists that stay on the device from step to step, such as page tables. The host has a copy, and sends what changes.

use std::collections::HashMap;
use std::ops::Range;

use crate::plan::{MAX_PATCHES, resident_capacity};

/// Says where to look for a list's earlier form. Contents are compared, so a wrong guess costs only time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key {
    /// By its address on the host.
    Table(usize),
    History((u64, usize)),
}

struct List {
    place: Range<usize>,
    /// How many of its words this step reads.
    in_use: usize,
}

/// What the device lacks.
#[derive(Debug, PartialEq)]
pub enum Update<'a> {
    /// Places and their words.
    Patches(Vec<[u32; 2]>),
    Run(usize, &'a [u32]),
}

pub struct ResidentLists {
    /// The lists' part of the device's buffer.
    region: Range<usize>,
    copy: Vec<u32>,
    lists: HashMap<Key, List>,
    /// Lists get their places one after another, until all are forgotten.
    used: usize,
    is_full: bool,
    /// The first places that have changed, and a range with all of them.
    changed: Vec<usize>,
    changed_range: Option<Range<usize>>,
}

impl ResidentLists {
    pub fn new(region: Range<usize>) -> Self {
        Self {
            region,
            copy: Vec::new(),
            lists: HashMap::new(),
            used: 0,
            is_full: false,
            changed: Vec::new(),
            changed_range: None,
        }
    }

    pub fn end(&self) -> usize {
        self.region.end
    }

    /// Forgets all lists if one has lacked room, or most of it is held by those that the last step did not use.
    pub fn begin_step(&mut self) {
        let live: usize = self.lists.values_mut().map(|list| std::mem::take(&mut list.in_use)).sum();
        if self.is_full || self.used > 4 * live + (1 << 12) {
            self.forget();
        }
    }

    pub fn forget(&mut self) {
        self.lists.clear();
        (self.used, self.is_full) = (0, false);
    }

    /// Returns where the device will have the words, unless there is no room.
    pub fn put(&mut self, key: Key, words: &[u32]) -> Option<usize> {
        let fits = |list: &&mut List| {
            let shared = list.in_use.min(words.len());
            words.len() <= list.place.len() && self.copy[list.place.start..][..shared] == words[..shared]
        };
        let start = match self.lists.get_mut(&key).filter(fits) {
            Some(list) => {
                list.in_use = list.in_use.max(words.len());
                list.place.start
            }
            None => {
                let place = self.used..self.used + resident_capacity(words.len(), 1);
                if place.end > self.region.len() {
                    self.is_full = true;
                    return None;
                }
                (self.copy.len()..place.end).for_each(|at| self.note(at));
                self.copy.resize(self.copy.len().max(place.end), 0);
                self.used = place.end;
                self.lists.insert(key, List { place: place.clone(), in_use: words.len() });
                place.start
            }
        };
        // Whole runs are compared first, which is many times as fast.
        for (first, run) in (start..).step_by(64).zip(words.chunks(64)) {
            if self.copy[first..][..run.len()] != *run {
                for (at, &word) in (first..).zip(run) {
                    if std::mem::replace(&mut self.copy[at], word) != word {
                        self.note(at);
                    }
                }
            }
        }
        Some(self.region.start + start)
    }

    fn note(&mut self, at: usize) {
        self.changed.extend((self.changed.len() <= MAX_PATCHES).then_some(at));
        let range = self.changed_range.get_or_insert(at..at);
        *range = range.start.min(at)..range.end.max(at + 1);
    }

    /// Returns the changes since the last call, which the caller has to send.
    pub fn take_update(&mut self) -> Update<'_> {
        let mut changed = std::mem::take(&mut self.changed);
        match self.changed_range.take() {
            Some(range) if changed.len() > MAX_PATCHES => {
                Update::Run(self.region.start + range.start, &self.copy[range])
            }
            _ => {
                changed.sort_unstable();
                changed.dedup();
                Update::Patches(
                    changed.into_iter().map(|at| [(self.region.start + at) as u32, self.copy[at]]).collect(),
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_that_grows_by_a_word_sends_that_word() {
        let (mut resident, words) = (ResidentLists::new(10..9000), Vec::from_iter(1..=2001));
        assert_eq!(resident.put(Key::Table(0), &words[..2000]), Some(10));
        assert!(matches!(resident.take_update(), Update::Run(10, _)));
        resident.begin_step();
        assert_eq!(resident.put(Key::Table(0), &words), Some(10));
        assert_eq!(resident.take_update(), Update::Patches(vec![[2010, 2001]]));
    }

    #[test]
    fn the_device_has_every_list_of_a_step_whatever_the_keys() {
        let (mut rng, mut resident, mut device) =
            (fastrand::Rng::with_seed(1), ResidentLists::new(7..6000), vec![u32::MAX; 6000]);
        for _ in 0..500 {
            resident.begin_step();
            let mut placed = Vec::new();
            for _ in 0..rng.usize(..5) {
                let (first, length) = (rng.u32(..3), rng.usize(..900));
                let words = Vec::from_iter((first..).take(length));
                placed.extend(resident.put(Key::Table(rng.usize(..4)), &words).map(|at| (at, words)));
            }
            // A step may be staged and then not sent.
            if rng.u8(..4) == 0 {
                continue;
            }
            match resident.take_update() {
                Update::Patches(patches) => {
                    patches.into_iter().for_each(|[at, word]| device[at as usize] = word)
                }
                Update::Run(at, words) => device[at..][..words.len()].copy_from_slice(words),
            }
            assert!(placed.iter().all(|(at, words)| device[*at..].starts_with(words)));
        }
    }
}
