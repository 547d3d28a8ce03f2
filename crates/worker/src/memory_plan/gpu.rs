//! How a model fits on a GPU: its defaults, its types and its working memory. None of it needs a card.

use anyhow::{Result, bail, ensure};
use sconce_models::{Head, Model, Offloaded};
use sconce_ops::Precision;
use sconce_ops::plan::{Capacity, DeviceInfo, footprint};

use super::{CostModel, Memory, MemoryPlan, Steps, gib, log_image_room, settle, size_cache, subject};
use crate::config::WorkerConfig;

/// Only the driver knows the size of the kernels that cuBLAS loads as it meets new shapes, of the rounding of
/// allocations, and of graphs.
const DRIVER_RESERVE_BYTES: usize = 128 << 20;
const MIN_GRAPH_RESERVE_BYTES: usize = 256 << 20;
const BYTES_PER_GRAPH: usize = 2 << 20;
/// For NCCL's buffers and kernels. It is an estimate.
const NCCL_RESERVE_BYTES: usize = 768 << 20;
/// From here on vLLM takes larger batches by default.
const LARGE_CARD_BYTES: usize = 70 << 30;
/// About what a CUDA context takes.
const CONTEXT_BYTES: usize = 512 << 20;

/// Plans for an H100 with this much memory, which nothing else uses. Other cards differ by a few MiB.
pub fn plan_for_stated_gpu(
    total_bytes: usize,
    model: &mut Model,
    config: &WorkerConfig,
) -> Result<MemoryPlan> {
    tracing::info!(
        "Planning for a GPU of {}, of which its context takes {}",
        gib(total_bytes),
        gib(CONTEXT_BYTES)
    );
    let card = DeviceInfo::h100(total_bytes, total_bytes - CONTEXT_BYTES);
    let precisions = precisions(model, config)?;
    model.check_cache(precisions.1)?;
    plan(&card, precisions, model, config)
}

pub fn plan(
    card: &DeviceInfo,
    (precision, cache): (Precision, Precision),
    model: &mut Model,
    config: &WorkerConfig,
) -> Result<MemoryPlan> {
    let length = config.cache.wanted_length(model.max_len())?;
    let offloaded = offload(model, config.cpu_offload_bytes, precision);
    // A small share of a large card is better spent on the cache.
    let large =
        card.total_bytes >= LARGE_CARD_BYTES && config.cache.utilization.is_none_or(|share| share >= 0.5);
    let (sequences, tokens) = if large { (1024, 8192) } else { (256, 2048) };
    let mut steps = Steps { sequences, tokens, overlap: true }.unless_given(model, config)?;
    steps.tokens = steps.tokens.min(steps.sequences.saturating_mul(length));
    let capacity = Capacity {
        rows: steps.tokens + model.extra_rows(),
        sequences: steps.sequences,
        drafts: config.max_drafts,
        length,
        vocabulary: model.vocab_size(),
        partial_logits: model.partial_logits(),
        row_bytes: model.row_bytes(),
        // A graph ends in logits.
        graphs: !config.eager && model.head() == Head::Language,
        quantized_inputs: model.quantized_inputs(),
        paths: config.paths(),
    };

    let shape = model.cache_shape(cache);
    let (buffers, footprint) = (capacity.working_bytes(card, &shape)?, footprint(&shape)?);
    let reserve = DRIVER_RESERVE_BYTES
        + if capacity.graphs {
            MIN_GRAPH_RESERVE_BYTES.max(BYTES_PER_GRAPH * capacity.graph_count())
        } else {
            0
        }
        + if model.parallelism().ranks > 1 { NCCL_RESERVE_BYTES } else { 0 };
    let workspace = model
        .encoder_workspace(precision)
        .map_or(Ok(0), |(workspace, shape)| capacity.encoder_workspace_bytes(card, workspace, &shape))?;
    log_image_room(model, workspace);
    let working = buffers.saturating_add(reserve + workspace);
    let memory = Memory::Gpu { total: card.total_bytes, free: card.free_bytes, working };
    // An integrated GPU's memory is the host's, so offloading frees none.
    let weight_bytes = model.weight_bytes(precision) - if card.integrated { 0 } else { offloaded };
    let size = size_cache((model, config), memory, weight_bytes, (&shape, footprint), steps)?;
    tracing::info!(
        "{} in {}: {} of weights, {} of buffers for steps of {} tokens, {} for the driver, and {} of {} KV cache",
        subject(model, "GPUs"),
        precision.name(),
        gib(weight_bytes),
        gib(buffers),
        steps.tokens,
        gib(reserve),
        gib(size.blocks * footprint.block_bytes),
        cache.name(),
    );
    let costs = settle(model, &size, footprint, precision, CostModel::of_gpu);
    let plan = MemoryPlan::new((model, config), (cache, footprint), size, steps, costs);
    Ok(MemoryPlan { gpu: Some((card.clone(), capacity)), ..plan })
}

/// Returns how much of the weights will not be on the GPU.
fn offload(model: &mut Model, budget: usize, precision: Precision) -> usize {
    let Offloaded { experts, embedding, tower, layers } = model.offload(budget, precision);
    if budget > 0 {
        let experts = if experts > 0 { format!("{} of experts, ", gib(experts)) } else { String::new() };
        tracing::info!(
            "Offloading {experts}{} of the embedding, {} of the vision tower and {} of weights that every step reads",
            gib(embedding),
            gib(tower),
            gib(layers)
        );
    }
    experts + embedding + tower + layers
}

/// The type of the activations and of unquantized weights, and the type of the cache.
pub fn precisions(model: &Model, config: &WorkerConfig) -> Result<(Precision, Precision)> {
    let default = if model.precision() == Precision::F16 && !model.overflows_f16() {
        Precision::F16
    } else {
        Precision::Bf16
    };
    let precision = config.dtype.unwrap_or(default);
    ensure!(
        precision != Precision::F32,
        "a GPU does not serve --dtype float32. Pass bfloat16 or float16, or --device cpu"
    );
    ensure!(
        precision != Precision::F16 || !model.overflows_f16(),
        "the activations of {} overflow --dtype float16. Pass bfloat16",
        model.architecture()
    );
    match config.kv_cache_dtype {
        None if model.wants_fp8_cache() => Ok((precision, Precision::Fp8)),
        Some(cache) if cache != precision && cache != Precision::Fp8 => bail!(
            "on a GPU the KV cache is fp8 or has the model's type, {}, not --kv-cache-dtype {}. Leave it out, or change --dtype",
            precision.name(),
            cache.name()
        ),
        cache => Ok((precision, cache.unwrap_or(precision))),
    }
}
