//! What needs a real card: opening it, testing its arithmetic, and making its back end.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use sconce_models::Model;
use sconce_ops::Precision;
use sconce_ops::cuda::{Capacity, Cuda, Gpu, GraphUse, Paths};

use crate::args::ServeArgs;
use crate::args::values::Device as Wish;
use crate::device::Backends;
use crate::fit::{Fit, Fitting};
use crate::gpu_plan;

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

/// `None` if there is no GPU, and none was asked for.
pub fn open(wish: Wish) -> Result<Option<Gpu>> {
    const REMEDY: &str = "pass --device cpu to do without a GPU";
    let count = Gpu::count().map_err(|error| anyhow::anyhow!("{error}. Check nvidia-smi, or {REMEDY}"))?;
    let index = match wish {
        Wish::Cuda(index) if index >= count => bail!(
            "--device cuda:{index} asks for a GPU that the driver does not show: it has {count}. Check \
             CUDA_VISIBLE_DEVICES, or {REMEDY}"
        ),
        Wish::Cuda(index) => index,
        _ if count == 0 => return Ok(None),
        _ => 0,
    };
    Gpu::open(index).map(Some).with_context(|| format!("cannot use cuda:{index} ({REMEDY})"))
}

pub fn fit(
    gpu: Gpu,
    precisions @ (precision, _): (Precision, Precision),
    fitting: Fitting,
) -> Result<(Fit, Backends)> {
    let Fitting { args, environment, .. } = fitting;
    let paths = paths(&gpu, precision, fitting.model, args);
    let (fit, capacity) = gpu_plan::fit((&gpu.card, paths), precisions, fitting)?;
    let planned = Planned { gpu, precision, capacity, graph_use: GraphUse::default() };
    if args.logs.cudagraph_metrics && !args.logs.disable_log_stats {
        let (graph_use, interval) = (planned.graph_use.clone(), environment.stats_interval);
        std::thread::spawn(move || log_graph_use(&graph_use, interval));
    }
    Ok((fit, Backends::Gpu(Box::new(planned))))
}

/// Tests the card's own arithmetic for each of the model's formats.
fn paths(gpu: &Gpu, precision: Precision, model: &Model, args: &ServeArgs) -> Paths {
    let (mut paths, rounds) = (Paths::default(), args.loading.linear_backend.as_deref() != Some("marlin"));
    for format in model.formats() {
        let (name, widened) = (format.name(), "weights are widened, and activations are not rounded");
        match if rounds { paths.try_native(gpu, precision, format) } else { Ok(None) } {
            Ok(Some(path)) => {
                tracing::info!("{name}: steps of over 64 tokens may round activations, for {}", path.name())
            }
            Ok(None) => tracing::info!("{name}: {widened}"),
            Err(problem) => tracing::warn!("{name}: {problem} in its self-test, so {widened}"),
        }
    }
    paths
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
