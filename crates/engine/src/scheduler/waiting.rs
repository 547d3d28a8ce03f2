//! The sequences that wait to run, and whose turn it is.
//!
//! Requests go by priority and then by arrival. But one that has started a share of sequences goes to the back, and
//! one that has a share running is passed over while any other has less.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{Key, Sequences};
use crate::Request;
use crate::sequence::Sequence;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    priority: i64,
    /// The request that this one comes right after. At first that is itself.
    after: u64,
    /// Orders those that have gone behind the same request.
    moved: u64,
    request: u64,
}

impl Turn {
    fn first_key(self) -> Key {
        Key { priority: self.priority, request: self.request, choice: 0 }
    }
}

#[derive(Default)]
pub(super) struct Waiting {
    sequences: Sequences,
    turns: BTreeSet<Turn>,
    /// By request: its turn, and how many sequences it has started in it.
    places: HashMap<u64, (Turn, usize)>,
    newest: u64,
    moves: u64,
}

impl Waiting {
    pub fn sequences(&self) -> &BTreeMap<Key, Box<Sequence>> {
        &self.sequences
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Box<Sequence>> {
        self.sequences.get_mut(key)
    }

    pub fn insert(&mut self, key: Key, sequence: Box<Sequence>) {
        let Key { priority, request, .. } = key;
        self.newest = self.newest.max(request);
        let place =
            self.places.entry(request).or_insert((Turn { priority, after: request, moved: 0, request }, 0));
        self.turns.insert(place.0);
        self.sequences.insert(key, sequence);
    }

    pub fn remove(&mut self, key: &Key) -> Option<Box<Sequence>> {
        let sequence = self.sequences.remove(key)?;
        if self.sequences.range(key.of_request()).next().is_none()
            && let Some((turn, _)) = self.places.remove(&key.request)
        {
            self.turns.remove(&turn);
        }
        Some(sequence)
    }

    /// The sequence to start next, and how many of its request are `running`. Requests are asked in turn whether
    /// they `may_start`.
    pub fn next(
        &self,
        running: &Sequences,
        share: usize,
        mut may_start: impl FnMut(&Request) -> bool,
    ) -> Option<(Key, usize)> {
        let first_of = |turn: &Turn| self.sequences.range(turn.first_key().of_request()).next();
        let turns = self
            .turns
            .iter()
            .filter(|turn| first_of(turn).is_some_and(|(_, first)| may_start(first.request())));
        let mut turns = turns.peekable();
        let (priority, mut min) = (turns.peek()?.priority, None);
        for turn in turns.take_while(|turn| turn.priority == priority) {
            let count = running.range(turn.first_key().of_request()).count();
            if min.is_none_or(|(_, fewest)| count < fewest) {
                min = Some((turn.first_key(), count));
            }
            if count < share {
                break;
            }
        }
        let (request, count) = min?;
        Some((*self.sequences.range(request.of_request()).next()?.0, count))
    }

    /// Removes a sequence that starts, and counts it against its request's turn.
    pub fn start(&mut self, key: &Key, share: usize) -> Option<Box<Sequence>> {
        let (turn, started) = self.places.get_mut(&key.request)?;
        *started += 1;
        if *started == share {
            self.turns.remove(turn);
            self.moves += 1;
            (*turn, *started) = (Turn { after: self.newest, moved: self.moves, ..*turn }, 0);
            self.turns.insert(*turn);
        }
        self.remove(key)
    }
}
