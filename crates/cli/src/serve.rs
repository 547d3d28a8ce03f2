//! `sconce serve`. All that can be refused cheaply is checked before anything is waited for.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use sconce_chat::{Frontend, ImageRules, Parsers};
use sconce_engine::{Engine, EngineConfig, Limits, Method, Speculation};
use sconce_models::{Checkpoint, Head, Model, NotDownloaded, Options};
use sconce_server::{Adapters, CacheInfo, Metrics, ServerConfig, Socket};
use sconce_worker::{
    CacheSize, Device, Length, LoadPlan, MemoryPlan, Source, Steps, Worker, plan_for_stated_gpu,
};

use crate::args::values::Quantization;
use crate::args::{self, Drafting, LoadFormat, Object, Policy, ServeArgs};
use crate::environment::Environment;
use crate::pooling::{self, Pooling};
use crate::server_config::server_config;
use crate::worker_config::worker_config;
use crate::{adapters, drafts, files, images, text};

/// Weights up to this size are loaded while the hub is still to confirm them. They take little longer than its answer.
const BYTES_WORTH_PRESUMING: usize = 2 << 30;

pub fn serve(args: ServeArgs, mut environment: Environment) -> Result<()> {
    let name = args
        .model_tag
        .clone()
        .context("name a model: sconce serve MODEL, where MODEL is a hub id or a folder")?;
    if args.dry_run || args.dry_run_gpu.is_some() {
        environment.hub.begin_dry_run();
        return dry_run(name, &args, &environment);
    }
    let device = open_device(&args, &environment)?;
    let socket = match args.http.uds.as_deref() {
        Some(file) => Socket::bind_file(file)?,
        None => Socket::bind(&args.http.host, args.http.port)?,
    };
    let config = server_config(name, &args, &environment)?;
    let drafting = args.drafts.resolve(&config.model)?;
    let (began, checkpoint) =
        (Instant::now(), Arc::new(files::open(&config.model, &args.loading, &environment)?));
    let load = |checkpoint, device| {
        load(&config, &args, &environment, drafting.as_ref(), (checkpoint, device), began)
    };
    let mut loaded = load(checkpoint.clone(), device);
    if let Some(latest) = checkpoint.successor()? {
        drop(loaded);
        loaded = load(latest.into(), open_device(&args, &environment)?);
    }
    let (frontend, metrics, adapters) = loaded?;
    let config = ServerConfig { adapters, ..config };
    // More threads that tokenize would only take the cores from the model and from the probes.
    let max_blocking = std::thread::available_parallelism().map_or(1, usize::from).max(16);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .max_blocking_threads(max_blocking)
        .build()?;
    let result = runtime.block_on(sconce_server::serve(socket, config, frontend, metrics));
    // Not waiting for a long prompt that is still being tokenized.
    runtime.shutdown_background();
    result
}

fn open_device(args: &ServeArgs, environment: &Environment) -> Result<Device> {
    let (device, remark) = Device::open(args.loading.device, environment.cpu_isa, environment.cpu_threads)?;
    remark.inspect(|remark| tracing::warn!("{remark}"));
    tracing::info!("Running on {device}");
    Ok(device)
}

/// Takes the steps of [`serve`] and [`load`] that read no tensor and write no file.
fn dry_run(name: String, args: &ServeArgs, environment: &Environment) -> Result<()> {
    // A stated card is in another machine, whose addresses are not these.
    match (args.dry_run_gpu, &args.http.uds) {
        (Some(_), _) => {}
        (None, Some(file)) => Socket::check_file(file)?,
        (None, None) => drop(Socket::bind(&args.http.host, args.http.port)?),
    }
    let ServerConfig { model: name, served_names, .. } = server_config(name, args, environment)?;
    let drafts = args.drafts.resolve(&name)?;
    let checkpoint = files::confirmed(files::open(&name, &args.loading, environment)?)?;
    let Declared { config, mut model, pooling, .. } = declare(&checkpoint, drafts.as_ref(), args)?;
    // Nor need this one have more of the model than its config.
    let is_bare = args.dry_run_gpu.is_some() && checkpoint.file(text::TOKENIZER)?.is_none();
    if !is_bare && args.loading.load_format != LoadFormat::Dummy {
        match model.open_shards(&checkpoint) {
            Ok(shards) => model.inspect(&shards)?,
            Err(error) if error.is::<NotDownloaded>() => {
                tracing::info!("The weights are not in the cache, so their tensors are not checked");
            }
            Err(error) => return Err(error),
        }
    }

    let worker_config = worker_config(args, environment, drafts.as_ref());
    let MemoryPlan { cache: plan, cache_precision: cache, .. } = match args.dry_run_gpu {
        Some(bytes) => plan_for_stated_gpu(bytes, &mut model, &worker_config)?,
        None => open_device(args, environment)?.plan(&mut model, &worker_config)?.0,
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
        Some(pooling) => pooling.pooler((&checkpoint, &config), &model, (&tokenizer, &template)).map(drop),
        None => text::parsers(&template, &args.parsing).map(drop),
    }
}

