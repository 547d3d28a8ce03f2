//! The engine's thread: take commands, plan a step, launch it, digest a result.

mod control;
mod masks;

use std::ops::Range;
use std::sync::Arc;

use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::sync::{oneshot, watch};

use self::masks::Masker;
use crate::cache::Copies;
use crate::queue::QueuePermit;
use crate::replicas::Directory;
use crate::scheduler::{Key, Plan, Scheduler};
use crate::watchdog::HeartbeatWatch;
use crate::{
    Control, EngineConfig, EngineState, Event, Executor, Fault, MediaItem, Observer, Request, StepStats,
};

/// How many requests a command has aborted, or why it is refused.
pub(crate) type Reply = oneshot::Sender<Result<usize, String>>;

pub(crate) enum Command {
    Add(Key, Arc<Request>, UnboundedSender<Event>, QueuePermit),
    Abort(Key, Range<usize>),
    Control(Control, Reply),
}

pub(crate) struct StepLoop {
    scheduler: Scheduler,
    executor: Box<dyn Executor>,
    observer: Arc<dyn Observer>,
    directory: Option<Arc<Directory>>,
    overlap: bool,
    /// A step that is sampled but not collected.
    in_flight: Option<Plan>,
    /// Declared after the scheduler, whose drop cancels the work that dropping this waits for.
    pub masker: Masker,
    engine_state: EngineState,
    published: watch::Sender<EngineState>,
    /// Commands that wait for the requests in flight.
    deferred: Vec<(Control, Reply)>,
    /// The cache has been asked to wake, and waits for the weights.
    owes_cache: bool,
}

impl StepLoop {
    pub fn new(
        config: EngineConfig,
        executor: Box<dyn Executor>,
        observer: Arc<dyn Observer>,
        directory: Option<Arc<Directory>>,
    ) -> Self {
        let mut scheduler = Scheduler::new(config, executor.cache_layout().clone(), executor.model_traits());
        if config.prefix_caching && (observer.wants_cache_events() || directory.is_some()) {
            scheduler.cache.log_events();
        }
        Self {
            scheduler,
            executor,
            observer,
            directory,
            overlap: config.overlap,
            in_flight: None,
            masker: Masker::new(),
            engine_state: EngineState::default(),
            published: watch::Sender::default(),
            deferred: Vec::new(),
            owes_cache: false,
        }
    }

    pub fn engine_state(&self) -> watch::Receiver<EngineState> {
        self.published.subscribe()
    }

    /// Runs until every handle is gone, or the executor faults.
    pub fn run(
        &mut self,
        commands: &mut UnboundedReceiver<Command>,
        heartbeat_watch: &HeartbeatWatch,
    ) -> Result<(), Fault> {
        loop {
            match commands.try_recv() {
                Ok(command) => self.obey(command)?,
                Err(TryRecvError::Disconnected) => return Ok(()),
                Err(TryRecvError::Empty) if heartbeat_watch.during(|| self.step())? => {}
                Err(TryRecvError::Empty) => match commands.blocking_recv() {
                    Some(command) => self.obey(command)?,
                    None => return Ok(()),
                },
            }
        }
    }

    pub fn obey(&mut self, command: Command) -> Result<(), Fault> {
        match command {
            Command::Add(key, request, events, permit) => {
                request.images.iter().for_each(|image| self.observer.image(self.executor.knows(image)));
                self.scheduler.add(key, request, events, permit);
            }
            Command::Abort(key, choices) => self.scheduler.remove(key, choices),
            Command::Control(control, reply) => self.take_control(control, reply)?,
        }
        Ok(())
    }

    /// Returns whether there was anything to do.
    pub fn step(&mut self) -> Result<bool, Fault> {
        if !self.deferred.is_empty() && self.scheduler.is_empty() {
            for (control, reply) in std::mem::take(&mut self.deferred) {
                self.take_control(control, reply)?;
            }
        }
        self.tend_slow_masks()?;
        if self.engine_state.is_stopped() {
            self.report_cache_events();
            self.observer.load(self.scheduler.load());
            return Ok(self.await_slow_masks());
        }
        if self.overlap_next_round()? {
            return Ok(true);
        }
        if self.in_flight.as_ref().is_some_and(|plan| plan.has_drafts || self.scheduler.wants_drafts()) {
            self.collect()?;
        }
        self.note_unfinished_copies()?;
        let mut plan = self.scheduler.plan(self.in_flight.is_none(), &|image| self.executor.knows(image));
        self.start_copies(&mut plan)?;
        self.report(&plan.stats);
        let busy = !self.scheduler.is_empty() || self.in_flight.is_some();
        debug_assert!(busy || self.scheduler.load().cache_usage == 0.0, "a block has leaked");
        if plan.is_empty() {
            self.collect()?;
            if !self.encode(plan.encodes)? {
                self.await_slow_masks();
            }
            return Ok(busy);
        }
        let (image, uses_drafter) = (plan.encodes.take(), plan.awaits_drafts);
        self.launch(&mut plan)?;
        let overlaps = self.overlap && (!plan.has_drafts || (uses_drafter && plan.is_sampled_in_graph));
        self.in_flight = Some(plan);
        if !overlaps {
            self.collect()?;
        }
        self.encode(image).map(|_| true)
    }

