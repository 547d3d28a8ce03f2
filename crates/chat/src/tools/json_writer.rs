//! Writes a call's arguments as JSON, for the formats that have nested lists and objects in a syntax of their own.

use super::Offer;
use super::sink::Sink;
use crate::schema::Kinds;

/// Keeps track of the JSON's brackets and commas.
#[derive(Default)]
pub struct JsonWriter {
    /// The name of the tool that is called.
    tool: String,
    /// The brackets that have to be closed, innermost last. The first is that of the arguments.
    open: Vec<&'static str>,
    /// The innermost list or object has something in it.
    needs_comma: bool,
}

impl JsonWriter {
    pub fn begin_call(tool: &str, sink: &mut Sink) -> Self {
        sink.begin(tool);
        let mut writer = Self { tool: tool.into(), ..Self::default() };
        writer.enter("{", "}", sink);
        writer
    }

    /// Opens a list or an object.
    pub fn enter(&mut self, opening: &str, closing: &'static str, sink: &mut Sink) {
        sink.arguments(opening);
        self.open.push(closing);
        self.needs_comma = false;
    }

    /// Closes the innermost list or object. Returns whether that has ended the call.
    pub fn leave(&mut self, sink: &mut Sink) -> bool {
        sink.arguments(self.open.pop().unwrap_or_default());
        self.needs_comma = true;
        if self.open.is_empty() {
            sink.end();
        }
        self.open.is_empty()
    }

    pub fn is_in_object(&self) -> bool {
        self.open.last() == Some(&"}")
    }

    /// Whether the next item is one of the tool's parameters, and not a part of one's value.
    pub fn is_at_top_level(&self) -> bool {
        self.open.len() == 1
    }

    /// Writes what comes before a value. Returns the types that the value may have if it is quoted: models and
    /// templates sometimes quote a number.
    pub fn begin_item(&mut self, key: Option<&str>, offer: &Offer, sink: &mut Sink) -> Kinds {
        if std::mem::replace(&mut self.needs_comma, true) {
            sink.arguments(", ");
        }
        key.inspect(|key| sink.key(key));
        let declared = key.filter(|_| self.is_at_top_level()).map(|key| offer.kinds(&self.tool, key));
        declared.filter(|kinds| !kinds.meets(Kinds::STRING)).unwrap_or(Kinds::STRING)
    }
}
