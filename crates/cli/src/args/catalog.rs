//! Every flag by name, and the rules by which a spelling finds one.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::foreign::{IGNORED, REFUSED};

/// How many values a flag takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arity {
    Switch,
    Optional,
    One,
    Several,
}

#[derive(Clone, Copy, Debug)]
pub enum Treatment {
    /// A switch that `takes_bool` has a default other than off, so its `--no-` form has to be passed on.
    Own {
        takes_bool: bool,
    },
    Ignored,
    /// The flag asks for `lack`, unless its value is in the comma-separated list `harmless`.
    Refused {
        lack: &'static str,
        harmless: &'static str,
    },
}

#[derive(Clone, Debug)]
pub struct Flag {
    pub name: String,
    pub arity: Arity,
    pub treatment: Treatment,
}

/// Flags by all their long names, with `--no-` forms marked true.
pub struct Catalog(BTreeMap<String, (Flag, bool)>);

impl Catalog {
    pub fn new(own: &clap::Command) -> Self {
        let mut catalog = Self(BTreeMap::new());
        for arg in own.get_arguments() {
            let Some(name) = arg.get_long() else { continue };
            let (takes_bool, values) = (arg.is_require_equals_set(), arg.get_num_args().unwrap_or_default());
            let arity = match (values.min_values(), values.max_values()) {
                _ if takes_bool || !arg.get_action().takes_values() => Arity::Switch,
                (0, _) => Arity::Optional,
                (_, 1) => Arity::One,
                _ => Arity::Several,
            };
            let flag = Flag { name: name.into(), arity, treatment: Treatment::Own { takes_bool } };
            arg.get_all_aliases()
                .into_iter()
                .flatten()
                .chain([name])
                .for_each(|name| catalog.insert(name, &flag));
        }
        for (lack, list) in
            REFUSED.into_iter().map(|(lack, list)| (Some(lack), list)).chain([(None, IGNORED)])
        {
            for entry in list.split_whitespace() {
                let (name, arity, harmless) = match (entry.split_once('='), entry.strip_suffix('+')) {
                    (Some((name, harmless)), _) => (name, Arity::One, harmless),
                    (_, Some(name)) => (name, Arity::Several, ""),
                    _ => (entry, Arity::Switch, ""),
                };
                let treatment = lack.map_or(Treatment::Ignored, |lack| Treatment::Refused { lack, harmless });
                catalog.insert(name, &Flag { name: name.into(), arity, treatment });
            }
        }
        catalog
    }

    fn insert(&mut self, name: &str, flag: &Flag) {
        let earlier = self.0.insert(name.into(), (flag.clone(), false));
        debug_assert!(earlier.is_none(), "--{name} is listed twice");
        if flag.arity == Arity::Switch {
            self.0.insert(format!("no-{name}"), (flag.clone(), true));
        }
    }

    /// The flag, and whether this is its `--no-` form. Underscores are dashes, and a unique prefix is enough.
    pub fn find(&self, spelling: &str) -> Result<(&Flag, bool)> {
        let name = spelling.replace('_', "-");
        let matches: Vec<_> =
            self.0.range(name.clone()..).take_while(|(known, _)| known.starts_with(&name)).collect();
        match matches[..] {
            [(known, (flag, negated)), ..] if *known == name || matches.len() == 1 => Ok((flag, *negated)),
            [] => bail!("--{spelling} is no flag of sconce or of vLLM. See sconce serve --help"),
            _ => {
                let names: Vec<String> =
                    matches.iter().take(8).map(|(known, _)| format!("--{known}")).collect();
                bail!("--{spelling} is ambiguous: it could be {}", names.join(", "))
            }
        }
    }
}
