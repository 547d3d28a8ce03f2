//! The flags for embeddings and classifiers.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use sconce_chat::pooling::Task;
use serde::Deserialize;

use super::values::json_object;

#[derive(Args, Debug)]
#[command(next_help_heading = "Embeddings and scores")]
pub struct Pooling {
    /// Whether the model generates text or pools (embeds, classifies, reranks). `auto` goes by the checkpoint's
    /// class and its sentence-transformers files
    #[arg(long, default_value = "auto")]
    pub runner: Runner,
    /// Serve the model as an embedder or as a classifier
    #[arg(long, default_value = "auto")]
    pub convert: Convert,
    /// The older form of --runner and --convert
    #[arg(long, default_value = "auto")]
    pub task: OlderTask,
    /// Overrides the checkpoint's pooling_type, use_activation, dimensions, task, logit_mean and logit_sigma
    #[arg(long, alias = "override-pooler-config", value_name = "JSON", value_parser = pooler_config)]
    pub pooler_config: Option<PoolerConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Runner {
    Auto,
    Generate,
    Pooling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Convert {
    Auto,
    None,
    Embed,
    Classify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum OlderTask {
    Auto,
    Generate,
    #[value(alias = "embedding")]
    Embed,
    Classify,
    Score,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
pub enum PoolingName {
    Cls,
    Last,
    Mean,
    All,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolerConfig {
    #[serde(alias = "seq_pooling_type")]
    pub pooling_type: Option<PoolingName>,
    #[serde(alias = "normalize", alias = "activation")]
    pub use_activation: Option<bool>,
    pub dimensions: Option<usize>,
    pub task: Option<Task>,
    pub logit_mean: Option<f32>,
    pub logit_sigma: Option<f32>,
}

fn pooler_config(text: &str) -> Result<PoolerConfig> {
    let mut settings = json_object(text)?;
    settings.retain(|key, value| !(value.is_null() || key == "enable_chunked_processing" && *value == false));
    let config: PoolerConfig = serde_json::from_value(settings.into())?;
    ensure!(config.logit_sigma.is_none_or(f32::is_normal), "logit_sigma must not be 0");
    Ok(config)
}
