//! The tokens that a sequence's penalties apply to, counted as they come.

use std::collections::HashMap;

use crate::Penalties;
use crate::abi::HistoryEntry;

#[derive(Default)]
pub struct History {
    /// Each token once, in the order in which they first came. So a new token changes one entry, or adds one.
    pub entries: Vec<HistoryEntry>,
    places: HashMap<u32, usize>,
    has_prompt: bool,
    counted_output: usize,
}

impl History {
    /// Counts the output that is new since the last call, whose `penalties` were otherwise the same.
    pub fn follow(&mut self, penalties: Penalties) {
        if penalties.output.len() < self.counted_output {
            *self = Self::default();
        }
        if !std::mem::replace(&mut self.has_prompt, true) && penalties.repetition != 1.0 {
            penalties.prompt.iter().for_each(|&token| self.entry(token).uses |= 1);
        }
        penalties.output[self.counted_output..].iter().for_each(|&token| self.entry(token).uses += 2);
        self.counted_output = penalties.output.len();
    }

    /// Twice the token's count in the output, plus 1 if the prompt counts and has it.
    pub fn uses(&self, token: u32) -> u32 {
        self.places.get(&token).map_or(0, |&place| self.entries[place].uses)
    }

    fn entry(&mut self, token: u32) -> &mut HistoryEntry {
        let place = *self.places.entry(token).or_insert_with(|| {
            self.entries.push(HistoryEntry { token, uses: 0 });
            self.entries.len() - 1
        });
        &mut self.entries[place]
    }
}
