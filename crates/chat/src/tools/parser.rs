//! Feeds an answer to one format's machine. A whole answer is one piece, so it cannot differ from a streamed one.

use std::sync::Arc;

use super::cursor::{Cursor, Wait};
use super::custom::InputReader;
use super::gemma::{FUNCTION_GEMMA, GEMMA4, Gemma};
use super::harmony::Harmony;
use super::hermes::Hermes;
use super::llama_json::LlamaJson;
use super::machine::Machine;
use super::mistral::Mistral;
use super::pythonic::Pythonic;
use super::qwen_xml::QwenXml;
use super::sink::Sink;
use super::{Offer, ToolFormat};
use crate::Delta;

pub struct CallParser {
    offer: Arc<Offer>,
    machine: Box<dyn Machine>,
    /// Text that the machine cannot read until more has come.
    pub(super) held: String,
    sink: Sink,
    /// Set while the latest call is of a custom tool.
    input: Option<InputReader>,
}

impl CallParser {
    pub fn new(offer: Arc<Offer>) -> Self {
        let machine: Box<dyn Machine> = match offer.format {
            ToolFormat::Hermes => Box::<Hermes>::default(),
            ToolFormat::QwenXml => Box::<QwenXml>::default(),
            ToolFormat::FunctionGemma => Box::new(Gemma::new(&FUNCTION_GEMMA)),
            ToolFormat::Gemma4 => Box::new(Gemma::new(&GEMMA4)),
            ToolFormat::Harmony => Box::<Harmony>::default(),
            ToolFormat::Mistral => Box::<Mistral>::default(),
            ToolFormat::Pythonic => Box::<Pythonic>::default(),
            ToolFormat::LlamaJson => Box::<LlamaJson>::default(),
        };
        Self { sink: Sink::new(&offer), offer, machine, held: String::new(), input: None }
    }

    pub fn push(&mut self, piece: &str, delta: &mut Delta) {
        self.held.push_str(piece);
        self.read(false);
        self.hand_over(delta);
    }

    /// If the answer was `cut` off, what may have been markup is dropped. Returns whether it consists of complete
    /// calls, after any text.
    pub fn finish(&mut self, cut: bool, delta: &mut Delta) -> bool {
        if !cut {
            self.read(true);
            self.machine.end(&mut self.sink);
        } else if ["<", "["].contains(&&*self.held) {
            self.sink.text(&self.held);
        }
        let called = self.sink.finish();
        self.hand_over(delta);
        called
    }

    fn read(&mut self, last: bool) {
        let mut cursor = Cursor { text: &self.held, last };
        while !cursor.text.is_empty() {
            let mut moved = cursor;
            match self.machine.step(&mut moved, &self.offer, &mut self.sink) {
                Ok(()) => cursor = moved,
                Err(Wait) => break,
            }
        }
        let used = self.held.len() - cursor.text.len();
        self.held.drain(..used);
    }

    fn hand_over(&mut self, delta: &mut Delta) {
        delta.text.extend(self.sink.text.drain(..));
        for mut call in self.sink.calls.drain(..) {
            if let Some(name) = &call.name {
                self.input = self.offer.custom.contains(name).then(InputReader::default);
            }
            if let Some(input) = &mut self.input {
                (call.arguments, call.is_custom) = (input.push(&call.arguments), true);
            }
            match delta.calls.last_mut() {
                Some(last) if last.index == call.index => last.arguments += &call.arguments,
                _ => delta.calls.push(call),
            }
        }
    }
}
