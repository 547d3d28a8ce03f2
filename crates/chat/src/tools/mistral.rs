//! Mistral's formats, the older and the newer. In both, the id is optional and is not kept:
//!
//! ```text
//! [TOOL_CALLS][{"name": "f", "arguments": {"k": "v"}, "id": "a1b2c3d4e"}, {"name": "g", "arguments": {}}]
//! [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"k": "v"}[TOOL_CALLS]g[ARGS]{}
//! ```

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::json_call::{JsonArguments, JsonCall};
use super::machine::Machine;
use super::sink::Sink;

pub const OPEN: &str = "[TOOL_CALLS]";
pub const ID: &str = "[CALL_ID]";
pub const ARGUMENTS: &str = "[ARGS]";
const LIST: &str = "[TOOL_CALLS]~[";

#[derive(Default)]
pub enum Mistral {
    #[default]
    Text,
    Listed(JsonCall),
    AfterListed,
    Named(JsonArguments),
}

impl Machine for Mistral {
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        let start = cursor.text;
        match self {
            Self::Text if cursor.eat(LIST)? => {
                *self = Self::Listed(JsonCall::after(&start[..start.len() - cursor.text.len()]))
            }
            Self::Text => match cursor.enclosed(OPEN, "{")? {
                Some(header) => {
                    sink.begin(header.split_once('[').map_or(header, |(name, _)| name).trim());
                    cursor.text = &start[OPEN.len() + header.len()..];
                    *self = Self::Named(JsonArguments::default());
                }
                None => sink.text(cursor.run(&['['])?),
            },
            Self::Listed(call) => {
                if call.read_from(cursor, offer, sink)? {
                    let next = if call.is_call() { Self::AfterListed } else { Self::Text };
                    self.end(sink);
                    *self = next;
                }
            }
            Self::AfterListed if cursor.eat("~,")? => *self = Self::Listed(JsonCall::after(",")),
            Self::AfterListed => *self = Self::Text,
            Self::Named(arguments) => {
                if arguments.read_from(cursor, sink)? {
                    *self = Self::Text;
                }
            }
        }
        Ok(())
    }

    fn end(&mut self, sink: &mut Sink) {
        if let Self::Listed(call) = std::mem::take(self) {
            call.end(sink);
        }
    }
}
