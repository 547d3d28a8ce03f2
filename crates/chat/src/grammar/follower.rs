//! One choice's matcher, which outlives the limit on its lexer's states.
//!
//! The lexer keeps every state that a mask has tried, and a string with a `maxLength` has dozens of new ones for each
//! character. A fresh matcher that reads the reply so far has only those on the way that was taken.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use llguidance::{CancellationHandle, Matcher};
use sconce_engine::Cancel;

use super::vocabulary::reason;

/// Only a mask gives the lexer new fuel, so one is made after so many tokens are read again.
const TOKENS_BETWEEN_MASKS: usize = 512;

pub struct Follower {
    start: Arc<Mutex<Matcher>>,
    matcher: Matcher,
    /// The cancellation handle of the current matcher.
    cancellation: Arc<Mutex<Option<CancellationHandle>>>,
    consumed: Vec<u32>,
    /// How many tokens the latest replay has read. If the lexer is full again soon after, another replay would not
    /// help.
    replayed: usize,
}

/// A plain clone would share the lexer, and its lock, with every other choice.
fn fresh(start: &Mutex<Matcher>) -> Matcher {
    lock(start).deep_clone()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Follower {
    pub fn new(start: Arc<Mutex<Matcher>>) -> Self {
        let matcher = fresh(&start);
        let cancellation = Arc::new(Mutex::new(matcher.cancellation_handle()));
        Self { start, matcher, cancellation, consumed: Vec::new(), replayed: 0 }
    }

    pub fn canceller(&self) -> Cancel {
        let cancellation = self.cancellation.clone();
        Box::new(move || lock(&cancellation).iter().for_each(CancellationHandle::cancel))
    }

    pub fn mask(&mut self) -> Result<Vec<u32>, String> {
        self.attempt(|matcher| Ok(matcher.compute_mask_or_eos()?.as_slice().to_vec()))
    }

    pub fn consume(&mut self, tokens: &[u32]) -> Result<(), String> {
        self.attempt(|matcher| matcher.consume_tokens(tokens)).map(|()| self.consumed.extend(tokens))
    }

    pub fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.attempt(|matcher| matcher.rollback(tokens))?;
        self.consumed.truncate(self.consumed.len() - tokens);
        // The matcher caches its latest mask by the parser's row number, which other tokens can now reach.
        self.matcher.invalidate_bias_cache();
        Ok(())
    }

    fn attempt<T>(&mut self, work: impl Fn(&mut Matcher) -> Result<T>) -> Result<T, String> {
        let has_come_far = self.consumed.len() > self.replayed + self.replayed / 64;
        match work(&mut self.matcher) {
            Err(error) if has_come_far && error.to_string().contains("too many states") => {
                self.replay().and_then(|()| work(&mut self.matcher))
            }
            result => result,
        }
        .map_err(|error| reason(&error))
    }

    fn replay(&mut self) -> Result<()> {
        (self.matcher, self.replayed) = (fresh(&self.start), self.consumed.len());
        let old = std::mem::replace(&mut *lock(&self.cancellation), self.matcher.cancellation_handle());
        anyhow::ensure!(!old.is_some_and(|old| old.is_cancelled()), "the request has ended");
        self.consumed.chunks(TOKENS_BETWEEN_MASKS).try_for_each(|tokens| {
            self.matcher.compute_mask_or_eos()?;
            self.matcher.consume_tokens(tokens)
        })
    }
}
