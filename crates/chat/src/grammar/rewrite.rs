//! Rewrites what zod, pydantic and hand-written tools put in a schema into keywords that can be enforced. Nothing
//! moves, so that references by path still hold.

use std::collections::HashMap;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::pattern::{self, anchored};
use super::search::{Survey, survey};
use super::strings::{Text, format_expression, length_expression};
use crate::schema::{Kinds, Schema, Shape, allows_all};

type Object = Map<String, Value>;

/// The formats that llguidance knows. Any other only describes a value, as JSON Schema has it by default.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];
const COUNTS: [&str; 6] =
    ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
/// No reply is this long. Java's and Go's generators write the largest integer for "no limit".
const UNREACHABLE_COUNT: f64 = (1 << 27) as f64;
/// The longest strings with a format, in characters: for a URI the limit of old browsers, which pydantic has too, and
/// otherwise that of a mail address.
const LONGEST_URI: usize = 2083;
const LONGEST_FORMATTED: usize = 320;
/// llguidance writes a range of numbers in 64-bit integers. This is the largest float that is one.
const LARGEST_BOUND: i64 = i64::MAX - 1023;
/// A set of so many values is spelled out as all its subsets.
const MAX_SET_VALUES: usize = 8;

/// With `lenient`, a pattern that cannot be enforced is left out.
pub fn enforceable(schema: Schema, lenient: bool) -> Result<Value> {
    let mut root = schema.root.clone();
    Rewriter { schema, lenient, conditions: HashMap::new(), surveys: HashMap::new() }
        .rewrite(schema.root, &mut root)?;
    Ok(root)
}

struct Rewriter<'a> {
    schema: Schema<'a>,
    lenient: bool,
    /// The conditions of each pattern so far, since generators repeat their patterns.
    conditions: HashMap<&'a str, Vec<String>>,
    surveys: HashMap<(Vec<String>, usize), Survey>,
}

