//! What `quantization_config` says. The tensors that a checkpoint has decide each layer's format; the config is for
//! refusing early what cannot be served, for the activations' settings, and for dummy weights.

mod fp4_copy;
mod methods;
mod online;
mod schemes;

use std::collections::HashMap;

use anyhow::{Context, Result};
use regex::{Regex, RegexSet};
use sconce_ops::Format;
use serde_json::{Value, json};

pub use self::fp4_copy::Fp4Copy;
pub use self::online::Online;
pub use self::schemes::StoredLinear;
use crate::config::Config;

/// Early exports of compressed-tensors have `compression_config`.
const SECTIONS: [&str; 2] = ["quantization_config", "compression_config"];
const SUPPORTED: &str = "Use a BF16 or F16 release, an INT4 or INT8 one from awq, gptq, auto-round or compressed-tensors, \
    or an FP8 or NVFP4 one from fp8, compressed-tensors or modelopt";

/// What the config says of one linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    pub format: Format,
    /// Whether it was made for activations that are quantized too.
    pub quantizes_activations: bool,
    pub packing: Packing,
    /// Whether it has to have a tensor with the group of each input.
    pub is_reordered: bool,
}

impl Setting {
    fn new(format: Format, quantizes_activations: bool) -> Self {
        Self { format, quantizes_activations, packing: Packing::Named, is_reordered: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// The tensors' names and types tell the packing.
    Named,
    Awq,
    /// `zeros_less` has been subtracted from each stored zero point.
    Gptq {
        zeros_less: u8,
    },
}

/// The modules that a rule applies to.
enum Target {
    Name(String),
    Pattern(String),
}

impl Target {
    const ALL: Self = Self::Pattern(String::new());
}

#[derive(Clone, Default)]
pub struct Scheme {
    /// A prefix of its modules' names that the config's rules lack, as for a drafter.
    pub root: &'static str,
    /// Each rule's setting, or `None` to leave a module unquantized. The first rule that names or matches a module
    /// applies.
    settings: Vec<Option<Setting>>,
    /// The index of the rule for each name. It is a map since a config may name every expert.
    names: HashMap<String, usize>,
    patterns: Vec<(RegexSet, usize)>,
    /// What the config has for integer layers in general.
    integers: Option<Setting>,
    /// Whether it was made for a quantized cache. The error names one that is not FP8 with a scale for each layer.
    pub cache: Option<std::result::Result<(), String>>,
}

/// Null, or empty.
fn is_blank(value: &Value) -> bool {
    value.is_null() || *value == json!({})
}

impl Scheme {
    /// `None` if the checkpoint is not quantized.
    pub fn read(config: &Config) -> Result<Option<Self>> {
        let Some(settings) =
            SECTIONS.into_iter().filter_map(|key| config.get(key)).find(|settings| !is_blank(settings))
        else {
            return Ok(None);
        };
        let mut scheme = Self { cache: cache_scheme(settings), ..Self::default() };
        scheme
            .read_method(settings)
            .map_err(|problem| anyhow::anyhow!("the checkpoint's quantization: {problem:#}. {SUPPORTED}"))?;
        Ok(Some(scheme))
    }

    pub fn of(&self, module: &str) -> Option<Setting> {
        let module = module.strip_prefix(self.root).unwrap_or(module);
        // A layer's experts may be named as one.
        let experts = module.find(".experts.").map(|at| &module[..at + ".experts".len()]);
        let named = [Some(module), experts].into_iter().filter_map(|name| self.names.get(name?));
        let matched =
            self.patterns.iter().find(|(patterns, _)| patterns.is_match(module)).map(|(_, rule)| rule);
        self.settings[*named.chain(matched).min()?]
    }

    pub fn reorders_inputs(&self) -> bool {
        self.settings.iter().flatten().chain(&self.integers).any(|setting| setting.is_reordered)
    }

    /// Like [`Self::of`], for a stored module, whose tensors may have integers though no rule says so.
    pub fn of_stored(&self, module: &str) -> Option<Setting> {
        self.of(module).or(self.integers)
    }

    fn add(&mut self, targets: impl IntoIterator<Item = Target>, setting: Option<Setting>) -> Result<()> {
        let (rule, mut patterns) = (self.settings.len(), Vec::new());
        self.settings.push(setting);
        for target in targets {
            match target {
                Target::Name(name) => _ = self.names.entry(name).or_insert(rule),
                Target::Pattern(pattern) if Regex::new(&pattern).is_ok() => patterns.push(pattern),
                // Python's patterns may have look-around, which `regex` lacks. The stored tensors still tell each
                // format.
                Target::Pattern(pattern) => {
                    tracing::warn!("The quantization config's pattern {pattern:?} is skipped")
                }
            }
        }
        if !patterns.is_empty() {
            self.patterns
                .push((RegexSet::new(patterns).context("there are too many patterns for layers")?, rule));
        }
        Ok(())
    }
}

fn cache_scheme(settings: &Value) -> Option<std::result::Result<(), String>> {
    let named = [&settings["kv_cache_scheme"], &settings["kv_cache_quant_algo"]]
        .into_iter()
        .find(|named| !is_blank(named))?;
    let per_tensor = named["strategy"].as_str().is_none_or(|strategy| strategy == "tensor");
    let is_fp8 = named == "FP8"
        || named == "static"
        || (named["type"] == "float" && named["num_bits"] == 8 && per_tensor);
    Some(if is_fp8 { Ok(()) } else { Err(named.to_string()) })
}
