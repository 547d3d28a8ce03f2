//! How Python prints a value, what it takes for white space, and how it binds arguments.

use std::fmt::Write;

use minijinja::value::{Kwargs, Value, ValueKind, from_args};
use minijinja::{Error, ErrorKind};

/// Python's own limit is about this, and a template can build a value that contains itself.
pub const MAX_DEPTH: usize = 200;
const MAX_WIDTH: usize = 1 << 16;

pub fn invalid(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.into())
}

/// The arguments by these names, given by position or by keyword. `none` counts as absent.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (positional, keywords): (&[Value], Kwargs) = from_args(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut bound = [const { None }; N];
    for (index, name) in names.into_iter().enumerate() {
        let given = positional.get(index).cloned().or(keywords.get(name)?);
        bound[index] = given.filter(|value| !value.is_none() && !value.is_undefined());
    }
    keywords.assert_all_used().map(|()| bound)
}

pub fn string_argument(argument: &Option<Value>) -> Result<Option<&str>, Error> {
    argument
        .as_ref()
        .map(|value| value.as_str().ok_or_else(|| invalid(format!("{value} is not a string"))))
        .transpose()
}

pub fn flag_argument(argument: &Option<Value>) -> bool {
    argument.as_ref().is_some_and(Value::is_true)
}

pub fn integer_argument(argument: &Option<Value>) -> Result<Option<i64>, Error> {
    argument.clone().map(i64::try_from).transpose()
}

pub fn width_argument(argument: &Option<Value>, default: usize) -> Result<usize, Error> {
    let width = integer_argument(argument)?.map_or(default, |width| usize::try_from(width).unwrap_or(0));
    if width > MAX_WIDTH { Err(invalid(format!("a width may be {MAX_WIDTH} at most"))) } else { Ok(width) }
}

/// Unlike Rust, Python counts the four separators of ASCII.
pub fn is_space(symbol: char) -> bool {
    symbol.is_whitespace() || ('\x1c'..='\x1f').contains(&symbol)
}

/// Python's `str`.
pub fn text(value: &Value) -> Result<String, Error> {
    let mut out = String::new();
    match value.as_str() {
        Some(text) => out += text,
        None if value.is_undefined() => {}
        None => represent(value, 0, &mut out)?,
    }
    Ok(out)
}

/// Python's `repr`.
fn represent(value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
    let (open, close) = match value.kind() {
        _ if depth > MAX_DEPTH => return Err(invalid("a value is nested too deeply to print")),
        ValueKind::Map => ("{", "}"),
        ValueKind::Seq if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
        ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
        kind => {
            *out += &match kind {
                ValueKind::Undefined => "Undefined".into(),
                ValueKind::String => quoted(value.as_str().unwrap_or_default()),
                ValueKind::Number if !value.is_integer() => float(value.clone().try_into()?),
                _ => value.to_string(),
            };
            return Ok(());
        }
    };
    *out += open;
    for (index, item) in value.try_iter()?.enumerate() {
        *out += if index > 0 { ", " } else { "" };
        represent(&item, depth + 1, out)?;
        if value.kind() == ValueKind::Map {
            *out += ": ";
            represent(&value.get_item(&item)?, depth + 1, out)?;
        }
    }
    *out += close;
    Ok(())
}

fn quoted(text: &str) -> String {
    // Rust escapes the same characters, but also a combining mark that stands first.
    let is_printable = |symbol: char| String::from_iter([' ', symbol]).escape_debug().count() == 2;
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for symbol in text.chars() {
        let _ = match (symbol, u32::from(symbol)) {
            ('\\' | '\n' | '\r' | '\t', _) => write!(out, "{}", symbol.escape_default()),
            _ if symbol == quote => write!(out, "\\{quote}"),
            (_, 0x20..0x7f) => out.write_char(symbol),
            _ if is_printable(symbol) => out.write_char(symbol),
            (_, code @ ..0x100) => write!(out, "\\x{code:02x}"),
            (_, code @ ..0x1_0000) => write!(out, "\\u{code:04x}"),
            (_, code) => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(quote);
    out
}

/// Rust's `{:?}` switches to exponents where Python's `repr` does, but writes them without sign or padding.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
