//! Reads a checkpoint's sentence-transformers files, which say how it pools.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use sconce_chat::pooling::LabelTokens;
use sconce_engine::PoolingType;
use sconce_models::{Checkpoint, read_text};
use serde::Deserialize;
use serde_json::Value;

use crate::args::Object;

pub const MODULES: &str = "modules.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";

#[derive(Deserialize)]
pub struct Module {
    path: String,
    r#type: String,
}

impl Module {
    fn class(&self) -> &str {
        self.r#type.rsplit('.').next().unwrap_or_default()
    }

    fn config(&self, checkpoint: &Checkpoint) -> Result<Object> {
        checkpoint.optional_json(&format!("{}/config.json", self.path))
    }
}

/// Empty if the checkpoint has no such file.
pub fn modules(checkpoint: &Checkpoint) -> Result<Vec<Module>> {
    let Some(path) = checkpoint.file(MODULES)? else { return Ok(Vec::new()) };
    let modules: Vec<Module> = serde_json::from_str(&read_text(&path)?).context(MODULES)?;
    let is_inside =
        |module: &Module| !module.path.starts_with('/') && !module.path.split('/').any(|part| part == "..");
    ensure!(modules.iter().all(is_inside), "{MODULES} names a folder outside the checkpoint");
    Ok(modules)
}

pub fn pools(modules: &[Module]) -> bool {
    modules.iter().any(|module| ["Pooling", "LogitScore"].contains(&module.class()))
}

#[derive(Default)]
pub struct Pipeline {
    pub has_pooling: bool,
    /// The checkpoint's pooling type, or the names of its modes if they are not supported.
    pub kind: Option<Result<PoolingType, String>>,
    /// The folders of `Dense` modules.
    pub dense: Vec<String>,
    pub normalizes: bool,
    pub label_tokens: Option<LabelTokens>,
    pub max_seq_length: Option<usize>,
    pub lowercase: bool,
    pub prompts: HashMap<String, String>,
}

impl Pipeline {
    pub fn read(checkpoint: &Checkpoint, modules: &[Module]) -> Result<Self> {
        let mut pipeline = Self::default();
        if modules.is_empty() {
            return Ok(pipeline);
        }
        checkpoint.prefetch(&[TRANSFORMER_CONFIG, MODEL_CONFIG]);
        let transformer = checkpoint.optional_json(TRANSFORMER_CONFIG)?;
        pipeline.max_seq_length =
            transformer.get("max_seq_length").and_then(Value::as_u64).map(|length| length.max(1) as usize);
        pipeline.lowercase = transformer.get("do_lower_case").is_some_and(|lowercase| lowercase == true);
        let prompts = checkpoint.optional_json(MODEL_CONFIG)?.remove("prompts").unwrap_or_default();
        pipeline.prompts =
            serde_json::from_value::<Option<_>>(prompts).context(MODEL_CONFIG)?.unwrap_or_default();
        for module in modules {
            match module.class() {
                "Transformer" => {}
                "Pooling" => {
                    (pipeline.has_pooling, pipeline.kind) = (true, pooling_type(&module.config(checkpoint)?))
                }
                "Dense" if !pipeline.normalizes => pipeline.dense.push(module.path.clone()),
                "Normalize" => pipeline.normalizes = true,
                "LogitScore" => {
                    let config = module.config(checkpoint)?;
                    let [no, yes] = ["false_token_id", "true_token_id"]
                        .map(|key| config.get(key)?.as_u64()?.try_into().ok());
                    let yes =
                        yes.with_context(|| format!("{}/config.json has no true_token_id", module.path))?;
                    pipeline.label_tokens =
                        Some(no.map_or(LabelTokens::Each(vec![yes]), |no| LabelTokens::Contrast([no, yes])));
                }
                _ => bail!("{MODULES} lists {}, which sconce does not support there", module.r#type),
            }
        }
        Ok(pipeline)
    }
}

fn pooling_type(config: &Object) -> Option<Result<PoolingType, String>> {
    let switched = config
        .iter()
        .filter(|(_, value)| **value == true)
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let named = config
        .get("pooling_mode")
        .into_iter()
        .flat_map(|mode| mode.as_array().map_or(std::slice::from_ref(mode), Vec::as_slice));
    Some(match Vec::from_iter(switched.chain(named.filter_map(Value::as_str)))[..] {
        [] => return None,
        ["cls" | "cls_token"] => Ok(PoolingType::Cls),
        ["mean" | "mean_tokens"] => Ok(PoolingType::Mean),
        ["lasttoken"] => Ok(PoolingType::Last),
        ref others => Err(others.join(" and ")),
    })
}
