//! Carries out an operator's orders, between steps.

use super::{Reply, StepLoop};
use crate::{Change, Fault, Order, PauseMode, Unchanged};

impl StepLoop {
    pub(super) fn take_order(&mut self, order: Order, reply: Reply) -> Result<(), Fault> {
        let waits = matches!(
            order,
            Order::Pause { mode: PauseMode::Wait, .. } | Order::Sleep { mode: PauseMode::Wait, .. }
        );
        if waits && !self.condition.is_stopped() && !self.scheduler.is_empty() {
            self.deferred.push((order, reply));
            self.scheduler.hold_arrivals(true);
            return Ok(());
        }
        self.collect()?;
        let result = match self.carry_out(order) {
            Ok(count) => Ok(count),
            Err(Unchanged::Refused(reason)) => Err(reason),
            Err(Unchanged::Broken(fault)) => return Err(fault),
        };
        self.published.send_replace(self.condition);
        self.observer.condition(self.condition);
        self.scheduler.hold_arrivals(self.condition.is_stopped() || !self.deferred.is_empty());
        self.observer.load(self.scheduler.load());
        let _nobody_waits = reply.send(result);
        Ok(())
    }

    /// Returns how many requests it has aborted.
    fn carry_out(&mut self, order: Order) -> Result<usize, Unchanged> {
        let mut aborted = 0;
        if let Order::Pause { mode: PauseMode::Abort, .. } | Order::Sleep { mode: PauseMode::Abort, .. } =
            order
            && !self.condition.is_stopped()
        {
            aborted = self.scheduler.abort(None);
        }
        match order {
            Order::Pause { clear_cache, .. } => {
                self.condition.paused = true;
                if clear_cache {
                    self.drop_cache();
                    self.executor.drop_images();
                }
            }
            Order::Resume => {
                self.condition.paused = false;
                for (_, reply) in self.deferred.drain(..) {
                    let _nobody_waits =
                        reply.send(Err("the engine was resumed before its requests had ended".into()));
                }
            }
            Order::Sleep { level, .. } => {
                if level > 0 {
                    self.executor.change(Change::Release { discard: level > 1 })?;
                    self.drop_cache();
                    (self.condition.lacks_weights, self.condition.lacks_cache) = (true, true);
                }
                self.condition.sleep = self.condition.sleep.max(Some(level));
            }
            Order::Wake { weights, cache } => self.wake(weights, cache)?,
            Order::DropPrefixCache { preempt: false } if self.scheduler.load().running > 0 => {
                return Err(Unchanged::Refused("requests are running".into()));
            }
            Order::DropPrefixCache { .. } => self.drop_cache(),
            Order::DropImages => self.executor.drop_images(),
            Order::Abort(names) => aborted = self.scheduler.abort(names.as_deref()),
            Order::StageWeights(folder) => self.executor.change(Change::Stage(folder))?,
            Order::CommitWeights => {
                self.drop_cache();
                self.executor.change(Change::Commit)?;
            }
        }
        Ok(aborted)
    }

    /// A cache that is asked for before the weights comes with them.
    fn wake(&mut self, weights: bool, cache: bool) -> Result<(), Unchanged> {
        self.owes_cache |= cache;
        if weights && self.condition.lacks_weights {
            self.executor.change(Change::RestoreWeights)?;
            self.condition.lacks_weights = false;
        }
        if !self.condition.lacks_weights && std::mem::take(&mut self.owes_cache) && self.condition.lacks_cache
        {
            self.executor.change(Change::RestoreCache)?;
            self.condition.lacks_cache = false;
        }
        self.condition.sleep.take_if(|_| !self.condition.lacks_cache);
        Ok(())
    }

    fn drop_cache(&mut self) {
        self.observer.step(&self.scheduler.drop_cache());
    }
}
