//! Translates GBNF, the grammar notation of llama.cpp: `root ::= "a" [0-9]+ (other | "b")*`.
//!
//! All that does not recurse becomes a terminal. Those are matched exactly and fast, where a rule for each character
//! would make every mask a parse of the whole vocabulary.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::lark::{Lark, literal};
use super::pattern;

const MAX_DEPTH: usize = 64;

type Options<'a> = Vec<Vec<Item<'a>>>;

enum Item<'a> {
    /// A literal or a character class, already in Lark's syntax.
    Text(String),
    Rule(&'a str),
    Group(Options<'a>),
    /// An item, and its operator in Lark's syntax.
    Repeat(Box<Item<'a>>, String),
}

pub fn is_gbnf(source: &str) -> bool {
    Reader(source).at_rule()
}

pub fn write(source: &str, lark: &mut Lark) -> Result<String> {
    let (mut reader, mut rules) = (Reader(source), HashMap::new());
    let read = reader.rules(&mut rules);
    read.with_context(|| {
        format!("in line {}", source[..source.len() - reader.0.len()].matches('\n').count() + 1)
    })?;
    Ok(Writer { rules: &rules, written: HashMap::new(), lark }.rule("root")?.name)
}

#[derive(Clone, Copy)]
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn skip_blanks(&mut self) {
        self.0 = self.0.trim_start();
        while self.0.starts_with('#') {
            self.0 = self.0.split_once('\n').unwrap_or_default().1.trim_start();
        }
    }

    fn eat(&mut self, text: &str) -> bool {
        self.0.strip_prefix(text).map(|rest| self.0 = rest).is_some()
    }

    fn symbol(&mut self, text: &str) -> bool {
        self.skip_blanks();
        self.eat(text)
    }

    fn take(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        self.skip_blanks();
        let taken;
        (taken, self.0) = self.0.split_at(self.0.find(|next| !belongs(next)).unwrap_or(self.0.len()));
        taken
    }

    fn name(&mut self) -> &'a str {
        self.take(|next| next.is_ascii_alphanumeric() || "-_.".contains(next))
    }

    fn at_rule(mut self) -> bool {
        !self.name().is_empty() && self.symbol("::=")
    }

    fn rules(&mut self, rules: &mut HashMap<&'a str, Options<'a>>) -> Result<()> {
        while self.at_rule() {
            let name = self.name();
            self.symbol("::=");
            ensure!(rules.insert(name, self.options(0)?).is_none(), "the rule {name} is defined twice");
        }
        self.0.chars().next().map_or(Ok(()), |next| bail!("{next:?} is unexpected"))
    }

    fn options(&mut self, depth: usize) -> Result<Options<'a>> {
        let mut options = Vec::new();
        loop {
            options.push(std::iter::from_fn(|| self.item(depth).transpose()).collect::<Result<_>>()?);
            if !self.symbol("|") {
                return Ok(options);
            }
        }
    }

    fn item(&mut self, mut depth: usize) -> Result<Option<Item<'a>>> {
        ensure!(depth <= MAX_DEPTH, "it is nested over {MAX_DEPTH} deep");
        let mut item = if self.symbol("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.character()?);
            }
            Item::Text(literal(&text))
        } else if self.eat("[") {
            Item::Text(self.class()?)
        } else if self.eat(".") {
            Item::Text("/(?s:.)/".into())
        } else if self.eat("(") {
            let group = Item::Group(self.options(depth + 1)?);
            ensure!(self.symbol(")"), "a ) is missing");
            group
        } else if self.at_rule() {
            return Ok(None);
        } else {
            let name = self.name();
            if name.is_empty() {
                return Ok(None);
            }
            Item::Rule(name)
        };
        while let Some(operator) = self.operator()? {
            depth += 1;
            ensure!(depth <= MAX_DEPTH, "it is nested over {MAX_DEPTH} deep");
            item = Item::Repeat(Box::new(item), operator);
        }
        Ok(Some(item))
    }

    fn operator(&mut self) -> Result<Option<String>> {
        if !self.symbol("{") {
            return Ok(["*", "+", "?"].into_iter().find(|operator| self.eat(operator)).map(String::from));
        }
        let least = self.take(|next| next.is_ascii_digit());
        let most = if self.symbol(",") { self.take(|next| next.is_ascii_digit()) } else { least };
        ensure!(!least.is_empty() && self.symbol("}"), "a count must be like {{2}}, {{2,}} or {{2,5}}");
        Ok(Some(format!("{{{least},{most}}}")))
    }

    fn class(&mut self) -> Result<String> {
        let mut class = String::from(if self.eat("^") { "/[^" } else { "/[" });
        while !self.eat("]") {
            class += &pattern::character(self.character()?);
            if !self.0.starts_with("-]") && self.eat("-") {
                class += &format!("-{}", pattern::character(self.character()?));
            }
        }
        Ok(if class == "/[^" { "/(?s:.)/".into() } else { class + "]/" })
    }

    fn character(&mut self) -> Result<char> {
        let (escaped, mut rest) = (self.eat("\\"), self.0.chars());
        let next = rest.next().context("a string or a class is not closed")?;
        self.0 = rest.as_str();
        let digits = match next {
            _ if !escaped => return Ok(next),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ if next.is_ascii_punctuation() => return Ok(next),
            _ => bail!("\\{next} is no escape"),
        };
        let code =
            self.0.get(..digits).and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
        code.inspect(|_| self.0 = &self.0[digits..])
            .with_context(|| format!("\\{next} needs {digits} hex digits"))
    }
}

