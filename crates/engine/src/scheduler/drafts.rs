//! Adds drafts to a plan. They come last, and take only the budget and the memory that nothing else needs.

use super::{Plan, Scheduler};

impl Scheduler {
    /// Whether it is worth waiting for the step in flight, so that the next can have drafts.
    pub fn wants_drafts(&self) -> bool {
        self.speculator.as_ref().is_some_and(|speculator| {
            let first = speculator.first_source();
            let running = self.running.values();
            let sequences: Vec<_> = running
                .filter_map(|sequence| sequence.drafting().or(first.as_ref().zip(sequence.first_room())))
                .collect();
            speculator.share_out(&sequences).iter().any(|&count| count > 0)
        })
    }

    pub(super) fn plan_drafts(&mut self, plan: &mut Plan) {
        let Some(speculator) = &self.speculator else { return };
        // A drafter runs before the step, and so cannot start from what the step is to compute or restore.
        let decoding = plan.work.iter_mut().filter_map(|(key, work)| {
            let sequence = &self.running[key];
            let decodes = work.closes && work.tokens.len() == 1 && sequence.block_tables.source().is_none();
            Some(((*key, work), sequence.drafting().filter(|_| decodes)?))
        });
        let (work, sources): (Vec<_>, Vec<_>) = decoding.unzip();
        for ((key, work), count) in work.into_iter().zip(speculator.share_out(&sources)) {
            let count = count.min(self.config.max_num_batched_tokens + plan.overrun - plan.stats.tokens);
            let Some(sequence) = self.running.get_mut(&key).filter(|_| count > 0) else { continue };
            let start = work.tokens.end;
            let count =
                self.cache.reserve_drafts(&mut sequence.block_tables, start - 1, start..start + count);
            let reply_end = sequence.reply_end(count).filter(|_| self.config.prefix_caching);
            let (settled, block_tables) = sequence.settled();
            self.cache.want_snapshots(block_tables, settled, start..start + count, reply_end);
            work.drafts = sequence.drafts(count);
            if !speculator.uses_drafter() {
                sequence.assume(&work.drafts);
            }
            plan.stats.tokens += count;
            plan.has_drafts |= count > 0;
        }
        plan.awaits_drafts = plan.has_drafts && speculator.uses_drafter();
    }

    /// Puts the drafter's drafts, each with its span, in the places that the plan has kept for them.
    pub fn receive_drafts(&mut self, plan: &mut Plan, drafts: Vec<(usize, u32)>) {
        plan.awaits_drafts = false;
        plan.work.iter_mut().for_each(|(_, work)| work.drafts.clear());
        drafts.into_iter().for_each(|(span, draft)| plan.work[span].1.drafts.push(draft));
        for (key, work) in &plan.work {
            self.running.get_mut(key).into_iter().for_each(|sequence| sequence.assume(&work.drafts));
        }
    }

    /// Takes the drafts out of their sequences again, once all samples are launched.
    pub fn forget_drafts(&mut self, plan: &Plan) {
        for (key, _) in plan.work.iter().filter(|(_, work)| !work.drafts.is_empty()) {
            self.running.get_mut(key).into_iter().for_each(|sequence| sequence.forget_drafts());
        }
    }
}
