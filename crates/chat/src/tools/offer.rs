//! What a parser needs to know of a request's tools.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use serde_json::Value;

use super::{ToolChoice, ToolFormat, ToolUse, name_of};
use crate::schema::{Fuel, Kinds, Schema};

/// The tools that a request offers, and how the model may call them.
pub struct Offer {
    pub format: ToolFormat,
    pub signatures: HashMap<String, Signature>,
    /// The names of the custom tools.
    pub custom: HashSet<String>,
    pub parallel: bool,
    /// The answer is nothing but calls.
    pub forced: bool,
    /// A grammar governs calls from their usual opening on, so other openings are only text.
    pub constrained: bool,
}

impl Offer {
    pub fn new<'a>(
        format: ToolFormat,
        tools: impl IntoIterator<Item = &'a Value> + Clone,
        usage: &ToolUse,
        constrained: bool,
    ) -> Self {
        let fuel = Fuel::default();
        let signature = |tool: &Value| {
            let (name, root) = (name_of(tool)?, &tool["function"]["parameters"]);
            // A schema that cannot be read is no reason to refuse a call that the model makes freely.
            Some((name.to_owned(), Signature::new(Schema { root, fuel: &fuel }).unwrap_or_default()))
        };
        let custom = tools.clone().into_iter().filter(|tool| tool["type"] == "custom");
        Self {
            format,
            custom: custom.filter_map(|tool| name_of(tool).map(String::from)).collect(),
            signatures: tools.into_iter().filter_map(signature).collect(),
            parallel: usage.parallel && !matches!(usage.choice, ToolChoice::Named(_)),
            forced: usage.choice.is_forced(),
            constrained,
        }
    }

    pub fn declares(&self, tool: &str, key: &str) -> bool {
        self.signatures.get(tool).is_some_and(|signature| signature.named.contains_key(key))
    }

    pub fn kinds(&self, tool: &str, key: &str) -> Kinds {
        self.signatures.get(tool).map_or(Kinds::STRING, |signature| signature.kinds(Some(key)))
    }
}

/// The types of a tool's parameters.
#[derive(Default)]
pub struct Signature {
    named: HashMap<String, Kinds>,
    others: Option<Kinds>,
}

impl Signature {
    pub fn new(schema: Schema) -> Result<Self> {
        let kinds = |schemas: Vec<&Value>| {
            let shapes = schema.shapes(&schemas);
            shapes
                .map_or(Kinds::ALL, |shapes| shapes.iter().fold(Kinds::NONE, |all, shape| all | shape.kinds))
        };
        let mut signature = Self::default();
        for shape in schema.shapes(&[schema.root])? {
            for (key, _) in shape.keys() {
                let known = signature.named.entry(key.into()).or_insert(Kinds::NONE);
                *known = *known | kinds(shape.property(Some(key)));
            }
            if shape.all("additionalProperties").any(|others| others != false) {
                signature.others =
                    Some(signature.others.unwrap_or(Kinds::NONE) | kinds(shape.property(None)));
            }
        }
        Ok(signature)
    }

    /// `None` stands for any parameter that is not named. One that the schema says nothing of is a string.
    pub fn kinds(&self, key: Option<&str>) -> Kinds {
        key.and_then(|key| self.named.get(key).copied()).or(self.others).unwrap_or(Kinds::STRING)
    }
}
