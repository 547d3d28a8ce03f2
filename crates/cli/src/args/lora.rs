//! The flags for LoRA adapters.

use anyhow::{Context, Result, ensure};
use clap::Args;
use sconce_models::LoraRoom;
use serde::Deserialize;

#[derive(Args, Debug)]
#[command(next_help_heading = "LoRA")]
pub struct Lora {
    /// Serve LoRA adapters. A request picks one by its `model`
    #[arg(long)]
    enable_lora: bool,
    /// The adapters to load, each as NAME=PATH or as JSON with name, path and base_model_name. A path is a folder
    /// or a hub id
    #[arg(long, value_name = "ADAPTER", num_args = 1.., value_parser = module)]
    pub lora_modules: Vec<LoraModule>,
    /// The most adapters in one step. Requests for others wait
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1024))]
    max_loras: u16,
    /// The highest rank of any adapter
    #[arg(long, value_name = "N", default_value = "16", value_parser = clap::value_parser!(u16).range(1..=1024))]
    max_lora_rank: u16,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LoraModule {
    pub name: String,
    pub path: String,
    pub base_model_name: Option<String>,
}

fn module(text: &str) -> Result<LoraModule> {
    if text.trim_start().starts_with('{') {
        return Ok(serde_json::from_str(text)?);
    }
    let (name, path) = text.split_once('=').context("write NAME=PATH")?;
    Ok(LoraModule { name: name.into(), path: path.into(), base_model_name: None })
}

impl Lora {
    pub fn room(&self) -> Result<Option<LoraRoom>> {
        ensure!(self.enable_lora || self.lora_modules.is_empty(), "--lora-modules needs --enable-lora");
        Ok(self
            .enable_lora
            .then_some(LoraRoom { slots: self.max_loras.into(), max_rank: self.max_lora_rank.into() }))
    }
}
