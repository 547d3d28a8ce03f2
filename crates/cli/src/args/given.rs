//! The flags that were given, from the command line or a file, gathered by name.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::catalog::{Arity, Catalog, Flag};
use super::foreign::SHORT;
use super::values::{Object, json_object, size};

pub struct Setting {
    pub flag: Flag,
    /// False for a switch that is turned off.
    pub on: bool,
    pub values: Vec<String>,
}

#[derive(Default)]
pub struct Given {
    pub settings: BTreeMap<String, Setting>,
    pub positionals: Vec<String>,
    pub repeated: Vec<String>,
    /// The names that the command line, or the config file, has set so far.
    seen: Vec<String>,
}

/// Negative numbers are values.
fn is_flag(word: &str) -> bool {
    word.strip_prefix('-')
        .is_some_and(|rest| rest.starts_with(|first: char| first == '-' || first.is_alphabetic()))
        && !word.contains(' ')
}

impl Given {
    /// The words override a config file that was read before. Only a flag that they have twice counts as `repeated`.
    pub fn read_words(&mut self, catalog: &Catalog, words: &[String]) -> Result<()> {
        self.seen.clear();
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            let (spelling, mut attached) =
                word.split_once('=').map_or((word.as_str(), None), |(key, value)| (key, Some(value)));
            if !is_flag(spelling) {
                self.positionals.push(word.clone());
                continue;
            }
            let key = match (spelling.strip_prefix("--"), spelling.strip_prefix("-O")) {
                (Some(key), _) => key.to_owned(),
                (_, Some(level)) if level.parse::<u8>().is_ok() => {
                    attached = Some(level);
                    lengthen("O")?
                }
                _ => lengthen(&spelling[1..])?,
            };
            let most = match catalog.find(key.split('.').next().unwrap_or_default())?.0.arity {
                Arity::Switch => 0,
                _ if attached.is_some() => 0,
                Arity::Optional | Arity::One => 1,
                Arity::Several => usize::MAX,
            };
            let following = std::iter::from_fn(|| {
                words.next_if(|next| !is_flag(next.split('=').next().unwrap_or_default()))
            });
            let values = attached.into_iter().chain(following.take(most).map(String::as_str));
            self.set(catalog, &key, values.map(str::to_owned).collect())?;
        }
        Ok(())
    }

    /// `key` is a long spelling without its dashes, perhaps with a dotted path.
    pub fn set(&mut self, catalog: &Catalog, key: &str, mut values: Vec<String>) -> Result<()> {
        let (spelling, path) =
            key.split_once('.').map_or((key, None), |(spelling, path)| (spelling, Some(path)));
        let (flag, negated) = catalog.find(spelling)?;
        let (name, mut on) = (&flag.name, !negated);
        match (flag.arity, &values[..]) {
            (Arity::Switch, [])
            | (Arity::Optional, [] | [_])
            | (Arity::One, [_])
            | (Arity::Several, [_, ..]) => {}
            (Arity::Switch, [value]) if ["true", "false"].contains(&value.to_lowercase().as_str()) => {
                on ^= value.eq_ignore_ascii_case("false");
                values.clear();
            }
            (Arity::Switch, _) => {
                bail!("--{name} is a switch, so it is true or false, not {}", values.join(" "))
            }
            (_, []) => bail!("--{name} needs a value"),
            _ => bail!("--{name} takes one value"),
        }
        if let Some(path) = path {
            ensure!(flag.arity == Arity::One, "--{name} takes no dotted keys");
            let earlier = self.settings.get(name).map(|setting| json_object(&setting.values[0]));
            let mut object = earlier.transpose().with_context(|| format!("--{name}"))?.unwrap_or_default();
            set_dotted(&mut object, path, &values[0]);
            values = vec![Value::Object(object).to_string()];
        } else if self.seen.contains(name) {
            self.repeated.push(name.clone());
        }
        self.seen.push(name.clone());
        self.settings.insert(name.clone(), Setting { flag: flag.clone(), on, values });
        Ok(())
    }
}

/// The long name of a short flag such as `tp`, with any dotted path kept.
fn lengthen(key: &str) -> Result<String> {
    let (short, path) = key.split_at(key.find('.').unwrap_or(key.len()));
    let long = SHORT.iter().find(|(known, _)| *known == short).map(|(_, long)| format!("{long}{path}"));
    long.with_context(|| {
        format!("-{short} is no flag of sconce or of vLLM. Long flags begin with two dashes")
    })
}

/// A last key that ends in `+` appends to a list.
fn set_dotted(object: &mut Object, path: &str, text: &str) {
    let read = |text: &str| {
        serde_json::from_str(text).or_else(|_| size(text).map(Value::from)).unwrap_or_else(|_| text.into())
    };
    match (path.split_once('.'), path.strip_suffix('+')) {
        (Some((key, rest)), _) => {
            let mut inner = object.get(key).and_then(Value::as_object).cloned().unwrap_or_default();
            set_dotted(&mut inner, rest, text);
            object.insert(key.into(), inner.into());
        }
        (None, Some(key)) => {
            let earlier = object.get(key).and_then(Value::as_array).cloned().unwrap_or_default();
            object.insert(key.into(), earlier.into_iter().chain(text.split(',').map(read)).collect());
        }
        (None, None) => _ = object.insert(path.into(), read(text)),
    }
}
