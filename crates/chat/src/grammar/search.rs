//! Keeps llguidance's searches short where a string has both a pattern and a `maxLength`.
//!
//! At each state of its lexer, it looks depth first for some way to finish. In a loop of the pattern that search may go
//! round until the length is used up, and so run out of fuel part way through a reply.

use std::collections::HashSet;

use anyhow::Result;
use llguidance::derivre::raw::{DerivCache, ExprSet, RelevanceCache};
use llguidance::derivre::{ExprRef, RegexBuilder};

use super::vocabulary::MASK_FUEL;
use crate::schema::Fuel;

/// No length is lowered below this. Searches are measured at it, and at twice as much.
const SHORT: usize = 256;
const MAX_STATES: usize = 400;
const MEASURED_STATES: usize = 16;

#[derive(Clone)]
pub struct Survey {
    /// The most characters with which the searches of one mask are sure to have enough fuel.
    pub longest: usize,
    /// A short text that fits. As a branch of one of the patterns, it leads the first search straight to the end.
    pub example: Option<String>,
}

/// Surveys the texts of at least `least` characters that match all these expressions.
pub fn survey(expressions: &[&str], least: usize, fuel: &Fuel) -> Result<Survey> {
    let (mut builder, long_enough) = (RegexBuilder::new(), format!("(?s:.{{{},}})", least.min(SHORT / 4)));
    let start = builder.mk_regex_and(&[expressions, &[&long_enough]].concat())?;
    let [short, long] = [SHORT, 2 * SHORT].map(|most| builder.mk_regex(&format!("(?s:.{{0,{most}}})")));
    let mut set = builder.into_exprset();
    let states = first_states(&mut set, start);

    let mut cost = |length: ExprRef| {
        let (before, mut known) = (set.cost(), RelevanceCache::new());
        for (state, _) in states.iter().step_by(states.len().div_ceil(MEASURED_STATES)) {
            let (both, left) =
                (set.mk_and(&mut vec![*state, length]), MASK_FUEL.saturating_sub(set.cost() - before));
            known.is_non_empty_limited(&mut set, both, left).ok()?;
        }
        Some(set.cost() - before)
    };
    let costs = cost(short?).zip(cost(long?));
    fuel.spend(set.cost() as usize / 64)?;
    // A mask has other work too, and JSON's escapes make each step dearer.
    let longest = costs.map_or(0, |(short, long)| match long.saturating_sub(short) / SHORT as u64 {
        0 => usize::MAX,
        for_each_character => (MASK_FUEL / 4 / for_each_character) as usize,
    });
    let example = states.into_iter().find(|(state, _)| set.is_nullable(*state)).map(|(_, text)| text);
    Ok(Survey { longest: longest.max(least + SHORT), example })
}

/// The first states after `start`, breadth first, each with the ASCII text that leads to it.
fn first_states(set: &mut ExprSet, start: ExprRef) -> Vec<(ExprRef, String)> {
    let (mut states, mut seen) = (vec![(start, String::new())], HashSet::from([start, ExprRef::NO_MATCH]));
    let (mut derivatives, mut done) = (DerivCache::new(), 0);
    while done < states.len() && states.len() < MAX_STATES && set.cost() < MASK_FUEL {
        let (state, text) = states[done].clone();
        for byte in b' '..=b'~' {
            let next = derivatives.derivative(set, state, byte);
            if seen.insert(next) {
                states.push((next, format!("{text}{}", char::from(byte))));
            }
        }
        done += 1;
    }
    states
}
