//! The size of the KV cache, and the longest sequence that it holds.

use anyhow::{Result, ensure};
use sconce_engine::{CacheGroup, CacheLayout, PAGE_TOKENS};

use crate::config::{CacheConfig, Length};

/// A prefix cache in time fills all that it is given, and a host's memory is not ours alone.
const DEFAULT_HOST_CACHE_BYTES: usize = 4 << 30;
/// What the default plan may take of the host, weights included.
const DEFAULT_HOST_UTILIZATION: f64 = 0.9;
const DEFAULT_GPU_UTILIZATION: f64 = 0.92;

/// `working` is what a model takes beside its weights and its cache.
#[derive(Clone, Copy)]
pub enum Memory {
    Host { total: usize, working: usize },
    Gpu { total: usize, free: usize, working: usize },
}

pub struct Sizes<'a> {
    pub memory: Memory,
    pub weight_bytes: usize,
    pub block_bytes: usize,
    pub groups: &'a [CacheGroup],
    /// The longest sequence to serve, from [`CacheConfig::wanted_length`].
    pub length: usize,
    pub step_tokens: usize,
    pub drafts: usize,
    /// The size of the drafter's quantized copy of `lm_head`, which gets only memory that the longest sequence does not
    /// need.
    pub copy_bytes: usize,
}

#[derive(Debug, PartialEq)]
pub struct CacheSize {
    pub blocks: usize,
    pub max_model_len: usize,
    /// As vLLM counts them: the full-length sequences that fit, fractions included, times their length.
    pub tokens: usize,
    /// The longest sequence that the cache holds, whatever the model is made for.
    pub longest: usize,
    pub utilization: Option<f64>,
    pub holds_copy: bool,
}

pub fn gib(bytes: usize) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib if mib < 1024.0 => format!("{mib:.1} MiB"),
        mib => format!("{:.2} GiB", mib / 1024.0),
    }
}

/// The machine's memory, or the container's if that is less.
pub fn host_bytes() -> Result<usize> {
    let mut system = sysinfo::System::new()?;
    system.refresh_memory();
    Ok(system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory())
        as usize)
}

