//! Guesses at a sequence's next tokens, which a step checks beside the token that it has to compute anyway.
//!
//! ```text
//! fed:      token  draft 1  draft 2  draft 3
//! sampled:  a      b        c        d         b counts if draft 1 is a, c if draft 2 is b as well, ...
//! ```
//!
//! Each sample is the one that a step without drafts would make, so drafts change nothing but the speed.

mod budget;
mod lookup;

pub use self::budget::Costs;
use self::lookup::{LONG_MATCH, Lookup};
use crate::PAGE_TOKENS;

/// So that a round crosses one page boundary at most.
pub const MAX_DRAFTS: usize = PAGE_TOKENS - 1;
/// About how many drafts an acceptance rate remembers.
const MEMORY: f32 = 32.0;
const DRAFTER_PRIOR: f32 = 0.8;
/// What a drafter's acceptance rate regains with each token that had no draft. Trying again then takes `MEMORY` times
/// this of the time.
const RECOVERY: f32 = 1.0 / 2000.0;

#[derive(Clone, Copy, Debug)]
pub struct Speculation {
    pub method: Method,
    /// The most drafts of one sequence in one step.
    pub tokens: usize,
    /// `None` drafts whether or not it pays.
    pub costs: Option<Costs>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// A network that the executor runs: the model's MTP head, an EAGLE head, or a smaller model.
    Drafter,
    /// What followed the longest earlier match of the latest tokens, which is sought up to the `longest` or further.
    Ngram { shortest: usize, longest: usize },
}

/// What one sequence's drafts come from.
pub(crate) enum Source {
    /// The probability that a draft is right if those before it are.
    Drafter(f32),
    Ngram(Lookup),
}

/// Knows how well drafts have done, and so how many are worth checking.
pub(crate) struct Speculator {
    settings: Speculation,
    /// The drafter's acceptance rate over all sequences, which new ones start from.
    drafter_rate: f32,
    /// The acceptance rates of lookups, by the length of the match.
    lookup_rates: [f32; LONG_MATCH + 1],
}

fn learn(acceptance_rate: &mut f32, right: bool) {
    *acceptance_rate += (f32::from(right) - *acceptance_rate) / MEMORY;
}

impl Speculator {
    pub fn new(settings: Speculation) -> Self {
        let lookup_rates = std::array::from_fn(|length| length as f32 / (length + 3) as f32);
        Self { settings, drafter_rate: DRAFTER_PRIOR, lookup_rates }
    }

    pub fn uses_drafter(&self) -> bool {
        self.settings.method == Method::Drafter
    }

    pub fn max_drafts(&self) -> usize {
        self.settings.tokens
    }

    /// What a sequence will draft from after its first token, if that is known without the token.
    pub fn first_source(&self) -> Option<Source> {
        self.uses_drafter().then_some(Source::Drafter(self.drafter_rate))
    }

    /// Learns from the last of a sequence's `tokens`, which has just been sampled, where there may have been a draft.
    pub fn follow(&mut self, source: &mut Option<Source>, tokens: &[u32], draft: Option<u32>) {
        let source = source.get_or_insert_with(|| match self.settings.method {
            Method::Drafter => Source::Drafter(self.drafter_rate),
            Method::Ngram { shortest, longest } => Source::Ngram(Lookup::new(shortest, longest)),
        });
        let last = tokens.last();
        match source {
            Source::Drafter(acceptance_rate) => {
                for acceptance_rate in [acceptance_rate, &mut self.drafter_rate] {
                    match draft {
                        Some(draft) => learn(acceptance_rate, Some(&draft) == last),
                        None if *acceptance_rate < DRAFTER_PRIOR => *acceptance_rate += RECOVERY,
                        None => {}
                    }
                }
            }
            // A lookup costs nothing, so it is judged whether or not it was checked.
            Source::Ngram(lookup) => {
                if let Some(found) = lookup.found() {
                    learn(
                        &mut self.lookup_rates[found.length.min(LONG_MATCH)],
                        tokens.get(found.end) == last,
                    );
                }
                lookup.update(tokens);
            }
        }
    }

    /// How many drafts each sequence that decodes is to have, given its source and the most that it has room for.
    pub fn share_out(&self, sequences: &[(&Source, usize)]) -> Vec<usize> {
        let room = sequences.iter().map(|&(source, room)| match source {
            Source::Ngram(lookup) if lookup.found().is_none() => 0,
            _ => room.min(self.settings.tokens),
        });
        let acceptance_rate = |sequence: usize, draft: usize| match sequences[sequence].0 {
            Source::Drafter(acceptance_rate) => *acceptance_rate,
            Source::Ngram(lookup) => {
                lookup.found().map_or(0.0, |found| self.lookup_rates[(found.length + draft).min(LONG_MATCH)])
            }
        };
        let room = room.collect();
        match self.settings.costs {
            Some(costs) => costs.share_out(room, acceptance_rate),
            None => room,
        }
    }
}

impl Source {
    /// A drafter's drafts are zeros until the executor has made them.
    pub fn drafts(&self, tokens: &[u32], count: usize) -> Vec<u32> {
        match self {
            Self::Drafter(_) => vec![0; count],
            Self::Ngram(lookup) => {
                let following = lookup.found().map_or(&[][..], |found| &tokens[found.end..]);
                following.iter().copied().cycle().take(count).collect()
            }
        }
    }
}
