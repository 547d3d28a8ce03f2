//! Tiny random LoRA adapters, as PEFT saves them.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use serde_json::json;

use super::{edit_tensors, save_tensors, take_tensors};

const WEIGHTS: &str = "adapter_model.safetensors";
const SCALE: usize = 2;

/// For the modules of the checkpoint in `base` whose names end in one of `targets`.
pub fn write_adapter(folder: &Path, base: &Path, seed: u64, rank: usize, targets: &[&str]) -> Result<()> {
    let mut modules = Vec::new();
    edit_tensors(base, |tensors| {
        let weights = tensors.iter().filter_map(|(name, tensor)| {
            Some((name.strip_suffix(".weight")?.to_owned(), tensor.dims2().ok()?))
        });
        modules.extend(weights.filter(|(module, _)| targets.iter().any(|target| module.ends_with(target))));
    })?;
    modules.sort();
    let (mut rng, mut tensors) = (fastrand::Rng::with_seed(seed), HashMap::new());
    for (module, (outputs, inputs)) in modules {
        for (name, shape) in [("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))] {
            let elements = (0..shape.0 * shape.1).map(|_| (rng.f32() - 0.5) / (shape.1 as f32).sqrt());
            tensors.insert(
                format!("base_model.model.{module}.{name}.weight"),
                Tensor::from_iter(elements, &Device::Cpu)?.reshape(shape)?,
            );
        }
    }
    std::fs::create_dir_all(folder)?;
    let config = json!({ "peft_type": "LORA", "r": rank, "lora_alpha": SCALE * rank, "target_modules": targets, "bias": "none" });
    std::fs::write(folder.join("adapter_config.json"), config.to_string())?;
    Ok(candle_core::safetensors::save(&tensors, folder.join(WEIGHTS))?)
}

/// Adds such an adapter to the weights of the checkpoint in `base`, which become F32.
pub fn merge_adapter(folder: &Path, base: &Path) -> Result<()> {
    let adapter = candle_core::safetensors::load(folder.join(WEIGHTS), &Device::Cpu)?;
    let mut tensors = take_tensors(base)?;
    for (name, a) in adapter.iter().filter(|(name, _)| name.contains("lora_A")) {
        let change = (adapter[&name.replace("lora_A", "lora_B")].matmul(a)? * SCALE as f64)?;
        let weight = tensors
            .get_mut(&name.replace("base_model.model.", "").replace("lora_A.", ""))
            .context("no such module")?;
        *weight = (weight.to_dtype(DType::F32)? + change)?;
    }
    save_tensors(base, &tensors)
}
