//! Reasoning between two tags, at the start of the output.

use super::{Phase, Splitter, Tags};

pub struct Tagged {
    tags: &'static Tags,
    phase: Phase,
    /// The end of the text so far, which may be the beginning of a tag.
    pub(super) held: String,
    /// Line feeds that are shown only if more reasoning follows.
    line_feeds: usize,
    may_have_label: bool,
    shown_any: bool,
}

impl Splitter for Tagged {
    fn is_reasoning(&self) -> bool {
        self.phase.is_reasoning()
    }

    fn push(&mut self, piece: &str, reasoning: &mut String) -> String {
        let (was, Tags { open, close, call, .. }) = (self.phase, self.tags);
        let (mut before, answer) = piece.split_at(self.phase.consume(self.tags, piece.as_bytes()));
        match was {
            Phase::Opening { .. } if before.is_empty() => {
                self.held += answer;
                return if self.phase.is_opening() { String::new() } else { std::mem::take(&mut self.held) };
            }
            Phase::Opening { .. } => before = &before[open.len() - std::mem::take(&mut self.held).len()..],
            Phase::Reasoning { .. } => {}
            _ => return answer.into(),
        }
        self.held.push_str(before);
        let certain = match self.phase {
            Phase::Reasoning { close, call } => self.held.len() - usize::from(close.max(call.unwrap_or(0))),
            Phase::Called => self.held.len() - call.len(),
            _ => self.held.trim_end_matches('\n').len() - close.len(),
        };
        self.show(certain, self.is_reasoning(), reasoning);
        if self.phase == Phase::Called {
            self.phase = Phase::Answer;
            return format!("{call}{answer}");
        }
        answer.into()
    }

    fn finish(&mut self, reasoning: &mut String) -> String {
        if self.is_reasoning() {
            self.show(self.held.len(), false, reasoning);
        }
        if self.phase.is_opening() { std::mem::take(&mut self.held) } else { String::new() }
    }
}

impl Tagged {
    pub fn new(tags: &'static Tags, phase: Phase) -> Self {
        Self { tags, phase, held: String::new(), line_feeds: 0, may_have_label: true, shown_any: false }
    }

    /// Gives out the first `count` bytes that are held, less the label and the line feeds at either end.
    fn show(&mut self, count: usize, more_may_come: bool, reasoning: &mut String) {
        let mut text = &self.held[..count];
        if self.may_have_label {
            text = text.trim_start_matches('\n');
            if more_may_come && self.tags.label.starts_with(text) {
                let skipped = count - text.len();
                self.held.drain(..skipped);
                return;
            }
            (self.may_have_label, text) = (false, text.strip_prefix(self.tags.label).unwrap_or(text));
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
