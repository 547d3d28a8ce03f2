//! The harmony format of gpt-oss. Output is a series of messages, and the prompt has the start of the first:
//!
//! ```text
//! <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>answer
//! ```

use super::Splitter;
use crate::tools::MAX_WORD_BYTES;

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
pub const ASSISTANT: &str = "<|start|>assistant";
pub const ANALYSIS: &str = "<|channel|>analysis<|message|>";
pub const COMMENTARY: &str = "<|channel|>commentary<|message|>";
pub const FINAL: &str = "<|channel|>final<|message|>";
/// What comes before a tool's name. The splitter rewrites every call's header to this form.
pub const CALL: &str = "<|channel|>commentary to=functions.";

/// Room for a name and all the markup.
const MAX_HEADER_BYTES: usize = MAX_WORD_BYTES + 128;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Header,
    Reasoning,
    Answer,
    /// A constrained answer, which no tag ends.
    LastAnswer,
}

pub struct Channels {
    place: Place,
    is_constrained: bool,
    /// A header so far, or what may be the beginning of a message's end.
    held: String,
    has_reasoned: bool,
    has_answered: bool,
}

impl Splitter for Channels {
    fn is_reasoning(&self) -> bool {
        self.place == Place::Reasoning || self.place == Place::Header && !self.has_answered
    }

    fn push(&mut self, piece: &str, reasoning: &mut String) -> String {
        let mut answer = String::new();
        for next in piece.chars() {
            self.held.push(next);
            match self.place {
                Place::Header => self.read_header(reasoning, &mut answer),
                Place::Reasoning => self.read_text(reasoning),
                Place::Answer => self.read_text(&mut answer),
                Place::LastAnswer => answer.extend(self.held.drain(..)),
            }
        }
        answer
    }

    fn finish(&mut self, reasoning: &mut String) -> String {
        let held = std::mem::take(&mut self.held);
        if self.place == Place::Reasoning {
            *reasoning += &held;
        }
        if matches!(self.place, Place::Header | Place::Reasoning) { String::new() } else { held }
    }
}

impl Channels {
    pub fn new(is_constrained: bool) -> Self {
        Self {
            place: Place::Header,
            is_constrained,
            held: String::new(),
            has_reasoned: false,
            has_answered: false,
        }
    }

    fn read_text(&mut self, text: &mut String) {
        if self.held.ends_with(END) {
            self.held.truncate(self.held.len() - END.len());
            self.place = Place::Header;
        }
        let tag = self
            .held
            .rfind('<')
            .filter(|&at| self.place != Place::Header && END.starts_with(&self.held[at..]));
        text.extend(self.held.drain(..tag.unwrap_or(self.held.len())));
    }

    fn read_header(&mut self, reasoning: &mut String, answer: &mut String) {
        let begins_with = |start: &str| start.starts_with(&self.held) || self.held.starts_with(start);
        if self.held.len() > MAX_HEADER_BYTES || ![START, CHANNEL, " to="].into_iter().any(begins_with) {
            // The model has left the format, and what it says must not be lost.
            (self.place, self.has_answered) = (Place::Answer, true);
            return self.read_text(answer);
        }
        let Some(header) = self.held.strip_suffix(MESSAGE) else { return };
        let word_after =
            |mark: &str| header.split_once(mark).and_then(|(_, rest)| rest.split([' ', '<']).next());
        let (channel, recipient) = (word_after(CHANNEL), word_after(" to="));
        self.place = if self.is_constrained && !header.ends_with("commentary") {
            Place::LastAnswer
        } else {
            Place::Answer
        };
        match recipient {
            Some(name) => answer.extend([CALL, name.strip_prefix("functions.").unwrap_or(name), MESSAGE]),
            None if channel == Some("analysis") => {
                reasoning.extend(std::mem::replace(&mut self.has_reasoned, true).then_some('\n'));
                self.place = Place::Reasoning;
            }
            None => answer.extend(self.has_answered.then_some('\n')),
        }
        self.has_answered |= self.place != Place::Reasoning;
        self.held.clear();
    }
}
