//! What the engine gets: masks that wait for reasoning to end, end it at its budget, and then follow the grammar.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use llguidance::Matcher;
use sconce_engine::{Cancel, Constraint, Grammar};

use super::follower::Follower;
use super::vocabulary::{Vocabulary, set_allowed};
use crate::reasoning::{Phase, ReasoningFormat, Tags};

/// How many tokens can be rolled back: more than a round of drafts has.
const REMEMBERED: usize = 64;

pub struct GrammarState {
    rules: Arc<Rules>,
    phase: Phase,
}

struct Rules {
    vocabulary: Arc<Vocabulary>,
    /// The matcher as it stands at the start of the answer. Each choice gets a clone.
    matcher: Option<Arc<Mutex<Matcher>>>,
    skip_special_tokens: bool,
    /// The most tokens of reasoning.
    budget: usize,
    tags: &'static Tags,
    /// The token that continues the opening tag after each number of its bytes, if the model has to write it.
    opening_tokens: Vec<Option<u32>>,
    /// The token that continues the closing tag after each number of its bytes.
    closing_tokens: Vec<Option<u32>>,
    call_tokens: Vec<u32>,
}

impl GrammarState {
    /// Output begins in `phase`. If a call can end reasoning there, the matcher has to accept one.
    pub fn new(
        vocabulary: Arc<Vocabulary>,
        matcher: Option<Matcher>,
        format: ReasoningFormat,
        phase: Phase,
        budget: Option<usize>,
        skip_special_tokens: bool,
    ) -> Self {
        let tags = format.tags();
        let next_tokens =
            |tag: &str| (0..tag.len()).map(|done| vocabulary.spell(&tag[done..]).first().copied()).collect();
        let opening_tokens = next_tokens(if format == ReasoningFormat::Harmony { tags.open } else { "" });
        let closing_tokens = next_tokens(tags.close);
        let (budget, call_tokens) = (budget.unwrap_or(usize::MAX), vocabulary.spell(tags.call));
        let matcher = matcher.map(|matcher| Arc::new(Mutex::new(matcher)));
        let rules = Rules {
            vocabulary,
            matcher,
            skip_special_tokens,
            budget,
            tags,
            opening_tokens,
            closing_tokens,
            call_tokens,
        };
        Self { rules: Arc::new(rules), phase }
    }
}

impl std::fmt::Debug for GrammarState {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("GrammarState").field("phase", &self.phase).finish_non_exhaustive()
    }
}

impl Grammar for GrammarState {
    fn start(&self) -> Box<dyn Constraint> {
        Box::new(Progress {
            rules: self.rules.clone(),
            matcher: self.rules.matcher.clone().map(Follower::new),
            place: Place { phase: self.phase, reasoned: 0, matched: 0 },
            earlier: VecDeque::new(),
        })
    }
}

struct Progress {
    rules: Arc<Rules>,
    matcher: Option<Follower>,
    place: Place,
    /// The place before each of the latest advances, for rolling back.
    earlier: VecDeque<Place>,
}

#[derive(Clone, Copy)]
struct Place {
    phase: Phase,
    /// Tokens of reasoning.
    reasoned: usize,
    /// Tokens that the matcher has consumed.
    matched: usize,
}

impl Rules {
    /// The phase after a token, and how many of its bytes come before the answer and within it.
    fn step(&self, mut phase: Phase, token: u32) -> (Phase, usize, usize) {
        let tokenizer = &self.vocabulary.tokenizer;
        let is_hidden = self.skip_special_tokens && tokenizer.is_skippable(token);
        let bytes = if is_hidden { &[] } else { tokenizer.bytes(token) };
        let before = phase.consume(self.tags, bytes);
        (phase, before, bytes.len() - before)
    }

    /// `Some` if a tag has to be written here. It holds the tag's next token, if the vocabulary has one.
    fn dictated(&self, place: Place) -> Option<Option<u32>> {
        match place.phase {
            Phase::Opening { open, .. } => self.opening_tokens.get(usize::from(open)).copied(),
            Phase::Reasoning { close, .. } if place.reasoned >= self.budget => {
                Some(self.closing_tokens[usize::from(close)])
            }
            _ => None,
        }
    }
}

impl Constraint for Progress {
    fn canceller(&self) -> Option<Cancel> {
        self.matcher.as_ref().map(Follower::canceller)
    }

    fn mask(&mut self) -> Result<Option<Vec<u32>>, String> {
        let (rules, phase) = (&self.rules, self.place.phase);
        let vocabulary = &rules.vocabulary;
        if let Some(next) = rules.dictated(self.place) {
            let mut mask = vec![0; vocabulary.all_but_eos.len()];
            set_allowed(&mut mask, next.ok_or("the model cannot write the tags of reasoning")?, true);
            return Ok(Some(mask));
        }
        let Some(matcher) = &mut self.matcher else { return Ok(None) };
        let mut mask = match phase.is_reasoning() {
            true => vocabulary.all_but_eos.clone(),
            false => matcher.mask()?,
        };
        mask.truncate(vocabulary.all_but_eos.len());
        if phase != Phase::Answer {
            // The matcher takes whole tokens, so none may reach from before the answer into it. Nor can it take back
            // the beginning of an opening tag.
            let has_begun = matches!(phase, Phase::Opening { open: 1.., .. });
            for &token in &vocabulary.boundary_tokens {
                if let (_, 1.., within) = rules.step(phase, token) {
                    set_allowed(&mut mask, token, within == 0 && !has_begun);
                }
            }
        }
        Ok(Some(mask))
    }

    fn advance(&mut self, token: u32) -> Result<(), String> {
        if self.earlier.len() == REMEMBERED {
            self.earlier.pop_front();
        }
        self.earlier.push_back(self.place);
        let (rules, place) = (&self.rules, &mut self.place);
        let was_reasoning = place.phase.is_reasoning();
        let was_dictated = rules.dictated(*place).is_some();
        place.reasoned += usize::from(was_reasoning);
        // Only with `ignore_eos` does anything follow, and then from the same place.
        if rules.vocabulary.eos.contains(&token) {
            return Ok(());
        }
        let (phase, before, _) = rules.step(place.phase, token);
        let tokens = match phase {
            Phase::Called => &rules.call_tokens[..],
            _ if was_reasoning || was_dictated || before > 0 => &[],
            _ => &[token],
        };
        place.phase = if tokens.is_empty() || phase.is_opening() { phase } else { Phase::Answer };
        let Some(matcher) = self.matcher.as_mut().filter(|_| !tokens.is_empty()) else { return Ok(()) };
        place.matched += tokens.len();
        matcher.consume(tokens)
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        let kept = self.earlier.len().checked_sub(tokens).ok_or("too many tokens are taken back")?;
        let Some(place) = self.earlier.drain(kept..).next() else { return Ok(()) };
        if let Some(matcher) = &mut self.matcher {
            matcher.roll_back(self.place.matched - place.matched)?;
        }
        self.place = place;
        Ok(())
    }
}
