//! The time between a signal and the exit, in which running requests finish and no others begin.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::watch;

#[derive(Default)]
pub struct Drain {
    has_begun: AtomicBool,
    /// Nothing is sent: its receivers are counted.
    holds: watch::Sender<()>,
}

/// A drain waits until every hold is dropped.
pub type Hold = watch::Receiver<()>;

impl Drain {
    pub fn hold(&self) -> Hold {
        self.holds.subscribe()
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.load(Ordering::Relaxed)
    }

    pub(super) fn begin(&self) {
        self.has_begun.store(true, Ordering::Relaxed);
    }

    pub(super) async fn finished(&self) {
        self.holds.closed().await;
    }
}
