//! Masks for the tokens that a grammar allows, made on other threads while the model runs.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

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
}

pub(crate) fn allows(mask: &[u32], token: u32) -> bool {
    mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1)
}

/// Keeps a constraint in step with its sequence. It leaves the sequence for as long as it works.
pub(crate) struct Guide {
    grammar: Arc<dyn Grammar>,
    constraint: Option<Box<dyn Constraint>>,
    /// How many tokens of the output it has been told of.
    told: usize,
    /// Those that the constraint has not seen yet.
    unseen: Vec<u32>,
    /// Those of the coming step.
    drafts: Vec<u32>,
    /// The drafts that the constraint has advanced over.
    assumed: Vec<u32>,
    /// After the output, and then after each draft for as long as the grammar allows them.
    pub masks: Result<Vec<Option<Mask>>, Failure>,
}

impl Guide {
    pub fn new(grammar: Arc<dyn Grammar>) -> Self {
        let (unseen, drafts, assumed) = Default::default();
        Self { grammar, constraint: None, told: 0, unseen, drafts, assumed, masks: Ok(Vec::new()) }
    }

    pub fn tell(&mut self, output: &[u32], drafts: &[u32]) {
        self.unseen.extend(&output[std::mem::replace(&mut self.told, output.len())..]);
        drafts.clone_into(&mut self.drafts);
    }

    /// Makes `masks` for what it has been told.
    pub fn work(&mut self) {
        let masks = catch_unwind(AssertUnwindSafe(|| self.walk()));
        self.masks =
            masks.unwrap_or_else(|_| Err("its matcher has crashed".into())).map_err(Failure::Constraint);
    }

    fn walk(&mut self) -> Result<Vec<Option<Mask>>, String> {
        let constraint = self.constraint.get_or_insert_with(|| self.grammar.start());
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
