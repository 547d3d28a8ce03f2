//! What needs a real card: opening it, self-testing it, and making its back end.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sconce_models::Model;
use sconce_ops::cuda::{
    self, Capacity, Communicator, Cuda, DeviceInfo, Gpu, GraphUse, Needs, Paths, Tested, Unavailable,
    Workload,
};
use sconce_ops::{Backend, Precision};

use crate::WHAT_TO_SEND;
use crate::config::{DeviceChoice, WorkerConfig};
use crate::device::Device;
use crate::memory_plan::{self, MemoryPlan};
use crate::placement::in_parallel;

/// What an integrated GPU leaves to the system and to the server's requests.
const HOST_RESERVE_BYTES: usize = 4 << 30;

const REMEDY: &str = "pass --device cpu to do without a GPU";

/// The cards of one replica.
pub struct Planned {
    pub gpus: Vec<Gpu>,
    precision: Precision,
    capacity: Capacity,
    /// Counted on the first card. The others replay the same graphs.
    graph_use: GraphUse,
    patience: Duration,
}

/// The index of the card. The inner error says why the machine has none, if none was asked for.
pub fn find(choice: DeviceChoice) -> Result<Result<usize, String>> {
    let index = if let DeviceChoice::Cuda(index) = choice { index } else { 0 };
    match cuda::libraries() {
        Err(Unavailable::NoGpu(reason)) if matches!(choice, DeviceChoice::Auto) => Ok(Err(reason.clone())),
        Err(reason) => bail!("cannot use cuda:{index} ({REMEDY}): {reason}"),
        Ok(libraries) if index >= libraries.devices => bail!(
            "--device cuda:{index} asks for a GPU that the driver does not show: it has {}. Check \
             CUDA_VISIBLE_DEVICES, or {REMEDY}",
            libraries.devices
        ),
        Ok(_) => Ok(Ok(index)),
    }
}

pub fn open(index: usize) -> Result<Gpu> {
    let mut gpu = Gpu::open(index).with_context(|| format!("cannot use cuda:{index} ({REMEDY})"))?;
    // There the driver counts the page cache as taken. Under WSL2, which has /dev/dxg, the memory is Windows's.
    if gpu.card.integrated && !Path::new("/dev/dxg").exists() {
        let mut system = sysinfo::System::new()?;
        system.refresh_memory();
        let available = (system.available_memory() as usize).min(gpu.card.total_bytes);
        gpu.card.free_bytes = available.saturating_sub(HOST_RESERVE_BYTES);
    }
    Ok(gpu)
}

fn gpus<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Vec<Gpu> {
    devices
        .into_iter()
        .filter_map(|device| if let Device::Gpu(gpu) = device { Some(gpu.clone()) } else { None })
        .collect()
}

/// One plan serves all cards, and ranks have to choose their kernels and pad their batches alike.
fn check_alike(card: &DeviceInfo, gpus: &[Gpu]) -> Result<()> {
    let kind = |card: &DeviceInfo| (card.capability, card.multiprocessors);
    match gpus.iter().find(|gpu| kind(&gpu.card) != kind(card)) {
        Some(other) => bail!(
            "the GPUs of one server have to be alike, but cuda:{} is {} and not {}. Choose them with --device-ids",
            other.ordinal(),
            other.card.name,
            card.name
        ),
        None => Ok(()),
    }
}

/// In a ring, and across channels, the order of an all-reduce's terms depends on a number's place in the batch.
fn sums_in_one_order() -> bool {
    let variable = |name| std::env::var(name).unwrap_or_default().to_ascii_lowercase();
    variable("NCCL_ALGO") == "allreduce:tree" && variable("NCCL_MAX_NCHANNELS") == "1"
}

/// The card with the least free memory.
pub fn fullest(devices: &[&Device]) -> Result<DeviceInfo> {
    let gpus = gpus(devices.iter().copied());
    check_alike(&gpus[0].card, &gpus)?;
    gpus.into_iter().map(|gpu| gpu.card).min_by_key(|card| card.free_bytes).context("there is no GPU")
}

impl Planned {
    pub fn new(devices: &[Device], plan: &MemoryPlan, model: &Model, config: &WorkerConfig) -> Result<Self> {
        let (gpus, precisions) = (gpus(devices), memory_plan::gpu::precisions(model, config)?);
        let (card, capacity) = plan.gpu.as_ref().context("the plan is for the CPU")?;
        check_alike(card, &gpus)?;
        ensure!(
            !config.batch_invariant || gpus.len() <= 2 || sums_in_one_order(),
            "VLLM_BATCH_INVARIANT on over 2 GPUs needs NCCL to add in one order. Set NCCL_ALGO=allreduce:tree and \
             NCCL_MAX_NCHANNELS=1"
        );
        if gpus.len() > 1 {
            tracing::info!(
                "Collectives are those of NCCL {}",
                cuda::load_nccl().map_err(anyhow::Error::msg)?
            );
        }
        let paths = choose_paths(&gpus, precisions, capacity.rows, model, config)?;
        let graph_use = GraphUse::default();
        if let Some(interval) = config.graph_stats_interval {
            let graph_use = graph_use.clone();
            std::thread::spawn(move || log_graph_use(&graph_use, interval));
        }
        Ok(Self {
            gpus,
            precision: precisions.0,
            capacity: Capacity { paths, ..*capacity },
            graph_use,
            patience: config.patience(),
        })
    }

