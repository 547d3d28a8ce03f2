//! Shortens a prompt that is too long for the context.

use std::ops::Range;

use crate::attachments::Attached;
use crate::{Message, Part};

#[derive(Clone, Copy, Debug)]
pub enum Truncation {
    Tokens {
        /// `None` keeps as many tokens as fit beside the output.
        keep: Option<usize>,
        drop_end: bool,
    },
    /// A chat loses its oldest messages, whole.
    Messages,
}

impl Truncation {
    /// Which of `length` tokens stay, if there is `room` for so many beside the output.
    pub(crate) fn kept(self, length: usize, room: usize) -> Range<usize> {
        let Self::Tokens { keep, drop_end } = self else { return 0..length };
        let keep = keep.unwrap_or(room).min(length);
        if drop_end { 0..keep } else { length - keep..length }
    }
}

/// Drops the oldest messages until the chat `fits`, or else all that may go. The instructions at its start stay, a
/// call stays with its results, and what is left begins with the user's message that it answers.
///
/// The cut moves in strides of `stride` bytes, so that the next turns begin alike and hit the prefix cache.
pub(crate) fn drop_oldest<'a>(
    whole: Attached<'a>,
    stride: usize,
    mut fits: impl FnMut(&Attached) -> bool,
) -> Attached<'a> {
    let messages = &whole.chat.messages;
    let first = messages.iter().take_while(|message| message.instructs()).count();
    // The possible cuts: the index of the first message that stays, and how many strides lie before it.
    let (mut cuts, mut bytes) = (Vec::new(), 0);
    for (index, message) in messages.iter().enumerate().skip(first) {
        if ["user", "assistant"].contains(&message.role.as_str()) {
            cuts.push((index, bytes / stride.max(1)));
        }
        bytes += size(message);
    }
    let from = |cut: usize| {
        let mut chat = whole.clone();
        let question = messages[..=cut].iter().rposition(|message| message.role == "user");
        chat.drop_messages(question.map_or(cut, |question| cut.min(question + 1))..cut);
        chat.drop_messages(first..question.unwrap_or(cut));
        chat
    };
    if cuts.is_empty() || fits(&whole) {
        return whole;
    }
    let least = cuts.partition_point(|&(cut, _)| !fits(&from(cut))).min(cuts.len() - 1);
    let on_a_stride = (least.max(1)..cuts.len()).find(|&index| cuts[index].1 > cuts[index - 1].1);
    from(cuts[on_a_stride.unwrap_or(least)].0)
}

/// Roughly the bytes that a message takes in the prompt.
fn size(message: &Message) -> usize {
    const MARKUP_BYTES: usize = 16;
    let texts = message.parts.iter().filter_map(Part::text).chain(message.reasoning.as_deref()).map(str::len);
    let arguments = message.tool_calls.iter().flat_map(|call| call.arguments.values());
    MARKUP_BYTES + texts.chain(arguments.map(|value| value.to_string().len())).sum::<usize>()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Conversation;

    /// Each letter is a message's role. Returns the indices of those that stay if `room` of them fit.
    fn kept(roles: &str, room: usize, stride: usize) -> String {
        let message = |(index, role)| {
            let role =
                ["system", "user", "assistant", "tool"].into_iter().find(|name| name.starts_with(role));
            Message::new(role.unwrap(), &format!("{index:<4}"))
        };
        let chat =
            Conversation { messages: roles.chars().enumerate().map(message).collect(), ..Default::default() };
        let left = drop_oldest(Attached::new(chat, &[]), stride, |chat| chat.chat.messages.len() <= room);
        Vec::from_iter(left.chat.messages.iter().map(|message| message.text().trim().to_owned())).join(" ")
    }

    #[test]
    fn instructions_the_question_and_whole_calls_stay() {
        assert_eq!(kept("suaua", 5, 1), "0 1 2 3 4");
        assert_eq!(kept("suauau", 4, 1), "0 3 4 5");
        assert_eq!(kept("suattattat", 6, 1), "0 1 8 9");
        assert_eq!(kept("suattattat", 1, 1), "0 1 8 9");
        assert_eq!(kept("satatat", 5, 1), "0 3 4 5 6");
    }

    #[test]
    fn the_cut_stays_in_its_place_for_several_turns() {
        let mut cuts =
            Vec::from_iter((20..40).map(|turns| kept(&"ua".repeat(turns), 30, 200)[..2].to_owned()));
        cuts.dedup();
        assert_eq!(cuts, ["10", "20", "30", "40", "50"]);
    }
}
