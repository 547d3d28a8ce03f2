//! Sends grammar states off to make masks, and keeps one that is slow from holding up any sequence but its own.
//!
//! Masks are made while the model runs. If they are late, their sequence is preempted, since a step's logits do not
//! keep. From then on it is planned only when it has its masks.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Key, Plan, Scheduler};
use crate::constraint::GrammarState;
use crate::sequence::Work;
use crate::{EventKind, Failure, StepStats};

pub(crate) type MaskJob = (Key, Box<GrammarState>);

impl Scheduler {
    /// Takes the grammar states of the plan's sequences that sample and lack their masks. All their earlier tokens have
    /// to be known.
    pub fn send_grammar_states(&mut self, plan: &Plan) -> Vec<MaskJob> {
        let send = |(key, work): &(Key, Work)| {
            let sequence = self
                .running
                .get_mut(key)
                .filter(|sequence| sequence.samples(work) && !sequence.has_slow_masks())?;
            Some((*key, sequence.send_grammar_state()?))
        };
        plan.work.iter().filter_map(send).collect()
    }

    /// Takes the grammar states of the sequences with slow masks. Those of one request go together, and not while any
    /// of them is away.
    pub fn send_slow_grammar_states(&mut self) -> Vec<MaskJob> {
        let away: HashSet<u64> = self.away().map(|(key, _)| key.request).collect();
        let wanting = self.running.iter_mut().chain(&mut self.parked);
        let wanting =
            wanting.filter(|(key, sequence)| sequence.wants_masks() && !away.contains(&key.request));
        wanting.filter_map(|(key, sequence)| Some((*key, sequence.send_grammar_state()?))).collect()
    }

    /// The sequences whose grammar states are away, and for how long each has been at work.
    pub fn away(&self) -> impl Iterator<Item = (Key, Duration)> {
        self.running
            .iter()
            .chain(&self.parked)
            .filter_map(|(key, sequence)| Some((*key, sequence.mask_time()?)))
    }

    pub fn return_grammar_state(&mut self, (key, grammar_state): MaskJob) {
        if let Err(failure) = grammar_state.masks {
            return self.deliver(key, Instant::now(), EventKind::Failed(failure));
        }
        if let Some(sequence) = self.running.get_mut(&key) {
            sequence.return_grammar_state(grammar_state);
        } else if let Some(mut sequence) = self.parked.remove(&key) {
            sequence.return_grammar_state(grammar_state);
            self.waiting.insert(key, sequence);
        }
    }

    /// Takes sequences whose masks are late out of the step under way.
    pub fn withdraw(&mut self, keys: impl IntoIterator<Item = Key>) -> StepStats {
        let mut stats = StepStats::default();
        for key in keys {
            self.running.get_mut(&key).into_iter().for_each(|sequence| sequence.withdraw());
            self.preempt(key, &mut stats, Instant::now());
        }
        stats
    }

    /// Fails the requests with a grammar state that has been at work for this long, which cancels the work of all their
    /// choices.
    pub fn fail_overdue(&mut self, timeout: Duration) {
        for key in Vec::from_iter(self.away().filter(|&(_, time)| time >= timeout).map(|(key, _)| key)) {
            let choices = self.find(&key).map_or(0, |sequence| sequence.request().choices());
            let failure = Failure::Constraint(format!("one token's mask takes over {timeout:?}"));
            self.deliver(key, Instant::now(), EventKind::Failed(failure));
            self.remove(key, 0..choices);
        }
    }

    /// Whether a wait for one request's masks would hold up no other.
    pub fn has_one_request(&self) -> bool {
        let waiting =
            Some(self.waiting.sequences()).filter(|_| self.running.len() < self.config.max_num_seqs);
        let ends = [&self.running]
            .into_iter()
            .chain(waiting)
            .flat_map(|all| all.keys().next().into_iter().chain(all.keys().next_back()));
        ends.map(|key| key.request).collect::<HashSet<_>>().len() <= 1
    }
}
