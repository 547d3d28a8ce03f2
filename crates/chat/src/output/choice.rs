//! One choice's pipeline: tokens to text, text past the stop strings, scores to logprobs.

use sconce_engine::{Finish, Scores, Token};

use super::detokenizer::Detokenizer;
use super::stop::StopScanner;
use super::{Candidate, Delta, End, Logprob, OutputRules, StopReason};
use crate::Tokenizer;

/// Gives tokens and their alternatives the text that they have where they stand. Special tokens always show.
#[derive(Default)]
pub struct Speller(Detokenizer);

impl Speller {
    pub fn logprob(&mut self, tokenizer: &Tokenizer, id: u32, scores: Option<&Scores>) -> Logprob {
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

#[derive(Default)]
pub struct Pipeline {
    detokenizer: Detokenizer,
    scanner: StopScanner,
    speller: Speller,
}

impl Pipeline {
    /// Adds what the token shows to `delta`, and ends it if the choice ends here. Stop strings count once `armed`.
    pub fn advance(
        &mut self,
        (tokenizer, rules): (&Tokenizer, &OutputRules),
        (token, finish): (Option<Token>, Option<Finish>),
        armed: bool,
        delta: &mut Delta,
    ) {
        let mut piece = String::new();
        if let Some(Token { id, scores }) = token {
            delta.token_ids.push(id);
            delta.logprobs.extend(scores.map(|scores| self.speller.logprob(tokenizer, id, Some(&scores))));
            let stops = matches!(finish, Some(Finish::Eos | Finish::StopToken(_)));
            let hidden =
                (stops && !rules.include_stop) || (rules.skip_special_tokens && tokenizer.is_special(id));
            if !hidden {
                piece = self.detokenizer.push(tokenizer.bytes(id));
            }
        }
        if finish.is_some() {
            piece += &self.detokenizer.finish();
        }
        let (text, stop) = self.scanner.push(&piece, rules, armed);
        delta.text += &text;
        delta.end =
            stop.map(|stop| End::Stop(Some(StopReason::Text(stop.into())))).or(finish.map(|finish| {
                match finish {
                    Finish::Eos => End::Stop(None),
                    Finish::StopToken(id) => End::Stop(Some(StopReason::Token(id))),
                    Finish::Length => End::Length,
                    Finish::Repetition => End::Repetition,
                }
            }));
        if delta.end.is_some() {
            delta.text += &self.scanner.finish();
        }
    }
}