#[derive(Clone)]
struct Written {
    name: String,
    is_terminal: bool,
}

struct Writer<'a> {
    rules: &'a HashMap<&'a str, Options<'a>>,
    written: HashMap<&'a str, Written>,
    lark: &'a mut Lark,
}

impl<'a> Writer<'a> {
    fn rule(&mut self, name: &'a str) -> Result<Written> {
        if let Some(written) = self.written.get(name) {
            return Ok(written.clone());
        }
        let options = self.rules.get(name).with_context(|| format!("the rule {name} is not defined"))?;
        // Whatever meets this entry is part of a recursion.
        let recursive = Written { name: self.lark.reserve(), is_terminal: false };
        self.written.insert(name, recursive.clone());
        let written = self.options(options)?;
        if !written.is_terminal {
            self.lark.define(&recursive.name, &written.name);
            return Ok(recursive);
        }
        self.written.insert(name, written.clone());
        Ok(written)
    }

    fn options(&mut self, options: &'a Options<'a>) -> Result<Written> {
        let mut sequences = Vec::new();
        for items in options {
            let items = items.iter().map(|item| self.item(item)).collect::<Result<Vec<_>>>()?;
            let runs = items.chunk_by(|one, next| one.is_terminal && next.is_terminal);
            let runs: Vec<Written> = runs.map(|run| self.joined(run, " ")).collect();
            sequences.push(self.joined(&runs, " "));
        }
        Ok(self.joined(&sequences, " | "))
    }

    fn joined(&mut self, parts: &[Written], separator: &str) -> Written {
        match parts {
            [] => Written { name: literal(""), is_terminal: true },
            [only] => only.clone(),
            _ => {
                let body = parts.iter().map(|part| part.name.as_str()).collect::<Vec<_>>().join(separator);
                self.named(&body, parts.iter().all(|part| part.is_terminal))
            }
        }
    }

    fn named(&mut self, body: &str, is_terminal: bool) -> Written {
        Written {
            name: if is_terminal { self.lark.terminal(body) } else { self.lark.rule(body) },
            is_terminal,
        }
    }

    fn item(&mut self, item: &'a Item<'a>) -> Result<Written> {
        match item {
            Item::Text(text) => Ok(Written { name: text.clone(), is_terminal: true }),
            Item::Rule(name) => self.rule(name),
            Item::Group(options) => self.options(options),
            Item::Repeat(item, operator) => {
                let Written { name, is_terminal } = self.item(item)?;
                Ok(self.named(&(name + operator), is_terminal))
            }
        }
    }
}
