//! `--dry-run`: checks the flags and the model, and prints the memory plan.

use anyhow::Result;
use sconce_models::NotDownloaded;
use sconce_server::{ServerConfig, Socket};
use sconce_worker::{Backends, Device, MemoryPlan, in_parallel, plan_for_stated_gpu};

use super::declare::{Declared, declare, inspect, limits, log_plan};
use super::open_devices;
use crate::args::{LoadFormat, ServeArgs};
use crate::drafts::Drafts;
use crate::environment::Environment;
use crate::server_config::server_config;
use crate::worker_config::{placement, worker_config};
use crate::{adapters, files, text};

/// Takes the steps of a start that read no tensor and write no file.
pub fn dry_run(name: String, args: &ServeArgs, environment: &Environment) -> Result<()> {
    // With --dry-run-gpu the plan is for another machine, so the address is not tried on this one.
    match (args.dry_run_gpu, &args.http.uds) {
        (Some(_), _) => {}
        (None, Some(file)) => Socket::check_file(file)?,
        (None, None) => drop(Socket::bind(&args.http.host, args.http.port)?),
    }
    let ServerConfig { model: name, served_names, .. } = server_config(name, args, environment)?;
    let drafts = Drafts::open(&name, args, environment)?;
    let checkpoint = files::confirmed(files::open(&name, &args.loading, environment)?)?;
    let Declared { config, mut model, pooling, .. } = declare(&checkpoint, drafts.as_ref(), args)?;
    // A plan for another machine needs no more of the model than its config.
    let is_bare = args.dry_run_gpu.is_some() && checkpoint.file(text::TOKENIZER)?.is_none();
    if !is_bare && args.loading.load_format != LoadFormat::Dummy {
        match inspect(&mut model, &checkpoint, drafts.as_ref()) {
            Ok(_) => {}
            Err(error) if error.is::<NotDownloaded>() => {
                tracing::info!("The weights are not in the cache, so their tensors are not checked");
            }
            Err(error) => return Err(error),
        }
    }

    let worker_config = worker_config(args, environment, drafts.as_ref())?;
    let MemoryPlan { cache: plan, cache_precision: cache, .. } = match args.dry_run_gpu {
        Some(bytes) => plan_for_stated_gpu(bytes, &mut model, &worker_config)?,
        None => {
            let replicas = open_devices(&placement(args, environment)?)?;
            let plan = Device::plan(&replicas, &mut model, &worker_config)?;
            // Making the back ends runs the devices' self-tests.
            in_parallel(replicas, |devices| Backends::new(devices, &plan, &model, &worker_config))
                .map(|_| plan)?
        }
    };
    args.engine.check_skipped_layers(cache)?;
    log_plan(if args.dry_run_gpu.is_some() { "GPU" } else { "Planned" }, &plan);
    let (longest, trained) = (plan.longest.min(model.max_len()), model.max_len());
    tracing::info!(
        "The longest context that fits is {longest} tokens, of the {trained} that the model is made for"
    );

    text::defaults(&checkpoint, &config, &args.chat, &limits(&model, &plan, args, environment))?;
    if is_bare && args.loading.tokenizer.is_none() {
        return text::template(&checkpoint, &text::tokenizer_config(&checkpoint, &config)?, &args.chat)
            .map(drop);
    }
    let (tokenizer_file, template) = files::fetch_text(&checkpoint, &name, args, environment)?;
    // A dry run downloads no weights, so it reads only the adapters that are in folders.
    let is_local = args.lora.lora_modules.iter().all(|module| std::path::Path::new(&module.path).is_dir());
    if let Some(reader) = model.adapter_reader(model.precision()).filter(|_| is_local) {
        adapters::load(reader, &served_names, args, environment)?;
    }
    let tokenizer = text::tokenizer(&tokenizer_file)?;
    match pooling {
        Some(pooling) => pooling.pooler(&checkpoint, &config, &model, &tokenizer, &template).map(drop),
        None => text::parsers(&template, &args.parsing).map(drop),
    }
}
