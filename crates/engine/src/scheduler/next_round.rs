//! Plans a round of drafts while the step before it is in flight, so that the device does not wait for the host.
//!
//! ```text
//! in flight:        token  draft 1  draft 2
//! none accepted:           token    draft 1  draft 2
//! both accepted:                             token    draft 1  draft 2
//! ```
//!
//! Only the device knows where the round starts, so each sequence gets the blocks for every case. Nothing else about it
//! changes until the step before has been applied, so a plan that the executor refuses is simply dropped.

use std::collections::HashMap;

use super::{Plan, Scheduler};

impl Scheduler {
    /// `None` unless all running sequences just go on decoding, no other could start, and drafts pay. One that awaits
    /// a slow mask sits the round out.
    pub fn plan_next_round(&mut self, in_flight: &Plan) -> Option<Plan> {
        let speculator = self.speculator.as_ref().filter(|speculator| speculator.uses_drafter())?;
        if !in_flight.is_sampled_in_graph || self.may_admit() {
            return None;
        }
        let (mut plan, mut sources) = (Plan::default(), Vec::new());
        let before: HashMap<_, _> = in_flight.work.iter().map(|(key, work)| (key, work)).collect();
        for (key, sequence) in self.running.iter().filter(|(_, sequence)| !sequence.awaits_masks()) {
            let before = before.get(key).copied();
            if before.is_none() && self.cache.awaited_copy(&sequence.block_tables).is_some() {
                return None;
            }
            sources.push(sequence.drafting_ahead(before, speculator.max_drafts())?);
            plan.work.push((*key, sequence.peek_decode(before.map_or(0, |work| work.drafts.len()))));
        }
        let counts = speculator.share_out(&sources);
        // The room counts every draft in flight as accepted. If that shortens the whole round, waiting gives it more.
        let is_cramped = sources.iter().all(|&(_, room)| room < speculator.max_drafts());
        if is_cramped || counts.iter().all(|&count| count == 0) {
            return None;
        }

        // Every sequence needs room for its token wherever that falls. Drafts get what is left.
        self.cache.begin_step();
        for (key, work) in &plan.work {
            let tokens = work.tokens.start..work.tokens.end + work.pending_drafts;
            self.cache.reserve(&mut self.running.get_mut(key)?.block_tables, tokens).then_some(())?;
        }
        plan.stats.tokens = plan.work.len();
        for ((key, work), count) in plan.work.iter_mut().zip(counts) {
            let (sequence, first) = (self.running.get_mut(key)?, work.tokens.end + work.pending_drafts);
            let drafts = first..first + count.min(self.config.max_num_batched_tokens - plan.stats.tokens);
            let count = self.cache.reserve_drafts(&mut sequence.block_tables, work.tokens.start, drafts);
            work.drafts = sequence.drafts(count);
            plan.stats.tokens += count;
        }
        if plan.stats.tokens == plan.work.len() {
            return None;
        }
        for (key, work) in &plan.work {
            let (sequence, drafts) = (self.running.get_mut(key)?, work.pending_drafts + work.drafts.len());
            // The step in flight has asked for the snapshots as far as it goes.
            let beyond = work.tokens.start + work.pending_drafts..work.tokens.end + drafts;
            let reply_end = sequence.reply_end(drafts).filter(|_| self.config.prefix_caching);
            let (settled, block_tables) = sequence.settled();
            self.cache.want_snapshots(block_tables, settled, beyond, reply_end);
            self.cache.grant_snapshots(block_tables, work.tokens.start);
        }
        self.take_copies(&mut plan);
        Some(Plan { has_drafts: true, awaits_drafts: true, is_sampled_in_graph: true, ..plan })
    }

    /// Whether a full plan might start a waiting sequence, in a free place or in that of one which must yield.
    fn may_admit(&self) -> bool {
        let Some((next, _)) = self.next_waiting() else { return false };
        let may_fit = !self.cache.still_refuses(&self.waiting.sequences()[&next].block_tables);
        (may_fit && self.running.len() < self.config.max_num_seqs)
            || self.order().pop_back().is_some_and(|last| self.must_yield(last))
    }

    /// Gives a launched round its true positions, which are known once the step before has been applied.
    pub fn place_round(&mut self, plan: &mut Plan) {
        for (key, work) in &mut plan.work {
            let Some(sequence) = self.running.get_mut(key) else { continue };
            (work.tokens, work.pending_drafts) = (sequence.plan(1).tokens, 0);
            let (settled, block_tables) = sequence.settled();
            self.cache.publish(block_tables, settled);
            self.cache.settle_snapshots_before_drafts(block_tables, settled, work.drafts.len());
        }
    }
}
