//! Reads a JSON schema as a choice of plain shapes, for the call formats that do not write their arguments as JSON.

use std::cell::Cell;
use std::collections::HashSet;
use std::ops::{BitAnd, BitOr};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

/// The most references and combinations that may follow each other without reaching a value.
const MAX_INDIRECTIONS: usize = 64;
/// A few dozen `anyOf` in one `allOf` would otherwise multiply out to billions of shapes.
const FUEL: usize = 1 << 20;

/// A set of JSON's types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    pub fn meets(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.is_f64() => Self::FRACTION,
            Value::Number(_) => Self::INTEGER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// JSON Schema's name for one of Python's types, which hand-written tools often have.
    pub fn usual_name(name: &str) -> Option<&'static str> {
        let names = [
            ("bool", "boolean"),
            ("int", "integer"),
            ("float", "number"),
            ("str", "string"),
            ("list", "array"),
            ("dict", "object"),
        ];
        names.into_iter().find(|(python, _)| *python == name).map(|(_, usual)| usual)
    }

    fn named(name: &Value) -> Result<Self> {
        Ok(match name.as_str().map(|name| Self::usual_name(name).unwrap_or(name)) {
            Some("null") => Self::NULL,
            Some("boolean") => Self::BOOLEAN,
            Some("integer") => Self::INTEGER,
            Some("number") => Self::NUMBER,
            Some("string") => Self::STRING,
            Some("array") => Self::ARRAY,
            Some("object") => Self::OBJECT,
            _ => bail!("{name} is no type"),
        })
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

/// Whether the schema is `true` or `{}`.
pub fn allows_all(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Map::is_empty)
}

type Parts<'a> = Vec<&'a Map<String, Value>>;

/// A value that fits all of `parts`, whose references and combinations have been followed already.
pub struct Shape<'a> {
    pub kinds: Kinds,
    /// The only values that fit, if they are listed.
    pub values: Option<Vec<&'a Value>>,
    pub parts: Parts<'a>,
}

impl<'a> Shape<'a> {
    /// What each part has for this keyword.
    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> {
        self.parts
            .iter()
            .filter_map(move |part| part.get(keyword))
            .filter(move |value| !value.is_null() || keyword == "const")
    }

    /// The tightest of the counts under these keywords.
    pub fn bounds(&self, least: &'static str, most: &'static str) -> Result<(usize, Option<usize>)> {
        let counts = |keyword| {
            let count =
                |value: &Value| value.as_f64().filter(|&count| count >= 0.0).map(|count| count as usize);
            let counts = self.all(keyword).map(count).collect::<Option<Vec<_>>>();
            counts.with_context(|| format!("{keyword} must be a count"))
        };
        Ok((counts(least)?.into_iter().max().unwrap_or(0), counts(most)?.into_iter().min()))
    }

    /// The named properties in their order, each with whether it is required.
    pub fn keys(&self) -> Vec<(&'a str, bool)> {
        let listed = self.all("properties").filter_map(Value::as_object).flat_map(Map::keys);
        let required: Vec<&str> =
            self.all("required").filter_map(Value::as_array).flatten().filter_map(Value::as_str).collect();
        let is_required: HashSet<&str> = required.iter().copied().collect();
        let mut seen = HashSet::new();
        let keys = listed.map(String::as_str).chain(required).filter(|&key| seen.insert(key));
        keys.map(|key| (key, is_required.contains(key))).collect()
    }

    /// The schemas that a property has to fit. `None` stands for any that is not named.
    pub fn property(&self, key: Option<&str>) -> Vec<&'a Value> {
        let schema = |part: &&'a Map<String, Value>| {
            key.and_then(|key| part.get("properties")?.get(key)).or(part.get("additionalProperties"))
        };
        self.parts.iter().filter_map(schema).collect()
    }

    /// The schemas that the item at this index has to fit.
    pub fn item(&self, index: usize) -> Vec<&'a Value> {
        let schema = |part: &&'a Map<String, Value>| match part.get("items") {
            // The older way to write a tuple.
            Some(Value::Array(prefix)) => prefix.get(index).or(part.get("additionalItems")),
            items => part.get("prefixItems").and_then(|prefix| prefix.get(index)).or(items),
        };
        self.parts.iter().filter_map(schema).collect()
    }

    /// How many leading items have schemas of their own.
    pub fn prefix_len(&self) -> usize {
        self.all("items")
            .chain(self.all("prefixItems"))
            .filter_map(Value::as_array)
            .fold(0, |most, prefix| most.max(prefix.len()))
    }
}

/// The work that one request's schemas may take together.
pub struct Fuel(Cell<usize>);

