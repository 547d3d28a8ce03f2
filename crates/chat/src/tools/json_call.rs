//! Reads `{"name": "f", "arguments": {"k": "v"}}` a character at a time. The arguments are passed on as written.

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::sink::Sink;

/// Follows strings and brackets in JSON text.
#[derive(Default)]
pub struct Nesting {
    depth: usize,
    pub in_string: bool,
    escaped: bool,
}

impl Nesting {
    pub fn push(&mut self, next: char) {
        match next {
            _ if self.escaped => self.escaped = false,
            '\\' if self.in_string => self.escaped = true,
            '"' => self.in_string = !self.in_string,
            '{' | '[' if !self.in_string => self.depth += 1,
            '}' | ']' if !self.in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }

    /// Pushes a character and adds it to `text`, escaping the line feeds that models often leave raw in strings.
    fn copy(&mut self, next: char, text: &mut String) {
        match self.in_string && !self.escaped && next < ' ' {
            true => *text += &format!("\\u{:04x}", u32::from(next)),
            false => text.push(next),
        }
        self.push(next);
    }

    fn is_closed(&self) -> bool {
        self.depth == 0 && !self.in_string
    }
}

/// Passes on the JSON object that follows a call's name.
#[derive(Default)]
pub struct JsonArguments {
    nesting: Nesting,
    has_begun: bool,
}

impl JsonArguments {
    /// Reads one character. Returns whether the call is complete.
    pub fn read_from(&mut self, cursor: &mut Cursor, sink: &mut Sink) -> Result<bool, Wait> {
        let next = cursor.next()?;
        if !self.has_begun && next.is_whitespace() {
            return Ok(false);
        }
        let mut text = String::new();
        self.nesting.copy(next, &mut text);
        sink.arguments(&text);
        self.has_begun = true;
        let is_complete = next == '}' && self.nesting.is_closed();
        if is_complete {
            sink.end();
        }
        Ok(is_complete)
    }

    /// The output has ended before the object did. A call may do without arguments.
    pub fn end(&self, sink: &mut Sink) {
        if !self.has_begun {
            sink.arguments("{}");
            sink.end();
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Place {
    #[default]
    Start,
    BeforeKey,
    Key,
    BeforeValue,
    Value,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Member {
    Name,
    Arguments,
    #[default]
    Other,
}

#[derive(PartialEq, Eq)]
enum Progress {
    More,
    Closed,
    /// The character is no part of the object.
    Broken,
}

#[derive(Default)]
pub struct JsonCall {
    /// No tag marks it as a call, so it may as well be an answer in JSON.
    untagged: bool,
    /// All that has been read, until it proves to be a call.
    raw: String,
    is_call: bool,
    place: Place,
    member: Member,
    nesting: Nesting,
    /// The key or value that is being read, unless that is an object of arguments.
    token: String,
    name: Option<String>,
    /// Arguments that have not been passed on yet, since the name has to go first. `None` until they begin.
    arguments: Option<String>,
    arguments_ended: bool,
}

impl JsonCall {
    pub fn after(tag: &str) -> Self {
        Self { untagged: tag.is_empty(), raw: tag.into(), ..Self::default() }
    }

    pub fn is_call(&self) -> bool {
        self.is_call
    }

    /// Reads one character, if it belongs to the object. Returns whether the object has ended.
    pub fn read_from(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<bool, Wait> {
        let progress = self.push(cursor.peek()?, offer, sink);
        if progress != Progress::Broken {
            cursor.next()?;
        }
        Ok(progress != Progress::More)
    }

    fn push(&mut self, next: char, offer: &Offer, sink: &mut Sink) -> Progress {
        let progress = self.read(next);
        if !self.is_call {
            self.raw.extend((progress != Progress::Broken).then_some(next));
            let is_call = |name: &&String| {
                !self.untagged || self.arguments.is_some() || offer.signatures.contains_key(*name)
            };
            let Some(name) = self.name.as_ref().filter(is_call) else { return progress };
            sink.begin(name);
            (self.is_call, self.raw) = (true, String::new());
        }
        if let Some(arguments) = &mut self.arguments {
            sink.arguments(arguments);
            arguments.clear();
        }
        progress
    }

    /// Ends the object. What has not proved to be a call is text.
    pub fn end(self, sink: &mut Sink) {
        match (self.is_call, &self.arguments) {
            (false, _) => sink.text(&self.raw),
            (true, None) if self.place == Place::BeforeKey => {
                sink.arguments("{}");
                sink.end();
            }
            (true, _) if self.arguments_ended => sink.end(),
            (true, _) => {}
        }
    }

    fn read(&mut self, next: char) -> Progress {
        match (self.place, next) {
            (Place::Start | Place::BeforeKey | Place::BeforeValue, _) if next.is_whitespace() => {}
            (Place::Start, '{') => self.place = Place::BeforeKey,
            (Place::BeforeKey, ',') | (Place::BeforeValue, ':') => {}
            (Place::BeforeKey, '}') => return Progress::Closed,
            (Place::BeforeKey, '"') => {
                self.place = Place::Key;
                return self.read(next);
            }
            (Place::Start | Place::BeforeKey, _) => return Progress::Broken,
            (Place::Key, _) => {
                self.nesting.push(next);
                self.token.push(next);
                if self.nesting.is_closed() {
                    self.member = match std::mem::take(&mut self.token).as_str() {
                        "\"name\"" if self.name.is_none() => Member::Name,
                        "\"arguments\"" | "\"parameters\"" if self.arguments.is_none() => Member::Arguments,
                        "\"type\"" => Member::Other,
                        _ if self.untagged && !self.is_call => return Progress::Closed,
                        _ => Member::Other,
                    };
                    self.place = Place::BeforeValue;
                }
            }
            (Place::BeforeValue, _) => {
                if self.member == Member::Arguments && next == '{' {
                    self.arguments = Some(String::new());
                }
                self.place = Place::Value;
                return self.read(next);
            }
            // A closing tag, where a bracket is missing.
            (Place::Value, '<') if !self.nesting.in_string => return Progress::Broken,
            (Place::Value, ',' | '}') if self.nesting.is_closed() => {
                self.end_value();
                return self.read(next);
            }
            (Place::Value, _) => {
                let streamed = self.arguments.as_mut().filter(|_| self.member == Member::Arguments);
                self.nesting.copy(next, streamed.unwrap_or(&mut self.token));
                if self.nesting.is_closed() && matches!(next, '"' | '}' | ']') {
                    self.end_value();
                }
            }
        }
        Progress::More
    }

    fn end_value(&mut self) {
        let token = std::mem::take(&mut self.token);
        let string = serde_json::from_str::<String>(&token).ok();
        match self.member {
            Member::Name => {
                self.name = string.filter(|name| (1..=super::MAX_WORD_BYTES).contains(&name.len()))
            }
            Member::Arguments if self.arguments.is_some() => self.arguments_ended = true,
            // An object inside a string is taken out of it.
            Member::Arguments => {
                self.arguments =
                    Some(string.unwrap_or(token)).filter(|text| !["", "null"].contains(&text.trim()));
                self.arguments_ended = self.arguments.is_some();
            }
            Member::Other => {}
        }
        self.place = Place::BeforeKey;
    }
}
