//! One choice as a series of blocks, each of one kind, as the Responses and Messages dialects present it.

use sconce_chat::Delta;

use crate::app::random_id;

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Reasoning,
    Text,
    /// A call of the tool with this name. The block's text is the arguments.
    Call(String),
    /// A call of the custom tool with this name. The block's text is the input.
    CustomCall(String),
}

pub struct Block {
    pub kind: Kind,
    pub id: String,
    pub text: String,
}

/// What has happened to a block.
pub enum Edit {
    Opened,
    Grew(String),
    Closed,
}

#[derive(Default)]
pub struct Blocks(pub Vec<Block>);

impl Blocks {
    /// Takes the delta's texts. Each edit has its block's index. A choice that ends with no block gets an empty text.
    pub fn push(&mut self, delta: &mut Delta) -> Vec<(usize, Edit)> {
        let mut edits = Vec::new();
        for (kind, text) in [(Kind::Reasoning, &mut delta.reasoning), (Kind::Text, &mut delta.text)] {
            if !text.is_empty() && self.0.last().is_none_or(|last| last.kind != kind) {
                self.open(kind, &mut edits);
            }
            self.grow(std::mem::take(text), &mut edits);
        }
        for call in delta.calls.drain(..) {
            if let Some(name) = call.name {
                self.open(if call.is_custom { Kind::CustomCall(name) } else { Kind::Call(name) }, &mut edits);
            }
            self.grow(call.arguments, &mut edits);
        }
        if delta.end.is_some() {
            if self.0.is_empty() {
                self.open(Kind::Text, &mut edits);
            }
            edits.push((self.0.len() - 1, Edit::Closed));
        }
        edits
    }

    fn open(&mut self, kind: Kind, edits: &mut Vec<(usize, Edit)>) {
        edits.extend(self.0.len().checked_sub(1).map(|last| (last, Edit::Closed)));
        edits.push((self.0.len(), Edit::Opened));
        self.0.push(Block { kind, id: random_id(), text: String::new() });
    }

    fn grow(&mut self, text: String, edits: &mut Vec<(usize, Edit)>) {
        if let Some((index, last)) = self.0.iter_mut().enumerate().next_back().filter(|_| !text.is_empty()) {
            last.text += &text;
            edits.push((index, Edit::Grew(text)));
        }
    }
}
