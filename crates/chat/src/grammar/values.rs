//! The grammar of a tool's arguments, where they are not one JSON document that llguidance could take whole.
//!
//! It may allow less than the schema does, but never more: properties come in one order, and an object that names
//! some has no others unless it says so.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::keys::{Key, Keys};
use super::lark::{Lark, literal};
use super::rewrite::enforceable;
use super::strings::{Text, unescaped};
use crate::schema::{Kinds, Schema, Shape};
use crate::tools::qwen_xml::{PARAMETER, PARAMETER_END};
use crate::tools::{MAX_WORD_BYTES, Signature};

const UNSUPPORTED: [&str; 13] = [
    "not",
    "if",
    "contains",
    "uniqueItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
    "$recursiveRef",
    "$id",
];
const NUMBER_KEYWORDS: [&str; 5] =
    ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
const STRING_KEYWORDS: [&str; 4] = ["minLength", "maxLength", "pattern", "format"];
const MAX_DEPTH: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Notation {
    Json,
    /// JSON, where Python's words for constants will do too.
    Python,
    /// Gemma's notation, with the tag that quotes its strings.
    Gemma(&'static str),
}

struct Values<'a> {
    schema: Schema<'a>,
    /// A keyword that cannot be enforced is an error.
    strict: bool,
    notation: Notation,
    lark: &'a mut Lark,
    /// The rule for each set of schemas, by their addresses, which makes recursion end. `None` if no value fits.
    rules: HashMap<Vec<*const Value>, Option<String>>,
    depth: usize,
}

/// `{k:<escape>v<escape>}`.
pub fn gemma(quote: &'static str, schema: Schema, strict: bool, lark: &mut Lark) -> Result<String> {
    let root = &enforceable(schema, !strict)?;
    Values::new(Schema { root, ..schema }, strict, Notation::Gemma(quote), lark).arguments(Values::object)
}

/// `k="v", n=1`.
pub fn keywords(schema: Schema, strict: bool, lark: &mut Lark) -> Result<String> {
    let root = &enforceable(schema, !strict)?;
    Values::new(Schema { root, ..schema }, strict, Notation::Python, lark).arguments(|values, shape| {
        values.members(shape, ", ", |values, key, schemas| {
            let Some(value) = values.value(schemas)? else { return Ok(None) };
            let key = match key {
                Key::Named(key) => {
                    let is_plain = !key.starts_with([',', ')', ']', '}']) && key.trim() == key;
                    ensure!(is_plain, unwritable(key));
                    check_word(key, "=")?;
                    literal(&format!("{key}="))
                }
                Key::Free(name) => values.between("", &name, "="),
            };
            Ok(Some(format!("{key} {value}")))
        })
    })
}

/// `<parameter=k>\nv\n</parameter>\n` for each property, with JSON for all but strings.
pub fn xml(schema: Schema, strict: bool, lark: &mut Lark) -> Result<String> {
    // The parser goes by the schema as it was given.
    let (signature, root) = (Signature::new(schema)?, &enforceable(schema, !strict)?);
    Values::new(Schema { root, ..schema }, strict, Notation::Json, lark).arguments(|values, shape| {
        values.members(shape, "", |values, key, schemas| values.parameter(key, schemas, &signature))
    })
}

impl<'a> Values<'a> {
    fn new(schema: Schema<'a>, strict: bool, notation: Notation, lark: &'a mut Lark) -> Self {
        Self { schema, strict, notation, lark, rules: HashMap::new(), depth: 0 }
    }

