//! The threads that make masks, and how long a step waits for them.

use std::collections::{BTreeMap, HashSet};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use super::StepLoop;
use crate::scheduler::{Key, MaskJob, Plan, Scheduler};
use crate::{Executor, Fault};

/// A mask takes tens of microseconds, so these serve the largest batch within a step.
const MAX_THREADS_FOR_A_STEP: usize = 8;
/// A step waits this much longer for each mask and each request, so that a large batch is not late.
const TIME_PER_MASK: Duration = Duration::from_micros(50);
const TIME_PER_REQUEST: Duration = Duration::from_millis(1);
/// While only slow masks are being made, commands are looked for this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(crate) struct MaskLimits {
    /// How long a step waits for masks once the model has run.
    pub patience: Duration,
    /// How long it waits if that holds up no other request.
    pub patience_alone: Duration,
    /// A mask that takes so long fails its request.
    pub timeout: Duration,
}

type Jobs = Arc<Mutex<std::vec::IntoIter<MaskJob>>>;

pub(crate) struct Masker {
    pub limits: MaskLimits,
    /// A runtime and the number of cores, from the first grammar on. The runtime's pool grows, so a thread that is
    /// stuck keeps no later mask waiting.
    threads: Option<(Runtime, usize)>,
    sender: Sender<MaskJob>,
    done: Receiver<MaskJob>,
}

fn take(jobs: &Jobs) -> Option<MaskJob> {
    jobs.lock().unwrap_or_else(PoisonError::into_inner).next()
}

impl Masker {
    pub fn new() -> Self {
        let (sender, done) = channel();
        let [patience, patience_alone, timeout] = [30, 1000, 2000].map(Duration::from_millis);
        Self { limits: MaskLimits { patience, patience_alone, timeout }, threads: None, sender, done }
    }

    /// Starts threads on the jobs. Returns their queue, which holds the jobs that no thread has begun yet.
    fn start(&mut self, jobs: Vec<MaskJob>, max_threads: usize) -> Result<Jobs, Fault> {
        let (runtime, cores) = match &mut self.threads {
            Some(threads) => threads,
            none => none.insert((
                Builder::new_current_thread().thread_name("masks").build()?,
                std::thread::available_parallelism()?.get(),
            )),
        };
        let (threads, jobs) =
            (max_threads.min(*cores).min(jobs.len()), Arc::new(Mutex::new(jobs.into_iter())));
        for (jobs, done) in std::iter::repeat_n((jobs.clone(), self.sender.clone()), threads) {
            runtime.spawn_blocking(move || {
                while let Some(mut job) = take(&jobs) {
                    job.1.work();
                    let _the_engine_may_have_stopped = done.send(job);
                }
            });
        }
        Ok(jobs)
    }

    /// Gives each request's jobs one thread of their own.
    fn start_apart(&mut self, jobs: Vec<MaskJob>) -> Result<(), Fault> {
        let mut requests = BTreeMap::<u64, Vec<MaskJob>>::new();
        jobs.into_iter().for_each(|job| requests.entry(job.0.request).or_default().push(job));
        requests.into_values().try_for_each(|jobs| self.start(jobs, 1).map(drop))
    }
}

impl StepLoop {
    /// Has the plan's masks made on other threads, while this one does `meanwhile`.
    pub(super) fn make_masks(
        &mut self,
        plan: &Plan,
        meanwhile: impl FnOnce(&mut dyn Executor, &Scheduler) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let jobs = self.scheduler.send_grammar_states(plan);
        if jobs.is_empty() {
            return meanwhile(self.executor.as_mut(), &self.scheduler);
        }
        let mut due: HashSet<Key> = jobs.iter().map(|job| job.0).collect();
        let jobs = self.masker.start(jobs, MAX_THREADS_FOR_A_STEP)?;
        meanwhile(self.executor.as_mut(), &self.scheduler)?;
        self.await_masks(&mut due, &HashSet::new());

        // Masks that have only been stuck behind another request's get a thread, and a wait, of their own.
        let stuck = Vec::from_iter(std::iter::from_fn(|| take(&jobs)));
        let unstarted: HashSet<Key> = stuck.iter().map(|job| job.0).collect();
        let slow: HashSet<u64> = due.difference(&unstarted).map(|key| key.request).collect();
        self.masker.start_apart(stuck)?;
        self.await_masks(&mut due, &slow);
        if !due.is_empty() {
            self.observer.step(&self.scheduler.withdraw(due));
        }
        Ok(())
    }

    /// Waits for the masks that are `due`, and leaves the late ones there. It does not wait for the `slow` requests.
    fn await_masks(&mut self, due: &mut HashSet<Key>, slow: &HashSet<u64>) {
        let awaited =
            Vec::from_iter(due.iter().map(|key| key.request).filter(|request| !slow.contains(request)));
        let (mut left, requests) = (awaited.len(), HashSet::<u64>::from_iter(awaited).len());
        let MaskLimits { patience, patience_alone, .. } = self.masker.limits;
        let patience = if self.scheduler.has_one_request() { patience_alone } else { patience };
        let deadline =
            Instant::now() + patience + TIME_PER_MASK * left as u32 + TIME_PER_REQUEST * requests as u32;
        while left > 0
            && let Ok(job) = self.masker.done.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            left -= usize::from(due.remove(&job.0) && !slow.contains(&job.0.request));
            self.scheduler.return_grammar_state(job);
        }
    }

    /// Between steps, takes the slow masks that are done and begins those that can be.
    pub(super) fn tend_slow_masks(&mut self) -> Result<(), Fault> {
        self.masker.done.try_iter().for_each(|job| self.scheduler.return_grammar_state(job));
        self.scheduler.fail_overdue(self.masker.limits.timeout);
        self.masker.start_apart(self.scheduler.send_slow_grammar_states())
    }

    /// Waits briefly for a slow mask, when there is nothing else to do. Returns whether any are being made.
    pub(super) fn await_slow_masks(&mut self) -> bool {
        let are_away = self.scheduler.away().next().is_some();
        if are_away && let Ok(job) = self.masker.done.recv_timeout(POLL_INTERVAL) {
            self.scheduler.return_grammar_state(job);
        }
        are_away
    }
}
