//! Carries out an operator's orders, between steps.

use super::{Reply, StepLoop};
use crate::{CommandError, Control, Fault, PauseMode, WorkerCommand};

impl StepLoop {
    pub(super) fn take_order(&mut self, order: Control, reply: Reply) -> Result<(), Fault> {
        let waits = matches!(
            order,
            Control::Pause { mode: PauseMode::Wait, .. } | Control::Sleep { mode: PauseMode::Wait, .. }
        );
        if waits && !self.condition.is_stopped() && !self.scheduler.is_empty() {
            self.deferred.push((order, reply));
            self.scheduler.hold_arrivals(true);
            return Ok(());
        }
        self.collect()?;
        let result = match self.carry_out(order) {
            Ok(count) => Ok(count),
            Err(CommandError::Refused(reason)) => Err(reason),
            Err(CommandError::Broken(fault)) => return Err(fault),
        };
        self.published.send_replace(self.condition);
        self.observer.condition(self.condition);
        self.scheduler.hold_arrivals(self.condition.is_stopped() || !self.deferred.is_empty());
        self.observer.load(self.scheduler.load());
        let _nobody_waits = reply.send(result);
        Ok(())
    }

    /// Returns how many requests it has aborted.
    fn carry_out(&mut self, order: Control) -> Result<usize, CommandError> {
        let mut aborted = 0;
        if let Control::Pause { mode: PauseMode::Abort, .. } | Control::Sleep { mode: PauseMode::Abort, .. } =
            order
            && !self.condition.is_stopped()
        {
            aborted = self.scheduler.abort(None);
        }
        match order {
            Control::Pause { clear_cache, .. } => {
                self.condition.paused = true;
                if clear_cache {
                    self.drop_cache();
                    self.executor.drop_images();
                }
            }
            Control::Resume => {
                self.condition.paused = false;
                for (_, reply) in self.deferred.drain(..) {
                    let _nobody_waits =
                        reply.send(Err("the engine was resumed before its requests had ended".into()));
                }
            }
            Control::Sleep { level, .. } => {
                if level > 0 {
                    self.executor.change(WorkerCommand::Release { discard: level > 1 })?;
                    self.drop_cache();
                    (self.condition.lacks_weights, self.condition.lacks_cache) = (true, true);
                }
                self.condition.sleep = self.condition.sleep.max(Some(level));
            }
            Control::Wake { weights, cache } => self.wake(weights, cache)?,
            Control::DropPrefixCache { preempt: false } if self.scheduler.load().running > 0 => {
                return Err(CommandError::Refused("requests are running".into()));
            }
            Control::DropPrefixCache { .. } => self.drop_cache(),
            Control::DropImages => self.executor.drop_images(),
            Control::Abort(names) => aborted = self.scheduler.abort(names.as_deref()),
            Control::StageWeights(folder) => self.executor.change(WorkerCommand::Stage(folder))?,
            Control::CommitWeights => {
                self.drop_cache();
                self.executor.change(WorkerCommand::Commit)?;
            }
        }
        Ok(aborted)
    }

    /// A cache that is asked for before the weights comes with them.
    fn wake(&mut self, weights: bool, cache: bool) -> Result<(), CommandError> {
        self.owes_cache |= cache;
        if weights && self.condition.lacks_weights {
            self.executor.change(WorkerCommand::RestoreWeights)?;
            self.condition.lacks_weights = false;
        }
        if !self.condition.lacks_weights && std::mem::take(&mut self.owes_cache) && self.condition.lacks_cache
        {
            self.executor.change(WorkerCommand::RestoreCache)?;
            self.condition.lacks_cache = false;
        }
        self.condition.sleep.take_if(|_| !self.condition.lacks_cache);
        Ok(())
    }

    fn drop_cache(&mut self) {
        self.observer.step(&self.scheduler.drop_cache());
    }
}
