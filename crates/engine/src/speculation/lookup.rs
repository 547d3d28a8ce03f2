//! Finds where a sequence's latest tokens have occurred before, in a time that does not grow with its length.

use std::cmp::Reverse;
use std::collections::HashMap;

use crate::params::mix;

/// A longer match says no more about the next token.
pub const LONG_MATCH: usize = 16;
/// Of a common phrase, only these many of the latest places are compared.
const MAX_PLACES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Match {
    /// The position after the earlier occurrence.
    pub end: usize,
    pub length: usize,
}

pub struct Lookup {
    shortest: usize,
    longest: usize,
    /// For the hash of `shortest` tokens, where they last ended.
    latest: HashMap<u64, u32>,
    /// For each end, the one before it of the same tokens, or 0.
    earlier: Vec<u32>,
    found: Option<Match>,
}

impl Lookup {
    pub fn new(shortest: usize, longest: usize) -> Self {
        let (latest, earlier) = (HashMap::new(), vec![0; shortest]);
        Self { shortest, longest: longest.max(LONG_MATCH), latest, earlier, found: None }
    }

    pub fn found(&self) -> Option<Match> {
        self.found
    }

    /// `tokens` begin with those of the call before.
    pub fn update(&mut self, tokens: &[u32]) {
        for end in self.earlier.len()..=tokens.len() {
            let hash =
                tokens[end - self.shortest..end].iter().fold(0, |hash, &token| mix(hash, token.into()));
            self.earlier.push(self.latest.insert(hash, end as u32).unwrap_or(0));
        }
        let before = |&end: &usize| self.earlier.get(end).map(|&end| end as usize).filter(|&end| end > 0);
        let places = std::iter::successors(before(&tokens.len()), before).take(MAX_PLACES);
        // A copy under way comes first, however common its phrase.
        let followed = self.found.map(|found| found.end + 1).filter(|&end| end < tokens.len());
        let matches = followed.into_iter().chain(places).map(|end| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            Match { end, length: pairs.take(self.longest).take_while(|(then, now)| then == now).count() }
        });
        self.found =
            matches.filter(|found| found.length >= self.shortest).min_by_key(|found| Reverse(found.length));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_a_longest_match_if_there_is_one() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (shortest, tokens) = (rng.usize(1..5), [0; 32].map(|_| rng.u32(..3)));
            let mut lookup = Lookup::new(shortest, shortest);
            for tokens in (rng.usize(1..20)..=tokens.len()).map(|count| &tokens[..count]) {
                let occurs =
                    |length: usize, end: usize| tokens[..end].ends_with(&tokens[tokens.len() - length..]);
                let longest = (shortest..tokens.len().min(LONG_MATCH + 1))
                    .rfind(|&length| (1..tokens.len()).any(|end| occurs(length, end)));
                lookup.update(tokens);
                assert_eq!(lookup.found().map(|found| found.length), longest);
                assert!(
                    lookup
                        .found()
                        .is_none_or(|found| found.end < tokens.len() && occurs(found.length, found.end))
                );
            }
        }
    }
}