    fn arguments(
        &mut self,
        write: impl Fn(&mut Self, &Shape<'a>) -> Result<Option<String>>,
    ) -> Result<String> {
        let mut options = Vec::new();
        for shape in self.shapes(&[self.schema.root])? {
            ensure!(shape.values.is_none(), "its arguments as a whole cannot be an enum or a const");
            options.extend(write(self, &shape)?);
        }
        self.one_of(options).context("no arguments fit its schema")
    }

    fn shapes(&self, schemas: &[&'a Value]) -> Result<Vec<Shape<'a>>> {
        let shapes = self.schema.shapes(schemas)?;
        let is_root =
            |part: &Map<_, _>| self.schema.root.as_object().is_some_and(|root| std::ptr::eq(root, part));
        for &part in shapes.iter().filter(|_| self.strict).flat_map(|shape| &shape.parts) {
            let is_harmless = |keyword: &str| keyword == "$id" && is_root(part);
            if let Some(keyword) =
                UNSUPPORTED.iter().find(|&&keyword| part.contains_key(keyword) && !is_harmless(keyword))
            {
                bail!("the keyword {keyword} is not supported");
            }
        }
        Ok(shapes)
    }

    fn one_of(&mut self, options: Vec<String>) -> Option<String> {
        (!options.is_empty()).then(|| self.lark.rule(&options.join(" | ")))
    }

    fn value(&mut self, schemas: &[&'a Value]) -> Result<Option<String>> {
        let mut key: Vec<_> = schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect();
        key.sort_unstable();
        key.dedup();
        if let Some(known) = self.rules.get(&key) {
            return Ok(known.clone());
        }
        ensure!(self.depth < MAX_DEPTH, "its references nest over {MAX_DEPTH} deep");
        self.depth += 1;
        let name = self.lark.reserve();
        self.rules.insert(key.clone(), Some(name.clone()));
        let mut options = Vec::new();
        for shape in self.shapes(schemas)? {
            options.extend(self.options(&shape, shape.kinds)?);
        }
        self.depth -= 1;
        if options.is_empty() {
            self.rules.insert(key, None);
            return Ok(None);
        }
        self.lark.define(&name, &options.join(" | "));
        Ok(Some(name))
    }

    /// The ways to write the shape's values of these kinds.
    fn options(&mut self, shape: &Shape<'a>, kinds: Kinds) -> Result<Vec<String>> {
        // Each takes a rule or a schema, which is worth many steps of reading one.
        self.schema.fuel.spend(16)?;
        let (mut options, kinds) = (Vec::new(), kinds & shape.kinds);
        if kinds.meets(Kinds::NUMBER) {
            let name = if kinds.meets(Kinds::FRACTION) { "number" } else { "integer" };
            options.push(self.json_leaf(shape, name, &NUMBER_KEYWORDS));
        }
        if kinds.meets(Kinds::STRING) {
            options.extend(match self.notation {
                Notation::Json | Notation::Python => Some(self.json_leaf(shape, "string", &STRING_KEYWORDS)),
                Notation::Gemma(quote) => {
                    let unquoted = Text { forbidden: &[quote], ..Text::default() };
                    let text = unescaped(shape, unquoted, self.schema.fuel, self.lark)?;
                    text.map(|text| self.between(quote, &text, quote))
                }
            });
        }
        let constants = [Value::Null, true.into(), false.into()];
        let listed = shape.values.clone().unwrap_or_else(|| constants.iter().collect());
        for value in listed.into_iter().filter(|value| kinds.meets(Kinds::of(value))) {
            if !value.is_number() && !value.is_string() {
                options.push(literal(&self.spell(value)?));
            }
            match (self.notation, value) {
                (Notation::Python, Value::Bool(truth)) => {
                    options.push(literal(if *truth { "True" } else { "False" }))
                }
                (Notation::Python, Value::Null) => options.push(literal("None")),
                (Notation::Gemma(_), Value::Null) => options.push(literal("null")),
                _ => {}
            }
        }
        if shape.values.is_none() && kinds.meets(Kinds::ARRAY) {
            options.extend(self.array(shape)?);
        }
        if shape.values.is_none() && kinds.meets(Kinds::OBJECT) {
            options.extend(self.object(shape)?);
        }
        Ok(options)
    }

    /// A number or a string, which llguidance knows how to bound.
    fn json_leaf(&mut self, shape: &Shape, name: &str, keywords: &[&'static str]) -> String {
        let mut parts = vec![json!({ "type": name })];
        for &keyword in keywords {
            parts.extend(shape.all(keyword).map(|value| json!({ keyword: value })));
        }
        parts.extend(shape.values.as_ref().map(|values| json!({ "enum": values })));
        let options = json!({ "whitespace_flexible": false, "lenient": !self.strict });
        self.lark.json(json!({ "allOf": parts, "x-guidance": options }))
    }

    fn spell(&self, value: &Value) -> Result<String> {
        let joined = |items: Result<Vec<String>>| items.map(|items| items.join(self.comma()));
        Ok(match (value, self.notation) {
            (Value::Array(items), _) => {
                format!("[{}]", joined(items.iter().map(|item| self.spell(item)).collect())?)
            }
            (Value::Object(members), _) => {
                let member = |(key, value): (&String, _)| Ok(self.key(key)? + &self.spell(value)?);
                format!("{{{}}}", joined(members.iter().map(member).collect())?)
            }
            (Value::Null, Notation::Gemma(_)) => "None".into(),
            (Value::String(text), Notation::Gemma(quote)) => {
                ensure!(!text.contains(quote), "{text:?} cannot be written in this model's format");
                format!("{quote}{text}{quote}")
            }
            _ => value.to_string(),
        })
    }

    fn comma(&self) -> &'static str {
        if matches!(self.notation, Notation::Gemma(_)) { "," } else { ", " }
    }

    /// A key as it is written, with its colon.
    fn key(&self, key: &str) -> Result<String> {
        let Notation::Gemma(quote) = self.notation else { return Ok(format!("{}: ", Value::from(key))) };
        check_word(key, quote)?;
        let is_plain = !key.contains([':', ',', '}', ']', '<']) && key.trim() == key;
        Ok(if is_plain { format!("{key}:") } else { format!("{quote}{key}{quote}:") })
    }

    fn array(&mut self, shape: &Shape<'a>) -> Result<Option<String>> {
        let (least, most) = shape.bounds("minItems", "maxItems")?;
        let (mut most, mut items) = (most.unwrap_or(usize::MAX), Vec::new());
        // The last of them stands for all that follow.
        for index in 0..most.min(shape.prefix_len().max(1) + 1) {
            match self.value(&shape.item(index))? {
                Some(item) => items.push(item),
                None => {
                    most = index;
                    break;
                }
            }
        }
        if least > most {
            return Ok(None);
        }
        let (comma, mut rest) = (literal(self.comma()), String::new());
        for (index, item) in items.iter().enumerate().rev() {
            let item = if index == 0 { item.clone() } else { format!("{comma} {item}") };
            let repeats = index + 1 == items.len() && most > items.len();
            rest = self.lark.rule(&match (repeats, index < least) {
                (true, _) if most >= i32::MAX as usize => {
                    format!("({item}){{{},}}", least.saturating_sub(index))
                }
                (true, _) => format!("({item}){{{},{}}}", least.saturating_sub(index), most - index),
                (false, true) => format!("{item} {rest}"),
                (false, false) => format!("({item} {rest})?"),
            });
        }
        Ok(Some(format!(r#""[" {rest} "]""#)))
    }

    fn object(&mut self, shape: &Shape<'a>) -> Result<Option<String>> {
        let members = self.members(shape, self.comma(), |values, key, schemas| {
            let Some(value) = values.value(schemas)? else { return Ok(None) };
            let key = match (key, values.notation) {
                (Key::Named(key), _) => literal(&values.key(key)?),
                (Key::Free(name), Notation::Json | Notation::Python) => values.between("\"", &name, "\": "),
                (Key::Free(name), Notation::Gemma(_)) => values.between("", &name, ":"),
            };
            Ok(Some(format!("{key} {value}")))
        })?;
        Ok(members.map(|members| format!(r#""{{" {members} "}}""#)))
    }

    fn between(&mut self, before: &str, terminal: &str, after: &str) -> String {
        self.lark.terminal(&format!("{} {terminal} {}", literal(before), literal(after)))
    }

    /// `member` writes one property, whose value has to fit the schemas that it is given.
    fn members(
        &mut self,
        shape: &Shape<'a>,
        separator: &str,
        member: impl Fn(&mut Self, Key, &[&'a Value]) -> Result<Option<String>>,
    ) -> Result<Option<String>> {
        let (mut keys, separator) = (shape.keys(), literal(separator));
        if matches!(self.notation, Notation::Gemma(_)) {
            // As its template sorts them.
            keys.sort_by_cached_key(|(key, _)| key.to_lowercase());
        }
        // Built from the last key backwards. `first` is the rule for the members from here on if none came before,
        // and `later` if some did, so that they need a separator.
        let (mut first, mut later) = (literal(""), literal(""));
        let (mut described, mut others) = (Keys::new(shape, self.schema.fuel)?, Vec::new());
        for (key, schemas) in described.free(&keys, self.lark)? {
            others.extend(member(self, key, &schemas)?);
        }
        let (least, most) = match shape.bounds("minProperties", "maxProperties")? {
            bounds if keys.is_empty() => bounds,
            (least, most) => {
                let is_met = least == 0 && most.is_none_or(|most| others.is_empty() && most >= keys.len());
                ensure!(
                    is_met || !self.strict,
                    "minProperties and maxProperties are not supported beside named properties"
                );
                (0, None)
            }
        };
        match self.one_of(others).filter(|_| most != Some(0)) {
            _ if most.is_some_and(|most| most < least) => return Ok(None),
            Some(other) => {
                let most = most.map(|most| (most - 1).to_string()).unwrap_or_default();
                later =
                    self.lark.rule(&format!("({separator} {other}){{{},{most}}}", least.saturating_sub(1)));
                first = self.lark.rule(&format!("({other} {later}){}", if least == 0 { "?" } else { "" }));
            }
            None if least > 0 => return Ok(None),
            None => {}
        }
        for &(key, required) in keys.iter().rev() {
            let Some(member) = member(self, Key::Named(key), &described.named(key))? else {
                if required {
                    return Ok(None);
                }
                continue;
            };
            let present = self.lark.rule(&format!("{member} {later}"));
            (first, later) = match required {
                true => (present.clone(), self.lark.rule(&format!("{separator} {present}"))),
                false => (
                    self.lark.rule(&format!("{present} | {first}")),
                    self.lark.rule(&format!("{separator} {present} | {later}")),
                ),
            };
        }
        Ok(Some(first))
    }

    /// The parser will try to read the value as each type that it may have, so a string must not look like any.
    fn parameter(
        &mut self,
        key: Key,
        schemas: &[&'a Value],
        signature: &Signature,
    ) -> Result<Option<String>> {
        let read_as = signature.kinds(if let Key::Named(key) = key { Some(key) } else { None });
        let mut text = Text { forbidden: &[PARAMETER, PARAMETER_END], ..Text::default() };
        for (kind, lookalike) in [
            (Kinds::NULL, "(null|None)"),
            (Kinds::BOOLEAN, "([Tt]rue|[Ff]alse)"),
            (Kinds::NUMBER, r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"),
        ] {
            if read_as.meets(kind) {
                text.unwanted.push(lookalike.into());
                text.unwanted_starts.push(format!(r"{lookalike}\n"));
            }
        }
        let brackets = [(Kinds::ARRAY, r"\["), (Kinds::OBJECT, r"\{")].into_iter();
        text.unwanted_starts
            .extend(brackets.filter(|(kind, _)| read_as.meets(*kind)).map(|(_, start)| start.into()));
        let (end, mut options) = (literal(&format!("\n{PARAMETER_END}\n")), Vec::new());
        for shape in self.shapes(schemas)? {
            if shape.kinds.meets(Kinds::STRING)
                && let Some(text) = unescaped(&shape, text.clone(), self.schema.fuel, self.lark)?
            {
                options.push(self.lark.terminal(&format!("{text} {end}")));
            }
            for option in self.options(&shape, read_as.without(Kinds::STRING))? {
                // The template of Qwen3.5 writes these as Python does.
                let python = [("null", "None"), ("true", "True"), ("false", "False")];
                let python =
                    python.iter().filter(|(json, _)| option == literal(json)).map(|(_, word)| literal(word));
                options.extend(python.chain([option.clone()]).map(|option| format!("{option} {end}")));
            }
        }
        let Some(value) = self.one_of(options) else { return Ok(None) };
        let key = match key {
            Key::Named(key) => check_word(key, ">").map(|()| literal(&format!("{PARAMETER}{key}>\n")))?,
            Key::Free(name) => self.between(PARAMETER, &name, ">\n"),
        };
        Ok(Some(format!("{key} {value}")))
    }
}

/// Refuses a name that the parser, which reads it up to `end`, could not read back.
pub fn check_word(word: &str, end: &str) -> Result<()> {
    let fits = word.len() <= MAX_WORD_BYTES && !word.contains(end) && !word.contains('\n');
    ensure!(fits, unwritable(word));
    Ok(())
}

fn unwritable(word: &str) -> String {
    format!("the name {word:?} cannot be written in this model's format")
}
