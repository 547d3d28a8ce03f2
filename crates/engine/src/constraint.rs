//! Masks for the tokens that a grammar allows, made on other threads while the model runs.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Failure;

/// Bit `id % 32` of word `id / 32` is set for each token that may come next. Words that are missing ban.
pub type Mask = Vec<u32>;

/// What the choices of a request have to follow.
pub trait Grammar: Send + Sync + Debug {
    fn start(&self) -> Box<dyn Constraint>;
}

/// One choice's place in its grammar. An error, or a panic, fails that request alone.
pub trait Constraint: Send {
    /// `None` if any token may come next.
    fn mask(&mut self) -> Result<Option<Mask>, String>;

    /// The mask of this place has allowed the token.
    fn advance(&mut self, token: u32) -> Result<(), String>;

    /// Takes back that many of the latest advances.
    fn roll_back(&mut self, tokens: usize) -> Result<(), String>;

    /// What makes its next calls end soon with an error, from another thread.
    fn canceller(&self) -> Option<Cancel> {
        None
    }
}

pub type Cancel = Box<dyn Fn() + Send>;

/// What a grammar state and its sequence both see of its work.
#[derive(Default)]
struct Status {
    /// When it began the masks that it is making.
    since: Option<Instant>,
    cancel: Option<Cancel>,
    is_cancelled: bool,
}

fn lock(status: &Mutex<Status>) -> MutexGuard<'_, Status> {
    status.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Stays with the sequence, and cancels the grammar state's work when the sequence ends.
pub(crate) struct Supervisor(Arc<Mutex<Status>>);

impl Supervisor {
    /// For how long the grammar state has been at its present masks.
    pub fn elapsed(&self) -> Duration {
        lock(&self.0).since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        let mut status = lock(&self.0);
        status.is_cancelled = true;
        status.cancel.iter().for_each(|cancel| cancel());
    }
}

pub(crate) fn allows(mask: &[u32], token: u32) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// Keeps a constraint in step with its sequence. It leaves the sequence for as long as it works.
pub(crate) struct GrammarState {
    grammar: Arc<dyn Grammar>,
    constraint: Option<Box<dyn Constraint>>,
    /// How many tokens of the output it has been told of.
    told: usize,
    /// The tokens of the output that the constraint has not seen yet.
    unseen: Vec<u32>,
    /// The drafts of the coming step.
    drafts: Vec<u32>,
    /// The drafts that the constraint has advanced over.
    assumed: Vec<u32>,
    /// The mask after the output, and then after each draft for as long as the grammar allows them.
    pub masks: Result<Vec<Option<Mask>>, Failure>,
    /// How long the masks took to make.
    pub took: Duration,
    status: Arc<Mutex<Status>>,
}

impl GrammarState {
    pub fn new(grammar: Arc<dyn Grammar>) -> Self {
        let (unseen, drafts, assumed, took, status) = Default::default();
        Self {
            grammar,
            constraint: None,
            told: 0,
            unseen,
            drafts,
            assumed,
            masks: Ok(Vec::new()),
            took,
            status,
        }
    }

    pub fn supervisor(&self) -> Supervisor {
        Supervisor(self.status.clone())
    }

    /// Whether its masks are for an output of this length.
    pub fn is_at(&self, length: usize) -> bool {
        self.told == length
    }

    pub fn tell(&mut self, output: &[u32], drafts: &[u32]) {
        self.unseen.extend(&output[std::mem::replace(&mut self.told, output.len())..]);
        drafts.clone_into(&mut self.drafts);
    }

    /// Makes `masks` for what it has been told.
    pub fn work(&mut self) {
        lock(&self.status).since = Some(Instant::now());
        let masks = catch_unwind(AssertUnwindSafe(|| self.walk()));
        self.took = lock(&self.status).since.take().map_or(Duration::ZERO, |since| since.elapsed());
        self.masks =
            masks.unwrap_or_else(|_| Err("its matcher has crashed".into())).map_err(Failure::Constraint);
    }

    fn walk(&mut self) -> Result<Vec<Option<Mask>>, String> {
        let ended = "its sequence has ended";
        if lock(&self.status).is_cancelled {
            return Err(ended.into());
        }
        let constraint = match &mut self.constraint {
            Some(constraint) => constraint,
            none => {
                let constraint = none.insert(self.grammar.start());
                let mut status = lock(&self.status);
                // It may have ended meanwhile, when there was nothing to cancel yet.
                if status.is_cancelled {
                    return Err(ended.into());
                }
                status.cancel = constraint.canceller();
                constraint
            }
        };

        let kept =
            self.assumed.iter().zip(&self.unseen).take_while(|(assumed, real)| assumed == real).count();
        if kept < self.assumed.len() {
            constraint.roll_back(self.assumed.len() - kept)?;
        }
        self.assumed.clear();
        self.unseen.drain(..).skip(kept).try_for_each(|token| constraint.advance(token))?;

        let mut masks = vec![constraint.mask()?];
        for &draft in &self.drafts {
            if masks[masks.len() - 1].as_ref().is_some_and(|mask| !allows(mask, draft)) {
                break;
            }
            constraint.advance(draft)?;
            self.assumed.push(draft);
            masks.push(constraint.mask()?);
        }
        Ok(masks)
    }
}
