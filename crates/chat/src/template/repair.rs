//! Rewrites what clients commonly send and some templates refuse or leave out.

use std::collections::HashMap;

use crate::{Message, Part, ToolCall};

/// Changes the messages, and returns whether it did.
pub type Repair = fn(&mut Vec<Message>) -> bool;

/// These are applied one on top of another, in this order, until the template accepts the chat.
pub const REPAIRS: [Repair; 6] = [
    gather_instructions,
    begin_with_the_user,
    short_call_ids,
    one_call_at_a_time,
    alternate_roles,
    text_into_reasoning,
];

/// Makes a chat with or without the feature that a template is tested for.
type Probe = fn(bool) -> Vec<Message>;

/// A template that renders both of a probe's chats alike always needs its repair.
pub const OMISSIONS: [(Probe, Repair); 3] = [
    (
        |with| {
            [Message::new("user", ".")].into_iter().chain(with.then(|| Message::new("system", "."))).collect()
        },
        gather_instructions,
    ),
    (|with| answered_calls(1 + usize::from(with), None), one_call_at_a_time),
    (|with| answered_calls(1, with.then(|| Part::Image("".into()))), show_results_as_the_user),
];

/// A chat with `count` calls and one result, to which `part` is added.
fn answered_calls(count: usize, part: Option<Part>) -> Vec<Message> {
    let call = ToolCall { id: Some("probecall".into()), name: "probe".into(), ..ToolCall::default() };
    let mut result = Message { tool_call_id: call.id.clone(), ..Message::new("tool", ".") };
    result.parts.extend(part);
    vec![
        Message::new("user", "."),
        Message { tool_calls: vec![call; count], ..Message::new("assistant", "") },
        result,
    ]
}

/// Instructions at the start are joined into one message. Later ones become the user's, where they stand, so that
/// the prompt still begins as the one before it did. A tool's result gets the name of the call that it answers.
fn gather_instructions(messages: &mut Vec<Message>) -> bool {
    let is_plain = |message: &&Message| message.instructs() && message.media().next().is_none();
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

/// Mistral's ids are 9 letters or digits.
fn short_call_ids(messages: &mut Vec<Message>) -> bool {
    let mut changed = false;
    for message in messages {
        let result = (message.role == "tool").then_some(&mut message.tool_call_id);
        for id in message.tool_calls.iter_mut().map(|call| &mut call.id).chain(result) {
            let kept: String =
                id.iter().flat_map(|id| id.chars()).filter(char::is_ascii_alphanumeric).collect();
            let short = Some(format!("{:0>9}", &kept[kept.len().saturating_sub(9)..]));
            changed |= *id != short;
            *id = short;
        }
    }
    changed
}

/// Beside a call, gpt-oss has room for reasoning or for text but not for both, so the text joins the reasoning.
#[expect(clippy::ptr_arg, reason = "it is a `Repair`")]
fn text_into_reasoning(messages: &mut Vec<Message>) -> bool {
    let mut changed = false;
    for message in messages.iter_mut().filter(|message| !message.tool_calls.is_empty()) {
        let text = message.text();
        if let Some(reasoning) = message.reasoning.as_mut().filter(|_| !text.is_empty()) {
            *reasoning += &format!("\n{text}");
            message.parts.retain(|part| part.text().is_none());
            changed = true;
        }
    }
    changed
}

/// The images and videos of tools' results go into a message of the user's, after those results.
fn show_results_as_the_user(messages: &mut Vec<Message>) -> bool {
    let (count, mut rest, mut shown) =
        (messages.len(), std::mem::take(messages).into_iter().peekable(), Vec::new());
    while let Some(mut message) = rest.next() {
        shown.extend(message.parts.extract_if(.., |part| message.role == "tool" && part.text().is_none()));
        messages.push(message);
        if !shown.is_empty() && rest.peek().is_none_or(|next| next.role != "tool") {
            messages.push(Message { parts: std::mem::take(&mut shown), ..Message::new("user", "") });
        }
    }
    messages.len() > count
}