fn limits(model: &Model, plan: &CacheSize, args: &ServeArgs, environment: &Environment) -> Limits {
    Limits {
        vocab_size: model.vocab_size(),
        max_model_len: plan.max_model_len,
        max_logprobs: args.chat.max_logprobs,
        max_choices: environment.max_choices,
        max_image_tokens: model.max_image_tokens(),
    }
}

fn log_plan(kind: &str, plan: &CacheSize) {
    let (tokens, length) = (plan.tokens, plan.max_model_len);
    tracing::info!("{kind} KV cache size: {tokens} tokens");
    tracing::info!(
        "Maximum concurrency for {length} tokens per request: {:.2}x",
        tokens as f64 / length as f64
    );
}

/// All that follows from the config alone.
struct Declared {
    config: Object,
    model: Model,
    images: Option<ImageRules>,
    pooling: Option<Pooling>,
}

fn declare(checkpoint: &Checkpoint, drafting: Option<&Drafting>, args: &ServeArgs) -> Result<Declared> {
    let loading = &args.loading;
    let config = files::model_config(checkpoint, loading)?;
    let pooling = pooling::decide(checkpoint, &config, args)?;
    ensure!(pooling.is_none() || drafting.is_none(), "a model that pools has no use for drafts");
    let head = pooling.as_ref().map_or(Head::Language, |pooling| pooling.head);
    let images = images::room(args).filter(|_| pooling.is_none() && config.contains_key("vision_config"));
    let (to_fp8, mtp) = (
        loading.quantization == Some(Quantization::Fp8),
        drafting.is_some_and(|drafting| drafting.method == Method::Mtp),
    );
    let max_model_len =
        if let Some(Length::Tokens(length)) = args.engine.max_model_len { Some(length) } else { None };
    let mut model = Model::declare(
        &config,
        Options { images, to_fp8, mtp, max_model_len, head, lora: args.lora.room()? },
    )?;
    if let Some(length) = pooling.as_ref().and_then(Pooling::max_len).filter(|_| max_model_len.is_none()) {
        model.limit_length(length);
    }
    ensure!(
        model.is_stored_quantized() || loading.quantization != Some(Quantization::Stored),
        "the checkpoint is not quantized, and only --quantization fp8 quantizes one as it loads"
    );
    let images = images::rules(checkpoint, &mut model, args)?;
    Ok(Declared { config, model, images, pooling })
}

