//! Reads the part of Lark that OpenAI's custom tools take. What only shapes a parse tree is passed over.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::grammar::pattern;

const MAX_NESTING: usize = 32;

#[derive(Clone)]
pub enum Expression {
    /// A regular expression that can stand in a sequence.
    Pattern(String),
    Name(String),
    Sequence(Vec<Self>),
    Choice(Vec<Self>),
    Repeat {
        inner: Box<Self>,
        least: u32,
        most: Option<u32>,
    },
}

impl Expression {
    pub fn repeated(self, least: u32, most: Option<u32>) -> Self {
        Self::Repeat { inner: self.into(), least, most }
    }

    pub fn into_branches(self) -> Vec<Self> {
        if let Self::Choice(branches) = self { branches } else { vec![self] }
    }

    pub fn into_parts(self) -> Vec<Self> {
        if let Self::Sequence(parts) = self { parts } else { vec![self] }
    }
}

#[derive(Default)]
pub struct Grammar {
    /// The rules and the terminals, by name.
    pub rules: HashMap<String, Expression>,
    pub ignored: Vec<Expression>,
}

pub fn parse(source: &str) -> Result<Grammar> {
    let (mut parser, mut grammar) = (Parser { rest: source }, Grammar::default());
    while !parser.skip(true).is_empty() {
        parser.statement(&mut grammar).with_context(|| {
            format!(
                "in line {} of its grammar",
                source[..source.len() - parser.rest.len()].split('\n').count()
            )
        })?;
    }
    Ok(grammar)
}

