//! How a model fits on the CPU.

use anyhow::Result;
use sconce_models::Model;
use sconce_ops::{Backend, Cpu, PAGE_TOKENS, Precision};

use super::cache::{Memory, host_bytes};
use super::{CostModel, MemoryPlan, Steps, gib, log_image_room, settle, size_cache, subject};
use crate::config::WorkerConfig;

/// Plans for one of this many `teams` of threads, which share the host's memory.
pub fn plan(
    (cpu, teams): (&Cpu, usize),
    cache: Precision,
    model: &mut Model,
    config: &WorkerConfig,
) -> Result<MemoryPlan> {
    // Overlap would only delay tokens: the cores that plan a step are those that compute it.
    let steps = Steps { sequences: 128, tokens: 512, overlap: false }.unless_given(model, config)?;
    let shape = model.cache_shape(cache);
    let (dense, footprint) = (model.precision(), cpu.footprint(&shape)?);
    // Steps of text take little, but an image's patches are all computed at once.
    let working = model.encoder_workspace(Precision::F32).map_or(Ok(0), |(workspace, shape)| {
        let cache = cpu.footprint(&shape).map(|footprint| footprint.block_bytes / PAGE_TOKENS);
        cache.map(|cache| workspace.rows * (workspace.row_bytes + cache))
    })?;
    log_image_room(model, working);
    let (memory, weight_bytes) =
        (Memory::Host { total: host_bytes()? / teams, working }, model.weight_bytes(dense));
    let size = size_cache((model, config), memory, weight_bytes, (&shape, footprint), steps)?;
    tracing::info!(
        "{}: {} of weights, and up to {} of {} KV cache",
        subject(model, "ranks"),
        gib(weight_bytes),
        gib(size.blocks * footprint.block_bytes),
        cache.name()
    );
    let costs = settle(model, &size, footprint, dense, CostModel::of_cpu);
    if config.cpu_offload_bytes > 0 {
        tracing::info!("--cpu-offload-gb has no effect on the CPU");
    }
    Ok(MemoryPlan::new((model, config), (cache, footprint), size, steps, costs))
}
