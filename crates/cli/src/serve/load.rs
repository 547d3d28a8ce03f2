//! From a checkpoint and open devices to engines that serve.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use sconce_chat::{Frontend, Parsers};
use sconce_models::Checkpoint;
use sconce_server::{Adapters, CacheInfo, Metrics, Publishers, ServerConfig};
use sconce_worker::{Backends, Device, LoadPlan, Placement, Source, Worker, WorkerConfig, in_parallel};

use super::declare::{Declared, declare, inspect, limits, log_plan};
use super::replicas::{Blueprint, engine_config};
use crate::args::{LoadFormat, ServeArgs};
use crate::drafts::Drafts;
use crate::environment::Environment;
use crate::{adapters, files, text};

/// On the CPU, cached weights up to this size are loaded before the hub has confirmed that they are the latest.
/// Loading them takes little longer than its answer does.
const MAX_UNCONFIRMED_BYTES: usize = 2 << 30;

/// What a start has settled before it opens the checkpoint. It may load twice, if the hub has a newer commit.
pub struct Startup<'a> {
    pub server: &'a ServerConfig,
    pub args: &'a ServeArgs,
    pub environment: &'a Environment,
    pub worker_config: WorkerConfig,
    pub drafts: Option<Drafts>,
    pub placement: Placement,
    pub publishers: Option<Arc<Publishers>>,
    pub began: Instant,
}

impl Startup<'_> {
    pub fn load(
        &self,
        checkpoint: Arc<Checkpoint>,
        replicas: Vec<Vec<Device>>,
    ) -> Result<(Frontend, Arc<Metrics>, Option<Adapters>)> {
        let &Self { server, args, environment, worker_config, began, .. } = self;
        let drafts = self.drafts.as_ref();
        let (device, is_dummy) = (&replicas[0][0], args.loading.load_format == LoadFormat::Dummy);
        let Declared { config, mut model, images, pooling } = declare(&checkpoint, drafts, args)?;
        if !matches!(device, Device::Cpu { .. })
            || model.weight_bytes(model.precision()) > MAX_UNCONFIRMED_BYTES
        {
            checkpoint.confirm()?;
        }
        // A quantized or tied checkpoint's size depends on its tensors, so its download comes before the memory plan.
        let (mut text_files, mut shards) = (None, None);
        if model.needs_inspection() && !is_dummy {
            device.precisions(&model, &worker_config)?;
            worker_config.cache.wanted_length(model.max_len())?;
            text_files = Some(files::fetch_text(&checkpoint, &server.model, args, environment)?);
            shards = Some(inspect(&mut model, &checkpoint, drafts)?);
        }

        let (kind, adapter_reader) = (device.kind(), adapters::reader(&model, device, &worker_config)?);
        let plan = Device::plan(&replicas, &mut model, &worker_config)?;
        let backends =
            in_parallel(replicas, |devices| Backends::new(devices, &plan, &model, &worker_config))?;
        args.engine.check_skipped_layers(plan.cache_precision)?;
        let engine =
            engine_config(&args.engine, plan.steps, drafts.map(|drafts| drafts.speculation(plan.costs)));
        log_plan(kind, &plan.cache);
        let limits = limits(&model, &plan.cache, args, environment);

        let (tokenizer_file, template) = text_files
            .map_or_else(|| files::fetch_text(&checkpoint, &server.model, args, environment), Ok)?;
        let defaults = text::defaults(&checkpoint, &config, &args.chat, &limits)?;
        let parsers =
            if pooling.is_some() { Parsers::default() } else { text::parsers(&template, &args.parsing)? };
        let adapters = adapter_reader
            .map(|reader| adapters::load(reader, &server.served_names, args, environment))
            .transpose()?;
        let cache = CacheInfo {
            device: kind,
            blocks: plan.cache.blocks,
            tokens: plan.cache.tokens,
            dtype: plan.cache_precision.name(),
            prefix_caching: engine.prefix_caching && !model.is_bidirectional(),
            memory_utilization: plan.cache.utilization,
            host_blocks: plan.host_blocks,
            block_bytes: plan.block_bytes,
        };
        let metrics = Metrics::new(
            &server.served_names[0],
            limits.max_model_len,
            &cache,
            drafts.map(|drafts| drafts.tokens),
        )?;
        let metrics = Arc::new(metrics.with_adapters(model.adapter_slots())?);

        // The weights load on a thread of their own. The tokenizer takes as long as small weights do, and an error in it
        // should not wait for large ones.
        let pooling = pooling.map(|pooling| (pooling, model.clone()));
        let weights = std::thread::spawn({
            let checkpoint = checkpoint.clone();
            move || {
                let shards = match shards {
                    None if !is_dummy => Some(model.open_shards(&checkpoint)?),
                    inspected => inspected,
                };
                let load_plan = LoadPlan::new(model, Source { checkpoint, shards }, &plan, &worker_config);
                load_workers(&load_plan, backends, began).map(|loaded| (loaded, load_plan, plan))
            }
        });
        let tokenizer = text::tokenizer(&tokenizer_file)?;
        let pooler = pooling
            .map(|(pooling, model)| pooling.pooler(&checkpoint, &config, &model, &tokenizer, &template))
            .transpose()?;
        let ((workers, read), load_plan, memory_plan) =
            weights.join().map_err(|_| anyhow!("loading the weights has panicked"))??;
        checkpoint.confirm()?;
        if !is_dummy {
            checkpoint.update_ref();
            if let Some(separate) = drafts.and_then(|drafts| drafts.separate.as_ref()) {
                separate.checkpoint.update_ref();
            }
        }
        tracing::info!(
            "Loaded in {:.2} s; the weights were read at {:.2} s",
            began.elapsed().as_secs_f64(),
            read.as_secs_f64()
        );

        let blueprint = Blueprint {
            placement: self.placement.clone(),
            memory_plan,
            load_plan,
            worker_config,
            metrics: metrics.clone(),
            publishers: self.publishers.clone(),
        };
        let engines = blueprint.start(workers, engine, limits, args)?;
        Ok((
            Frontend::new(engines, tokenizer, template, defaults, parsers, images).with_pooler(pooler),
            metrics,
            adapters,
        ))
    }
}

/// Loads all replicas at once. Also returns how long after `began` the first had read its weights.
fn load_workers(
    plan: &Arc<LoadPlan>,
    backends: Vec<Backends>,
    began: Instant,
) -> Result<(Vec<Worker>, Duration)> {
    let read = OnceLock::new();
    let workers = in_parallel(backends.into_iter().enumerate(), |(replica, backends)| {
        Worker::load(plan.clone(), replica, backends, || _ = read.set(began.elapsed()))
    })?;
    Ok((workers, read.into_inner().unwrap_or_default()))
}