/// Lark's `common` library.
fn common(name: &str) -> Option<String> {
    let (decimal, exponent) = (r"(\d+\.\d*|\.\d+)", r"[eE][+-]?\d+");
    Some(match name {
        "DIGIT" => r"\d".into(),
        "HEXDIGIT" => r"[\da-fA-F]".into(),
        "INT" => r"\d+".into(),
        "DECIMAL" => decimal.into(),
        "FLOAT" => format!(r"(\d+{exponent}|{decimal}({exponent})?)"),
        "NUMBER" => format!(r"(\d+|{decimal})({exponent})?"),
        "SIGNED_INT" | "SIGNED_FLOAT" | "SIGNED_NUMBER" => {
            format!("[+-]?{}", common(&name["SIGNED_".len()..])?)
        }
        "ESCAPED_STRING" => r#""(\\.|[^\\"\n])*""#.into(),
        "LCASE_LETTER" => "[a-z]".into(),
        "UCASE_LETTER" => "[A-Z]".into(),
        "LETTER" => "[a-zA-Z]".into(),
        "WORD" => "[a-zA-Z]+".into(),
        "CNAME" => r"[a-zA-Z_]\w*".into(),
        "WS_INLINE" => r"[\t ]+".into(),
        "WS" => r"[\t\n\f\r ]+".into(),
        "CR" => r"\r".into(),
        "LF" => r"\n".into(),
        "NEWLINE" => r"(\r?\n)+".into(),
        "SH_COMMENT" => "#.*".into(),
        "CPP_COMMENT" => "//.*".into(),
        "SQL_COMMENT" => "--.*".into(),
        "C_COMMENT" => r"/\*([^*]|\*+[^*/])*\*+/".into(),
        _ => return None,
    })
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    /// Passes over spaces and comments, and returns what is left.
    fn skip(&mut self, also_lines: bool) -> &'a str {
        loop {
            self.rest = self
                .rest
                .trim_start_matches(|next: char| next.is_whitespace() && (also_lines || next != '\n'));
            if !self.rest.starts_with('#') && !self.rest.starts_with("//") {
                return self.rest;
            }
            self.rest = self.rest.trim_start_matches(|next| next != '\n');
        }
    }

    fn eat(&mut self, token: &str) -> bool {
        self.skip(false).strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.eat(token), "{token} is missing");
        Ok(())
    }

    fn run(&mut self, fits: impl Fn(char) -> bool) -> &'a str {
        let (run, rest) = self.rest.split_at(self.rest.len() - self.rest.trim_start_matches(fits).len());
        self.rest = rest;
        run
    }

    fn name(&mut self) -> Result<String> {
        self.skip(false);
        let name = self.run(|next| next.is_ascii_alphanumeric() || next == '_');
        ensure!(!name.is_empty(), "{:?} is unexpected", self.rest.chars().next().unwrap_or('\n'));
        Ok(name.into())
    }

    fn number(&mut self) -> Option<u32> {
        self.skip(false);
        self.run(|next| next.is_ascii_digit()).parse().ok()
    }

    fn statement(&mut self, grammar: &mut Grammar) -> Result<()> {
        if self.eat("%ignore") {
            grammar.ignored.push(self.choice(0)?);
        } else if self.eat("%import") {
            self.import(grammar)?;
        } else {
            self.run(|next| next == '?' || next == '!');
            let name = self.name()?;
            // A priority.
            if self.eat(".") {
                self.run(|next| next.is_ascii_digit() || next == '-');
            }
            self.expect(":")?;
            let body = self.choice(0)?;
            ensure!(grammar.rules.insert(name.clone(), body).is_none(), "{name} is defined twice");
        }
        ensure!(self.skip(false).is_empty() || self.rest.starts_with('\n'), "a bracket is not open");
        Ok(())
    }

    fn import(&mut self, grammar: &mut Grammar) -> Result<()> {
        self.expect("common")?;
        let is_list = self.eat("(");
        self.eat(".");
        loop {
            let name = self.name()?;
            let source = common(&name).with_context(|| format!("common has no {name}"))?;
            let alias = if self.eat("->") { self.name()? } else { name };
            grammar.rules.insert(alias, Expression::Pattern(pattern::plain(&source)?));
            if !is_list || self.eat(")") {
                return Ok(());
            }
            self.expect(",")?;
        }
    }

    fn choice(&mut self, nesting: usize) -> Result<Expression> {
        ensure!(nesting <= MAX_NESTING, "it nests over {MAX_NESTING} brackets");
        let mut branches = vec![self.sequence(nesting)?];
        while let Some(rest) = (Self { rest: self.rest }).skip(true).strip_prefix('|') {
            self.rest = rest;
            branches.push(self.sequence(nesting)?);
        }
        Ok(if branches.len() == 1 { branches.remove(0) } else { Expression::Choice(branches) })
    }

    fn sequence(&mut self, nesting: usize) -> Result<Expression> {
        let mut parts = Vec::new();
        while !self.skip(nesting > 0).is_empty() && !self.rest.starts_with(['|', ')', ']', '\n']) {
            if self.eat("->") {
                self.name()?;
                continue;
            }
            let atom = self.atom(nesting)?;
            parts.push(match self.counts()? {
                Some((least, most)) => atom.repeated(least, most),
                None => atom,
            });
        }
        Ok(Expression::Sequence(parts))
    }

    fn counts(&mut self) -> Result<Option<(u32, Option<u32>)>> {
        for (operator, counts) in [("?", (0, Some(1))), ("*", (0, None)), ("+", (1, None))] {
            if self.eat(operator) {
                return Ok(Some(counts));
            }
        }
        let (separator, end) = match () {
            () if self.eat("~") => ("..", ""),
            () if self.eat("{") => (",", "}"),
            () => return Ok(None),
        };
        let least = self.number();
        let most =
            if self.eat(separator) { self.number() } else { Some(least.context("a count is missing")?) };
        self.expect(end).map(|()| Some((least.unwrap_or(0), most)))
    }

    fn atom(&mut self, nesting: usize) -> Result<Expression> {
        if self.eat("(") {
            let inner = self.choice(nesting + 1)?;
            return self.expect(")").map(|()| inner);
        }
        if self.eat("[") {
            let inner = self.choice(nesting + 1)?;
            return self.expect("]").map(|()| inner.repeated(0, Some(1)));
        }
        let source = if self.rest.starts_with('"') {
            let first = self.string()?;
            if self.rest.trim_start().starts_with("..") && self.eat("..") {
                format!("[{first}-{}]", self.string()?)
            } else {
                first
            }
        } else if self.rest.starts_with('/') {
            self.delimited('/')?.into()
        } else {
            return self.name().map(Expression::Name);
        };
        let flags = self.run(|next| "imsux".contains(next));
        pattern::plain(&format!("(?{flags}:{source})")).map(Expression::Pattern)
    }

    /// Reads a quoted string, and returns the regular expression that matches it.
    fn string(&mut self) -> Result<String> {
        let quoted = format!("\"{}\"", self.delimited('"')?.replace('\t', r"\t"));
        let text: String = serde_json::from_str(&quoted).context("a string has a bad escape")?;
        Ok(text.chars().map(pattern::character).collect())
    }

    fn delimited(&mut self, delimiter: char) -> Result<&'a str> {
        self.expect(&delimiter.to_string())?;
        let mut characters = self.rest.char_indices();
        while let Some((at, next)) = characters.next() {
            if next == delimiter {
                let inside = &self.rest[..at];
                self.rest = &self.rest[at + 1..];
                return Ok(inside);
            } else if next == '\\' {
                characters.next();
            }
        }
        bail!("a {delimiter} is not closed")
    }
}