fn load(
    server: &ServerConfig,
    args: &ServeArgs,
    environment: &Environment,
    drafting: Option<&Drafting>,
    (checkpoint, device): (Arc<Checkpoint>, Device),
    began: Instant,
) -> Result<(Frontend, Arc<Metrics>, Option<Adapters>)> {
    let (loading, worker_config) = (&args.loading, worker_config(args, environment, drafting));
    let Declared { config, mut model, images, pooling } = declare(&checkpoint, drafting, args)?;
    if !matches!(device, Device::Cpu { .. }) || model.weight_bytes(model.precision()) > BYTES_WORTH_PRESUMING
    {
        checkpoint.confirm()?;
    }
    // A quantized or tied checkpoint's size depends on its tensors, so its download comes before the memory plan.
    let (mut text_files, mut shards) = (None, None);
    if model.needs_inspection() && loading.load_format != LoadFormat::Dummy {
        device.precisions(&model, &worker_config)?;
        worker_config.cache.wanted_length(model.max_len())?;
        text_files = Some(files::fetch_text(&checkpoint, &server.model, args, environment)?);
        model.inspect(shards.insert(model.open_shards(&checkpoint)?))?;
    }

    let (kind, adapter_reader) =
        (device.kind(), model.adapter_reader(device.precisions(&model, &worker_config)?.0));
    let max_drafts = drafting.map(|drafting| drafting.tokens);
    let (MemoryPlan { cache_precision: precision, cache: plan, steps, costs }, backends) =
        device.plan(&mut model, &worker_config)?;
    args.engine.check_skipped_layers(precision)?;
    let speculation = drafting.map(|drafting| drafts::speculation(drafting, costs));
    let length = plan.max_model_len;
    log_plan(kind, &plan);
    let limits = limits(&model, &plan, args, environment);

    let (tokenizer_file, template) =
        text_files.map_or_else(|| files::fetch_text(&checkpoint, &server.model, args, environment), Ok)?;
    let defaults = text::defaults(&checkpoint, &config, &args.chat, &limits)?;
    let parsers =
        if pooling.is_some() { Parsers::default() } else { text::parsers(&template, &args.parsing)? };
    let adapters = adapter_reader
        .map(|reader| adapters::load(reader, &server.served_names, args, environment))
        .transpose()?;
    let (declared, is_bidirectional, adapter_slots) =
        (pooling.map(|pooling| (pooling, model.clone())), model.is_bidirectional(), model.adapter_slots());

    // Beside the tokenizer, which takes as long as small weights do, and whose faults need not wait for large ones.
    let load_format = loading.load_format;
    let load_plan = LoadPlan { model, backends, cache: precision, blocks: plan.blocks };
    let presumed = checkpoint.clone();
    let weights = std::thread::spawn(move || {
        let shards = match load_format {
            LoadFormat::Dummy => None,
            LoadFormat::Auto | LoadFormat::Safetensors => {
                Some(shards.map_or_else(|| load_plan.model.open_shards(&checkpoint), Ok)?)
            }
        };
        let mut read = began.elapsed();
        Worker::load(load_plan, Source { checkpoint, shards }, || read = began.elapsed())
            .map(|worker| (worker, read))
    });
    let tokenizer = text::tokenizer(&tokenizer_file)?;
    let pooler = declared
        .map(|(pooling, model)| pooling.pooler((&presumed, &config), &model, (&tokenizer, &template)))
        .transpose()?;
    let (worker, read) = weights.join().map_err(|_| anyhow!("loading the weights has panicked"))??;
    presumed.confirm()?;
    if load_format != LoadFormat::Dummy {
        presumed.update_ref();
    }
    tracing::info!(
        "Loaded in {:.2} s; the weights were read at {:.2} s",
        began.elapsed().as_secs_f64(),
        read.as_secs_f64()
    );

    let engine = engine_config(&args.engine, steps, speculation);
    let cache = CacheInfo {
        device: kind,
        blocks: plan.blocks,
        tokens: plan.tokens,
        dtype: precision.name(),
        prefix_caching: engine.prefix_caching && !is_bidirectional,
        memory_utilization: plan.utilization,
    };
    let metrics = Arc::new(
        Metrics::new(&server.served_names[0], length, &cache, max_drafts)?.with_adapters(adapter_slots)?,
    );
    let engine = Engine::start(engine, limits, Box::new(worker), metrics.clone())
        .map_err(anyhow::Error::from_boxed)?;
    Ok((
        Frontend::new(engine, tokenizer, template, defaults, parsers, images).with_pooler(pooler),
        metrics,
        adapters,
    ))
}

fn engine_config(args: &args::Engine, steps: Steps, speculation: Option<Speculation>) -> EngineConfig {
    EngineConfig {
        max_num_seqs: steps.sequences,
        max_num_batched_tokens: steps.tokens,
        prefix_caching: args.enable_prefix_caching != Some(false),
        priorities: args.scheduling_policy == Policy::Priority,
        overlap: steps.overlap,
        seed: args.seed.cast_unsigned(),
        speculation,
    }
}
