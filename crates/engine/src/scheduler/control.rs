//! What an operator's commands ask of the scheduler.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::{Key, Scheduler};
use crate::{Search, StepStats};

impl Scheduler {
    /// Whether no sequence runs or waits. Held arrivals do not count.
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.parked.is_empty() && self.waiting.sequences().is_empty()
    }

    pub fn hold_arrivals(&mut self, holds: bool) {
        if holds {
            self.held.get_or_insert_default();
        } else {
            self.held
                .take()
                .into_iter()
                .flatten()
                .for_each(|(key, sequence)| self.waiting.insert(key, sequence));
        }
    }

    /// Preempts all running sequences and empties the prefix cache. No step may be in flight.
    pub fn drop_cache(&mut self) -> StepStats {
        let mut stats = StepStats::default();
        while let Some((&key, _)) = self.running.last_key_value() {
            self.preempt(key, &mut stats, Instant::now());
        }
        self.cache.clear();
        stats
    }

    /// Returns the search's id, which is the number of the `request` that is its first step.
    pub(super) fn note_search(&mut self, search: &Arc<Search>, request: u64) -> u64 {
        *search.id.get_or_init(|| {
            self.searches.retain(|_, search| search.strong_count() > 0);
            self.searches.insert(request, Arc::downgrade(search));
            request
        })
    }

    /// Aborts the requests with these names, or all. Returns how many there were.
    pub fn abort(&mut self, names: Option<&[String]>) -> usize {
        let names: Option<HashSet<&str>> = names.map(|names| names.iter().map(String::as_str).collect());
        let is_named = |name: &str, prompt: usize| {
            names
                .as_ref()
                .is_none_or(|names| names.contains(name) || names.contains(&*format!("{name}-{prompt}")))
        };
        let searches =
            self.searches.values().filter_map(Weak::upgrade).filter(|search| search.abort(is_named)).count();

        let (mut ended, mut requests) = (Vec::<Key>::new(), HashSet::new());
        for (key, sequence) in self
            .running
            .iter()
            .chain(&self.parked)
            .chain(self.waiting.sequences())
            .chain(self.held.iter().flatten())
        {
            let request = sequence.request();
            let is_reached = request.search().is_none() && is_named(&request.name, key.choice / request.n);
            requests.extend(is_reached.then_some(key.request));
            if is_reached || request.is_aborted() {
                sequence.tell_abort();
                ended.push(*key);
            }
        }
        ended.iter().for_each(|&key| self.remove_choice(key));
        requests.len() + searches
    }
}
