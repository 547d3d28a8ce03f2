//! Gives the server its LoRA adapters, and the means to read more.

use anyhow::Result;
use sconce_models::{ADAPTER_CONFIG, AdapterReader, Checkpoint, HubOptions, Model};
use sconce_ops::Precision;
use sconce_server::{Adapters, Unloadable};
use sconce_worker::{Device, WorkerConfig};

use crate::args::ServeArgs;
use crate::environment::Environment;
use crate::files;

/// `None` without `--enable-lora`.
pub fn reader(model: &Model, device: &Device, config: &WorkerConfig) -> Result<Option<AdapterReader>> {
    // The CPU's activations are F32, but each step reads all of its adapters, so those are as narrow as the weights.
    let is_narrow =
        matches!(device, Device::Cpu { .. }) && config.dtype.unwrap_or(model.precision()) == Precision::Bf16;
    Ok(model.adapter_reader(if is_narrow { Precision::Bf16 } else { device.precisions(model, config)?.0 }))
}

/// Reads the adapters of `--lora-modules`.
pub fn load(
    reader: AdapterReader,
    base_names: &[String],
    args: &ServeArgs,
    environment: &Environment,
) -> Result<Adapters> {
    let options =
        HubOptions { optional_files: Vec::new(), ..files::hub_options(&args.loading, environment, None) };
    let read = move |path: &str| {
        let checkpoint = Checkpoint::open(path, ADAPTER_CONFIG, &options).and_then(files::confirmed);
        let checkpoint =
            checkpoint.and_then(|checkpoint| checkpoint.required(ADAPTER_CONFIG).map(|_| checkpoint));
        let checkpoint = checkpoint.map_err(Unloadable::NotFound)?;
        let weights = reader.read(&checkpoint).map_err(Unloadable::Invalid)?;
        checkpoint.update_ref();
        Ok(Box::new(weights) as _)
    };
    let adapters = Adapters::new(Box::new(read), base_names.into(), environment.allow_lora_updates);
    for module in &args.lora.lora_modules {
        adapters.add(&module.name, &module.path, module.base_model_name.clone())?;
    }
    Ok(adapters)
}
