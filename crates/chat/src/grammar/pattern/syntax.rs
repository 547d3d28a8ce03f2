//! Reads a pattern as JavaScript and Python write it, and writes an expression as llguidance reads it.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow, bail};
use regex_syntax::hir::{Class, ClassUnicode, Hir, HirKind};

use crate::grammar::check_length;

/// The parser has no look-aheads, so they reach it as groups whose names begin so. No other group captures.
const AHEAD: &str = "ahead";
const NOT_AHEAD: &str = "not_ahead";

pub struct Ahead<'a> {
    pub negated: bool,
    pub inner: &'a Hir,
}

pub fn look_ahead(part: &Hir) -> Option<Ahead<'_>> {
    let HirKind::Capture(group) = part.kind() else { return None };
    Some(Ahead { negated: group.name.as_ref()?.starts_with(NOT_AHEAD), inner: &group.sub })
}

pub fn parse(pattern: &str) -> Result<Hir> {
    check_length(pattern.len())?;
    let mut translator = Translator { rest: pattern, out: String::new() };
    translator.pattern()?;
    regex_syntax::parse(&translator.out).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => anyhow!("{}", error.kind()),
        regex_syntax::Error::Translate(error) => anyhow!("{}", error.kind()),
        other => other.into(),
    })
}

/// Translates a pattern into the syntax of the regex crate.
struct Translator<'a> {
    rest: &'a str,
    out: String,
}

impl<'a> Translator<'a> {
    fn next(&mut self) -> Option<char> {
        self.rest.chars().next().inspect(|next| self.rest = &self.rest[next.len_utf8()..])
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    /// The characters that `fits`, if `end` follows them. Both are then consumed.
    fn through(&mut self, fits: fn(char) -> bool, end: &str) -> Option<&'a str> {
        let after = self.rest.trim_start_matches(fits);
        let inside = &self.rest[..self.rest.len() - after.len()];
        self.rest = after.strip_prefix(end)?;
        Some(inside)
    }

    fn pattern(&mut self) -> Result<()> {
        while let Some(next) = self.next() {
            match next {
                '\\' => self.escape(false)?,
                '[' => self.class()?,
                '(' => self.group()?,
                '{' => match self.through(|next| next.is_ascii_digit() || next == ',', "}") {
                    Some("") => self.out += r"\{\}",
                    Some(counts) => {
                        write!(self.out, "{{{}{counts}}}", if counts.starts_with(',') { "0" } else { "" })?
                    }
                    None => self.out += r"\{",
                },
                _ => self.out.push(next),
            }
        }
        Ok(())
    }

    fn group(&mut self) -> Result<()> {
        let unique = self.out.len();
        if self.eat("?=") {
            write!(self.out, "(?P<{AHEAD}{unique}>")?;
        } else if self.eat("?!") {
            write!(self.out, "(?P<{NOT_AHEAD}{unique}>")?;
        } else if self.eat("?<=") || self.eat("?<!") {
            bail!("look-behinds are not supported");
        } else if self.eat("?<") || self.eat("?P<") {
            self.through(|next| next != '>', ">").context("a group's name is not closed")?;
            self.out += "(?:";
        } else {
            self.out += if self.rest.starts_with('?') { "(" } else { "(?:" };
        }
        Ok(())
    }

    /// The regex crate nests classes and has operators in them, where the others see plain characters.
    fn class(&mut self) -> Result<()> {
        if !self.rest.starts_with("^]]") && self.eat("^]") {
            self.out += "(?s:.)";
            return Ok(());
        }
        let opening = if self.eat("^") { "[^" } else { "[" };
        self.out += opening;
        let (start, mut may_span) = (self.out.len(), false);
        loop {
            let (next, could_span) = (self.next().context("a class is not closed")?, may_span);
            may_span = true;
            match next {
                ']' if self.out.len() > start => break,
                '\\' => {
                    may_span = !self.rest.starts_with(is_class_letter);
                    self.escape(true)?;
                }
                '-' if could_span
                    && !self
                        .rest
                        .strip_prefix('\\')
                        .is_some_and(|rest| rest.starts_with(is_class_letter)) =>
                {
                    self.out.push('-');
                    may_span = false;
                }
                '[' if self.eat(":") => match self.through(|next| next.is_ascii_lowercase(), ":]") {
                    Some(name) => write!(self.out, "[:{name}:]")?,
                    None => self.out += r"\[:",
                },
                '[' | ']' | '&' | '~' | '-' => write!(self.out, "\\{next}")?,
                _ => self.out.push(next),
            }
        }
        self.out.push(']');
        Ok(())
    }

    /// `\d`, `\w` and `\b` are ASCII, as in JavaScript.
    fn escape(&mut self, in_class: bool) -> Result<()> {
        match self.next().context("it ends in a backslash")? {
            'd' => self.out += "[0-9]",
            'D' => self.out += "[^0-9]",
            'w' => self.out += "[0-9A-Za-z_]",
            'W' => self.out += "[^0-9A-Za-z_]",
            'b' if in_class => self.out += r"\x08",
            letter @ ('b' | 'B') => write!(self.out, r"(?-u:\{letter})")?,
            '0' => self.out += r"\x00",
            'Z' => self.out += r"\z",
            letter @ ('p' | 'P' | 'u' | 'x') if self.eat("{") => {
                let inside = self.through(|next| next != '}', "}").context("a brace is not closed")?;
                write!(self.out, "\\{letter}{{{inside}}}")?;
            }
            letter if letter.is_ascii_alphanumeric() => write!(self.out, "\\{letter}")?,
            other => self.out += &character(other),
        }
        Ok(())
    }
}

/// Whether the letter's escape stands for several characters, and so cannot end a range.
fn is_class_letter(letter: char) -> bool {
    "dDsSwWpP".contains(letter)
}

/// A character in a form that is safe in a class, outside one, and between Lark's slashes.
pub fn character(symbol: char) -> String {
    if symbol.is_ascii_alphanumeric() { symbol.into() } else { format!("\\x{{{:x}}}", u32::from(symbol)) }
}

pub fn print_class(class: &ClassUnicode) -> String {
    let range = |range: &regex_syntax::hir::ClassUnicodeRange| match (range.start(), range.end()) {
        (start, end) if start == end => character(start),
        (start, end) => format!("{}-{}", character(start), character(end)),
    };
    if class.ranges().is_empty() {
        "[a&&b]".into()
    } else {
        format!("[{}]", class.iter().map(range).collect::<String>())
    }
}

pub fn unicode_class(class: &Class) -> Option<ClassUnicode> {
    match class {
        Class::Unicode(class) => Some(class.clone()),
        Class::Bytes(class) => class.to_unicode_class(),
    }
}

/// The expression as llguidance reads it. `None` if it has an assertion.
pub fn print(expression: &Hir) -> Option<String> {
    let all = |parts: &[Hir]| parts.iter().map(print).collect::<Option<Vec<_>>>();
    Some(match expression.kind() {
        HirKind::Empty => "(?:)".into(),
        HirKind::Literal(literal) => str::from_utf8(&literal.0).ok()?.chars().map(character).collect(),
        HirKind::Class(class) => print_class(&unicode_class(class)?),
        HirKind::Repetition(repeat) => {
            let most = repeat.max.map(|most| most.to_string()).unwrap_or_default();
            format!("(?:{}){{{},{most}}}", print(&repeat.sub)?, repeat.min)
        }
        HirKind::Concat(parts) => all(parts)?.concat(),
        HirKind::Alternation(branches) => format!("(?:{})", all(branches)?.join("|")),
        HirKind::Look(_) | HirKind::Capture(_) => return None,
    })
}
