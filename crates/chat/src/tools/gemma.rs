//! The format of FunctionGemma, and with other tags that of Gemma 4:
//!
//! ```text
//! <start_function_call>call:f{k:<escape>v<escape>,list:[1,true,None],object:{k:2.5}}<end_function_call>
//! ```

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::json_writer::JsonWriter;
use super::machine::Machine;
use super::sink::Sink;
use super::typed::{TypedValue, to_json};
use crate::schema::Kinds;

#[derive(PartialEq, Eq)]
pub struct Tags {
    pub open: &'static str,
    pub close: &'static str,
    pub quote: &'static str,
}

pub const FUNCTION_GEMMA: Tags =
    Tags { open: "<start_function_call>", close: "<end_function_call>", quote: "<escape>" };
pub const GEMMA4: Tags = Tags { open: "<|tool_call>", close: "<tool_call|>", quote: "<|\"|>" };

pub struct Gemma {
    tags: &'static Tags,
    /// Patterns for the cursor, made from the tags.
    before_name: String,
    after_key: String,
    spaced_close: String,
    place: Place,
    writer: JsonWriter,
}

enum Place {
    Text,
    BeforeItem,
    /// Holds the types that the value may have if it is quoted.
    BeforeValue(Kinds),
    Quoted(TypedValue),
    Bare(String),
}

impl Machine for Gemma {
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        match &mut self.place {
            Place::Text => match cursor.enclosed(&self.before_name, "{")? {
                Some(name) => {
                    self.writer = JsonWriter::begin_call(name, sink);
                    self.place = Place::BeforeItem;
                }
                None => sink.text(cursor.run(&['<'])?),
            },
            Place::BeforeItem | Place::BeforeValue(_) if cursor.peek()?.is_whitespace() => {
                _ = cursor.next()?
            }
            Place::BeforeItem => self.read_item(cursor, offer, sink)?,
            Place::BeforeValue(kinds) if cursor.eat(self.tags.quote)? => {
                self.place = Place::Quoted(TypedValue::new(*kinds))
            }
            Place::BeforeValue(_) if cursor.eat("{")? => self.enter("{", "}", sink),
            Place::BeforeValue(_) if cursor.eat("[")? => self.enter("[", "]", sink),
            Place::BeforeValue(_) => self.place = Place::Bare(String::new()),
            // Nothing is escaped, so the quote ends a string only if what follows fits.
            Place::Quoted(value) => {
                let mut ahead = *cursor;
                if ahead.eat(self.tags.quote)? && ahead.sees(&["~,", "~}", "~]", &self.spaced_close, "~$"])? {
                    value.end(sink);
                    (*cursor, self.place) = (ahead, Place::BeforeItem);
                } else {
                    value.push(cursor.run(&['<'])?, sink);
                }
            }
            Place::Bare(text) if cursor.sees(&[",", "}", "]", self.tags.close])? => {
                sink.arguments(&to_json(text.trim_end(), Kinds::ALL));
                self.place = Place::BeforeItem;
            }
            Place::Bare(text) => text.push_str(cursor.run(&[',', '}', ']', '<'])?),
        }
        Ok(())
    }

    fn end(&mut self, _sink: &mut Sink) {}
}

impl Gemma {
    pub fn new(tags: &'static Tags) -> Self {
        Self {
            tags,
            before_name: format!("{}~call:", tags.open),
            after_key: format!("{}~:", tags.quote),
            spaced_close: format!("~{}", tags.close),
            place: Place::Text,
            writer: JsonWriter::default(),
        }
    }

    fn enter(&mut self, opening: &str, closing: &'static str, sink: &mut Sink) {
        self.writer.enter(opening, closing, sink);
        self.place = Place::BeforeItem;
    }

    fn read_item(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        if cursor.eat(",")? {
            return Ok(());
        }
        // The closing tag is not consumed, so it closes all that is open, one bracket in each step.
        if cursor.eat("}")? || cursor.eat("]")? || cursor.sees(&[self.tags.close])? {
            if self.writer.leave(sink) {
                self.place = Place::Text;
            }
            return Ok(());
        }
        let mut key = None;
        if self.writer.is_in_object() {
            key = cursor.enclosed(self.tags.quote, &self.after_key)?;
            if key.is_none() {
                key = cursor.enclosed("", ":")?.map(str::trim_end);
            }
            if key.is_none() {
                self.place = Place::Text;
                return Ok(());
            }
        }
        self.place = Place::BeforeValue(self.writer.begin_item(key, offer, sink));
        Ok(())
    }
}
