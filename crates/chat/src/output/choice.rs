//! One choice's pipeline: detokenize, split off reasoning, find stop strings in the answer, parse tool calls, and
//! decode logprobs.

use std::sync::Arc;

use sconce_engine::{Finish, Token, TokenLogprobs};

use super::detokenizer::Detokenizer;
use super::stop::StopScanner;
use super::{Candidate, Delta, End, Logprob, OutputRules, StopReason};
use crate::Tokenizer;
use crate::reasoning::{Split, Splitter};
use crate::tools::{CallParser, Offer};

/// How a request's output is read.
pub struct Reading {
    pub rules: OutputRules,
    /// How reasoning is split off, if the output may begin with any.
    pub reasoning: Option<Split>,
    /// The tools, if the answer is parsed for calls.
    pub offer: Option<Arc<Offer>>,
    /// The tags of reasoning and of calls are kept, even where they are special tokens.
    pub shows_tags: bool,
}

/// Gives tokens and their alternatives the text that they have where they stand. Special tokens always show.
#[derive(Default)]
pub struct LogprobDecoder(Detokenizer);

impl LogprobDecoder {
    pub fn logprob(&mut self, tokenizer: &Tokenizer, id: u32, scores: Option<&TokenLogprobs>) -> Logprob {
        let candidate =
            |&(id, logprob): &(u32, f32)| Candidate { id, text: self.0.peek(tokenizer.bytes(id)), logprob };
        let alternatives = scores.iter().flat_map(|scores| &scores.alternatives).map(candidate).collect();
        let (logprob, rank) = scores.map_or((0.0, 0), |scores| (scores.logprob, scores.rank));
        Logprob {
            token: Candidate { id, text: self.0.push(tokenizer.bytes(id)), logprob },
            rank,
            alternatives,
        }
    }
}

fn end_of(finish: Finish) -> End {
    match finish {
        Finish::Eos => End::Stop(None),
        Finish::StopToken(id) => End::Stop(Some(StopReason::Token(id))),
        Finish::Length => End::Length,
        Finish::Repetition => End::Repetition,
        Finish::Abort => End::Abort,
    }
}

pub struct Pipeline {
    detokenizer: Detokenizer,
    splitter: Option<Box<dyn Splitter>>,
    scanner: StopScanner,
    parser: Option<CallParser>,
    decoder: LogprobDecoder,
}

impl Pipeline {
    pub fn new(reading: &Reading) -> Self {
        Self {
            detokenizer: Detokenizer::default(),
            splitter: reading.reasoning.map(Split::splitter),
            scanner: StopScanner::default(),
            parser: reading.offer.clone().map(CallParser::new),
            decoder: LogprobDecoder::default(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.splitter.as_ref().is_some_and(|splitter| splitter.is_reasoning())
    }

    /// Adds what the token shows to `delta`, and ends it if the choice ends here. Stop strings count once `armed`.
    pub fn advance(
        &mut self,
        tokenizer: &Tokenizer,
        Reading { rules, shows_tags, .. }: &Reading,
        token: Option<Token>,
        finish: Option<Finish>,
        armed: bool,
        delta: &mut Delta,
    ) {
        let mut piece = String::new();
        if let Some(Token { id, scores }) = token {
            delta.token_ids.push(id);
            delta.logprobs.extend(scores.map(|scores| self.decoder.logprob(tokenizer, id, Some(&scores))));
            let stops = matches!(finish, Some(Finish::Eos | Finish::StopToken(_)));
            let is_skippable =
                if *shows_tags { tokenizer.is_skippable(id) } else { tokenizer.is_special(id) };
            let skipped = rules.skip_special_tokens && is_skippable;
            if !skipped && (!stops || rules.include_stop) {
                piece = self.detokenizer.push(tokenizer.bytes(id));
            }
        }
        if finish.is_some() {
            piece += &self.detokenizer.finish();
        }
        if let Some(splitter) = &mut self.splitter {
            piece = splitter.push(&piece, &mut delta.reasoning);
        }
        let (text, stop) = self.scanner.push(&piece, rules, armed);
        self.answer(&text, delta);
        delta.end = match stop {
            Some(stop) => Some(End::Stop(Some(StopReason::Text(stop.into())))),
            None => finish.map(end_of),
        };
        if delta.end.is_some() {
            self.finish(delta);
        }
    }

    fn answer(&mut self, text: &str, delta: &mut Delta) {
        match &mut self.parser {
            Some(parser) => parser.push(text, delta),
            None => delta.text += text,
        }
    }

    fn finish(&mut self, delta: &mut Delta) {
        delta.unanswered = self.is_reasoning();
        let held =
            self.splitter.as_mut().map(|splitter| splitter.finish(&mut delta.reasoning)).unwrap_or_default();
        // After a stop string, what the splitter has held back is past the end of the answer.
        if !matches!(delta.end, Some(End::Stop(Some(StopReason::Text(_))))) {
            let rest = self.scanner.finish() + &held;
            self.answer(&rest, delta);
        }
        let stopped = matches!(delta.end, Some(End::Stop(_)));
        if self.parser.as_mut().is_some_and(|parser| parser.finish(!stopped, delta)) && stopped {
            delta.end = Some(End::Calls);
        }
    }
}
