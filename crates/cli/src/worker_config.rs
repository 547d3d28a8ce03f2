//! Resolves the flags and the environment into what a worker takes.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use sconce_worker::{CacheConfig, Placement, WorkerConfig};

use crate::args::ServeArgs;
use crate::drafts::Drafts;
use crate::environment::Environment;

/// The devices that the ranks and replicas run on, with `--device auto` resolved.
pub fn placement(args: &ServeArgs, environment: &Environment) -> Result<Placement> {
    let asked = Placement {
        device: args.loading.device,
        device_ids: args.parallel.device_ids.clone(),
        isa: environment.cpu_isa,
        threads: environment.cpu_threads,
        ranks: args.parallel.parallelism().ranks,
        replicas: args.parallel.replicas(),
    };
    let (placement, remark) = asked.resolve()?;
    remark.inspect(|remark| tracing::warn!("{remark}"));
    Ok(placement)
}

pub fn worker_config(
    args: &ServeArgs,
    environment: &Environment,
    drafts: Option<&Drafts>,
) -> Result<WorkerConfig> {
    let ServeArgs { loading, engine, logs, .. } = args;
    let kv_offload_bytes = args.kv_cache.offload_bytes()?;
    ensure!(
        kv_offload_bytes == 0 || engine.enable_prefix_caching != Some(false),
        "offloading the KV cache keeps prefixes, so it cannot go with --no-enable-prefix-caching"
    );
    Ok(WorkerConfig {
        kv_offload_bytes,
        distributed_timeout: args.parallel.distributed_timeout_seconds,
        dtype: loading.dtype.precision(),
        kv_cache_dtype: engine.kv_cache_dtype.precision(),
        cpu_offload_bytes: loading.cpu_offload_gb,
        max_num_seqs: engine.max_num_seqs.map(NonZeroUsize::get),
        max_num_batched_tokens: engine.max_num_batched_tokens,
        async_scheduling: engine.async_scheduling,
        eager: engine.enforce_eager || engine.optimization_level == 0,
        weight_only_gemm: loading.linear_backend.as_deref() == Some("marlin"),
        batch_invariant: environment.batch_invariant,
        kernel_choices: environment.kernel_choices,
        graph_stats_interval: (logs.cudagraph_metrics && !logs.disable_log_stats)
            .then_some(environment.stats_interval),
        max_drafts: drafts.map_or(0, |drafts| drafts.tokens),
        cache: CacheConfig {
            max_model_len: engine.max_model_len,
            allow_long_max_model_len: environment.allow_long_max_model_len,
            tokens: engine
                .num_gpu_blocks_override
                .map(|blocks| blocks.saturating_mul(engine.block_size).get()),
            bytes: engine.kv_cache_memory_bytes,
            cpu_bytes: environment.cpu_cache_bytes,
            utilization: engine.gpu_memory_utilization,
        },
    })
}

#[cfg(test)]
mod tests {
    use sconce_worker::Length;

    use super::*;

    #[test]
    fn the_cache_s_flags_and_variables_reach_the_worker() {
        let flags = "m --num-gpu-blocks-override 3 --block-size 128 --kv-cache-memory-bytes 9M \
                     --gpu-memory-utilization 0.5 --max-model-len 1K";
        let (args, _) = crate::args::parse_serve(flags).unwrap();
        let variables = [("VLLM_CPU_KVCACHE_SPACE", "1"), ("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")];
        let environment =
            Environment::read(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        let cache = worker_config(&args, &environment.unwrap(), None).unwrap().cache;
        assert_eq!((cache.tokens, cache.bytes, cache.cpu_bytes), (Some(384), Some(9 << 20), Some(1 << 30)));
        assert_eq!((cache.utilization, cache.max_model_len), (Some(0.5), Some(Length::Tokens(1024))));
        assert!(cache.allow_long_max_model_len);
    }
}
