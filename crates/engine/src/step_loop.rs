//! The engine's thread: take commands, plan a step, launch it, digest a result.

use std::ops::Range;
use std::sync::Arc;

use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::scheduler::{Key, Plan, Scheduler};
use crate::{EngineConfig, Event, Executor, Fault, Observer, Request};

pub(crate) enum Command {
    Add(Key, Arc<Request>, UnboundedSender<Event>),
    Abort(Key, Range<usize>),
}

pub(crate) struct StepLoop {
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
    observer: Arc<dyn Observer>,
    overlap: bool,
    /// A step that is sampled but not collected.
    in_flight: Option<Plan>,
}

impl StepLoop {
    pub fn new(config: EngineConfig, executor: Box<dyn Executor>, observer: Arc<dyn Observer>) -> Self {
        let scheduler = Scheduler::new(config, executor.cache_layout().clone());
        Self { scheduler, executor, observer, overlap: config.overlap, in_flight: None }
    }

    /// Runs until every handle is gone, or the executor faults.
    pub fn run(&mut self, commands: &mut UnboundedReceiver<Command>) -> Result<(), Fault> {
        loop {
            match commands.try_recv() {
                Ok(command) => self.obey(command),
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) if self.step()? => {}
                Err(TryRecvError::Empty) => match commands.blocking_recv() {
                    Some(command) => self.obey(command),
                    None => return Ok(()),
                },
            }
        }
    }

    pub fn obey(&mut self, command: Command) {
        match command {
            Command::Add(key, request, events) => self.scheduler.add(key, request, events),
            Command::Abort(key, choices) => self.scheduler.remove(key, choices),
        }
    }

    /// Returns whether there was anything to do.
    pub fn step(&mut self) -> Result<bool, Fault> {
        let (plan, load) = (self.scheduler.plan(), self.scheduler.load());
        self.observer.load(load);
        self.observer.step(&plan.stats);
        let busy = load.running + load.waiting > 0 || self.in_flight.is_some();
        debug_assert!(busy || load.cache_usage == 0.0, "a block has leaked");
        if plan.is_empty() {
            self.collect()?;
            return Ok(busy);
        }
        self.executor.forward(&self.scheduler.spans(&plan))?;
        self.collect()?;
        self.executor.sample(&self.scheduler.draws(&plan))?;
        self.in_flight = Some(plan);
        if !self.overlap {
            self.collect()?;
        }
        Ok(true)
    }

    fn collect(&mut self) -> Result<(), Fault> {
        if let Some(plan) = self.in_flight.take() {
            self.scheduler.apply(&plan, self.executor.collect()?);
        }
        Ok(())
    }
}
