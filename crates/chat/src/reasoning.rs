//! Parts reasoning from the answer: `<think>\nreasoning\n</think>\n\nanswer`, where the prompt may have the first tag.

use crate::tools::hermes;

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";
/// Qwen's models sometimes go from reasoning straight to a call.
pub const CALL: &str = hermes::OPEN;
/// Templates put this many line feeds between the closing tag and the answer.
const GAP: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningFormat {
    Qwen3,
    /// It has no `enable_thinking`, and only the closing tag ends it.
    DeepseekR1,
}

impl ReasoningFormat {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Qwen3 => "qwen3",
            Self::DeepseekR1 => "deepseek_r1",
        }
    }
}

/// Whether a prompt ends just inside reasoning, or just after it. `None` if it ends in neither tag.
pub fn left_open(prompt: &str) -> Option<bool> {
    let prompt = prompt.trim_end();
    (prompt.ends_with(OPEN) || prompt.ends_with(CLOSE)).then(|| prompt.ends_with(OPEN))
}

/// Where output stands. A grammar's masks and the reply's text both follow this machine, so they agree on where the
/// answer begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// With the bytes of each tag that the text ends in. `call` is `None` if a call does not end reasoning.
    Reasoning {
        close: u8,
        call: Option<u8>,
    },
    /// So many more line feeds are still no part of the answer.
    Gap(u8),
    /// The tag of a call has just been consumed, and belongs to the answer.
    Called,
    Answer,
}

impl Phase {
    pub fn reasoning(call_ends_it: bool) -> Self {
        Self::Reasoning { close: 0, call: call_ends_it.then_some(0) }
    }

    pub fn is_reasoning(self) -> bool {
        matches!(self, Self::Reasoning { .. })
    }

    /// Returns how many of the bytes come before the answer's next ones.
    pub fn consume(&mut self, bytes: &[u8]) -> usize {
        for (index, &byte) in bytes.iter().enumerate() {
            // Only a tag's first byte is `<`, so a mismatch never leaves a longer beginning.
            let matched = |tag: &str, count: u8| match tag.as_bytes()[usize::from(count)] == byte {
                true => count + 1,
                false => u8::from(byte == b'<'),
            };
            *self = match *self {
                Self::Reasoning { close, call } => {
                    match (matched(CLOSE, close), call.map(|call| matched(CALL, call))) {
                        (close, _) if usize::from(close) == CLOSE.len() => Self::Gap(GAP),
                        (_, Some(call)) if usize::from(call) == CALL.len() => Self::Called,
                        (close, call) => Self::Reasoning { close, call },
                    }
                }
                Self::Gap(1) if byte == b'\n' => Self::Answer,
                Self::Gap(left) if byte == b'\n' => Self::Gap(left - 1),
                Self::Gap(_) => {
                    *self = Self::Answer;
                    return index;
                }
                Self::Called | Self::Answer => return index,
            };
        }
        bytes.len()
    }
}

pub struct Splitter {
    phase: Phase,
    /// The end of the reasoning so far, which may be the beginning of a tag.
    held: String,
    /// Line feeds that are shown only if more reasoning follows.
    line_feeds: usize,
    may_open: bool,
    shown_any: bool,
}

impl Splitter {
    pub fn new(phase: Phase) -> Self {
        Self { phase, held: String::new(), line_feeds: 0, may_open: true, shown_any: false }
    }

    pub fn is_reasoning(&self) -> bool {
        self.phase.is_reasoning()
    }

    /// Adds the reasoning in `piece` to `reasoning`, and returns the answer in it.
    pub fn push(&mut self, piece: &str, reasoning: &mut String) -> String {
        let was_reasoning = self.is_reasoning();
        let (before, answer) = piece.split_at(self.phase.consume(piece.as_bytes()));
        if !was_reasoning {
            return answer.into();
        }
        self.held.push_str(before);
        let certain = match self.phase {
            Phase::Reasoning { close, call } => self.held.len() - usize::from(close.max(call.unwrap_or(0))),
            Phase::Called => self.held.len() - CALL.len(),
            Phase::Gap(_) | Phase::Answer => self.held.trim_end_matches('\n').len() - CLOSE.len(),
        };
        self.show(certain, self.is_reasoning(), reasoning);
        if self.phase == Phase::Called {
            self.phase = Phase::Answer;
            return format!("{CALL}{answer}");
        }
        answer.into()
    }

    pub fn finish(&mut self, reasoning: &mut String) {
        if self.is_reasoning() {
            self.show(self.held.len(), false, reasoning);
        }
    }

