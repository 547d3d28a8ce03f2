//! Rewrites what clients commonly send and some templates refuse.

use std::collections::HashMap;

use crate::{Message, Part, ToolCall};

/// Each changes the messages, and says whether it did. They add up, in this order, until the template takes the chat.
pub const REPAIRS: [fn(&mut Vec<Message>) -> bool; 4] =
    [gather_instructions, begin_with_the_user, one_call_at_a_time, alternate_roles];

/// Instructions at the start are joined into one message. Later ones become the user's, where they stand, so that
/// the prompt still begins as the one before it did. A tool's result gets the name of the call that it answers.
fn gather_instructions(messages: &mut Vec<Message>) -> bool {
    let is_plain = |message: &&Message| message.instructs() && message.images().next().is_none();
    let leading = messages.iter().take_while(is_plain).count();
    if leading > 1 {
        let text = messages[..leading].iter().map(Message::text).collect::<Vec<_>>().join("\n\n");
        messages.drain(1..leading);
        messages[0].parts = vec![Part::Text(text)];
    }
    let (mut changed, mut by_id, mut in_order) = (leading > 1, HashMap::new(), [].iter());
    for message in &mut messages[leading.min(1)..] {
        if message.instructs() {
            (message.role, changed) = ("user".into(), true);
        } else if message.role == "tool" {
            let call = message.tool_call_id.as_ref().and_then(|id| by_id.remove(id)).or(in_order.next());
            changed |= message.name.is_none();
            message.name.get_or_insert_with(|| call.map_or("tool", |call: &ToolCall| &call.name).into());
        } else if !message.tool_calls.is_empty() {
            in_order = message.tool_calls.iter();
            by_id = in_order.clone().rev().filter_map(|call| Some((call.id.as_ref()?, call))).collect();
        }
    }
    changed
}

fn begin_with_the_user(messages: &mut Vec<Message>) -> bool {
    let first = messages.iter().take_while(|message| message.instructs()).count();
    let lacks_user = messages.get(first).is_none_or(|message| message.role != "user");
    if lacks_user {
        messages.insert(first, Message::new("user", "Go ahead."));
    }
    lacks_user
}

/// Each of several calls gets a message of its own, which is followed by the next result.
fn one_call_at_a_time(messages: &mut Vec<Message>) -> bool {
    let (count, mut rest) = (messages.len(), std::mem::take(messages).into_iter().peekable());
    while let Some(mut message) = rest.next() {
        let later = message.tool_calls.split_off(message.tool_calls.len().min(1));
        messages.push(message);
        for call in later {
            messages.extend(rest.next_if(|next| next.role == "tool"));
            messages.push(Message { tool_calls: vec![call], ..Message::new("assistant", "") });
        }
    }
    messages.len() > count
}

/// Consecutive messages of the user, or of the assistant, are joined.
fn alternate_roles(messages: &mut Vec<Message>) -> bool {
    let count = messages.len();
    messages.dedup_by(|next, last| {
        let joins = next.role == last.role && next.role != "tool" && last.tool_calls.is_empty();
        if joins {
            last.parts.append(&mut next.parts);
            last.tool_calls.append(&mut next.tool_calls);
            if let Some(reasoning) = next.reasoning.take() {
                *last.reasoning.get_or_insert_default() += &reasoning;
            }
        }
        joins
    });
    messages.len() < count
}
