//! Grammars are tried as the engine uses them, with a model that picks at random or follows a script.

mod bounds;
mod calls;
mod formats;
mod generated;
mod reasoning;

use std::sync::Arc;

use fastrand::Rng;
use sconce_engine::{Constraint, Finish, Invalid, Token};
use serde_json::Value;

use super::*;
use crate::output::{Pipeline, Reading};
use crate::plan::Planner;
use crate::reasoning::Start;
use crate::testing::*;
use crate::{Delta, Guidance, OutputRules, Parsers, Tokenizer};

struct Trial {
    tokenizer: Arc<Tokenizer>,
    grammar: Arc<dyn sconce_engine::Grammar>,
    reading: Reading,
}

fn structured(format: Format) -> Guidance {
    Guidance {
        structure: Some(Structure { param: "it", format, style: JsonStyle::default() }),
        ..Guidance::default()
    }
}

fn allowed(constraint: &mut dyn Constraint) -> Vec<u32> {
    let mask = constraint.mask().unwrap();
    let allows = |&id: &u32| mask.as_ref().is_none_or(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1);
    (0..VOCAB_SIZE as u32).filter(allows).collect()
}

impl Trial {
    /// Output begins as reasoning if there is a parser for that.
    fn new(tags: Tags, parsers: Parsers, guidance: &Guidance, tools: &[Value]) -> Result<Self, Invalid> {
        let start = match parsers.reasoning {
            None => Start::Answer,
            Some(format) if format.is_optional() => Start::Either,
            Some(_) => Start::Reasoning,
        };
        let tokenizer = tokenizer(tags);
        let rules = OutputRules { skip_special_tokens: true, ..OutputRules::default() };
        let planner = Planner::new(parsers, tokenizer.clone(), VOCAB_SIZE, EOS.into());
        let plan = planner.plan(guidance, Some(tools), start, rules)?;
        Ok(Self { tokenizer, grammar: plan.grammar.unwrap(), reading: plan.reading })
    }

    fn of(format: Format) -> Result<Self, Invalid> {
        Self::new(Tags::Special, Parsers::default(), &structured(format), &[])
    }

    /// The longest tokens that spell the text within the masks, and then the end.
    fn spell(&self, text: &str) -> Option<Vec<u32>> {
        let (mut constraint, mut rest, mut tokens) = (self.grammar.start(), text.as_bytes(), Vec::new());
        while !rest.is_empty() {
            let fitting = allowed(&mut *constraint).into_iter().map(|id| (self.tokenizer.bytes(id), id));
            let (bytes, id) =
                fitting.filter(|(bytes, _)| !bytes.is_empty() && rest.starts_with(bytes)).max()?;
            constraint.advance(id).unwrap();
            rest = &rest[bytes.len()..];
            tokens.push(id);
        }
        let ends: Vec<u32> = allowed(&mut *constraint).into_iter().filter(|id| EOS.contains(id)).collect();
        assert!(ends.is_empty() || ends == EOS);
        tokens.extend(ends.first());
        (!ends.is_empty()).then_some(tokens)
    }

    fn assert_takes(&self, good: &[&str], bad: &[&str]) {
        good.iter().for_each(|text| assert!(self.spell(text).is_some(), "{text:?} is refused"));
        bad.iter().for_each(|text| assert!(self.spell(text).is_none(), "{text:?} is allowed"));
    }

    /// Leans to markup, which ends things and is what parsers may stumble on.
    fn pick(&self, rng: &mut Rng, allowed: &[u32], written: &[u8]) -> u32 {
        let continues_a_tag = |id: &u32| {
            let tail = &written[written.iter().rposition(|&byte| byte == b'<').unwrap_or(0)..];
            let text = [tail, self.tokenizer.bytes(*id)].concat();
            ["</parameter>\n", "<escape>", "<|\"|>", "<|end|>", "<channel|>", "</think>", "<tool_call>"]
                .iter()
                .any(|tag| tag.as_bytes().starts_with(&text))
        };
        let is_markup = |id: &u32| *id > 255 || b"\"<>{}[],:\n\\-01e".contains(&(*id as u8));
        let favoured: Vec<u32> = match rng.usize(..20) {
            0..2 => Vec::new(),
            chance => {
                let tags: Vec<u32> = allowed.iter().copied().filter(continues_a_tag).collect();
                if chance > 2 && !tags.is_empty() {
                    tags
                } else {
                    allowed.iter().copied().filter(is_markup).collect()
                }
            }
        };
        *rng.choice(&favoured).or_else(|| rng.choice(allowed)).expect("no token is allowed")
    }

    /// Random output up to the end, unless that takes too long.
    fn sample(&self, rng: &mut Rng) -> Option<Vec<u32>> {
        let (mut constraint, mut tokens, mut written) = (self.grammar.start(), Vec::new(), Vec::new());
        while tokens.len() < 1500 {
            let id = self.pick(rng, &allowed(&mut *constraint), &written);
            tokens.push(id);
            if EOS.contains(&id) {
                return Some(tokens);
            }
            constraint.advance(id).unwrap();
            written.extend(self.tokenizer.bytes(id));
        }
        None
    }

    fn read(&self, tokens: &[u32]) -> Delta {
        let (mut pipeline, mut delta) = (Pipeline::new(&self.reading), Delta::default());
        for &id in tokens {
            let (token, finish) = (Token { id, scores: None }, EOS.contains(&id).then_some(Finish::Eos));
            pipeline.advance(&self.tokenizer, &self.reading, Some(token), finish, true, &mut delta);
        }
        delta
    }
}