impl<'a> Rewriter<'a> {
    /// `copy` begins as equal to `given`.
    fn rewrite(&mut self, given: &'a Value, copy: &mut Value) -> Result<()> {
        let (Some(keywords), Some(schema)) = (given.as_object(), copy.as_object_mut()) else { return Ok(()) };
        for ((keyword, value), copy) in keywords.iter().zip(schema.values_mut()) {
            match (keyword.as_str(), value, copy) {
                (
                    "properties" | "patternProperties" | "$defs" | "definitions",
                    Value::Object(named),
                    Value::Object(copies),
                ) => {
                    named
                        .values()
                        .zip(copies.values_mut())
                        .try_for_each(|(one, copy)| self.rewrite(one, copy))?;
                }
                (
                    "allOf" | "anyOf" | "oneOf" | "prefixItems" | "items",
                    Value::Array(listed),
                    Value::Array(copies),
                ) => {
                    listed.iter().zip(copies).try_for_each(|(one, copy)| self.rewrite(one, copy))?;
                }
                ("items" | "additionalItems" | "additionalProperties", _, copy) => {
                    self.rewrite(value, copy)?
                }
                _ => {}
            }
        }
        if keywords.get("not").is_some_and(allows_all) {
            *copy = false.into();
            return Ok(());
        }
        schema.retain(|keyword, value| !is_idle(keyword, value, keywords));
        respell(schema);

        let mut parts = self.patterns(keywords, schema)?;
        for (keyword, replace) in [
            ("propertyNames", Self::names as fn(&Self, &'a Value) -> Option<Value>),
            ("unevaluatedProperties", Self::closed),
            ("uniqueItems", Self::subsets),
        ] {
            if let Some(part) = schema.get(keyword).and_then(|_| replace(self, given)) {
                schema.shift_remove(keyword);
                parts.push(part);
            }
        }
        parts.retain(|part| !allows_all(part));
        if !parts.is_empty()
            && let Value::Array(all) = schema.entry("allOf").or_insert(json!([]))
        {
            all.extend(parts);
        }
        self.bound_searches(schema)
    }

    /// Lowers a `maxLength` to what the string's patterns and format can be followed for.
    fn bound_searches(&mut self, schema: &mut Object) -> Result<()> {
        let count = |keyword: &str| schema.get(keyword).and_then(Value::as_u64).map(|count| count as usize);
        let (least, Some(mut most)) = (count("minLength").unwrap_or(0), count("maxLength")) else {
            return Ok(());
        };
        if let Some(format) = schema.get("format") {
            most = most.min(least.max(if format == "uri" { LONGEST_URI } else { LONGEST_FORMATTED }));
        }
        let mut patterns: Vec<&mut String> = Vec::new();
        for (keyword, value) in schema.iter_mut() {
            let own = match (keyword.as_str(), value) {
                ("pattern", own) => vec![own],
                ("allOf", Value::Array(parts)) => {
                    parts.iter_mut().filter_map(|part| part.get_mut("pattern")).collect()
                }
                _ => continue,
            };
            patterns.extend(
                own.into_iter().filter_map(|own| if let Value::String(own) = own { Some(own) } else { None }),
            );
        }
        if !patterns.is_empty() && least <= most {
            let key = (Vec::from_iter(patterns.iter().map(|pattern| pattern.to_string())), least);
            if !self.surveys.contains_key(&key) {
                let found =
                    survey(&Vec::from_iter(key.0.iter().map(String::as_str)), least, self.schema.fuel)?;
                self.surveys.insert(key.clone(), found);
            }
            let Survey { longest, example } = &self.surveys[&key];
            most = most.min(*longest);
            if let Some(example) = example {
                *patterns[0] += &format!("|{}", anchored(&pattern::exactly(example)));
            }
        }
        schema.insert("maxLength".into(), most.into());
        Ok(())
    }

    /// Returns the further schemas that a pattern's look-aheads make.
    fn patterns(&mut self, given: &'a Object, schema: &mut Object) -> Result<Vec<Value>> {
        let fuel = self.schema.fuel;
        if let Some(Value::Object(by_pattern)) = schema.get_mut("patternProperties") {
            for (key, value) in std::mem::take(by_pattern) {
                match pattern::intersection(std::slice::from_ref(&key), fuel) {
                    Ok(expression) => _ = by_pattern.insert(anchored(&expression), value),
                    Err(_) if self.lenient => {}
                    Err(error) => return Err(error.context(format!("in patternProperties, for {key:.200}"))),
                }
            }
        }
        let Some(pattern) = given.get("pattern").and_then(Value::as_str) else { return Ok(Vec::new()) };
        if !self.conditions.contains_key(pattern) {
            let conditions = pattern::conditions(pattern, fuel);
            self.conditions
                .insert(pattern, if self.lenient { conditions.unwrap_or_default() } else { conditions? });
        }
        schema.shift_remove("pattern");
        let conditions = &self.conditions[pattern];
        fuel.spend(conditions.iter().map(String::len).sum::<usize>() / 16)?;
        // Zod spells out each format in a pattern, which for these may lack the time zone that the format needs.
        let zoned = given.get("format").and_then(Value::as_str).filter(|format| format.ends_with("time"));
        if let Some(format) = zoned.and_then(format_expression)
            && Text::matching([conditions, &[format][..]].concat()).is_empty()?
        {
            schema.shift_remove("format");
        }
        let mut patterns = conditions.iter().map(|expression| anchored(expression));
        schema.extend(patterns.next().map(|first| ("pattern".into(), first.into())));
        Ok(patterns.map(|pattern| json!({ "pattern": pattern })).collect())
    }

    fn only_shape(&self, schemas: &[&'a Value]) -> Option<Shape<'a>> {
        let [shape] = self.schema.shapes(schemas).ok()?.try_into().ok()?;
        Some(shape)
    }

    /// `propertyNames`, as an object that has only properties of such names.
    fn names(&self, given: &'a Value) -> Option<Value> {
        let (mut listed, mut patterns) = (Object::new(), Vec::new());
        for shape in self.schema.shapes(&[&given["propertyNames"]]).ok()? {
            if ["not", "if"].iter().any(|keyword| shape.all(keyword).next().is_some()) {
                return None;
            }
            let mut own: Vec<String> =
                shape.all("pattern").filter_map(Value::as_str).map(String::from).collect();
            own.extend(
                shape
                    .all("format")
                    .filter_map(|format| Some(anchored(&format_expression(format.as_str()?)?))),
            );
            let (least, most) = shape.bounds("minLength", "maxLength").ok()?;
            own.extend(length_expression(least, most).as_deref().map(anchored));
            match &shape.values {
                _ if !shape.kinds.meets(Kinds::STRING) => {}
                None if own.is_empty() => return Some(true.into()),
                None => patterns.push(pattern::intersection(&own, self.schema.fuel).ok()?),
                Some(values) if own.is_empty() => {
                    listed.extend(
                        values.iter().filter_map(|name| Some((name.as_str()?.to_owned(), true.into()))),
                    );
                }
                Some(_) => return None,
            }
        }
        let mut part = json!({ "properties": listed, "additionalProperties": false });
        if !patterns.is_empty() {
            part["patternProperties"] = json!({ anchored(&patterns.join("|")): true });
        }
        Some(part)
    }

    /// `unevaluatedProperties: false`, where it is plain which properties are evaluated.
    fn closed(&self, given: &'a Value) -> Option<Value> {
        let shape = self.only_shape(&[given]).filter(|_| given["unevaluatedProperties"] == false)?;
        if shape.all("additionalProperties").next().is_some() {
            return Some(true.into());
        }
        let named = shape.all("properties").filter_map(Value::as_object).flat_map(Map::keys);
        let named: Object = named.map(|key| (key.clone(), true.into())).collect();
        let part = json!({ "properties": named, "additionalProperties": false });
        shape.all("patternProperties").next().is_none().then_some(part)
    }

    /// `uniqueItems` of a few listed values, which then come in the schema's order.
    fn subsets(&self, given: &'a Value) -> Option<Value> {
        let array = self
            .only_shape(&[given])
            .filter(|array| array.kinds == Kinds::ARRAY && array.prefix_len() == 0)?;
        let (item, (least, most)) =
            (self.only_shape(&array.item(0))?, array.bounds("minItems", "maxItems").ok()?);
        let mut values = item.values.filter(|values| values.len() <= MAX_SET_VALUES)?;
        values = (0..values.len())
            .filter(|&at| !values[..at].contains(&values[at]))
            .map(|at| values[at])
            .collect();
        let subset = |chosen: usize| {
            Vec::from_iter((0..values.len()).filter(|at| chosen >> at & 1 == 1).map(|at| values[at]))
        };
        let sizes = least..=most.unwrap_or(usize::MAX);
        self.schema.fuel.spend(values.len() << values.len()).ok()?;
        let subsets = (0..1 << values.len()).map(subset).filter(|set| sizes.contains(&set.len()));
        Some(json!({ "enum": Vec::from_iter(subsets) }))
    }
}

/// Whether the schema allows the same values without this keyword.
fn is_idle(keyword: &str, value: &Value, schema: &Object) -> bool {
    let lacks = |keyword: &str| !schema.contains_key(keyword);
    let count = |keyword: &str| schema.get(keyword).and_then(Value::as_f64);
    match keyword {
        "const" => false,
        // Generators in Go and Java write null for what is not set.
        _ if value.is_null() => true,
        "format" => value.as_str().is_some_and(|format| !FORMATS.contains(&format)),
        "not" => value == false,
        "uniqueItems" => value == false || count("maxItems").is_some_and(|most| most <= 1.0),
        "unevaluatedItems" | "unevaluatedProperties" => allows_all(value),
        "dependencies" | "dependentRequired" | "dependentSchemas" => value
            .as_object()
            .is_some_and(|rules| rules.values().all(|rule| allows_all(rule) || *rule == json!([]))),
        "if" => lacks("then") && lacks("else"),
        "then" | "else" => lacks("if"),
        "contains" | "minContains" | "maxContains" => {
            lacks("contains") || count("minContains") == Some(0.0) && lacks("maxContains")
        }
        "minProperties" => {
            count(keyword)
                <= Some(schema.get("required").and_then(Value::as_array).map_or(0, Vec::len) as f64)
        }
        "maxLength" | "maxItems" | "maxProperties" => count(keyword) > Some(UNREACHABLE_COUNT),
        // Draft 3 had it on the property itself.
        "required" => value.is_boolean(),
        "contentSchema" | "deprecated" | "discriminator" | "example" | "nullable" | "$dynamicAnchor"
        | "$vocabulary" => true,
        // Beside a recursive reference, llguidance takes any unknown keyword for a constraint.
        _ => keyword.starts_with("x-") && !lacks("$ref"),
    }
}

/// Normalizes Python's names of types, counts that are written as floats, and bounds that stand for a type's whole
/// range.
fn respell(schema: &mut Object) {
    for (keyword, value) in schema {
        if keyword == "type" {
            let names = match value {
                Value::Array(names) => names.as_mut_slice(),
                name => std::slice::from_mut(name),
            };
            for name in names {
                if let Some(usual) = name.as_str().and_then(Kinds::usual_name) {
                    *name = usual.into();
                }
            }
        } else if COUNTS.contains(&keyword.as_str())
            && let Some(count) = value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0)
        {
            *value = (count as u64).into();
        } else if let Some(bound) = value.as_f64().filter(|bound| bound.abs() > LARGEST_BOUND as f64) {
            match keyword.as_str() {
                "minimum" | "exclusiveMinimum" if bound < 0.0 => *value = (-LARGEST_BOUND).into(),
                "maximum" | "exclusiveMaximum" if bound > 0.0 => *value = LARGEST_BOUND.into(),
                _ => {}
            }
        }
    }
}