    /// Launches a round of drafts, and only then collects the step in flight. Returns whether it could.
    fn overlap_next_round(&mut self) -> Result<bool, Fault> {
        let Some(mut plan) = self.in_flight.as_ref().and_then(|plan| self.scheduler.plan_next_round(plan))
        else {
            return Ok(false);
        };
        self.start_copies(&mut plan)?;
        let early = self.scheduler.samples_in_graph(&plan).ok_or("a round has more than decodes")?;
        let requests = self.scheduler.sample_requests(&plan, |span| early[span]);
        if !self.executor.start_next_round(&self.scheduler.spans(&plan), &requests)? {
            self.observer.step(&StepStats { tokens: 0, ..plan.stats });
            // Collecting releases the draft states that the dropped plan has taken, and the next plan its snapshots.
            return self.collect().map(|()| false);
        }
        self.report(&plan.stats);
        let count = self.scheduler.note_samples(&plan, |span| early[span], 0);
        self.collect_step(true)?;
        self.scheduler.place_round(&mut plan);
        if early.contains(&false) {
            self.catch_up_and_sample(&mut plan, |span| !early[span], count)?;
        }
        self.in_flight = Some(plan);
        self.note_unfinished_copies().map(|()| true)
    }

    fn note_unfinished_copies(&mut self) -> Result<(), Fault> {
        if let Some(host) = self.scheduler.cache.host().filter(|host| host.has_pending_copies()) {
            host.note_unfinished(self.executor.unfinished_copy()?);
        }
        Ok(())
    }

    /// Starts the copies between the cache's tiers that come before the plan's step.
    fn start_copies(&mut self, plan: &mut Plan) -> Result<(), Fault> {
        let Some(Copies { copies, awaited, .. }) = plan.copies.take() else { return Ok(()) };
        if !copies.is_empty() {
            self.executor.copy_blocks(&copies)?;
        }
        awaited.map_or(Ok(()), |ticket| self.executor.await_copies(ticket))
    }

    fn report(&mut self, step: &StepStats) {
        self.report_cache_events();
        self.observer.load(self.scheduler.load());
        self.scheduler.adapter_names().into_iter().for_each(|names| self.observer.adapters(names));
        self.observer.step(step);
    }

    fn report_cache_events(&mut self) {
        let events = self.scheduler.cache.take_events();
        if !events.is_empty() {
            self.directory.iter().for_each(|directory| directory.update(&events));
            self.observer.cache_events(events);
        }
    }

    /// Encodes only one slice of the image between two steps, so that other sequences go on. Returns whether there is
    /// an image.
    fn encode(&mut self, image: Option<MediaItem>) -> Result<bool, Fault> {
        image.map_or(Ok(false), |image| {
            self.executor.encode(&image, self.scheduler.step_tokens()).map(|()| true)
        })
    }

    /// Starts the plan's forward pass and samples. It collects the step before as late as this one allows.
    fn launch(&mut self, plan: &mut Plan) -> Result<(), Fault> {
        // With all tokens known, masks are better made while the model runs, which a CPU does inside the call.
        let are_known = self.in_flight.is_none() && !plan.awaits_drafts;
        let worth_it = |early: &Vec<bool>| {
            !early.contains(&false) || plan.awaits_drafts || (!are_known && early.contains(&true))
        };
        if let Some(early) = self.scheduler.samples_in_graph(plan).filter(worth_it) {
            let requests = self.scheduler.sample_requests(plan, |span| early[span]);
            let is_sampled = self.executor.forward_and_sample(&self.scheduler.spans(plan), &requests)?;
            let count = if is_sampled { self.scheduler.note_samples(plan, |span| early[span], 0) } else { 0 };
            plan.is_sampled_in_graph = is_sampled;
            if is_sampled && !early.contains(&false) {
                return self.collect();
            }
            return self.catch_up_and_sample(plan, |span| !(is_sampled && early[span]), count);
        }
        if are_known {
            self.make_masks(plan, |executor, scheduler| executor.forward(&scheduler.spans(plan)))?;
            return self.sample(plan, |_| true, 0);
        }
        self.executor.forward(&self.scheduler.spans(plan))?;
        self.catch_up_and_sample(plan, |_| true, 0)
    }

    /// [`Self::sample`], after getting all the tokens that come before those samples, and making their masks.
    fn catch_up_and_sample(
        &mut self,
        plan: &mut Plan,
        chosen: impl Fn(usize) -> bool + Copy,
        earlier: usize,
    ) -> Result<(), Fault> {
        self.collect()?;
        if plan.awaits_drafts {
            self.scheduler.receive_drafts(plan, self.executor.drafts()?);
        }
        self.make_masks(plan, |_, _| Ok(()))?;
        self.sample(plan, chosen, earlier)
    }

    /// Samples the `chosen` spans. Their tokens follow the `earlier` ones that a graph has sampled.
    fn sample(
        &mut self,
        plan: &Plan,
        chosen: impl Fn(usize) -> bool + Copy,
        earlier: usize,
    ) -> Result<(), Fault> {
        self.scheduler.note_samples(plan, chosen, earlier);
        self.executor.sample(&self.scheduler.sample_requests(plan, chosen))?;
        self.scheduler.forget_drafts(plan);
        Ok(())
    }

    fn collect(&mut self) -> Result<(), Fault> {
        self.collect_step(false)
    }

    /// Applies the results of the step in flight, if there is one.
    fn collect_step(&mut self, next_round_started: bool) -> Result<(), Fault> {
        let Some(mut plan) = self.in_flight.take() else { return Ok(()) };
        if plan.awaits_drafts {
            self.scheduler.receive_drafts(&mut plan, self.executor.drafts()?);
        }
        self.scheduler.apply(&plan, self.executor.collect()?, next_round_started, self.observer.as_ref());
        Ok(())
    }
}
