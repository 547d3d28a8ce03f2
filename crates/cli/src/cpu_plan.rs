//! How a model fits on the CPU.

use anyhow::Result;
use sconce_ops::{Backend, Cpu, PAGE_TOKENS, Precision};

use crate::drafts::CostModel;
use crate::fit::{Fitting, MemoryPlan, Steps};
use crate::images;
use crate::memory::{self, Memory, gib};

pub fn fit(cpu: &Cpu, cache: Precision, fitting: Fitting) -> Result<MemoryPlan> {
    let (model, args) = (&*fitting.model, fitting.args);
    // Overlap would only delay tokens: the cores that plan a step are those that compute it.
    let steps = Steps { sequences: 128, tokens: 512, overlap: false }.unless_given(&args.engine);
    let (dense, footprint) = (model.precision(), cpu.footprint(&model.cache_shape(cache))?);
    // Steps of text take little, but an image's patches are all computed at once.
    let working = model.encoder_workspace(Precision::F32).map_or(Ok(0), |(encoder_workspace, shape)| {
        let cache = cpu.footprint(&shape).map(|footprint| footprint.block_bytes / PAGE_TOKENS);
        cache.map(|cache| encoder_workspace.rows * (4 * encoder_workspace.elements_per_row + cache))
    })?;
    images::log_room(model, working);
    let (memory, weight_bytes) =
        (Memory::Host { total: memory::host_bytes()?, working }, model.weight_bytes(dense));
    let plan = fitting.plan(memory, weight_bytes, footprint, steps)?;
    tracing::info!(
        "{}: {} of weights, and up to {} of {} KV cache",
        model.architecture(),
        gib(weight_bytes),
        gib(plan.blocks * footprint.block_bytes),
        cache.name()
    );
    let costs = fitting.settle(&plan, footprint, dense, CostModel::of_cpu);
    if args.loading.cpu_offload_gb > 0 {
        tracing::info!("--cpu-offload-gb has no effect on the CPU");
    }
    Ok(MemoryPlan { cache, plan, steps, costs })
}
