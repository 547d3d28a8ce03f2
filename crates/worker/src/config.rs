//! What the user has asked of a worker. `None` leaves a choice to the device and the model.

use std::time::Duration;

use anyhow::{Result, ensure};
use sconce_ops::Precision;
use sconce_ops::plan::{KernelChoices, Paths};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// The most that fits.
    Auto,
    Tokens(usize),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct WorkerConfig {
    pub dtype: Option<Precision>,
    pub kv_cache_dtype: Option<Precision>,
    pub cpu_offload_bytes: usize,
    pub max_num_seqs: Option<usize>,
    pub max_num_batched_tokens: Option<usize>,
    pub async_scheduling: Option<bool>,
    /// Whether to do without CUDA graphs.
    pub eager: bool,
    /// Whether quantized weights only ever meet activations that are not.
    pub weight_only_gemm: bool,
    /// Whether a GPU is to give a request the same bits in any batch. A CPU always does.
    pub batch_invariant: bool,
    /// Without them, a GPU times its kernels at start.
    pub kernel_choices: Option<KernelChoices>,
    /// How often to log the use of graphs.
    pub graph_stats_interval: Option<Duration>,
    /// The most drafts of one sequence in one step.
    pub max_drafts: usize,
    pub cache: CacheConfig,
    /// The size of the cache's tier in host memory, for all ranks of one replica.
    pub kv_offload_bytes: usize,
    /// How long to wait for other ranks and for a trainer, outside steps. `None` is ten minutes.
    pub distributed_timeout: Option<Duration>,
}

impl WorkerConfig {
    pub(crate) fn patience(&self) -> Duration {
        self.distributed_timeout.unwrap_or(Duration::from_secs(600))
    }

    /// All the kernel paths that a GPU may take.
    pub(crate) fn paths(&self) -> Paths {
        match self.batch_invariant {
            true => Paths::batch_invariant(),
            false => Paths::default(),
        }
    }
}

/// Of the four ways to size the cache, each wins over the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheConfig {
    pub max_model_len: Option<Length>,
    pub allow_long_max_model_len: bool,
    pub tokens: Option<usize>,
    pub bytes: Option<usize>,
    /// A GPU ignores it.
    pub cpu_bytes: Option<usize>,
    pub utilization: Option<f64>,
}

impl CacheConfig {
    /// The longest sequence to serve, if memory allows.
    pub fn wanted_length(&self, model_len: usize) -> Result<usize> {
        let Some(Length::Tokens(length)) = self.max_model_len else { return Ok(model_len) };
        ensure!(
            length <= model_len || self.allow_long_max_model_len,
            "--max-model-len {length} is more than the {model_len} tokens that the model is made for. Lower it, add \
             RoPE scaling with --hf-overrides, or set VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"
        );
        Ok(length)
    }
}
