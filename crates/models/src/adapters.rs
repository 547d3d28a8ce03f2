//! Reads LoRA adapters as PEFT saves them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use regex::Regex;
use sconce_ops::{LoraPart, Precision};
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::{Checkpoint, Shards, TensorStore, read_json};
use crate::config::Config;
use crate::loader::{LinearSpec, Part, Split};
use crate::unread;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// Settings that change what an adapter computes, unless they are off or empty.
const UNSUPPORTED: [&str; 8] = [
    "use_dora",
    "lora_bias",
    "bias",
    "alora_invocation_tokens",
    "layer_replication",
    "modules_to_save",
    "use_qalora",
    "trainable_token_indices",
];
/// Values of `init_lora_weights` that change the base model's weights, so that the adapter does not fit the original
/// ones.
const BASE_CHANGING_INITS: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];

/// The room that a model has for adapters.
#[derive(Clone, Copy, Debug)]
pub struct LoraRoom {
    pub slots: usize,
    pub max_rank: usize,
}

/// For each linear weight that takes adapters, the matrices of each of its modules.
pub struct AdapterWeights(Vec<Vec<Option<LoraPart>>>);

impl AdapterWeights {
    /// A rank's share of the matrices for the linear weight at `index`. With split columns, the ranks' results add up.
    pub(crate) fn of(
        &self,
        index: usize,
        split: &Split,
        rank: usize,
    ) -> candle_core::Result<Vec<Option<LoraPart>>> {
        let own = |module: usize, LoraPart { a, b }: LoraPart| {
            Ok(match split {
                Split::Rows(parts) => LoraPart { a, b: Part::take(&parts[module], rank, &b, 1)? },
                Split::Columns(part) => LoraPart { a: Part::take(&[*part], rank, &a, 1)?, b },
                Split::Whole | Split::Owned(_) => LoraPart { a, b },
            })
        };
        let parts = self.0.get(index).into_iter().flatten().cloned().enumerate();
        parts.map(|(module, part)| part.map(|part| own(module, part)).transpose()).collect()
    }
}

#[derive(Deserialize)]
struct AdapterConfig {
    r: usize,
    lora_alpha: f64,
    use_rslora: Option<bool>,
    alpha_pattern: Option<serde_json::Map<String, Value>>,
    rank_pattern: Option<serde_json::Map<String, Value>>,
}

/// PEFT's `rank_pattern` or `alpha_pattern`: regexes for the ends of modules' names. The first that matches counts.
struct Patterns(Vec<(Regex, f64)>);

impl Patterns {
    fn new(patterns: Option<Config>) -> Result<Self> {
        let pattern = |(key, value): (String, Value)| {
            let number = value.as_f64().with_context(|| format!("{key:?} needs a number, not {value}"))?;
            Ok((Regex::new(&format!(r"^(.*\.)?({key})$"))?, number))
        };
        patterns.into_iter().flatten().map(pattern).collect::<Result<_>>().map(Self)
    }

    fn find(&self, module: &str) -> Option<f64> {
        self.0.iter().find(|(pattern, _)| pattern.is_match(module)).map(|&(_, number)| number)
    }
}

/// A module's name without the levels above the layers, in which checkpoints and adapters differ.
fn within_model(module: &str) -> &str {
    let outer = ["model.", "language_model.", "bert.", "roberta."];
    outer.iter().find_map(|level| module.strip_prefix(level)).map_or(module, within_model)
}

pub struct AdapterReader {
    pub(crate) linears: Vec<LinearSpec>,
    pub(crate) max_rank: usize,
    /// The type that adapters are stored in once they are read.
    pub(crate) precision: Precision,
}

impl AdapterReader {
    pub fn read(&self, checkpoint: &Checkpoint) -> Result<AdapterWeights> {
        let settings = read_json(&checkpoint.required(ADAPTER_CONFIG)?)?;
        check_settings(&settings).context(ADAPTER_CONFIG)?;
        let config: AdapterConfig = serde_path_to_error::deserialize(&settings).context(ADAPTER_CONFIG)?;
        let (alphas, ranks) = (
            Patterns::new(config.alpha_pattern).context("alpha_pattern")?,
            Patterns::new(config.rank_pattern).context("rank_pattern")?,
        );
        let file = Shards::of_files(vec![checkpoint.required(WEIGHTS)?])?;
        let names = file.unused();
        let stored =
            names.iter().filter_map(|name| name.strip_prefix(PREFIX)?.strip_suffix(".lora_A.weight"));
        let stored: BTreeMap<&str, &str> = stored.map(|module| (within_model(module), module)).collect();
        let part = |module: &str, outputs: usize, inputs: usize| {
            let rank = ranks.find(module).map_or(config.r, |rank| rank as usize);
            let most = self.max_rank;
            ensure!(
                (1..=most).contains(&rank),
                "{module} has the rank {rank}, and --max-lora-rank is {most}"
            );
            let matrix = |name: &str, shape: [usize; 2]| -> Result<Tensor> {
                let name = format!("{PREFIX}{module}.{name}.weight");
                let matrix = file
                    .tensor(&name, &shape)
                    .context("the adapter does not fit this model")?
                    .upcast(0..shape[0])?;
                ensure!(
                    matrix.sum_all()?.to_scalar::<f32>()?.is_finite(),
                    "{name} has numbers that are not finite"
                );
                Ok(matrix)
            };
            let divisor = if config.use_rslora == Some(true) { (rank as f64).sqrt() } else { rank as f64 };
            let b = (matrix("lora_B", [outputs, rank])?.t()?
                * (alphas.find(module).unwrap_or(config.lora_alpha) / divisor))?;
            let dtype: DType = self.precision.dtype();
            Ok(LoraPart {
                a: matrix("lora_A", [rank, inputs])?.to_dtype(dtype)?,
                b: b.contiguous()?.to_dtype(dtype)?,
            })
        };
        let parts = |spec: &LinearSpec| -> Result<Vec<_>> {
            let modules =
                spec.modules.iter().map(|(module, outputs)| (stored.get(within_model(module)), *outputs));
            modules
                .map(|(module, outputs)| {
                    module.map(|module| part(module, outputs, spec.all_columns())).transpose()
                })
                .collect()
        };
        let weights = self.linears.iter().map(parts).collect::<Result<_>>()?;
        let unused = Vec::from_iter(file.unused());
        ensure!(
            unused.is_empty(),
            "it has tensors that sconce would not apply: {}. It adapts only the language model's projections, and no experts",
            unread::listed(&unused)
        );
        ensure!(!names.is_empty(), "{WEIGHTS} has no tensors");
        Ok(AdapterWeights(weights))
    }
}

fn check_settings(settings: &Config) -> Result<()> {
    for (key, value) in settings {
        let is_off = value.is_null()
            || value == false
            || value == "none"
            || value.as_array().is_some_and(Vec::is_empty);
        let is_refused = match (key.as_str(), value.as_str()) {
            ("peft_type", Some(kind)) => kind != "LORA",
            ("init_lora_weights", Some(init)) => {
                BASE_CHANGING_INITS.iter().any(|name| init.starts_with(name))
            }
            (key, _) => UNSUPPORTED.contains(&key) && !is_off,
        };
        if is_refused {
            bail!("sconce does not support {value} for {key}");
        }
    }
    Ok(())
}
