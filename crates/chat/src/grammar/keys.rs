//! Which names an object's properties may have, and the schemas that go with each.

use anyhow::Result;
use llguidance::derivre::Regex;
use serde_json::{Map, Value};

use super::lark::{Lark, literal};
use super::pattern;
use super::strings::Text;
use crate::schema::{Fuel, Shape};

/// The name of a property that the schema does not list.
const FREE_KEY: &str = r"[\w.-]{1,64}";
/// The name of a property under `patternProperties`: whatever no format takes for its own punctuation.
const DESCRIBED_KEY: &str = r#"[^"\\<>:,{}\[\]\s\x00-\x1f\x7f]{1,64}"#;

pub enum Key<'a> {
    Named(&'a str),
    /// A property that is not listed, with a terminal for its name.
    Free(String),
}

pub struct Keys<'s, 'a> {
    shape: &'s Shape<'a>,
    /// Each key of `patternProperties`, with its regular expression and a matcher of that.
    patterns: Vec<(&'a str, String, Regex)>,
}

impl<'s, 'a> Keys<'s, 'a> {
    pub fn new(shape: &'s Shape<'a>, fuel: &Fuel) -> Result<Self> {
        let mut patterns = Vec::new();
        for source in shape.all("patternProperties").filter_map(Value::as_object).flat_map(Map::keys) {
            fuel.spend(1024)?;
            let expression = pattern::intersection(std::slice::from_ref(source), fuel)?;
            let matcher = Text::matching(vec![expression.clone()]).matcher()?;
            patterns.push((source.as_str(), expression, matcher));
        }
        Ok(Self { shape, patterns })
    }

    /// The schemas that a property has to fit, given its listed `name`, if any, and the `patterns` that it matches.
    fn schemas(&self, name: Option<&str>, patterns: &[&str]) -> Vec<&'a Value> {
        let mut schemas = Vec::new();
        for part in &self.shape.parts {
            let before = schemas.len();
            schemas.extend(name.and_then(|name| part.get("properties")?.get(name)));
            schemas.extend(patterns.iter().filter_map(|pattern| part.get("patternProperties")?.get(pattern)));
            schemas.extend(part.get("additionalProperties").filter(|_| schemas.len() == before));
        }
        schemas
    }

    pub fn named(&mut self, name: &str) -> Vec<&'a Value> {
        let matching = self
            .patterns
            .iter_mut()
            .filter_map(|(source, _, matcher)| matcher.is_match(name).then_some(*source));
        let matching: Vec<_> = matching.collect();
        self.schemas(Some(name), &matching)
    }

    /// Each kind of property that is not among the `taken` ones. An object that describes some has no others, unless
    /// it says so.
    pub fn free(&self, taken: &[(&str, bool)], lark: &mut Lark) -> Result<Vec<(Key<'a>, Vec<&'a Value>)>> {
        let has = |keyword| self.shape.all(keyword).next().is_some();
        let is_open = has("additionalProperties") || !has("properties") && self.patterns.is_empty();
        let described = self.patterns.iter().map(|(source, expression, _)| Some((*source, expression)));
        let mut kinds = Vec::new();
        for own in described.chain(is_open.then_some(None)) {
            let schemas = self.schemas(None, &Vec::from_iter(own.map(|(source, _)| source)));
            if schemas.iter().any(|schema| **schema == false) {
                continue;
            }
            let name = if self.patterns.is_empty() {
                let taken = taken.iter().map(|(key, _)| format!(" & ~{}", literal(key))).collect::<String>();
                Some(lark.terminal(&format!("/{FREE_KEY}/{taken}")))
            } else {
                let wanted = match own {
                    Some((_, expression)) => vec![DESCRIBED_KEY.into(), expression.clone()],
                    None => vec![FREE_KEY.into()],
                };
                let others =
                    self.patterns.iter().filter(|(source, ..)| own.is_none_or(|own| own.0 != *source));
                let others = others.map(|(_, expression, _)| expression.clone());
                let unwanted = others.chain(taken.iter().map(|(key, _)| pattern::exactly(key))).collect();
                Text { wanted, unwanted, ..Text::default() }.terminal(lark)?
            };
            kinds.extend(name.map(|name| (Key::Free(name), schemas)));
        }
        Ok(kinds)
    }
}
