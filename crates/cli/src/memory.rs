//! The memory plan: the size of the KV cache and the longest sequence, by arithmetic alone.

use anyhow::{Result, ensure};
use sconce_engine::{CacheGroup, CacheLayout, PAGE_TOKENS};

use crate::args;
use crate::args::values::Length;
use crate::environment::Environment;

/// A prefix cache in time fills all that it is given, and a host's memory is not ours alone.
const DEFAULT_CACHE_BYTES: usize = 4 << 30;
/// What the default plan may take of the host, weights included.
const DEFAULT_UTILIZATION: f64 = 0.9;

pub struct Sizes<'a> {
    pub host_bytes: usize,
    pub weight_bytes: usize,
    pub block_bytes: usize,
    pub groups: &'a [CacheGroup],
    pub model_len: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub blocks: usize,
    pub max_model_len: usize,
    /// As vLLM counts them: the full-length sequences that fit, fractions included, times their length.
    pub tokens: usize,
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

pub fn plan(args: &args::Engine, environment: &Environment, sizes: &Sizes) -> Result<Plan> {
    let Sizes { host_bytes, weight_bytes, block_bytes, groups, model_len } = *sizes;
    ensure!(
        weight_bytes < host_bytes,
        "the weights take {}, and this machine has {}. Use a smaller model",
        gib(weight_bytes),
        gib(host_bytes)
    );
    let wanted_len = match args.max_model_len {
        Some(Length::Tokens(length)) => length,
        Some(Length::Auto) | None => model_len,
    };
    ensure!(
        wanted_len <= model_len || environment.allow_long_max_model_len,
        "--max-model-len {wanted_len} is more than the {model_len} tokens that the model is made for. Lower it, add \
         RoPE scaling with --hf-overrides, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
    );

    let (chunk, mut layout) =
        (args.max_num_batched_tokens, CacheLayout { groups: groups.to_vec(), blocks: 0 });
    let needed = layout.blocks_for(wanted_len.min(u32::MAX as usize), chunk).saturating_mul(block_bytes);
    let beside_weights = |share: f64| ((host_bytes as f64 * share) as usize).saturating_sub(weight_bytes);
    let (bytes, setting) = if let Some(blocks) = args.num_gpu_blocks_override {
        let pages = blocks.saturating_mul(args.block_size).get() / PAGE_TOKENS;
        (pages.saturating_mul(block_bytes), "--num-gpu-blocks-override")
    } else if let Some(bytes) = args.kv_cache_memory_bytes {
        (bytes, "--kv-cache-memory-bytes")
    } else if let Some(bytes) = environment.cpu_cache_bytes {
        (bytes, "VLLM_CPU_KVCACHE_SPACE")
    } else if let Some(share) = args.gpu_memory_utilization {
        (beside_weights(share), "--gpu-memory-utilization")
    } else {
        let spare = beside_weights(DEFAULT_UTILIZATION);
        (DEFAULT_CACHE_BYTES.min(spare / 2).max(needed).min(spare), "--kv-cache-memory-bytes")
    };
    if bytes > beside_weights(1.0) {
        tracing::warn!(
            "{setting} allows a KV cache of {}, which this machine cannot hold once it fills",
            gib(bytes)
        );
    }
    layout.blocks = (bytes / block_bytes).min(u32::MAX as usize);

    let fits = layout.longest_sequence(wanted_len.min(u32::MAX as usize), chunk);
    ensure!(
        fits == wanted_len || (fits > 0 && args.max_model_len == Some(Length::Auto)),
        "one sequence of {wanted_len} tokens needs {} of KV cache, but there is {}, which holds {fits}. Raise \
         {setting}, lower --max-model-len, or pass --max-model-len auto",
        gib(needed),
        gib(bytes)
    );
    Ok(Plan {
        blocks: layout.blocks,
        max_model_len: fits,
        tokens: layout.blocks * fits / layout.blocks_for(fits, chunk),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn plan_with(flags: &str, variables: &[(&str, &str)], host_gib: usize) -> Result<(usize, usize), String> {
        let words: Vec<String> = format!("serve m {flags}").split_whitespace().map(String::from).collect();
        let environment =
            Environment::read(variables.iter().map(|&(name, value)| (name.into(), value.into()))).unwrap();
        let sizes = Sizes {
            host_bytes: host_gib << 30,
            weight_bytes: 2048 * MIB,
            block_bytes: MIB,
            groups: &[CacheGroup::Full],
            model_len: 80_000,
        };
        let plan = plan(&args::parse(&words).unwrap().0.engine, &environment, &sizes);
        plan.map(|plan| (plan.blocks, plan.max_model_len)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_default_is_modest_but_holds_one_sequence() {
        assert_eq!(plan_with("--max-model-len 1K", &[], 64), Ok((4096, 1024)));
        assert_eq!(plan_with("--max-model-len 1K", &[], 5), Ok((1280, 1024)));
        assert_eq!(plan_with("", &[], 64), Ok((5000, 80_000)));
        assert_eq!(plan_with("--max-model-len auto", &[], 5), Ok((2560, 40_960)));
    }

    #[test]
    fn each_way_of_sizing_the_cache_wins_over_the_next() {
        let flags = [
            "--num-gpu-blocks-override 3 --block-size 128",
            "--kv-cache-memory-bytes 9M",
            "--gpu-memory-utilization 0.5",
        ];
        let blocks = |first: usize, variables| {
            plan_with(&format!("--max-model-len 64 {}", flags[first..].join(" ")), variables, 8).unwrap().0
        };
        let space = &[("VLLM_CPU_KVCACHE_SPACE", "1")];
        assert_eq!(
            [blocks(0, space), blocks(1, space), blocks(2, space), blocks(2, &[])],
            [24, 9, 1024, 2048]
        );
    }

    #[test]
    fn what_does_not_fit_is_refused_with_the_remedy() {
        let small = plan_with("--max-model-len 1000 --kv-cache-memory-bytes 10M", &[], 8).unwrap_err();
        assert!(
            small.contains("needs 63.0 MiB") && small.contains("holds 160. Raise --kv-cache-memory-bytes"),
            "{small}"
        );
        assert!(plan_with("", &[], 1).unwrap_err().contains("weights take 2.00 GiB"));
        assert!(
            plan_with("--max-model-len 90k", &[], 64).unwrap_err().contains("VLLM_ALLOW_LONG_MAX_MODEL_LEN")
        );
        assert_eq!(
            plan_with("--max-model-len 90k", &[("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")], 64),
            Ok((5625, 90_000))
        );
    }
}
