//! Reads `--config FILE.yaml`, whose keys are the names of flags.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde::de::{DeserializeSeed, Error, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::catalog::{Arity, Catalog, Treatment};
use super::given::Given;
use super::values::Object;

pub fn read(catalog: &Catalog, path: &Path) -> Result<Given> {
    let is_yaml = path
        .extension()
        .is_some_and(|ending| ["yaml", "yml"].iter().any(|known| ending.eq_ignore_ascii_case(known)));
    ensure!(is_yaml, "--config needs a .yaml or .yml file, not {}", path.display());
    // Text pasted from a web page has no-break spaces, which YAML does not take for spaces.
    let text = sconce_models::read_text(path)?.replace(":\u{a0}", ": ");
    let explain = |error: serde_saphyr::Error| anyhow!("{}: {}", path.display(), error.without_snippet());
    let Some(shapes) = serde_saphyr::from_str::<Option<Object>>(&text).map_err(explain)? else {
        return Ok(Given::default());
    };
    let reader = Reader { catalog, shapes };
    serde_saphyr::with_deserializer_from_str(&text, |document| document.deserialize_map(reader))
        .map_err(explain)
}

/// A second pass, which knows each value's shape. It takes scalars as they are written, so that a revision such
/// as `0012e45` or a name such as `1.10` is not read as a number; and its errors have a line.
struct Reader<'a> {
    catalog: &'a Catalog,
    shapes: Object,
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Given;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("lines of the form `flag-name: value`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Given, A::Error> {
        let mut given = Given::default();
        while let Some(key) = entries.next_key::<String>()? {
            let shape = self.shapes.get(&key).unwrap_or(&Value::Null);
            entries.next_value_seed(Entry {
                catalog: self.catalog,
                given: &mut given,
                key: key.trim_start_matches('-'),
                shape,
            })?;
        }
        Ok(given)
    }
}

struct Entry<'a> {
    catalog: &'a Catalog,
    given: &'a mut Given,
    key: &'a str,
    shape: &'a Value,
}

impl<'de> DeserializeSeed<'de> for Entry<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<(), D::Error> {
        let (flag, _) =
            self.catalog.find(self.key.split('.').next().unwrap_or_default()).map_err(D::Error::custom)?;
        if flag.name == "config" {
            return Err(D::Error::custom("a config file cannot name another"));
        }
        let is_blank = self.shape.is_null() || self.shape.as_array().is_some_and(Vec::is_empty);
        if is_blank && flag.name == "api-key" {
            return Err(D::Error::custom("api-key is empty. Give a key, or leave it out to do without"));
        }
        let values = match (self.shape, flag.arity) {
            (Value::Null, _) | (Value::Bool(_), Arity::Optional) => {
                return IgnoredAny::deserialize(value).map(drop);
            }
            (Value::Array(items), Arity::Several) if items.is_empty() => {
                return IgnoredAny::deserialize(value).map(drop);
            }
            (Value::Array(_), Arity::Several) => Vec::deserialize(value)?,
            (Value::Array(_) | Value::Object(_), _) | (Value::Bool(_), Arity::Switch) => {
                vec![Value::deserialize(value)?.to_string()]
            }
            _ => vec![String::deserialize(value)?],
        };
        if matches!(flag.treatment, Treatment::Own { .. })
            && flag.arity == Arity::One
            && !self.key.contains('.')
        {
            super::check_value(&flag.name, &values).map_err(D::Error::custom)?;
        }
        self.given.set(self.catalog, self.key, values).map_err(D::Error::custom)
    }
}