    /// Gives out the first `count` bytes that are held, less the opening tag and the line feeds at either end.
    fn show(&mut self, count: usize, more_may_come: bool, reasoning: &mut String) {
        let mut text = &self.held[..count];
        if self.may_open {
            text = text.trim_start_matches('\n');
            if more_may_come && OPEN.starts_with(text) {
                let skipped = count - text.len();
                self.held.drain(..skipped);
                return;
            }
            (self.may_open, text) = (false, text.strip_prefix(OPEN).unwrap_or(text));
        }
        if !self.shown_any {
            text = text.trim_start_matches('\n');
        }
        let visible = text.trim_end_matches('\n');
        if !visible.is_empty() {
            reasoning.extend(std::iter::repeat_n('\n', std::mem::take(&mut self.line_feeds)));
            reasoning.push_str(visible);
            self.shown_any = true;
        }
        self.line_feeds += text.len() - visible.len();
        self.held.drain(..count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{chunks, jumble, release};
    use crate::{Conversation, Message};

    fn split<'a>(pieces: impl IntoIterator<Item = &'a str>, call_ends_it: bool) -> [String; 2] {
        let (mut splitter, mut reasoning) = (Splitter::new(Phase::reasoning(call_ends_it)), String::new());
        let answer = pieces.into_iter().map(|piece| splitter.push(piece, &mut reasoning)).collect();
        splitter.finish(&mut reasoning);
        [reasoning, answer]
    }

    #[test]
    fn tags_and_the_line_feeds_around_them_are_left_out() {
        for (text, expected) in [
            ("<think>\nHm.\n\nSo.\n</think>\n\nYes.", ["Hm.\n\nSo.", "Yes."]),
            ("Hm.</think>\n\n\n Yes </think>", ["Hm.", "\n Yes </think>"]),
            ("\n<think>\n\n</think>Yes", ["", "Yes"]),
            ("a <think> <</think", ["a <think> <</think", ""]),
            ("<thin", ["<thin", ""]),
            ("Call.\n<tool_call>\n{", ["Call.", "<tool_call>\n{"]),
        ] {
            assert_eq!(split([text], true), expected, "{text:?}");
        }
        assert_eq!(split(["a<tool_call>b</think>c"], false), ["a<tool_call>b", "c"]);
    }

    #[test]
    fn any_cut_of_any_text_splits_as_the_whole_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let text =
                jumble(&mut rng, &[OPEN, CLOSE, CALL, "\n", "\n", "<", "</th", "ink>", "<t", "é", " "], 8);
            let call_ends_it = rng.bool();
            assert_eq!(
                split(chunks(&mut rng, &text), call_ends_it),
                split([&*text], call_ends_it),
                "{text:?}"
            );
        }
    }

    #[test]
    fn what_real_templates_write_is_read_back() {
        let (mut rng, question) = (fastrand::Rng::with_seed(2), Message::new("user", "Why?"));
        for template in ["Qwen3-8B", "Qwen3.5-27B", "Qwen3.8-27B"].map(release) {
            let render = |messages: Vec<Message>| {
                let add_generation_prompt = messages.len() == 1;
                template
                    .render(&Conversation { messages, add_generation_prompt, ..Conversation::default() })
                    .unwrap()
            };
            for _ in 0..200 {
                let texts = [0; 2]
                    .map(|_| jumble(&mut rng, &[OPEN, CALL, "</think", "\n", " ", "é"], 6).trim().to_owned());
                let answer =
                    Message { reasoning: Some(texts[0].clone()), ..Message::new("assistant", &texts[1]) };
                let (prompt, whole) =
                    (render(vec![question.clone()]), render(vec![question.clone(), answer]));
                let written = whole.strip_prefix(&prompt).unwrap().strip_suffix("<|im_end|>\n").unwrap();
                if !texts[0].starts_with(OPEN) {
                    assert_eq!(split(chunks(&mut rng, written), false), texts, "{written:?}");
                }
            }
        }
    }

    #[test]
    fn a_megabyte_of_line_feeds_is_not_held_as_text() {
        let (mut splitter, mut reasoning) = (Splitter::new(Phase::reasoning(true)), String::new());
        for piece in ["\n"; 1 << 10].into_iter().chain(["a"]).chain(std::iter::repeat_n("\n", 1 << 20)) {
            splitter.push(piece, &mut reasoning);
            assert!(splitter.held.len() <= CALL.len());
        }
        splitter.push("b", &mut reasoning);
        assert_eq!(reasoning.len(), (1 << 20) + 2);
    }
}
