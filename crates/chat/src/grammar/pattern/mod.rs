//! Turns a JSON schema's `pattern` into regular expressions without assertions, which is what llguidance takes.
//!
//! Leading look-aheads become further expressions that the text has to match as well. A negative one, and any
//! assertion elsewhere, goes by way of an automaton.

mod automaton;
mod elimination;
mod syntax;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

use self::automaton::Automaton;
pub use self::syntax::character;
use self::syntax::{Ahead, look_ahead, parse, print};
use crate::schema::Fuel;

const MAX_STATES: usize = 512;
/// Up to this size, a look-ahead's automaton is the better form: llguidance sees at once when it is satisfied.
const FEW_STATES: usize = 24;

/// Expressions that a whole text has to match, all of them, to hold a match of the pattern. A pattern that begins with
/// look-aheads has to match at the start.
pub fn conditions(pattern: &str, fuel: &Fuel) -> Result<Vec<String>> {
    let convert = || {
        let whole = parse(pattern)?;
        let HirKind::Concat(parts) = whole.kind() else { return Ok(vec![expression(&whole, fuel)?]) };
        let start = Hir::look(Look::Start);
        let leading = parts.iter().take_while(|&part| *part == start || look_ahead(part).is_some()).count();
        let at_start = |parts: &[Hir]| Hir::concat([std::slice::from_ref(&start), parts].concat());
        let mut all =
            vec![expression(&if leading > 0 { at_start(&parts[leading..]) } else { whole.clone() }, fuel)?];
        for (part, Ahead { negated, inner }) in
            parts[..leading].iter().filter_map(|part| Some((part, look_ahead(part)?)))
        {
            let most = if negated { MAX_STATES } else { FEW_STATES };
            all.push(match by_automaton(&[at_start(std::slice::from_ref(part))], most, fuel) {
                Err(_) if !negated => expression(&at_start(std::slice::from_ref(inner)), fuel)?,
                other => other?,
            });
        }
        Ok::<_, anyhow::Error>(all)
    };
    convert().with_context(|| format!("in the pattern {:?}", &pattern[..pattern.floor_char_boundary(200)]))
}

/// One expression for the texts that hold a match of each pattern.
pub fn intersection(patterns: &[String], fuel: &Fuel) -> Result<String> {
    match &patterns.iter().map(|pattern| parse(pattern)).collect::<Result<Vec<_>>>()?[..] {
        [only] => expression(only, fuel),
        several => by_automaton(several, MAX_STATES, fuel),
    }
}

/// The expression that matches just this text.
pub fn exactly(text: &str) -> String {
    format!("(?:{})", text.chars().map(character).collect::<String>())
}

/// The same expression in a form that can stand in a sequence.
pub fn plain(expression: &str) -> Result<String> {
    print(&parse(expression)?).context("a terminal cannot have an anchor or another assertion")
}

/// The pattern that holds for the texts that an expression matches whole.
pub fn anchored(expression: &str) -> String {
    format!("^(?:{expression})$")
}

fn expression(pattern: &Hir, fuel: &Fuel) -> Result<String> {
    match print(&without_anchors(pattern, true, true)) {
        Some(plain) => fuel.spend(plain.len() / 8).map(|()| plain),
        None => by_automaton(std::slice::from_ref(pattern), MAX_STATES, fuel),
    }
}

fn by_automaton(patterns: &[Hir], most_states: usize, fuel: &Fuel) -> Result<String> {
    elimination::expression(&Automaton::searching(patterns, most_states, fuel)?, fuel)
}

/// Takes the anchors from the ends that are `open`, and lets any text stand at those that have none.
fn without_anchors(pattern: &Hir, open_start: bool, open_end: bool) -> Hir {
    let is = |part: &Hir, look| part.kind() == &HirKind::Look(look);
    let is_anchored_choice = |part: &Hir| {
        matches!(part.kind(), HirKind::Alternation(_)) && !part.properties().look_set().is_empty()
    };
    let mut parts = match pattern.kind() {
        HirKind::Alternation(branches) if is_anchored_choice(pattern) => {
            return Hir::alternation(
                branches.iter().map(|branch| without_anchors(branch, open_start, open_end)).collect(),
            );
        }
        HirKind::Concat(parts) => parts.clone(),
        _ => vec![pattern.clone()],
    };
    let starts = parts.iter().take_while(|part| open_start && is(part, Look::Start)).count();
    let ends = parts[starts..].iter().rev().take_while(|part| open_end && is(part, Look::End)).count();
    parts = parts[starts..parts.len() - ends].to_vec();
    let (mut before, mut after) = (open_start && starts == 0, open_end && ends == 0);
    // A choice at an end may have an anchor in each branch.
    let last = parts.len().saturating_sub(1);
    for (index, part) in parts.iter_mut().enumerate() {
        let (first, last) = (before && index == 0, after && index == last);
        if (first || last) && is_anchored_choice(part) {
            *part = without_anchors(part, first, last);
            (before, after) = (before && !first, after && !last);
        }
    }
    let any = Hir::repetition(Repetition {
        min: 0,
        max: None,
        greedy: true,
        sub: Box::new(Hir::dot(Dot::AnyChar)),
    });
    Hir::concat(before.then(|| any.clone()).into_iter().chain(parts).chain(after.then_some(any)).collect())
}
