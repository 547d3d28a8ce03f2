//! Keeps the adapters of the running sequences within the executor's slots.

use std::collections::{BTreeSet, HashSet};

use super::{Key, Scheduler};
use crate::Request;
use crate::sequence::Sequence;

impl Scheduler {
    /// The sequence to start next, and how many of its request are running. A request whose adapter finds no slot holds
    /// back the later ones that have adapters, so that a slot comes free, but none for the base model.
    pub(super) fn next_waiting(&self) -> Option<(Key, usize)> {
        let slots = self.model.adapter_slots;
        let running = self.running.values().filter(|_| slots > 0);
        let resident: HashSet<u64> =
            running.filter_map(|sequence| Some(sequence.request().adapter.as_ref()?.id())).collect();
        let mut is_held = false;
        self.waiting.next(&self.running, self.share, |request: &Request| {
            request.adapter.as_ref().is_none_or(|adapter| {
                is_held |= resident.len() >= slots && !resident.contains(&adapter.id());
                !is_held
            })
        })
    }

    /// The adapters of the running sequences, and of the waiting ones. `None` if the model takes no adapters.
    pub fn adapter_names(&self) -> Option<[BTreeSet<&str>; 2]> {
        fn name(sequence: &Sequence) -> Option<&str> {
            Some(&sequence.request().adapter.as_ref()?.name)
        }
        let lists = (self.model.adapter_slots > 0).then_some([&self.running, self.waiting.sequences()])?;
        Some(lists.map(|sequences| sequences.values().filter_map(|sequence| name(sequence)).collect()))
    }
}
