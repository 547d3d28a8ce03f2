//! Notices a step that makes no progress, and fails the requests that the engine's thread then cannot.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::{UnboundedSender, WeakUnboundedSender};

use crate::{Event, EventKind, Failure};

/// Changes while a long step is getting on.
pub type Heartbeat = Box<dyn Fn() -> u64 + Send + Sync>;

/// Counts the starts and the ends of steps, so it is odd during a step.
#[derive(Default)]
pub(crate) struct HeartbeatWatch(AtomicU64);

impl HeartbeatWatch {
    pub fn during<T>(&self, step: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Relaxed);
        let result = step();
        self.0.fetch_add(1, Relaxed);
        result
    }

    /// Completes when a step has shown no sign of life for this long.
    pub async fn stalled(&self, heartbeat: &Heartbeat, patience: Duration) {
        let (mut seen, mut since) = ((0, 0), Instant::now());
        while seen.0 % 2 == 0 || since.elapsed() < patience {
            tokio::time::sleep(patience.div_f32(8.0).min(Duration::from_secs(1))).await;
            let now = (self.0.load(Relaxed), heartbeat());
            if now != seen {
                (seen, since) = (now, Instant::now());
            }
        }
    }
}

/// The requests in flight.
pub(crate) struct Listeners {
    /// By request number. `None` after a stall.
    senders: Mutex<Option<Senders>>,
    pub choices: AtomicUsize,
}

type Senders = HashMap<u64, WeakUnboundedSender<Event>>;

impl Default for Listeners {
    fn default() -> Self {
        Self { senders: Mutex::new(Some(HashMap::new())), choices: AtomicUsize::new(0) }
    }
}

impl Listeners {
    fn lock(&self) -> MutexGuard<'_, Option<Senders>> {
        self.senders.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn have_given_up(&self) -> bool {
        self.lock().is_none()
    }

    /// False after a stall.
    pub fn add(&self, request: u64, sender: &UnboundedSender<Event>) -> bool {
        self.lock().as_mut().map(|senders| senders.insert(request, sender.downgrade())).is_some()
    }

    pub fn remove(&self, request: u64) {
        self.lock().as_mut().map(|senders| senders.remove(&request));
    }

    pub fn give_up(&self) {
        for sender in self.lock().take().into_iter().flatten().filter_map(|(_, sender)| sender.upgrade()) {
            let _gone = sender.send(Event {
                choice: 0,
                at: Instant::now(),
                kind: EventKind::Failed(Failure::EngineStopped),
            });
        }
    }
}