    /// Makes a back end for each card. They get new communicators, whose memory goes with them.
    pub fn make(&self) -> Result<Vec<Box<dyn Backend>>> {
        let communicators =
            if self.gpus.len() > 1 { Communicator::connect(&self.gpus, self.patience)? } else { Vec::new() };
        let (mut communicators, mut graph_use) = (communicators.into_iter(), Some(self.graph_use.clone()));
        let ranks = self
            .gpus
            .iter()
            .map(|gpu| (gpu.clone(), graph_use.take().unwrap_or_default(), communicators.next()));
        in_parallel(ranks, |(gpu, graph_use, communicator)| {
            Ok(Box::new(Cuda::serving(gpu, self.precision, self.capacity, graph_use, communicator)?) as _)
        })
    }
}

/// Self-tests every card, and times the first.
fn choose_paths(
    gpus: &[Gpu],
    precisions @ (precision, cache): (Precision, Precision),
    max_rows: usize,
    model: &Model,
    config: &WorkerConfig,
) -> Result<Paths> {
    let tower = model.encoder_workspace(precision).map(|(_, shape)| shape);
    let needs = Needs {
        precision,
        caches: [model.cache_shape(cache)].into_iter().chain(tower).collect(),
        formats: model.formats(),
        expert_formats: model.expert_formats(),
        draft_format: model.draft_copy_format(),
        native: !config.weight_only_gemm && !config.batch_invariant,
        offloads: config.cpu_offload_bytes > 0,
        adapters: model.adapter_slots() > 0,
        graphs: !config.eager,
        paths: config.paths(),
    };
    let (gpu, mut paths) = (&gpus[0], self_test(gpus, &needs)?);
    if config.batch_invariant {
        tracing::info!(
            "VLLM_BATCH_INVARIANT: every step takes the same kernels, which is slower, above all for prompts"
        );
    } else if let Some(choices) = config.kernel_choices {
        tracing::info!("Kernels are pinned: SCONCE_KERNELS={choices}");
        paths.choices = choices;
    } else if let Some(workload) = workload(model, precisions, max_rows) {
        let began = Instant::now();
        match cuda::autotune(gpu, paths, workload) {
            Ok(choices) => {
                tracing::info!(
                    "Timed the kernels in {:.2} s, and chose SCONCE_KERNELS={choices}",
                    began.elapsed().as_secs_f64()
                );
                paths.choices = choices;
            }
            Err(error) => tracing::warn!(
                "Cannot time the kernels ({error}), so they are SCONCE_KERNELS={}",
                paths.choices
            ),
        }
        gpu.settle()?;
    }
    Ok(paths)
}

fn workload(model: &Model, (precision, cache): (Precision, Precision), max_rows: usize) -> Option<Workload> {
    let (shape, (outputs, hidden, format)) = (model.cache_shape(cache), model.largest_projection()?);
    let (mlp, attention) = ((hidden, (outputs / 2).next_multiple_of(128)), (*shape.groups.first()?, cache));
    Some(Workload { precision, mlp, format, attention, delta: shape.delta, max_rows })
}

fn self_test(gpus: &[Gpu], needs: &Needs) -> Result<Paths> {
    let began = Instant::now();
    let mut all = in_parallel(gpus, |gpu| match cuda::self_test(gpu, needs) {
        Ok(tested) => Ok(tested),
        Err(error) if gpus.len() == 1 => bail!("cannot serve on this GPU: {error}. {WHAT_TO_SEND}"),
        Err(error) => bail!("cannot serve on cuda:{}: {error}. {WHAT_TO_SEND}", gpu.ordinal()),
    })?;
    let warnings = Vec::from_iter(all.iter().map(|tested| &tested.warnings));
    ensure!(
        all.iter().all(|tested| tested.paths == all[0].paths),
        "the GPUs' self-tests differ, so one of them may be faulty: {warnings:?}. {WHAT_TO_SEND}"
    );
    let Tested { paths, warnings } = all.swap_remove(0);
    tracing::info!("Self-tested the GPU in {:.2} s", began.elapsed().as_secs_f64());
    for warning in &warnings {
        tracing::warn!("{warning}. {WHAT_TO_SEND}");
    }
    for &format in &needs.formats {
        match (format, paths.native(format)) {
            (name, Some(path)) => {
                tracing::info!(
                    "{name}: steps of over 64 tokens may quantize activations, for {}",
                    path.name()
                )
            }
            (name, None) => {
                tracing::info!("{name}: weights are dequantized, and activations are not quantized")
            }
        }
    }
    Ok(paths)
}

/// Logs the use of graphs for ever, with the columns and the modes of vLLM's table.
fn log_graph_use(graph_use: &GraphUse, interval: Duration) {
    loop {
        std::thread::sleep(interval);
        let mut counts: Vec<_> = graph_use.take().into_iter().collect();
        if counts.is_empty() {
            continue;
        }
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        tracing::info!(
            "CUDAGraph Stats: | Unpadded Tokens | Padded Tokens | Num Paddings | Runtime Mode | Count |"
        );
        for ((rows, graph), count) in counts {
            let (padded, mode) = graph.map_or((rows, "NONE"), |padded| (padded, "FULL"));
            tracing::info!(
                "CUDAGraph Stats: | {rows:15} | {padded:13} | {:12} | {mode:12} | {count:5} |",
                padded - rows
            );
        }
    }
}
