//! Counts what has been submitted and has not yet started, so that more can be refused.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    /// Each choice counts as one.
    pub requests: usize,
    /// The tokens of the waiting requests' prompts.
    pub tokens: usize,
}

impl Default for QueueLimits {
    fn default() -> Self {
        Self { requests: 1 << 16, tokens: 1 << 28 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QueueFull {
    #[error("The queue is full: {0} requests are waiting, which is --max-num-queued-reqs. Try again later")]
    Requests(usize),
    #[error("The queue is full: {0} tokens are waiting, which is --max-num-queued-tokens. Try again later")]
    Tokens(usize),
}

#[derive(Default)]
pub(crate) struct Queue {
    requests: AtomicUsize,
    tokens: AtomicUsize,
}

impl Queue {
    /// Whether the queue has room. It ignores the size of the next request, so that no request is refused for ever.
    pub fn check(&self, limits: QueueLimits) -> Result<(), QueueFull> {
        match (self.requests.load(Relaxed), self.tokens.load(Relaxed)) {
            (requests, _) if requests >= limits.requests => Err(QueueFull::Requests(limits.requests)),
            (_, tokens) if tokens >= limits.tokens => Err(QueueFull::Tokens(limits.tokens)),
            _ => Ok(()),
        }
    }
}

/// A share of the counts, until it is dropped.
#[derive(Default)]
pub(crate) struct QueuePermit {
    queue: Arc<Queue>,
    requests: usize,
    tokens: usize,
}

impl QueuePermit {
    pub fn new(queue: &Arc<Queue>, requests: usize, tokens: usize) -> Self {
        queue.requests.fetch_add(requests, Relaxed);
        queue.tokens.fetch_add(tokens, Relaxed);
        Self { queue: queue.clone(), requests, tokens }
    }

    /// Parts with one request and these tokens, as far as it has them.
    pub fn split_off(&mut self, tokens: usize) -> Self {
        let (requests, tokens) = (self.requests.min(1), self.tokens.min(tokens));
        (self.requests, self.tokens) = (self.requests - requests, self.tokens - tokens);
        Self { queue: self.queue.clone(), requests, tokens }
    }
}

impl Drop for QueuePermit {
    fn drop(&mut self) {
        self.queue.requests.fetch_sub(self.requests, Relaxed);
        self.queue.tokens.fetch_sub(self.tokens, Relaxed);
    }
}
