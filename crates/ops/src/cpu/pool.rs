//! A thread pool for jobs that last microseconds.
//!
//! Threads claim tasks from a counter, and a job is over when its tasks are, whoever ran them. So a thread
//! that has lost its core holds up nobody unless it was inside a task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Longer than the gaps within and between steps, so that only an idle server sleeps.
const PATIENCE: Duration = Duration::from_micros(500);
const SPINS_PER_YIELD: usize = 256;

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    unfinished: AtomicUsize,
    panicked: AtomicBool,
}

#[derive(Default)]
struct Board {
    /// Falls below zero when several threads reach for the last task.
    unclaimed: AtomicIsize,
    job: AtomicPtr<Job<'static>>,
    jobs: AtomicUsize,
    sleepers: AtomicUsize,
    closed: AtomicBool,
}

impl Board {
    fn has_tasks(&self) -> bool {
        self.unclaimed.load(SeqCst) > 0
    }

    fn run_tasks(&self) {
        while self.has_tasks() {
            let left = self.unclaimed.fetch_sub(1, Acquire);
            if left <= 0 {
                return;
            }
            // SAFETY: the job was posted before the count that we claimed from, and `ThreadPool::run` keeps it alive
            // until our task is reported finished.
            let job = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (job.task)(job.tasks - left as usize))).is_err() {
                job.panicked.store(true, Relaxed);
            }
            job.unfinished.fetch_sub(1, Release);
        }
    }

    fn serve(&self) {
        while !self.closed.load(Relaxed) {
            self.run_tasks();
            let idle_since = Instant::now();
            while !spin_until(|| self.has_tasks()) {
                if idle_since.elapsed() > PATIENCE {
                    self.sleepers.fetch_add(1, SeqCst);
                    if !self.has_tasks() {
                        thread::park();
                    }
                    self.sleepers.fetch_sub(1, SeqCst);
                    break;
                }
            }
        }
    }
}

/// Spins for a few microseconds. If `ready` is still false, offers the core to whoever else wants it.
pub fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS_PER_YIELD {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

pub struct ThreadPool {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    leader: Mutex<()>,
}

impl ThreadPool {
    /// `threads` includes the one that calls [`ThreadPool::run`].
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { board: Arc::default(), helpers: Vec::new(), leader: Mutex::new(()) };
        for index in 1..threads {
            let board = pool.board.clone();
            pool.helpers
                .push(thread::Builder::new().name(format!("cpu-{index}")).spawn(move || board.serve())?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// It changes with each task that is begun.
    pub fn heartbeat(&self) -> u64 {
        (self.board.jobs.load(Relaxed) as u64) << 32 ^ self.board.unclaimed.load(Relaxed) as u64
    }

    /// Calls `task` once with each index below `tasks`, and returns when all calls have.
    pub fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let leader = (tasks > 1).then(|| self.leader.try_lock().ok()).flatten();
        if leader.is_none() {
            return (0..tasks).for_each(task);
        }
        let job = Job { task, tasks, unfinished: AtomicUsize::new(tasks), panicked: AtomicBool::new(false) };
        self.board.job.store((&raw const job).cast_mut().cast(), Relaxed);
        self.board.jobs.store(self.board.jobs.load(Relaxed).wrapping_add(1), Relaxed);
        self.board.unclaimed.store(tasks as isize, SeqCst);
        if self.board.sleepers.load(SeqCst) > 0 {
            self.wake();
        }
        self.board.run_tasks();
        while !spin_until(|| job.unfinished.load(Acquire) == 0) {}
        drop(leader);
        assert!(!job.panicked.load(Relaxed), "a kernel task panicked");
    }

    /// [`ThreadPool::run`], keeping the results in order.
    pub fn map<T: Send + Sync>(&self, tasks: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<OnceLock<T>> = (0..tasks).map(|_| OnceLock::new()).collect();
        self.run(tasks, &|index| {
            results[index].get_or_init(|| task(index));
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }

    fn wake(&self) {
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        self.wake();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores_and_two_callers() {
        let pool = ThreadPool::new(8).unwrap();
        let call = || {
            for round in 0..3000 {
                let counts: Vec<_> = (0..round % 23).map(|_| AtomicUsize::new(0)).collect();
                pool.run(counts.len(), &|index| _ = counts[index].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(call);
            call();
        });
    }

    #[test]
    fn idle_helpers_sleep_and_wake_for_work() {
        let pool = ThreadPool::new(3).unwrap();
        while pool.board.sleepers.load(SeqCst) < 2 {
            thread::yield_now();
        }
        let all_present = std::sync::Barrier::new(3);
        let leaders = pool.map(3, |_| all_present.wait().is_leader());
        assert_eq!(leaders.iter().filter(|&&leads| leads).count(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_team_goes_on() {
        let pool = ThreadPool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(4, &|index| assert_ne!(index, 2)))).is_err());
        assert_eq!(pool.map(3, |index| index * 2), [0, 2, 4]);
    }
}
