//! The methods of Python's strings, lists and dicts that minijinja lacks, or in which it differs.

use minijinja::value::{Tuple, Value, ValueKind};
use minijinja::{Error, ErrorKind, State};
use minijinja_contrib::pycompat::unknown_method_callback;

use super::python::{
    bind, flag_argument, integer_argument, invalid, is_space, string_argument, text, width_argument,
};

pub fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    match (value.kind(), method) {
        (ValueKind::String, "format") => {
            unknown_method_callback(state, value, method, &printable(arguments)?)
        }
        (ValueKind::String, _) => match of_string(value.as_str().unwrap_or_default(), method, arguments)? {
            Some(result) => Ok(result),
            None => unknown_method_callback(state, value, method, arguments),
        },
        // No template can change a value.
        (ValueKind::Seq | ValueKind::Map, "copy") => Ok(value.clone()),
        (ValueKind::Seq, "index") => {
            let sought = arguments.first().ok_or(ErrorKind::MissingArgument)?;
            let index = value.try_iter()?.position(|item| item == *sought);
            index.map(Value::from).ok_or_else(|| invalid(format!("{sought} is not in the list")))
        }
        _ => unknown_method_callback(state, value, method, arguments),
    }
}

/// The arguments of a format, with each list turned into the text that Python prints for it.
pub fn printable(arguments: &[Value]) -> Result<Vec<Value>, Error> {
    let is_container = |value: &Value| matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable);
    arguments
        .iter()
        .map(|value| if is_container(value) { text(value).map(Value::from) } else { Ok(value.clone()) })
        .collect()
}

pub fn strip<'a>(text: &'a str, method: &str, symbols: Option<&str>) -> &'a str {
    let goes = |symbol| symbols.map_or_else(|| is_space(symbol), |symbols| symbols.contains(symbol));
    let text = if method == "rstrip" { text } else { text.trim_start_matches(goes) };
    if method == "lstrip" { text } else { text.trim_end_matches(goes) }
}

pub fn lines(mut text: &str, keep_ends: bool) -> Vec<&str> {
    let mut lines = Vec::new();
    while !text.is_empty() {
        let ends = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
        let (end, mark) = text.match_indices(ends).next().unwrap_or((text.len(), ""));
        let next = end + if text[end..].starts_with("\r\n") { 2 } else { mark.len() };
        lines.push(&text[..if keep_ends { next } else { end }]);
        text = &text[next..];
    }
    lines
}

pub fn pad(text: &str, method: &str, width: usize, fill: &str) -> String {
    let spare = width.saturating_sub(text.chars().count());
    let before = match method {
        "ljust" => 0,
        "center" => spare / 2 + (spare & width & 1),
        _ => spare,
    };
    [&fill.repeat(before), text, &fill.repeat(spare - before)].concat()
}

/// Python's `split`, or its `rsplit` if `backwards`. It splits at most `most` times.
fn split<'a>(
    mut text: &'a str,
    separator: Option<&str>,
    most: usize,
    backwards: bool,
) -> Result<Vec<&'a str>, Error> {
    let mut pieces = Vec::new();
    match separator {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if backwards => pieces.extend(text.rsplitn(most.saturating_add(1), separator)),
        Some(separator) => pieces.extend(text.splitn(most.saturating_add(1), separator)),
        None => loop {
            text = strip(text, if backwards { "rstrip" } else { "lstrip" }, None);
            let cut = if backwards {
                text.rsplit_once(is_space).map(|(rest, word)| (word, rest))
            } else {
                text.split_once(is_space)
            };
            let Some((word, rest)) = cut.filter(|_| pieces.len() < most) else {
                pieces.extend(Some(text).filter(|text| !text.is_empty()));
                break;
            };
            pieces.push(word);
            text = rest;
        },
    }
    if backwards {
        pieces.reverse();
    }
    Ok(pieces)
}

/// The slice of characters from `start` to `end`, and how many characters come before it.
fn window<'a>(text: &'a str, start: &Option<Value>, end: &Option<Value>) -> Result<(usize, &'a str), Error> {
    let length = text.chars().count() as i64;
    let place = |index: i64| (if index < 0 { index + length } else { index }).clamp(0, length) as usize;
    let (start, end) =
        (place(integer_argument(start)?.unwrap_or(0)), place(integer_argument(end)?.unwrap_or(length)));
    let offset = |index| text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset);
    Ok((start, &text[offset(start)..offset(end.max(start))]))
}

fn of_string(text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => {
            strip(text, method, string_argument(&bind(arguments, ["chars"])?[0])?).into()
        }
        "isspace" => (!text.is_empty() && text.chars().all(is_space)).into(),
        "split" | "rsplit" => {
            let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
            let most =
                integer_argument(&most)?.and_then(|most| usize::try_from(most).ok()).unwrap_or(usize::MAX);
            split(text, string_argument(&separator)?, most, method == "rsplit")?.into_iter().collect()
        }
        "splitlines" => {
            let [keep_ends] = bind(arguments, ["keepends"])?;
            lines(text, flag_argument(&keep_ends)).into_iter().collect()
        }
        "partition" | "rpartition" => {
            let [separator] = &bind(arguments, ["sep"])?;
            let (separator, backwards) = (needed(separator)?, method == "rpartition");
            let parts = match split(text, Some(&separator), 1, backwards)?[..] {
                [before, after] => [before, &separator, after],
                _ if backwards => ["", "", text],
                _ => [text, "", ""],
            };
            Tuple::from(Vec::from(parts.map(Value::from))).into()
        }
        "removeprefix" | "removesuffix" => {
            let [affix] = &bind(arguments, ["affix"])?;
            let affix = needed(affix)?;
            if method == "removeprefix" { text.strip_prefix(&affix) } else { text.strip_suffix(&affix) }
                .unwrap_or(text)
                .into()
        }
        "find" | "rfind" | "index" | "rindex" => {
            let [sought, start, end] = &bind(arguments, ["sub", "start", "end"])?;
            let (sought, (skipped, window)) = (needed(sought)?, window(text, start, end)?);
            match if method.starts_with('r') { window.rfind(&sought) } else { window.find(&sought) } {
                Some(offset) => (skipped + window[..offset].chars().count()).into(),
                None if method.ends_with("find") => (-1).into(),
                None => return Err(invalid(format!("{sought:?} is not in the string"))),
            }
        }
        "ljust" | "rjust" | "center" => {
            let [width, fill] = bind(arguments, ["width", "fillchar"])?;
            let fill = string_argument(&fill)?.unwrap_or(" ");
            if fill.chars().count() != 1 {
                return Err(invalid("the fill must be one character"));
            }
            pad(text, method, width_argument(&width, 0)?, fill).into()
        }
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            let width = width_argument(&bind(arguments, ["width"])?[0], 0)?.saturating_sub(sign.len());
            (sign.to_owned() + &pad(digits, "rjust", width, "0")).into()
        }
        "title" => {
            let (mut out, mut in_word) = (String::new(), false);
            for symbol in text.chars() {
                let mut upper = symbol.to_uppercase();
                if in_word {
                    out.extend(symbol.to_lowercase());
                } else {
                    out.extend(upper.next().into_iter().chain(upper.flat_map(char::to_lowercase)));
                }
                in_word = symbol.is_lowercase() || symbol.is_uppercase();
            }
            out.into()
        }
        _ => return Ok(None),
    }))
}

fn needed(argument: &Option<Value>) -> Result<String, Error> {
    Ok(string_argument(argument)?.ok_or(ErrorKind::MissingArgument)?.to_owned())
}
