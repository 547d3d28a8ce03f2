//! Prepares a JSON schema for llguidance, and refuses one that would take long to compile.

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::rewrite::enforceable;
use crate::schema::{Fuel, Schema};

const MAX_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 64;
/// Compiling is quadratic in the keys of an object, and in the values of an `enum`.
const MAX_ENTRIES: usize = 5000;
/// The most properties in one object. If they are optional, the parser considers them all at once.
const MAX_PROPERTIES: usize = 2000;
/// The most keys of `patternProperties`. Compiling takes time in their fourth power, and cannot be cancelled.
const MAX_PATTERNS: usize = 100;
/// Enough to indent, and too little for a model to get lost in.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,16}";

/// How JSON may be laid out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JsonStyle {
    /// One space after each comma and colon, and no other.
    pub fixed_whitespace: bool,
    /// What may stand between two of JSON's tokens.
    pub whitespace_pattern: Option<String>,
    /// An object that names its properties has no others, unless it says so.
    pub closed_objects: bool,
}

impl JsonStyle {
    /// The schema as llguidance gets it, in this style. With `lenient`, a keyword that cannot be enforced is passed
    /// over.
    pub(super) fn apply(&self, schema: Value, lenient: bool, fuel: &Fuel) -> Result<Value> {
        let mut schema = match schema {
            Value::Object(schema) => schema,
            Value::Bool(true) => Map::new(),
            other => bail!("a schema must be an object, not {other}"),
        };
        if self.closed_objects {
            close_all(&mut schema);
        }
        let Value::Object(mut schema) = enforceable(Schema { root: &schema.into(), fuel }, lenient)? else {
            bail!("no value fits the schema")
        };
        let mut options = match &self.whitespace_pattern {
            None if self.fixed_whitespace => {
                json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " })
            }
            pattern => json!({ "whitespace_pattern": pattern.as_deref().unwrap_or(WHITESPACE) }),
        };
        super::check_length(self.whitespace_pattern.as_ref().map_or(0, String::len))?;
        (options["coerce_one_of"], options["lenient"]) = (true.into(), lenient.into());
        schema.insert("x-guidance".into(), options);
        Ok(schema.into())
    }
}

/// Forbids other properties than the named ones, where that cannot contradict the rest of the schema.
pub fn close(schema: &mut Map<String, Value>) {
    const OPENINGS: [&str; 7] =
        ["additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"];
    let Some(Value::Object(named)) = schema.get("properties") else { return };
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    if required.all(|key| key.as_str().is_some_and(|key| named.contains_key(key)))
        && !OPENINGS.iter().any(|&keyword| schema.contains_key(keyword))
    {
        schema.insert("additionalProperties".into(), false.into());
    }
}

/// The parts of an `allOf` stay open, or each would forbid the properties of the others.
fn close_all(schema: &mut Map<String, Value>) {
    close(schema);
    for (keyword, value) in schema {
        let children: Vec<&mut Value> = match (keyword.as_str(), value) {
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().collect()
            }
            ("anyOf" | "oneOf" | "prefixItems" | "items", Value::Array(listed)) => {
                listed.iter_mut().collect()
            }
            ("items" | "additionalProperties", child) => vec![child],
            _ => continue,
        };
        children.into_iter().filter_map(Value::as_object_mut).for_each(close_all);
    }
}

pub fn check_size<'a>(schemas: impl IntoIterator<Item = &'a Value>) -> Result<()> {
    let (mut pending, mut bytes): (Vec<_>, _) = (schemas.into_iter().map(|schema| (schema, 1)).collect(), 0);
    let (mut properties, mut patterns) = (0, 0);
    while let Some((value, depth)) = pending.pop() {
        let before = pending.len();
        match value {
            Value::Array(items) => pending.extend(items.iter().map(|item| (item, depth + 1))),
            Value::Object(members) => {
                bytes += members.keys().map(|key| key.len() + 3).sum::<usize>();
                let named = members.get("properties").and_then(Value::as_object).map_or(0, Map::len);
                ensure!(named <= MAX_PROPERTIES, "it has an object of over {MAX_PROPERTIES} properties");
                properties +=
                    named.max(members.get("required").and_then(Value::as_array).map_or(0, Vec::len));
                patterns += members.get("patternProperties").and_then(Value::as_object).map_or(0, Map::len);
                ensure!(patterns <= MAX_PATTERNS, "it has over {MAX_PATTERNS} patternProperties");
                pending.extend(members.values().map(|member| (member, depth + 1)));
            }
            Value::String(text) => bytes += text.len(),
            _ => {}
        }
        let entries = pending.len() - before;
        bytes += entries + 2;
        ensure!(entries == 0 || depth <= MAX_DEPTH, "it is nested over {MAX_DEPTH} deep");
        ensure!(entries <= MAX_ENTRIES, "it has a list or an object of over {MAX_ENTRIES} entries");
        ensure!(properties <= MAX_ENTRIES, "it has over {MAX_ENTRIES} properties");
        ensure!(bytes <= MAX_BYTES, "it is over {} MiB", MAX_BYTES >> 20);
    }
    Ok(())
}
