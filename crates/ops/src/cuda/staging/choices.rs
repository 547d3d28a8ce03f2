//! The words of a step that depend on how many drafts the step before accepts, which only the device knows in time.
//!
//! The host stages such a step as if none were accepted, and lists what each of those words is for every other number.
//! The step's first kernel picks among them, so the kernels after it find ordinary inputs.

use bytemuck::Pod;

use crate::PendingSpan;
use crate::abi::{Patches, WordChoice};

#[derive(Default)]
pub struct Choices {
    /// Each one's `values` is an index into the list below, until [`Self::append_to`] moves it.
    choices: Vec<WordChoice>,
    /// What the choices pick among. The first `sampled_count` are room for the tokens of the step before, which the
    /// device copies there.
    values: Vec<u32>,
    sampled_count: usize,
    /// The staged words that hold an index into `values`, which has to be moved too.
    places: Vec<usize>,
}

impl Choices {
    pub fn begin_step<'a>(&mut self, pending: impl Iterator<Item = &'a PendingSpan<'a>>) {
        self.sampled_count = pending.map(|span| span.sample + span.drafts + 1).max().unwrap_or(0);
        self.choices.clear();
        self.places.clear();
        self.values.clear();
        self.values.resize(self.sampled_count, 0);
    }

    /// How many words [`Self::append_to`] adds.
    pub fn words(&self) -> usize {
        self.values.len() + size_of_val(&self.choices[..]) / 4
    }

    /// The item that starts at the word `at` is to be `item(accepted)`. It has been staged as `item(0)`.
    pub fn item<T: Pod>(&mut self, span: &PendingSpan, at: usize, item: impl FnMut(usize) -> T) {
        let items = Vec::from_iter((0..=span.drafts).map(item));
        let (words, size): (&[u32], _) = (bytemuck::cast_slice(&items), size_of::<T>() / 4);
        for word in 0..size {
            let values = words[word..].iter().step_by(size);
            if values.clone().any(|&value| value != words[word]) {
                self.push(span, at + word, self.values.len());
                self.values.extend(values);
            }
        }
    }

    /// The word `at` is to be the token that the sequence samples after its accepted drafts.
    pub fn token(&mut self, span: &PendingSpan, at: usize) {
        self.push(span, at, span.sample);
    }

    /// The word `at` is to be the place of the tokens that the sequence samples.
    pub fn place_of_tokens(&mut self, span: &PendingSpan, at: usize, words: &mut [u32]) {
        words[at] = span.sample as u32;
        self.places.push(at);
    }

    fn push(&mut self, span: &PendingSpan, at: usize, values: usize) {
        let [at, values, sample, drafts] = [at, values, span.sample, span.drafts].map(|word| word as u32);
        self.choices.push(WordChoice { at, values, sample, drafts });
    }

    pub fn append_to(&self, words: &mut Vec<u32>, patches: &mut Patches) {
        let first = words.len() as u32;
        self.places.iter().for_each(|&at| words[at] += first);
        words.extend(&self.values);
        (patches.sampled, patches.sampled_count) = (first, self.sampled_count as u32);
        (patches.choices, patches.choice_count) = (words.len() as u32, self.choices.len() as u32);
        for choice in &self.choices {
            words.extend(bytemuck::cast::<_, [u32; 4]>(WordChoice {
                values: first + choice.values,
                ..*choice
            }));
        }
    }
}