/// The cache's bytes, and the setting that would change them.
type Allowance = (usize, &'static str);

pub fn size(config: &CacheConfig, sizes: &Sizes) -> Result<CacheSize> {
    let Sizes { memory, weight_bytes, block_bytes, groups, length, step_tokens, drafts, copy_bytes } = *sizes;
    let (mut layout, countable) =
        (CacheLayout { groups: groups.to_vec(), blocks: 0 }, length.min(u32::MAX as usize));
    let needed = layout.blocks_for(countable, step_tokens).saturating_mul(block_bytes);
    let in_blocks = config
        .tokens
        .map(|tokens| ((tokens / PAGE_TOKENS).saturating_mul(block_bytes), "--num-gpu-blocks-override"));
    let given = in_blocks.or(config.bytes.map(|bytes| (bytes, "--kv-cache-memory-bytes")));
    let share = config.utilization;
    let ((bytes, setting), utilization) = match memory {
        Memory::Host { total, working } => {
            let given = given.or(config.cpu_bytes.map(|bytes| (bytes, "VLLM_CPU_KVCACHE_SPACE")));
            (on_host(total, weight_bytes, working, needed, given, share)?, share)
        }
        Memory::Gpu { total, free, working } => (
            on_gpu(total, free, weight_bytes, working, given, share)?,
            share.or(Some(DEFAULT_GPU_UTILIZATION)),
        ),
    };
    let with_drafts = needed.saturating_add(drafts * layout.state_blocks() * block_bytes);
    let (holds_copy, bytes) = match memory {
        Memory::Host { total, .. } => {
            (weight_bytes.saturating_add(bytes).saturating_add(copy_bytes) <= total, bytes)
        }
        Memory::Gpu { free, working, .. } if given.is_some() => {
            (weight_bytes + working + bytes + copy_bytes <= free, bytes)
        }
        Memory::Gpu { .. } if bytes.saturating_sub(copy_bytes) >= with_drafts => (true, bytes - copy_bytes),
        Memory::Gpu { .. } => (false, bytes),
    };
    layout.blocks = (bytes / block_bytes).min(u32::MAX as usize);

    let fits = layout.longest_sequence(countable, step_tokens);
    ensure!(
        fits == length || (fits > 0 && config.max_model_len == Some(Length::Auto)),
        "one sequence of {length} tokens needs {} of KV cache, but there is {}, which holds {fits}. Raise \
         {setting}, lower --max-model-len, or pass --max-model-len auto",
        gib(needed),
        gib(bytes)
    );
    if drafts > 0 && layout.state_blocks() > 0 && bytes < with_drafts {
        tracing::warn!(
            "Near its full length a sequence has no room for drafts, which needs {} of KV cache. Raise {setting}",
            gib(with_drafts)
        );
    }
    let tokens = layout.blocks * fits / layout.blocks_for(fits, step_tokens);
    let longest = layout.longest_sequence(u32::MAX as usize, step_tokens);
    Ok(CacheSize { blocks: layout.blocks, max_model_len: fits, tokens, longest, utilization, holds_copy })
}

/// A host's cache is taken as it fills, so one that is too large may still do.
fn on_host(
    total: usize,
    weights: usize,
    working: usize,
    needed: usize,
    given: Option<Allowance>,
    share: Option<f64>,
) -> Result<Allowance> {
    ensure!(
        weights < total,
        "the weights take {}, and this machine has {}. Use a smaller model",
        gib(weights),
        gib(total)
    );
    let beside_weights = |share: f64| ((total as f64 * share) as usize).saturating_sub(weights + working);
    let (bytes, setting) = given
        .or(share.map(|share| (beside_weights(share), "--gpu-memory-utilization")))
        .unwrap_or_else(|| {
            let spare = beside_weights(DEFAULT_HOST_UTILIZATION);
            (DEFAULT_HOST_CACHE_BYTES.min(spare / 2).max(needed).min(spare), "--kv-cache-memory-bytes")
        });
    if bytes > beside_weights(1.0) {
        tracing::warn!(
            "{setting} allows a KV cache of {}, which this machine cannot hold once it fills",
            gib(bytes)
        );
    }
    Ok((bytes, setting))
}

fn on_gpu(
    total: usize,
    free: usize,
    weights: usize,
    working: usize,
    given: Option<Allowance>,
    share: Option<f64>,
) -> Result<Allowance> {
    let (fixed, room) =
        (weights.saturating_add(working), format!("{} of the GPU's {} is free", gib(free), gib(total)));
    let takes = format!("the weights take {} and working memory {}", gib(weights), gib(working));
    let shrink = "lower --max-num-batched-tokens and --max-num-seqs";
    ensure!(
        fixed < free,
        "{takes}, but only {room}. Stop what else uses it, {shrink}, or use a smaller model"
    );
    if let Some((bytes, setting)) = given {
        ensure!(
            bytes <= free - fixed,
            "{setting} asks for a KV cache of {}, but {room}, and {takes}. Lower it to {} or less",
            gib(bytes),
            gib(free - fixed)
        );
        return Ok((bytes, setting));
    }
    let used = share.unwrap_or(DEFAULT_GPU_UTILIZATION);
    let budget = (total as f64 * used) as usize;
    let asks = format!("--gpu-memory-utilization {used} is {}", gib(budget));
    if budget > free {
        ensure!(share.is_none(), "{asks}, but only {room}. Lower it, or stop what else uses the GPU");
        tracing::warn!(
            "Only {room}, and sconce will take all of that. Pass --gpu-memory-utilization to leave some"
        );
    }
    ensure!(fixed < budget, "{asks}, but {takes}. Raise it, or {shrink}");
    Ok((budget.min(free) - fixed, "--gpu-memory-utilization"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    const DEFAULT: CacheConfig = CacheConfig {
        max_model_len: None,
        allow_long_max_model_len: false,
        tokens: None,
        bytes: None,
        cpu_bytes: None,
        utilization: None,
    };
    const AUTO: CacheConfig = CacheConfig { max_model_len: Some(Length::Auto), ..DEFAULT };

    fn length(tokens: usize) -> CacheConfig {
        CacheConfig { max_model_len: Some(Length::Tokens(tokens)), ..DEFAULT }
    }

    fn share(share: f64, config: CacheConfig) -> CacheConfig {
        CacheConfig { utilization: Some(share), ..config }
    }

    fn mib(mib: usize, config: CacheConfig) -> CacheConfig {
        CacheConfig { bytes: Some(mib * MIB), ..config }
    }

    fn size_in(memory: Memory, config: CacheConfig) -> Result<(usize, usize), String> {
        let size = config.wanted_length(80_000).and_then(|length| {
            let groups = &[CacheGroup::Full];
            let sizes = Sizes {
                memory,
                weight_bytes: 2048 * MIB,
                block_bytes: MIB,
                groups,
                length,
                step_tokens: 512,
                drafts: 0,
                copy_bytes: 0,
            };
            size(&config, &sizes)
        });
        size.map(|size| (size.blocks, size.max_model_len)).map_err(|error| error.to_string())
    }

    fn on_host(config: CacheConfig, host_gib: usize) -> Result<(usize, usize), String> {
        size_in(Memory::Host { total: host_gib << 30, working: 0 }, config)
    }

    fn on_card(config: CacheConfig, free_mib: usize) -> Result<(usize, usize), String> {
        let memory = Memory::Gpu { total: 100_000 * MIB, free: free_mib * MIB, working: 452 * MIB };
        size_in(memory, CacheConfig { cpu_bytes: Some(1 << 30), ..config })
    }

    #[test]
    fn a_gpu_gives_the_cache_what_is_left_of_its_share() {
        assert_eq!(on_card(DEFAULT, 99_000), Ok((89_500, 80_000)));
        assert_eq!(on_card(DEFAULT, 14_000), Ok((11_500, 80_000)));
        assert_eq!(on_card(share(0.04, AUTO), 14_000), Ok((1500, 24_000)));
        assert_eq!(on_card(mib(11_500, share(0.5, DEFAULT)), 14_000), Ok((11_500, 80_000)));
    }

    #[test]
    fn the_head_is_copied_only_beside_the_longest_sequence_and_its_drafts() {
        let copied = |config, free_mib: usize| {
            let sizes = Sizes {
                memory: Memory::Gpu { total: 100_000 * MIB, free: free_mib * MIB, working: 100 * MIB },
                weight_bytes: 900 * MIB,
                block_bytes: MIB,
                groups: &[CacheGroup::Full, CacheGroup::State(10)],
                length: 1600,
                step_tokens: 512,
                drafts: 3,
                copy_bytes: 50 * MIB,
            };
            let size = size(&config, &sizes).unwrap();
            (size.holds_copy, size.blocks)
        };
        assert_eq!([1190, 1189].map(|free| copied(DEFAULT, free)), [(true, 140), (false, 189)]);
        assert_eq!([1170, 1169].map(|free| copied(mib(120, DEFAULT), free)), [(true, 120), (false, 120)]);
    }

    #[test]
    fn what_a_gpu_cannot_give_is_refused_with_the_remedy() {
        for (config, free_mib, phrase) in [
            (DEFAULT, 2400, "working memory 452.0 MiB, but only 2.34 GiB of the GPU's 97.66 GiB is free"),
            (share(0.5, DEFAULT), 14_000, "0.5 is 48.83 GiB, but only 13.67 GiB"),
            (share(0.02, DEFAULT), 14_000, "0.02 is 1.95 GiB, but the weights take 2.00 GiB"),
            (share(0.04, DEFAULT), 14_000, "holds 24000. Raise --gpu-memory-utilization"),
            (mib(11_501, DEFAULT), 14_000, "Lower it to 11.23 GiB"),
        ] {
            let message = on_card(config, free_mib).unwrap_err();
            assert!(message.contains(phrase), "{message}");
        }
    }

    #[test]
    fn the_default_is_modest_but_holds_one_sequence() {
        assert_eq!(on_host(length(1024), 64), Ok((4096, 1024)));
        assert_eq!(on_host(length(1024), 5), Ok((1280, 1024)));
        assert_eq!(on_host(DEFAULT, 64), Ok((5000, 80_000)));
        assert_eq!(on_host(AUTO, 5), Ok((2560, 40_960)));
    }

    #[test]
    fn each_way_of_sizing_the_cache_wins_over_the_next() {
        let by_share = share(0.5, length(64));
        let by_variable = CacheConfig { cpu_bytes: Some(1 << 30), ..by_share };
        let by_bytes = mib(9, by_variable);
        let by_tokens = CacheConfig { tokens: Some(384), ..by_bytes };
        let blocks = [by_tokens, by_bytes, by_variable, by_share].map(|config| on_host(config, 8).unwrap().0);
        assert_eq!(blocks, [24, 9, 1024, 2048]);
    }

    #[test]
    fn what_does_not_fit_is_refused_with_the_remedy() {
        let small = on_host(mib(10, length(1000)), 8).unwrap_err();
        assert!(
            small.contains("needs 63.0 MiB") && small.contains("holds 160. Raise --kv-cache-memory-bytes"),
            "{small}"
        );
        assert!(on_host(DEFAULT, 1).unwrap_err().contains("weights take 2.00 GiB"));
        assert!(on_host(length(90_000), 64).unwrap_err().contains("VLLM_ALLOW_LONG_MAX_MODEL_LEN"));
        assert_eq!(
            on_host(CacheConfig { allow_long_max_model_len: true, ..length(90_000) }, 64),
            Ok((5625, 90_000))
        );
    }
}
