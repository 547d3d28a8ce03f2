//! `sconce serve`. Whatever is cheap to check is checked before the slow steps, so that a mistake fails at once.

mod declare;
mod dry_run;
mod load;
mod replicas;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use sconce_server::{Publishers, ServerConfig, Socket};
use sconce_worker::{Device, Placement, in_parallel};

use self::dry_run::dry_run;
use self::load::Startup;
use crate::args::ServeArgs;
use crate::drafts::Drafts;
use crate::environment::Environment;
use crate::files;
use crate::server_config::server_config;
use crate::worker_config::{placement, worker_config};

pub fn serve(args: ServeArgs, mut environment: Environment) -> Result<()> {
    let name = args
        .model_tag
        .clone()
        .context("name a model: sconce serve MODEL, where MODEL is a hub id or a folder")?;
    args.parallel.check(args.loading.device)?;
    if args.dry_run || args.dry_run_gpu.is_some() {
        environment.hub.begin_dry_run();
        return dry_run(name, &args, &environment);
    }
    let placement = placement(&args, &environment)?;
    let devices = open_devices(&placement)?;
    let socket = match args.http.uds.as_deref() {
        Some(file) => Socket::bind_file(file)?,
        None => Socket::bind(&args.http.host, args.http.port)?,
    };
    let config = server_config(name, &args, &environment)?;
    let publishers =
        config.kv_events.clone().map(|events| Publishers::open(events, placement.replicas).map(Arc::new));
    let (began, drafts) = (Instant::now(), Drafts::open(&config.model, &args, &environment)?);
    let startup = Startup {
        server: &config,
        args: &args,
        environment: &environment,
        worker_config: worker_config(&args, &environment, drafts.as_ref())?,
        drafts,
        placement,
        publishers: publishers.transpose()?,
        began,
    };
    let checkpoint = Arc::new(files::open(&config.model, &args.loading, &environment)?);
    let mut loaded = startup.load(checkpoint.clone(), devices);
    // A cached checkpoint loads while the hub is asked for its latest commit. If there is a newer one, load that.
    if let Some(latest) = checkpoint.successor()? {
        drop(loaded);
        loaded = startup.load(latest.into(), open_devices(&startup.placement)?);
    }
    let (frontend, metrics, adapters) = loaded?;
    let config = ServerConfig { adapters, ..config };
    // Blocking threads tokenize. More of them would only take the cores from the model and from the probes.
    let max_blocking = std::thread::available_parallelism().map_or(1, usize::from).max(16);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .max_blocking_threads(max_blocking)
        .build()?;
    let result = runtime.block_on(sconce_server::serve(socket, config, frontend, metrics));
    // Dropping the runtime would wait for any long prompt that is still being tokenized.
    runtime.shutdown_background();
    result
}

/// Returns the devices by replica, and then by rank.
fn open_devices(placement: &Placement) -> Result<Vec<Vec<Device>>> {
    let replicas = in_parallel(0..placement.replicas, |replica| placement.open(replica))?;
    for (replica, devices) in replicas.iter().enumerate() {
        for (rank, device) in devices.iter().enumerate() {
            match placement.replicas * placement.ranks {
                1 => tracing::info!("Running on {device}"),
                _ => tracing::info!("Running rank {rank} of engine {replica} on {device}"),
            }
        }
    }
    Ok(replicas)
}
