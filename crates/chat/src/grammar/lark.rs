//! Writes a grammar in llguidance's Lark. Names are made up here, and text gets in only through [`literal`], so
//! nothing in a request can pass for syntax.

use std::collections::HashMap;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

pub const ANY_TEXT: &str = "/(?s:.*)/";
/// The complement of nothing, and unlike [`ANY_TEXT`] not only UTF-8. Under a `~`, llguidance sees at once that it
/// leaves no way on. Otherwise it would search for one, as far as the text's `maxLength`.
pub const ANY_BYTES: &str = r#"(~("" & "a"))"#;

pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

#[derive(Default)]
pub struct Lark {
    text: String,
    names: usize,
    /// Terminals and schemas by their definitions. Each new one costs the lexer something.
    known: HashMap<String, String>,
    subgrammars: Vec<GrammarWithLexer>,
}

impl Lark {
    /// A rule's name, so that it can be used before it is defined.
    pub fn reserve(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.text += &format!("{name}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.reserve();
        self.define(&name, body);
        name
    }

    /// The lexer takes the longest text that a terminal can begin with, and never goes back.
    pub fn terminal(&mut self, body: &str) -> String {
        self.once(body.into(), |lark| {
            let name = lark.reserve().to_uppercase();
            lark.define(&name, body);
            name
        })
    }

    /// Any text that holds none of these.
    pub fn text_without(&mut self, excluded: &[impl AsRef<str>]) -> String {
        let without = |text: &str| format!(" & ~({ANY_BYTES} {} {ANY_BYTES})", literal(text));
        self.terminal(&excluded.iter().fold(ANY_TEXT.to_owned(), |body, text| body + &without(text.as_ref())))
    }

    /// Any text that holds none of the `excluded` strings, up to and including the first `end`.
    pub fn text_through(&mut self, end: &str, excluded: &[String]) -> String {
        let body = format!("{} {}", self.text_without(excluded), literal(end));
        self.once(format!("[lazy] {body}"), |lark| {
            let name = lark.reserve();
            lark.define(&format!("{name}[lazy]"), &body);
            name
        })
    }

    /// A schema stays a document of its own, so that its references work.
    pub fn json(&mut self, schema: Value) -> String {
        self.once(schema.to_string(), |lark| lark.subgrammar(GrammarWithLexer::from_json_schema(schema)))
    }

    fn once(&mut self, definition: String, add: impl FnOnce(&mut Self) -> String) -> String {
        if let Some(name) = self.known.get(&definition) {
            return name.clone();
        }
        let name = add(self);
        self.known.insert(definition, name.clone());
        name
    }

    /// A request's own Lark grammar, which stays a subgrammar so that its names cannot clash.
    pub fn nested(&mut self, source: &str) -> String {
        self.subgrammar(GrammarWithLexer::from_lark(source.into()))
    }

    fn subgrammar(&mut self, grammar: GrammarWithLexer) -> String {
        let name = self.reserve();
        self.subgrammars.push(GrammarWithLexer { name: Some(name.clone()), ..grammar });
        format!("@{name}")
    }

    pub fn finish(mut self, start: &str) -> TopLevelGrammar {
        let is_all = |only: &GrammarWithLexer| only.name.as_deref() == start.strip_prefix('@');
        if !matches!(&self.subgrammars[..], [only] if is_all(only)) {
            self.define("start", start);
            self.subgrammars.insert(0, GrammarWithLexer::from_lark(self.text));
        }
        TopLevelGrammar { grammars: self.subgrammars, max_tokens: None }
    }
}
