//! Carries out an operator's commands, between steps.

use super::{Reply, StepLoop};
use crate::{CommandError, Control, Fault, PauseMode, WorkerCommand};

impl StepLoop {
    pub(super) fn take_control(&mut self, control: Control, reply: Reply) -> Result<(), Fault> {
        let waits = matches!(
            control,
            Control::Pause { mode: PauseMode::Wait, .. } | Control::Sleep { mode: PauseMode::Wait, .. }
        );
        if waits && !self.engine_state.is_stopped() && !self.scheduler.is_empty() {
            self.deferred.push((control, reply));
            self.scheduler.hold_arrivals(true);
            return Ok(());
        }
        self.collect()?;
        let result = match self.carry_out(control) {
            Ok(count) => Ok(count),
            Err(CommandError::Refused(reason)) => Err(reason),
            Err(CommandError::Broken(fault)) => return Err(fault),
        };
        self.report_cache_events();
        self.published.send_replace(self.engine_state);
        self.observer.engine_state(self.engine_state);
        self.scheduler.hold_arrivals(self.engine_state.is_stopped() || !self.deferred.is_empty());
        self.observer.load(self.scheduler.load());
        let _nobody_waits = reply.send(result);
        Ok(())
    }

    /// Returns how many requests it has aborted.
    fn carry_out(&mut self, control: Control) -> Result<usize, CommandError> {
        let mut aborted = 0;
        if let Control::Pause { mode: PauseMode::Abort, .. } | Control::Sleep { mode: PauseMode::Abort, .. } =
            control
            && !self.engine_state.is_stopped()
        {
            aborted = self.scheduler.abort(None);
        }
        match control {
            Control::Pause { clear_cache, .. } => {
                self.engine_state.paused = true;
                if clear_cache {
                    self.drop_cache();
                    self.executor.drop_images();
                }
            }
            Control::Resume => {
                self.engine_state.paused = false;
                for (_, reply) in self.deferred.drain(..) {
                    let _nobody_waits =
                        reply.send(Err("the engine was resumed before its requests had ended".into()));
                }
            }
            Control::Sleep { level, .. } => {
                if level > 0 {
                    self.executor.change(WorkerCommand::Release { discard: level > 1 })?;
                    self.drop_cache();
                    (self.engine_state.lacks_weights, self.engine_state.lacks_cache) = (true, true);
                }
                self.engine_state.sleep = self.engine_state.sleep.max(Some(level));
            }
            Control::Wake { weights, cache } => self.wake(weights, cache)?,
            Control::DropPrefixCache { preempt: false } if self.scheduler.load().running > 0 => {
                return Err(CommandError::Refused("requests are running".into()));
            }
            Control::DropPrefixCache { .. } => self.drop_cache(),
            Control::DropImages => self.executor.drop_images(),
            Control::Abort(names) => aborted = self.scheduler.abort(names.as_deref()),
            Control::Transfer(step) => self.executor.change(WorkerCommand::Transfer(step))?,
            Control::StageWeights(weights) => self.executor.change(WorkerCommand::Stage(weights))?,
            Control::CommitWeights => {
                self.drop_cache();
                self.executor.change(WorkerCommand::Commit)?;
            }
        }
        Ok(aborted)
    }

    /// If the cache is woken before the weights, it is restored when they are.
    fn wake(&mut self, weights: bool, cache: bool) -> Result<(), CommandError> {
        self.owes_cache |= cache;
        if weights && self.engine_state.lacks_weights {
            self.executor.change(WorkerCommand::RestoreWeights)?;
            self.engine_state.lacks_weights = false;
        }
        if !self.engine_state.lacks_weights
            && std::mem::take(&mut self.owes_cache)
            && self.engine_state.lacks_cache
        {
            self.executor.change(WorkerCommand::RestoreCache)?;
            self.engine_state.lacks_cache = false;
        }
        self.engine_state.sleep.take_if(|_| !self.engine_state.lacks_cache);
        Ok(())
    }

    fn drop_cache(&mut self) {
        self.observer.step(&self.scheduler.drop_cache());
    }
}
