//! A bound in time on compiling. llguidance cannot be interrupted there, so work that overruns is left to end by itself.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::{Result, bail};

/// Compiling recurses once for each rule in a chain, and an overflow would end the process. Only the pages that are
/// touched take memory.
const STACK_BYTES: usize = 1 << 30;
/// The most threads that may run on past the deadline. Each takes a core, and memory that no request is charged for
/// any more.
const MOST_OVERDUE: usize = 4;

pub fn deep_thread() -> std::thread::Builder {
    std::thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES)
}

pub struct Deadline {
    limit: Duration,
    /// Each overdue thread holds a clone.
    overdue: Arc<()>,
}

impl Deadline {
    pub fn new(limit: Duration) -> Self {
        Self { limit, overdue: Arc::default() }
    }

    /// Whether so much work has overrun that no more should start.
    pub fn is_overrun(&self) -> bool {
        Arc::strong_count(&self.overdue) > MOST_OVERDUE
    }

    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let ((finish, finished), (abandon, abandoned)) = (sync_channel(1), sync_channel(1));
        deep_thread().spawn(move || {
            // The clone of `overdue` that is sent after a timeout lives as long as this thread does.
            let _abandoned = abandoned;
            let _nobody_waits = finish.send(work());
        })?;
        match finished.recv_timeout(self.limit) {
            Ok(result) => result,
            Err(RecvTimeoutError::Disconnected) => bail!("compiling it has panicked"),
            Err(RecvTimeoutError::Timeout) => {
                let _just_ended = abandon.send(self.overdue.clone());
                bail!("compiling it takes over {:?}", self.limit)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overdue_work_fails_and_counts_until_it_ends() {
        let (deadline, mut gates) = (Deadline::new(Duration::ZERO), Vec::new());
        for _ in 0..MOST_OVERDUE {
            assert!(!deadline.is_overrun());
            let (gate, wait) = sync_channel::<()>(0);
            gates.push(gate);
            assert!(deadline.run(move || Ok(wait.recv()?)).unwrap_err().to_string().contains("takes over"));
        }
        assert!(deadline.is_overrun());
        gates.pop();
        while deadline.is_overrun() {
            std::thread::yield_now();
        }
    }
}
