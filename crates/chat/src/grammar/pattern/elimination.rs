//! An automaton's regular expression, by eliminating one state after another.

use std::collections::BTreeMap;

use anyhow::Result;
use regex_syntax::hir::ClassUnicode;

use super::automaton::Automaton;
use super::syntax::print_class;
use crate::schema::Fuel;

pub fn expression(automaton: &Automaton, fuel: &Fuel) -> Result<String> {
    let Automaton { alphabet, transitions, accepting } = automaton;
    let (source, sink) = (accepting.len(), accepting.len() + 1);
    let mut classes = BTreeMap::new();
    for (state, row) in transitions.iter().enumerate() {
        for (&next, class) in row.iter().zip(alphabet) {
            classes.entry((state, next)).or_insert_with(ClassUnicode::empty).union(class);
        }
    }
    let mut edges: BTreeMap<_, _> = classes.iter().map(|(&ends, class)| (ends, print_class(class))).collect();
    edges.insert((source, 0), String::new());
    edges.extend((0..source).filter(|&state| accepting[state]).map(|state| ((state, sink), String::new())));

    let mut left = Vec::from_iter(0..source);
    while let Some(state) = take_cheapest(&mut left, &edges, sink) {
        fuel.spend(edges.len() / 16)?;
        let repeated = edges.remove(&(state, state)).map(|again| format!("(?:{again})*")).unwrap_or_default();
        let into: Vec<_> = edges.extract_if(.., |&(_, to), _| to == state).collect();
        let out_of: Vec<_> = edges.extract_if(.., |&(from, _), _| from == state).collect();
        for ((from, _), before) in &into {
            for ((_, to), after) in &out_of {
                let path = format!("{before}{repeated}{after}");
                let joined = match edges.remove(&(*from, *to)) {
                    Some(other) => format!("(?:{other}|{path})"),
                    None => path,
                };
                fuel.spend(1 + joined.len() / 16)?;
                edges.insert((*from, *to), joined);
            }
        }
    }
    Ok(edges
        .remove(&(source, sink))
        .map_or_else(|| print_class(&ClassUnicode::empty()), |all| format!("(?:{all})")))
}

/// The state whose elimination copies the least text.
fn take_cheapest(
    left: &mut Vec<usize>,
    edges: &BTreeMap<(usize, usize), String>,
    last: usize,
) -> Option<usize> {
    // The number and the length of each state's edges, in and out.
    let mut sums = vec![[(0, 0); 2]; last + 1];
    for (&(from, to), text) in edges.iter().filter(|((from, to), _)| from != to) {
        for (state, side) in [(to, 0), (from, 1)] {
            let (count, length) = &mut sums[state][side];
            (*count, *length) = (*count + 1, *length + text.len() + 1);
        }
    }
    let cost = |&index: &usize| {
        let [(ins, in_length), (outs, out_length)] = sums[left[index]];
        in_length * outs + out_length * ins
    };
    (0..left.len()).min_by_key(cost).map(|index| left.swap_remove(index))
}
