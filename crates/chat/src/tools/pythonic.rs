//! Calls as a list in Python. Nothing else marks them, so the first must name a tool that is offered:
//!
//! ```text
//! [f(k='v', list=[1, True, None], object={"k": 2.5}), g()]
//! ```

use super::Offer;
use super::cursor::{Cursor, Wait};
use super::json_writer::JsonWriter;
use super::machine::Machine;
use super::sink::Sink;
use super::typed::{TypedValue, to_json};
use crate::schema::Kinds;

const QUOTES: [&str; 4] = ["\"\"\"", "'''", "\"", "'"];

#[derive(Default)]
pub struct Pythonic {
    place: Place,
    writer: JsonWriter,
    /// The string that is being read is a dictionary's key.
    is_key: bool,
    follows_text: bool,
}

#[derive(Default)]
enum Place {
    #[default]
    Text,
    AfterCall,
    BeforeItem,
    /// Holds the types that the value may have if it is quoted.
    BeforeValue(Kinds),
    /// A string, and the quote that ends it.
    Quoted(&'static str, TypedValue),
    Bare(String),
}

impl Machine for Pythonic {
    fn step(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        match &mut self.place {
            Place::Text => {
                let mut ahead = *cursor;
                // A grammar governs only calls at the start.
                let name =
                    if offer.constrained && self.follows_text { None } else { ahead.enclosed("[~", "(")? };
                if let Some(name) = name.filter(|&name| offer.signatures.contains_key(name)) {
                    *cursor = ahead;
                    self.begin(name, sink);
                } else {
                    sink.text(cursor.run(&['['])?);
                    self.follows_text = true;
                }
            }
            Place::AfterCall => match cursor.enclosed("~,~", "(")? {
                Some(name) => self.begin(name, sink),
                None => self.place = Place::Text,
            },
            Place::BeforeItem | Place::BeforeValue(_) if cursor.peek()?.is_whitespace() => {
                _ = cursor.next()?
            }
            Place::BeforeItem => self.read_item(cursor, offer, sink)?,
            &mut Place::BeforeValue(kinds) => self.begin_value(kinds, cursor, sink)?,
            Place::Quoted(quote, value) if cursor.eat(quote)? => {
                value.end(sink);
                self.end_value(sink);
            }
            Place::Quoted(_, value) if cursor.eat("\\")? => value.push(&unescape(cursor)?, sink),
            Place::Quoted(_, value) => value.push(cursor.run(&['\\', '"', '\''])?, sink),
            Place::Bare(text)
                if cursor.sees(if self.is_key { &[":", "}"] } else { &[",", ")", "]", "}"] })? =>
            {
                let kinds = if self.is_key { Kinds::STRING } else { Kinds::ALL };
                sink.arguments(&to_json(text.trim_end(), kinds));
                self.end_value(sink);
            }
            Place::Bare(text) => text.push_str(cursor.run(&[',', ')', ']', '}', ':'])?),
        }
        Ok(())
    }

    fn end(&mut self, _sink: &mut Sink) {}
}

impl Pythonic {
    fn begin(&mut self, name: &str, sink: &mut Sink) {
        self.writer = JsonWriter::begin_call(name, sink);
        self.place = Place::BeforeItem;
    }

    fn enter(&mut self, opening: &str, closing: &'static str, sink: &mut Sink) {
        self.writer.enter(opening, closing, sink);
        self.place = Place::BeforeItem;
    }

    fn read_item(&mut self, cursor: &mut Cursor, offer: &Offer, sink: &mut Sink) -> Result<(), Wait> {
        if cursor.eat(",")? {
            return Ok(());
        }
        if cursor.eat(")")? || cursor.eat("]")? || cursor.eat("}")? {
            if self.writer.leave(sink) {
                self.place = Place::AfterCall;
            }
            return Ok(());
        }
        let mut key = None;
        if self.writer.is_at_top_level() {
            key = cursor.enclosed("", "=")?.map(str::trim_end);
            if key.is_none() {
                self.place = Place::Text;
                return Ok(());
            }
        }
        self.is_key = key.is_none() && self.writer.is_in_object();
        self.place = Place::BeforeValue(self.writer.begin_item(key, offer, sink));
        Ok(())
    }

    fn begin_value(&mut self, kinds: Kinds, cursor: &mut Cursor, sink: &mut Sink) -> Result<(), Wait> {
        for quote in QUOTES {
            if cursor.eat(quote)? {
                self.place = Place::Quoted(quote, TypedValue::new(kinds));
                return Ok(());
            }
        }
        match cursor.peek()? {
            ':' if !self.is_key => {}
            '{' if !self.is_key => self.enter("{", "}", sink),
            '[' | '(' if !self.is_key => self.enter("[", "]", sink),
            _ => {
                self.place = Place::Bare(String::new());
                return Ok(());
            }
        }
        cursor.next().map(drop)
    }

    fn end_value(&mut self, sink: &mut Sink) {
        self.place = Place::BeforeItem;
        if std::mem::take(&mut self.is_key) {
            sink.arguments(": ");
            self.place = Place::BeforeValue(Kinds::STRING);
        }
    }
}

/// Reads what follows a backslash, in Python or in JSON. As in Python, a backslash that begins no escape stays.
fn unescape(cursor: &mut Cursor) -> Result<String, Wait> {
    let mut ahead = *cursor;
    let meant = match ahead.next()? {
        letter @ ('x' | 'u' | 'U') => {
            let digits = match letter {
                'x' => 2,
                'u' => 4,
                _ => 8,
            };
            let mut code = hexadecimal(&mut ahead, digits)?;
            if let Some(high @ 0xd800..0xdc00) = code
                && ahead.eat("\\u")?
            {
                let low = hexadecimal(&mut ahead, 4)?.filter(|low| (0xdc00..0xe000).contains(low));
                code = low.map(|low| 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00));
            }
            code.and_then(char::from_u32)
        }
        same @ ('\\' | '\'' | '"' | '/') => Some(same),
        letter => "ntrbf".find(letter).map(|index| ['\n', '\t', '\r', '\u{8}', '\u{c}'][index]),
    };
    if meant.is_some() {
        *cursor = ahead;
    }
    Ok(meant.unwrap_or('\\').into())
}

fn hexadecimal(cursor: &mut Cursor, digits: usize) -> Result<Option<u32>, Wait> {
    let mut code = 0;
    for _ in 0..digits {
        let Some(digit) = cursor.next()?.to_digit(16) else { return Ok(None) };
        code = code << 4 | digit;
    }
    Ok(Some(code))
}
