//! What `quantization_config` says. The tensors that a checkpoint has decide each layer's format; the config is for
//! refusing early what cannot be served, for the activations' settings, and for dummy weights.

mod fp4_copy;
mod online;
mod schemes;

use anyhow::{Context, Result, bail, ensure};
use regex::{Regex, RegexSet};
use sconce_ops::{Format, SCALE_BLOCK};
use serde_json::{Value, json};

pub use self::fp4_copy::Fp4Copy;
pub use self::online::Online;
pub use self::schemes::StoredLinear;
use crate::config::Config;

/// Early exports of compressed-tensors have the second.
const SECTIONS: [&str; 2] = ["quantization_config", "compression_config"];
const SUPPORTED: &str =
    "Use a BF16 or F16 release, or an FP8 or NVFP4 one from fp8, compressed-tensors or modelopt";

/// What the config says of one linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Setting {
    pub format: Format,
    /// Whether it was made for activations that are quantized too.
    pub quantizes_activations: bool,
}

#[derive(Clone)]
pub struct Scheme {
    /// The first that matches a module's name holds for it.
    rules: Vec<(RegexSet, Option<Setting>)>,
    /// Whether it was made for a quantized cache. The error names one that is not FP8 with a scale for each layer.
    pub cache: Option<std::result::Result<(), String>>,
}

fn exactly(name: &str) -> String {
    format!("^{}$", regex::escape(name))
}

fn names(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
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
        let mut scheme = Self { rules: Vec::new(), cache: cache_scheme(settings) };
        match settings["quant_method"].as_str() {
            Some("fp8") => scheme.read_fp8(settings),
            Some("compressed-tensors") => scheme.read_compressed_tensors(settings),
            Some(method) if method.starts_with("modelopt") => scheme.read_modelopt(settings),
            None if settings["quant_algo"].is_string() => scheme.read_modelopt(settings),
            method => Err(anyhow::anyhow!("{} is not supported", method.unwrap_or("an unnamed method"))),
        }
        .map_err(|problem| anyhow::anyhow!("the checkpoint's quantization: {problem:#}. {SUPPORTED}"))?;
        Ok(Some(scheme))
    }

    pub fn of(&self, module: &str) -> Option<Setting> {
        self.rules.iter().find(|(names, _)| names.is_match(module)).and_then(|(_, setting)| *setting)
    }

    fn add(&mut self, patterns: impl IntoIterator<Item = String>, setting: Option<Setting>) -> Result<()> {
        // Patterns are Python's, which has look-around too. The tensors will say what such a one would have.
        let (usable, others): (Vec<_>, Vec<_>) =
            patterns.into_iter().partition(|pattern| Regex::new(pattern).is_ok());
        others
            .iter()
            .for_each(|pattern| tracing::warn!("The quantization config's pattern {pattern:?} is skipped"));
        self.rules.push((RegexSet::new(usable).context("there are too many patterns for layers")?, setting));
        Ok(())
    }

    fn read_fp8(&mut self, settings: &Value) -> Result<()> {
        ensure!(
            settings["fmt"].as_str().is_none_or(|name| name == "e4m3"),
            "FP8 as {} is not supported",
            settings["fmt"]
        );
        let format = match &settings["weight_block_size"] {
            Value::Null => Format::Fp8Rows,
            size => blocks(size)?,
        };
        let kept = names(&settings["ignored_layers"]).chain(names(&settings["modules_to_not_convert"]));
        self.add(kept.chain(["lm_head"]).map(exactly), None)?;
        self.add([String::new()], Some(Setting { format, quantizes_activations: true }))
    }

    fn read_compressed_tensors(&mut self, settings: &Value) -> Result<()> {
        for key in ["transform_config", "sparsity_config"] {
            ensure!(
                is_blank(&settings[key]) || settings[key]["format"] == "dense",
                "a {key} is not supported"
            );
        }
        let pattern = |entry: &str| {
            entry.strip_prefix("re:").map_or_else(|| exactly(entry), |regex| format!("^(?:{regex})"))
        };
        self.add(names(&settings["ignore"]).map(pattern), None)?;
        let mut by_class = None;
        for group in settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
            let weights = &group["weights"];
            let (kind, strategy) =
                (weights["type"].as_str().unwrap_or("int"), weights["strategy"].as_str().unwrap_or("tensor"));
            let format = match (kind, weights["num_bits"].as_u64(), strategy) {
                _ if weights.is_null() => continue,
                ("float", Some(8), "tensor" | "channel") => Format::Fp8Rows,
                ("float", Some(8), "block") => blocks(&weights["block_structure"])?,
                ("float", Some(4), _) if weights["group_size"] == 16 => Format::Nvfp4,
                (_, bits, _) => {
                    let name = group["format"]
                        .as_str()
                        .or(settings["format"].as_str())
                        .unwrap_or("compressed-tensors");
                    bail!(
                        "{name}, with {}-bit {kind} weights by {strategy}, is not supported",
                        bits.unwrap_or(8)
                    )
                }
            };
            let setting =
                Some(Setting { format, quantizes_activations: !group["input_activations"].is_null() });
            self.add(names(&group["targets"]).map(pattern), setting)?;
            by_class =
                by_class.or(setting.filter(|_| names(&group["targets"]).any(|target| target == "Linear")));
        }
        self.add([String::new()], by_class)
    }

    fn read_modelopt(&mut self, settings: &Value) -> Result<()> {
        let setting = |settings: &Value| {
            let (format, quantizes_activations) =
                match settings["quant_algo"].as_str().unwrap_or("(none)").to_uppercase().as_str() {
                    "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => (Format::Fp8Rows, true),
                    "W8A16_FP8" => (Format::Fp8Rows, false),
                    "FP8_PB_WO" => (Format::Fp8Blocks, false),
                    "NVFP4" => (Format::Nvfp4, true),
                    "W4A16_NVFP4" => (Format::Nvfp4, false),
                    other => bail!("ModelOpt's {other} is not supported"),
                };
            Ok(Some(Setting { format, quantizes_activations }))
        };
        let kept = names(&settings["exclude_modules"]).chain(names(&settings["ignore"]));
        self.add(kept.map(|glob| regex::escape(glob).replace(r"\*", ".*") + "$"), None)?;
        if settings["quant_algo"] != "MIXED_PRECISION" {
            return self.add([String::new()], setting(settings)?);
        }
        let layers =
            settings["quantized_layers"].as_object().context("MIXED_PRECISION has no quantized_layers")?;
        layers.iter().try_for_each(|(module, own)| self.add([exactly(module)], setting(own)?))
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

fn blocks(size: &Value) -> Result<Format> {
    ensure!(*size == json!([SCALE_BLOCK, SCALE_BLOCK]), "FP8 in blocks of {size} is not supported");
    Ok(Format::Fp8Blocks)
}
