//! A call of gpt-oss, as the splitter of its channels passes it on:
//!
//! ```text
//! <|channel|>commentary to=functions.f<|message|>{"k": "v"}
//! ```

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::json_call::JsonArguments;
use super::machine::Machine;
use super::sink::Sink;
use crate::reasoning::harmony::{CALL, MESSAGE};

#[derive(Default)]
pub struct Harmony(Option<JsonArguments>);

impl Machine for Harmony {
    fn step(&mut self, cursor: &mut Cursor, _offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        match &mut self.0 {
            Some(arguments) => {
                if arguments.read_from(cursor, sink)? {
                    self.0 = None;
                }
            }
            None => match cursor.enclosed(CALL, MESSAGE)? {
                Some(header) => {
                    sink.begin(header.split_once(' ').map_or(header, |(name, _)| name));
                    self.0 = Some(JsonArguments::default());
                }
                None => sink.text(cursor.run(&['<'])?),
            },
        }
        Ok(())
    }

    fn end(&mut self, sink: &mut Sink) {
        self.0.take().inspect(|arguments| arguments.end(sink));
    }
}
