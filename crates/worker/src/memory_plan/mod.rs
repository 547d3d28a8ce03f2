//! How a model fits into a device's memory. It is all arithmetic, so it needs no weights and no card.

mod cache;
mod cost_model;
pub mod cpu;
pub mod gpu;

use anyhow::{Result, ensure};
use sconce_engine::Costs;
use sconce_models::{Model, Parallelism, WeightTraffic};
use sconce_ops::plan::{Capacity, DeviceInfo};
use sconce_ops::{CacheShape, Footprint, PAGE_TOKENS, Precision};

pub use self::cache::{CacheSize, gib};
use self::cache::{Memory, Sizes};
use self::cost_model::CostModel;
pub use self::gpu::plan_for_stated_gpu;
use crate::config::{CacheConfig, WorkerConfig};
use crate::runner::cache_groups;

/// How much goes into one step, and whether steps overlap.
#[derive(Clone, Copy)]
pub struct Steps {
    pub sequences: usize,
    pub tokens: usize,
    pub overlap: bool,
}

impl Steps {
    /// Overrides a device's defaults with what the user has given.
    fn unless_given(self, model: &Model, config: &WorkerConfig) -> Result<Self> {
        let length = config.cache.wanted_length(model.max_len())?;
        let most = model.max_len();
        ensure!(
            length <= most || !model.has_absolute_positions(),
            "--max-model-len {length} is more than the {most} positions that the model has"
        );
        let whole_prompt = if model.is_bidirectional() { length } else { 0 };
        Ok(Self {
            sequences: config.max_num_seqs.unwrap_or(self.sequences),
            tokens: config.max_num_batched_tokens.unwrap_or(self.tokens).max(whole_prompt),
            overlap: config.async_scheduling.unwrap_or(self.overlap),
        })
    }
}

pub struct MemoryPlan {
    pub cache_precision: Precision,
    pub cache: CacheSize,
    pub steps: Steps,
    /// What drafts cost.
    pub costs: Costs,
    /// The size of the cache's tier in host memory.
    pub host_blocks: usize,
    /// The size of one block, summed over all ranks.
    pub block_bytes: usize,
    /// The card that it is for, and that card's buffers.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) gpu: Option<(DeviceInfo, Capacity)>,
}

impl MemoryPlan {
    fn new(
        (model, config): (&Model, &WorkerConfig),
        (cache_precision, footprint): (Precision, Footprint),
        cache: CacheSize,
        steps: Steps,
        costs: Costs,
    ) -> Self {
        let block_bytes = footprint.block_bytes * model.parallelism().ranks;
        let host_blocks = (config.kv_offload_bytes / block_bytes).min(u32::MAX as usize);
        Self { cache_precision, cache, steps, costs, host_blocks, block_bytes, gpu: None }
    }
}

/// Pinned memory cannot be swapped out, so the system has to keep some.
const MOST_HOST_TIER_SHARE: f64 = 0.9;

pub fn check_host_tier(plan: &MemoryPlan, config: &WorkerConfig, replicas: usize) -> Result<()> {
    let (asked, blocks) = (config.kv_offload_bytes, plan.host_blocks);
    if asked == 0 {
        return Ok(());
    }
    ensure!(
        blocks > 0,
        "--kv-offloading-size is less than one block of the KV cache, {} bytes",
        plan.block_bytes
    );
    let (all, total) = (asked.saturating_mul(replicas), cache::host_bytes()?);
    ensure!(
        all as f64 <= MOST_HOST_TIER_SHARE * total as f64,
        "--kv-offloading-size asks for {} in all, and this machine has {}. Lower it",
        gib(all),
        gib(total)
    );
    tracing::info!(
        "Offloading up to {} of KV cache to host memory: {blocks} blocks beside {}",
        gib(asked),
        plan.cache.blocks
    );
    Ok(())
}

/// How the log begins a line about one rank's memory.
fn subject(model: &Model, devices: &str) -> String {
    match model.parallelism() {
        Parallelism { ranks: 1, .. } => model.architecture().into(),
        Parallelism { ranks, expert_parallel, .. } => {
            let experts = if expert_parallel && !model.expert_formats().is_empty() {
                ", with whole experts,"
            } else {
                ""
            };
            format!("On each of {ranks} {devices}{experts} {}", model.architecture())
        }
    }
}

/// Gives the cache what `memory` has left beside the weights.
fn size_cache(
    (model, config): (&Model, &WorkerConfig),
    memory: Memory,
    weight_bytes: usize,
    (shape, footprint): (&CacheShape, Footprint),
    steps: Steps,
) -> Result<CacheSize> {
    let sizes = Sizes {
        memory,
        weight_bytes,
        block_bytes: footprint.block_bytes,
        groups: &cache_groups(shape, footprint),
        length: config.cache.wanted_length(model.max_len())?,
        step_tokens: steps.tokens.saturating_add(model.extra_rows()),
        drafts: config.max_drafts,
        copy_bytes: model.draft_copy_bytes(),
    };
    // Room for two steps, of which one may be in flight. Each prompt may end in a page of its own.
    let scratch = steps.sequences.min(steps.tokens).saturating_mul(PAGE_TOKENS).saturating_add(steps.tokens);
    let scratch = model.is_bidirectional().then(|| scratch.saturating_mul(2 * shape.groups.len()));
    cache::size(&CacheConfig { tokens: scratch.or(config.cache.tokens), ..config.cache }, &sizes)
}

/// Holds the model to the plan, and returns what its steps then cost. Unquantized weights are `dense`.
fn settle(
    model: &mut Model,
    cache: &CacheSize,
    footprint: Footprint,
    dense: Precision,
    cost_model: fn(WeightTraffic) -> CostModel,
) -> Costs {
    log_state(footprint);
    settle_draft_copy(model, cache);
    let traffic = model.traffic(dense);
    cost_model(traffic).costs(traffic, footprint.state_blocks * footprint.block_bytes)
}

/// Called before the cache is sized, so that the user sees it if that fails.
fn log_image_room(model: &Model, working_bytes: usize) {
    if model.max_image_tokens() > 0 {
        tracing::info!(
            "Images of up to {} tokens take {} of working memory. To save it, lower that in \
             --mm-processor-kwargs, or pass --language-model-only",
            model.max_image_tokens(),
            gib(working_bytes)
        );
    }
}

fn log_state(Footprint { block_bytes, state_blocks }: Footprint) {
    if state_blocks > 0 {
        let (size, tokens) = (gib(state_blocks * block_bytes), state_blocks * PAGE_TOKENS);
        tracing::info!(
            "Each recurrent state, and each snapshot of one, takes {size} of that cache, as {tokens} tokens do"
        );
    }
}

fn settle_draft_copy(model: &mut Model, cache: &CacheSize) {
    match model.draft_copy_bytes() {
        0 => {}
        bytes if cache.holds_copy => {
            tracing::info!("Drafts come from a quantized copy of lm_head, which takes {} more", gib(bytes))
        }
        bytes => {
            tracing::info!(
                "Drafts read the whole lm_head: a quantized copy, which is faster, needs {} more",
                gib(bytes)
            );
            model.drop_draft_copy();
        }
    }
}
