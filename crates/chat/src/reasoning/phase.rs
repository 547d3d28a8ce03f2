//! A state machine for where output stands: before, in or after reasoning. A grammar's masks and the reply's text
//! both follow it, so they agree on where the answer begins.

use super::Tags;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// All output so far is the first `open` bytes of the opening tag.
    Opening {
        open: u8,
        call_ends_it: bool,
    },
    /// The text ends in this many bytes of the closing tag and of a call's tag. `call` is `None` if a call does not
    /// end reasoning.
    Reasoning {
        close: u8,
        call: Option<u8>,
    },
    /// Up to this many more line feeds are still no part of the answer.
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

    pub fn is_opening(self) -> bool {
        matches!(self, Self::Opening { .. })
    }

    /// Returns how many of these bytes come before the answer. An unfinished opening tag counts as the answer.
    pub fn consume(&mut self, tags: &Tags, bytes: &[u8]) -> usize {
        for (index, &byte) in bytes.iter().enumerate() {
            // A tag has its first byte only once, so a mismatch never leaves a longer beginning.
            let matched = |tag: &str, count: u8| match tag.as_bytes()[usize::from(count)] == byte {
                true => count + 1,
                false => u8::from(byte == tag.as_bytes()[0]),
            };
            *self = match *self {
                Self::Opening { open, call_ends_it } => match &tags.open.as_bytes()[usize::from(open)..] {
                    [last] if *last == byte => Self::reasoning(call_ends_it),
                    [next, ..] if *next == byte => Self::Opening { open: open + 1, call_ends_it },
                    _ => {
                        *self = Self::Answer;
                        return 0;
                    }
                },
                Self::Reasoning { close, call } => {
                    match (matched(tags.close, close), call.map(|call| matched(tags.call, call))) {
                        (close, _) if usize::from(close) == tags.close.len() => Self::gap(tags.gap),
                        (_, Some(call)) if usize::from(call) == tags.call.len() => Self::Called,
                        (close, call) => Self::Reasoning { close, call },
                    }
                }
                Self::Gap(left) if byte == b'\n' => Self::gap(left - 1),
                Self::Gap(_) => {
                    *self = Self::Answer;
                    return index;
                }
                Self::Called | Self::Answer => return index,
            };
        }
        if self.is_opening() { 0 } else { bytes.len() }
    }

    fn gap(line_feeds: u8) -> Self {
        if line_feeds == 0 { Self::Answer } else { Self::Gap(line_feeds) }
    }
}
