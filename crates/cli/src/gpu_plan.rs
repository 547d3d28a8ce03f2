//! How a model fits on a GPU: its defaults, its types and its working memory. None of it needs a card.

use anyhow::{Result, bail, ensure};
use sconce_models::{Model, Offloaded};
use sconce_ops::Precision;
use sconce_ops::plan::{Capacity, DeviceInfo, Paths, footprint};

use crate::args::ServeArgs;
use crate::drafts::CostModel;
use crate::fit::{Fitting, MemoryPlan, Steps};
use crate::images;
use crate::memory::{Memory, gib};

/// Only the driver knows the size of the kernels that cuBLAS loads as it meets new shapes, of the rounding of
/// allocations, and of graphs.
const DRIVER_RESERVE_BYTES: usize = 128 << 20;
const GRAPH_RESERVE_BYTES: usize = 256 << 20;
/// From here on vLLM takes larger batches by default.
const LARGE_CARD_BYTES: usize = 70 << 30;
/// About what a CUDA context takes.
const CONTEXT_BYTES: usize = 512 << 20;

/// For an H100 with this much memory, which nothing else uses. Other cards differ by a few MiB.
pub fn fit_stated(total_bytes: usize, fitting: Fitting) -> Result<MemoryPlan> {
    tracing::info!(
        "Planning for a GPU of {}, of which its context takes {}",
        gib(total_bytes),
        gib(CONTEXT_BYTES)
    );
    let card = DeviceInfo {
        name: String::new(),
        capability: 90,
        multiprocessors: 132,
        shared_bytes_per_multiprocessor: 228 << 10,
        total_bytes,
        free_bytes: total_bytes - CONTEXT_BYTES,
        integrated: false,
    };
    let precisions = precisions(fitting.model, fitting.args)?;
    fitting.model.check_cache(precisions.1)?;
    Ok(fit(&card, precisions, fitting)?.0)
}

pub fn fit(
    card: &DeviceInfo,
    (precision, cache): (Precision, Precision),
    fitting: Fitting,
) -> Result<(MemoryPlan, Capacity)> {
    let (length, args) = (fitting.length()?, fitting.args);
    let offloaded = offload(fitting.model, args.loading.cpu_offload_gb, precision);
    let model = &*fitting.model;
    // A small share of a large card is better spent on the cache.
    let large = card.total_bytes >= LARGE_CARD_BYTES
        && args.engine.gpu_memory_utilization.is_none_or(|share| share >= 0.5);
    let (sequences, tokens) = if large { (1024, 8192) } else { (256, 2048) };
    let mut steps = Steps { sequences, tokens, overlap: true }.unless_given(&args.engine);
    steps.tokens = steps.tokens.min(steps.sequences.saturating_mul(length));
    let capacity = Capacity {
        rows: steps.tokens,
        sequences: steps.sequences,
        drafts: fitting.drafts,
        length,
        vocabulary: model.vocab_size(),
        elements_per_row: model.elements_per_row(),
        graphs: has_graphs(args),
        quantized_inputs: model.quantized_inputs(),
        paths: Paths::default(),
    };

    let shape = model.cache_shape(cache);
    let (buffers, footprint) = (capacity.working_bytes(card, &shape)?, footprint(&shape)?);
    let reserve = DRIVER_RESERVE_BYTES + if capacity.graphs { GRAPH_RESERVE_BYTES } else { 0 };
    let encoder_workspace =
        model.encoder_workspace(precision).map_or(Ok(0), |(encoder_workspace, shape)| {
            capacity.encoder_workspace_bytes(card, encoder_workspace, &shape)
        })?;
    images::log_room(model, encoder_workspace);
    let working = buffers.saturating_add(reserve + encoder_workspace);
    let memory = Memory::Gpu { total: card.total_bytes, free: card.free_bytes, working };
    // An integrated GPU's memory is the host's, so offloading frees none.
    let weight_bytes = model.weight_bytes(precision) - if card.integrated { 0 } else { offloaded };
    let plan = fitting.plan(memory, weight_bytes, footprint, steps)?;
    tracing::info!(
        "{} in {}: {} of weights, {} of buffers for steps of {} tokens, {} for the driver, and {} of {} KV cache",
        model.architecture(),
        precision.name(),
        gib(weight_bytes),
        gib(buffers),
        steps.tokens,
        gib(reserve),
        gib(plan.blocks * footprint.block_bytes),
        cache.name(),
    );
    let costs = fitting.settle(&plan, footprint, precision, CostModel::of_gpu);
    Ok((MemoryPlan { cache, plan, steps, costs }, capacity))
}

pub fn has_graphs(args: &ServeArgs) -> bool {
    !args.engine.enforce_eager && args.engine.optimization_level > 0
}

/// Returns how much of the weights will not be on the GPU.
fn offload(model: &mut Model, budget: usize, precision: Precision) -> usize {
    let Offloaded { embedding, tower, layers } = model.offload(budget, precision);
    if budget > 0 {
        tracing::info!(
            "Offloading {} of the embedding, {} of the vision tower and {} of weights that every step reads",
            gib(embedding),
            gib(tower),
            gib(layers)
        );
    }
    embedding + tower + layers
}

/// Of the activations and of the weights that are not quantized, and of the cache.
pub fn precisions(model: &Model, args: &ServeArgs) -> Result<(Precision, Precision)> {
    let narrowed = if model.precision() == Precision::F16 && !model.overflows_f16() {
        Precision::F16
    } else {
        Precision::Bf16
    };
    let precision = args.loading.dtype.precision().unwrap_or(narrowed);
    ensure!(
        precision != Precision::F32,
        "a GPU does not serve --dtype float32. Pass bfloat16 or float16, or --device cpu"
    );
    ensure!(
        precision != Precision::F16 || !model.overflows_f16(),
        "the activations of {} overflow --dtype float16. Pass bfloat16",
        model.architecture()
    );
    match args.engine.kv_cache_dtype.precision() {
        None if model.wants_fp8_cache() => Ok((precision, Precision::Fp8)),
        Some(cache) if cache != precision && cache != Precision::Fp8 => bail!(
            "on a GPU the KV cache is fp8 or has the model's type, {}, not --kv-cache-dtype {}. Leave it out, or change --dtype",
            precision.name(),
            cache.name()
        ),
        cache => Ok((precision, cache.unwrap_or(precision))),
    }
}
