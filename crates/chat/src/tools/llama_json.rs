//! The format of Llama 3.1 and later, in which the tag is optional:
//!
//! ```text
//! <|python_tag|>{"name": "f", "parameters": {"k": "v"}}; {"name": "g", "parameters": {}}
//! ```

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::json_call::JsonCall;
use super::machine::Machine;
use super::sink::Sink;

pub const TAG: &str = "<|python_tag|>";
/// How the template begins a call.
pub const OPEN: &str = r#"{"name": "#;

#[derive(Default)]
pub struct LlamaJson {
    call: Option<JsonCall>,
    /// An object was no call, so the answer is about JSON, and what is nested in it is no call either.
    only_text: bool,
}

impl Machine for LlamaJson {
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        let opening = if offer.constrained { OPEN } else { "{~\"" };
        match &mut self.call {
            None if cursor.eat(TAG)? => {}
            None if !self.only_text && cursor.sees(&[opening])? => self.call = Some(JsonCall::after("")),
            None => sink.text(cursor.run(&['<', '{'])?),
            Some(call) => {
                if call.read_from(cursor, offer, sink)? {
                    self.only_text = !call.is_call() && !offer.constrained;
                    self.end(sink);
                }
            }
        }
        Ok(())
    }

    fn end(&mut self, sink: &mut Sink) {
        if let Some(call) = self.call.take() {
            call.end(sink);
        }
    }
}
