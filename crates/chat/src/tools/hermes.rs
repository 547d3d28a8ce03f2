//! The format of Hermes, Qwen2.5 and Qwen3:
//!
//! ```text
//! <tool_call>
//! {"name": "f", "arguments": {"k": "v"}}
//! </tool_call>
//! ```

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::json_call::JsonCall;
use super::machine::Machine;
use super::sink::Sink;

pub const OPEN: &str = "<tool_call>";
pub const CLOSE: &str = "</tool_call>";

/// The closing tag needs no state: it is text after a call.
#[derive(Default)]
pub struct Hermes(Option<JsonCall>);

impl Machine for Hermes {
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        match &mut self.0 {
            None if cursor.eat(OPEN)? => self.0 = Some(JsonCall::after(OPEN)),
            None => sink.text(cursor.run(&['<'])?),
            Some(call) => {
                if call.read_from(cursor, offer, sink)? {
                    self.end(sink);
                }
            }
        }
        Ok(())
    }

    fn end(&mut self, sink: &mut Sink) {
        if let Some(call) = self.0.take() {
            call.end(sink);
        }
    }
}
