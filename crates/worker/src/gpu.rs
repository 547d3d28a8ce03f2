//! What needs a real card: opening it, self-testing it, and making its back end.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use sconce_models::Model;
use sconce_ops::Precision;
use sconce_ops::cuda::{self, Capacity, Cuda, Gpu, GraphUse, Needs, Paths, Tested, Unavailable, Workload};

use crate::WHAT_TO_SEND;
use crate::config::{DeviceChoice, WorkerConfig};
use crate::memory_plan::{self, MemoryPlan};

/// What an integrated GPU leaves to the system and to the server's requests.
const HOST_RESERVE_BYTES: usize = 4 << 30;

pub struct Planned {
    pub gpu: Gpu,
    precision: Precision,
    capacity: Capacity,
    graph_use: GraphUse,
}

impl Planned {
    pub fn make(&self) -> Result<Cuda> {
        Ok(Cuda::counted(self.gpu.clone(), self.precision, self.capacity, self.graph_use.clone())?)
    }
}

/// The inner error says why the machine has no GPU, if none was asked for.
pub fn open(choice: DeviceChoice) -> Result<Result<Gpu, String>> {
    const REMEDY: &str = "pass --device cpu to do without a GPU";
    let index = if let DeviceChoice::Cuda(index) = choice { index } else { 0 };
    match cuda::libraries() {
        Err(Unavailable::NoGpu(reason)) if matches!(choice, DeviceChoice::Auto) => {
            return Ok(Err(reason.clone()));
        }
        Err(reason) => bail!("cannot use cuda:{index} ({REMEDY}): {reason}"),
        Ok(libraries) if index >= libraries.devices => bail!(
            "--device cuda:{index} asks for a GPU that the driver does not show: it has {}. Check \
             CUDA_VISIBLE_DEVICES, or {REMEDY}",
            libraries.devices
        ),
        Ok(_) => {}
    }
    let mut gpu = Gpu::open(index).with_context(|| format!("cannot use cuda:{index} ({REMEDY})"))?;
    // There the driver counts the page cache as taken. Under WSL2, which has /dev/dxg, the memory is Windows's.
    if gpu.card.integrated && !Path::new("/dev/dxg").exists() {
        let mut system = sysinfo::System::new()?;
        system.refresh_memory();
        let available = (system.available_memory() as usize).min(gpu.card.total_bytes);
        gpu.card.free_bytes = available.saturating_sub(HOST_RESERVE_BYTES);
    }
    Ok(Ok(gpu))
}

pub fn plan(
    gpu: Gpu,
    precisions @ (precision, cache): (Precision, Precision),
    model: &mut Model,
    config: &WorkerConfig,
) -> Result<(MemoryPlan, Planned)> {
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
    // The plan comes first, since it refuses the shapes that no kernel has.
    let (plan, capacity) = memory_plan::gpu::plan(&gpu.card, precisions, model, config)?;
    let mut paths = self_test(&gpu, &needs)?;
    if config.batch_invariant {
        tracing::info!(
            "VLLM_BATCH_INVARIANT: every step takes the same kernels, which is slower, above all for prompts"
        );
    } else if let Some(choices) = config.kernel_choices {
        tracing::info!("Kernels are pinned: SCONCE_KERNELS={choices}");
        paths.choices = choices;
    } else if let Some(workload) = workload(model, precisions, capacity.rows) {
        let began = Instant::now();
        match cuda::autotune(&gpu, paths, workload) {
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
    let capacity = Capacity { paths, ..capacity };
    let planned = Planned { gpu, precision, capacity, graph_use: GraphUse::default() };
    if let Some(interval) = config.graph_stats_interval {
        let graph_use = planned.graph_use.clone();
        std::thread::spawn(move || log_graph_use(&graph_use, interval));
    }
    Ok((plan, planned))
}

fn workload(model: &Model, (precision, cache): (Precision, Precision), max_rows: usize) -> Option<Workload> {
    let (shape, (outputs, hidden, format)) = (model.cache_shape(cache), model.largest_projection()?);
    let (mlp, attention) = ((hidden, (outputs / 2).next_multiple_of(128)), (*shape.groups.first()?, cache));
    Some(Workload { precision, mlp, format, attention, delta: shape.delta, max_rows })
}

fn self_test(gpu: &Gpu, needs: &Needs) -> Result<Paths> {
    let began = Instant::now();
    let Tested { paths, warnings } = match cuda::self_test(gpu, needs) {
        Ok(tested) => tested,
        Err(error) => bail!("cannot serve on this GPU: {error}. {WHAT_TO_SEND}"),
    };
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

/// With the columns and the modes of vLLM's table.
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