impl Default for Fuel {
    fn default() -> Self {
        Self(Cell::new(FUEL))
    }
}

impl Fuel {
    pub fn spend(&self, amount: usize) -> Result<()> {
        let left = self.0.get().checked_sub(amount);
        self.0.set(left.unwrap_or(0));
        left.map(drop).context("the schema has too many combinations")
    }
}

#[derive(Clone, Copy)]
pub struct Schema<'a> {
    pub root: &'a Value,
    pub fuel: &'a Fuel,
}

impl<'a> Schema<'a> {
    /// A value fits all of `schemas` if it has one of these shapes. `oneOf` counts as `anyOf`.
    pub fn shapes(self, schemas: &[&'a Value]) -> Result<Vec<Shape<'a>>> {
        let branches =
            schemas.iter().try_fold(vec![Vec::new()], |branches, schema| self.expand(schema, branches, 0))?;
        let mut shapes = branches.into_iter().map(|parts| self.shape(parts)).collect::<Result<Vec<_>>>()?;
        shapes.retain(|shape| shape.kinds != Kinds::NONE);
        Ok(shapes)
    }

    fn expand(self, schema: &'a Value, mut branches: Vec<Parts<'a>>, depth: usize) -> Result<Vec<Parts<'a>>> {
        ensure!(
            depth < MAX_INDIRECTIONS,
            "a $ref leads back to itself, or through over {MAX_INDIRECTIONS} schemas"
        );
        self.fuel.spend(branches.iter().map(|parts| parts.len() + 1).sum::<usize>() + 1)?;
        let part = match schema {
            Value::Bool(true) => return Ok(branches),
            Value::Bool(false) => return Ok(Vec::new()),
            Value::Object(part) if part.get("not").is_some_and(allows_all) => return Ok(Vec::new()),
            Value::Object(part) => part,
            _ => bail!("a schema must be an object or a boolean, not {schema}"),
        };
        let list = |keyword: &str| {
            let list = part
                .get(keyword)
                .filter(|list| !list.is_null())
                .map(|list| list.as_array().with_context(|| format!("{keyword} must be a list")));
            list.transpose()
        };
        branches.iter_mut().for_each(|parts| parts.push(part));
        if let Some(reference) = part.get("$ref") {
            let target = reference.as_str().and_then(|path| self.root.pointer(path.strip_prefix('#')?));
            let target =
                target.with_context(|| format!("the $ref {reference} is not a path within the schema"))?;
            branches = self.expand(target, branches, depth + 1)?;
        }
        for schema in list("allOf")?.into_iter().flatten() {
            branches = self.expand(schema, branches, depth + 1)?;
        }
        for options in [list("anyOf")?, list("oneOf")?].into_iter().flatten() {
            let expanded = options.iter().map(|option| self.expand(option, branches.clone(), depth + 1));
            branches = expanded.collect::<Result<Vec<_>>>()?.concat();
        }
        Ok(branches)
    }

    fn shape(self, parts: Parts<'a>) -> Result<Shape<'a>> {
        let mut shape = Shape { kinds: Kinds::ALL, values: None, parts };
        let mut kinds = Kinds::ALL;
        for names in shape.all("type") {
            let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
            self.fuel.spend(names.len())?;
            kinds = kinds
                & names.iter().try_fold(Kinds::NONE, |all, name| Kinds::named(name).map(|one| all | one))?;
        }
        let enums =
            shape.all("enum").map(|list| list.as_array().map(Vec::as_slice).context("enum must be a list"));
        let mut values: Option<Vec<&Value>> = None;
        for listed in enums.chain(shape.all("const").map(|value| Ok(std::slice::from_ref(value)))) {
            let listed = listed?;
            self.fuel.spend(listed.len() * values.as_ref().map_or(1, Vec::len))?;
            let fits = |value: &&Value| {
                kinds.meets(Kinds::of(value)) && values.as_ref().is_none_or(|values| values.contains(value))
            };
            values = Some(listed.iter().filter(fits).collect());
        }
        // Pay now for the properties and items that the shape's users will walk.
        let named = shape.all("properties").filter_map(Value::as_object).map(Map::len);
        let required = shape.all("required").filter_map(Value::as_array).map(Vec::len);
        self.fuel.spend((named.chain(required).sum::<usize>() + shape.prefix_len()) * shape.parts.len())?;

        let of_values =
            |values: &Vec<&Value>| values.iter().fold(Kinds::NONE, |all, value| all | Kinds::of(value));
        (shape.kinds, shape.values) = (values.as_ref().map_or(kinds, of_values), values);
        Ok(shape)
    }
}
