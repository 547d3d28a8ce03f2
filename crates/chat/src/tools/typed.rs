//! Turns a value that was written as bare text into JSON of a type that its parameter allows.

use serde::de::IgnoredAny;

use super::json_call::Nesting;
use super::sink::Sink;
use crate::schema::Kinds;

enum Mode {
    /// The type is still open.
    Held(String),
    String,
    Json,
}

pub struct TypedValue {
    kinds: Kinds,
    mode: Mode,
    /// Set if the value begins with a bracket, and may be a list or an object.
    nesting: Option<Nesting>,
}

impl TypedValue {
    pub fn new(kinds: Kinds) -> Self {
        Self { kinds, mode: Mode::Held(String::new()), nesting: None }
    }

    pub fn is_in_json_string(&self) -> bool {
        self.nesting.as_ref().is_some_and(|nesting| nesting.in_string)
    }

    pub fn push(&mut self, mut piece: &str, sink: &mut Sink) {
        let (kinds, may_be_string) = (self.kinds, self.kinds.meets(Kinds::STRING));
        if matches!(&self.mode, Mode::Held(held) if held.is_empty()) {
            piece = if may_be_string { piece } else { piece.trim_start() };
            self.nesting = kinds.meets(bracketed(piece)).then(Nesting::default);
            if self.nesting.is_some() && !may_be_string {
                self.mode = Mode::Json;
            }
        }
        if let Some(nesting) = &mut self.nesting {
            piece.chars().for_each(|next| nesting.push(next));
        }
        match &mut self.mode {
            Mode::String => sink.escaped(piece),
            Mode::Json => sink.arguments(piece),
            Mode::Held(held) => {
                held.push_str(piece);
                let may_be_other = self.nesting.is_some()
                    || kinds.meets(Kinds::NULL | Kinds::BOOLEAN) && held.len() <= "false".len()
                    || kinds.meets(Kinds::NUMBER) && begins_a_number(held);
                if may_be_string && !may_be_other && !held.is_empty() {
                    sink.arguments("\"");
                    sink.escaped(held);
                    self.mode = Mode::String;
                }
            }
        }
    }

    pub fn end(&self, sink: &mut Sink) {
        match &self.mode {
            Mode::String => sink.arguments("\""),
            Mode::Json => {}
            Mode::Held(held) if self.kinds.meets(Kinds::STRING) => sink.arguments(&to_json(held, self.kinds)),
            // A number with a fraction is nearer to an integer than a string would be.
            Mode::Held(held) if self.kinds.meets(Kinds::NUMBER) => {
                sink.arguments(&to_json(held.trim_end(), self.kinds | Kinds::NUMBER | Kinds::NULL));
            }
            Mode::Held(held) => sink.arguments(&to_json(held.trim_end(), self.kinds | Kinds::NULL)),
        }
    }
}

/// The JSON for a text: a string, unless the text spells one of the other `kinds`. Templates print some values as
/// Python does.
pub fn to_json(text: &str, kinds: Kinds) -> String {
    let (kind, json) = match text {
        "null" | "None" => (Kinds::NULL, "null"),
        "true" | "True" => (Kinds::BOOLEAN, "true"),
        "false" | "False" => (Kinds::BOOLEAN, "false"),
        _ if !begins_a_number(text) || text.ends_with(char::is_whitespace) => (bracketed(text), text),
        _ if text.contains(['.', 'e', 'E']) => (Kinds::FRACTION, text),
        _ => (Kinds::INTEGER, text),
    };
    match kinds.meets(kind) && serde_json::from_str::<IgnoredAny>(json).is_ok() {
        true => json.into(),
        false => serde_json::Value::from(text).to_string(),
    }
}

fn begins_a_number(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit() || first == '-')
}

fn bracketed(text: &str) -> Kinds {
    match text.bytes().next() {
        Some(b'{') => Kinds::OBJECT,
        Some(b'[') => Kinds::ARRAY,
        _ => Kinds::NONE,
    }
}
