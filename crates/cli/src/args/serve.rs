//! The flags of `sconce serve` that do something, in their canonical spelling. Some groups have a file of their own.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use sconce_ops::Precision;
use sconce_worker::{DeviceChoice, Length};

use super::drafts::Drafts;
use super::http::{Http, Security};
use super::kv_cache::KvCache;
use super::logs::Logs;
use super::lora::Lora;
use super::media::Media;
use super::parallel::Parallel;
use super::parsing::Parsing;
use super::pooling::Pooling;
use super::values::{
    Object, Quantization, card_size, count, device, effort_map, fraction, gibibytes, json_object, length,
    limit, positive_limit, quantization, size,
};

#[derive(Args, Debug)]
pub struct ServeArgs {
    /// A hub id or a folder
    #[arg(value_name = "MODEL")]
    pub model_tag: Option<String>,
    /// The same as MODEL
    #[arg(long)]
    pub model: Option<String>,
    /// A YAML file with flag names as keys; the command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Check all that a start would, and print the memory plan, without loading a weight or writing a file
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run, plan for a GPU with this much memory, such as 80G
    #[arg(long, value_name = "BYTES", value_parser = card_size)]
    pub dry_run_gpu: Option<usize>,
    #[command(flatten)]
    pub loading: Loading,
    #[command(flatten)]
    pub engine: Engine,
    #[command(flatten)]
    pub parallel: Parallel,
    #[command(flatten)]
    pub kv_cache: KvCache,
    #[command(flatten)]
    pub drafts: Drafts,
    #[command(flatten)]
    pub chat: Chat,
    #[command(flatten)]
    pub parsing: Parsing,
    #[command(flatten)]
    pub media: Media,
    #[command(flatten)]
    pub pooling: Pooling,
    #[command(flatten)]
    pub lora: Lora,
    #[command(flatten)]
    pub http: Http,
    #[command(flatten)]
    pub security: Security,
    #[command(flatten)]
    pub logs: Logs,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Model")]
pub struct Loading {
    /// auto, cpu, or cuda[:N]
    #[arg(long, default_value = "auto", value_parser = device)]
    pub device: DeviceChoice,
    /// On a GPU, the type of weights, activations and KV cache. On the CPU, of the cache, and whether GEMMs may round to BF16
    #[arg(long, default_value = "auto")]
    pub dtype: Dtype,
    /// `fp8` quantizes a 16-bit checkpoint as it loads. A quantized one is served as it is
    #[arg(long, value_name = "METHOD", value_parser = quantization)]
    pub quantization: Option<Quantization>,
    /// On a GPU, `marlin` never rounds activations to FP8 or FP4. Other names change nothing
    #[arg(long, value_name = "NAME")]
    pub linear_backend: Option<String>,
    /// On a GPU, keep this much of the weights in host memory, starting with experts and the embedding
    #[arg(long, value_name = "GIB", default_value = "0", value_parser = gibibytes)]
    pub cpu_offload_gb: usize,
    /// A branch, tag or commit on the hub
    #[arg(long)]
    pub revision: Option<String>,
    /// A hub id or folder to take the tokenizer and chat template from
    #[arg(long)]
    pub tokenizer: Option<String>,
    /// The revision of the tokenizer
    #[arg(long, value_name = "REVISION")]
    pub tokenizer_revision: Option<String>,
    /// In place of HF_TOKEN and the stored token
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    pub hf_token: Option<String>,
    /// In place of the standard hub cache
    #[arg(long, value_name = "FOLDER")]
    pub download_dir: Option<PathBuf>,
    /// `dummy` makes random weights from the config
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    pub load_format: LoadFormat,
    /// Changes to config.json
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub hf_overrides: Option<Object>,
    /// Short for that key of --hf-overrides
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub rope_scaling: Option<Object>,
    /// Short for that key of --hf-overrides
    #[arg(long, value_name = "BASE")]
    pub rope_theta: Option<f64>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Scheduling and cache")]
pub struct Engine {
    /// Prompt plus output; `auto` is the longest that fits [default: the model's]
    #[arg(long, value_name = "TOKENS", value_parser = length)]
    pub max_model_len: Option<Length>,
    /// Sequences that run at once [default: 256; 1024 from 70 GiB; CPU 128]
    #[arg(long, value_name = "N")]
    pub max_num_seqs: Option<NonZeroUsize>,
    /// Tokens in one step; longer prompts are chunked [default: 2048; 8192 from 70 GiB; CPU 512]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    pub max_num_batched_tokens: Option<usize>,
    /// Reuse the cache of prompts that begin alike [default: on]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub enable_prefix_caching: Option<bool>,
    /// Plan each step before the one before it is collected [default: on a GPU]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub async_scheduling: Option<bool>,
    /// Launch every kernel by itself, without CUDA graphs
    #[arg(long)]
    pub enforce_eager: bool,
    /// Also -O. 0 is --enforce-eager; 1 to 3 are alike
    #[arg(long, value_name = "LEVEL", default_value_t = 2, value_parser = clap::value_parser!(u8).range(..=3))]
    pub optimization_level: u8,
    /// With `priority`, a request with a lower `priority` goes first
    #[arg(long, value_name = "POLICY", default_value = "fcfs")]
    pub scheduling_policy: Policy,
    /// For requests without a seed of their own
    #[arg(long, default_value_t = 0)]
    pub seed: i64,
    /// [default: fp8 if the checkpoint was made for it, or else as --dtype; on the CPU, --dtype wins]
    #[arg(long, value_name = "DTYPE", default_value = "auto", hide_default_value = true)]
    pub kv_cache_dtype: CacheDtype,
    /// Refused if the cache is FP8, and moot if not
    #[arg(long, value_name = "LAYER", num_args = 1..)]
    kv_cache_dtype_skip_layers: Vec<String>,
    /// The size of the KV cache
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub kv_cache_memory_bytes: Option<usize>,
    /// The share of the device's memory for weights, working memory and cache [default on a GPU: 0.92]
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", value_parser = fraction)]
    pub gpu_memory_utilization: Option<f64>,
    /// The size of the KV cache, in blocks of --block-size tokens
    #[arg(long, value_name = "N")]
    pub num_gpu_blocks_override: Option<NonZeroUsize>,
    /// Only the unit of --num-gpu-blocks-override: pages always have 16 tokens
    #[arg(long, value_name = "TOKENS", default_value = "16")]
    pub block_size: NonZeroUsize,
}

impl Engine {
    /// All layers' pages come from one arena, and so have one type.
    pub fn check_skipped_layers(&self, cache: Precision) -> anyhow::Result<()> {
        anyhow::ensure!(
            cache != Precision::Fp8 || self.kv_cache_dtype_skip_layers.iter().all(String::is_empty),
            "--kv-cache-dtype-skip-layers asks for a KV cache with layers of different types, which sconce does not \
             support. Start it without that flag, or with --kv-cache-dtype bfloat16"
        );
        Ok(())
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Prompts and replies")]
pub struct Chat {
    /// A Jinja file, or the template itself
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
    /// Whether the template gets content as a string or as a list of parts
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    pub chat_template_content_format: ContentFormat,
    /// Variables for the template
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub default_chat_template_kwargs: Option<Object>,
    /// Let a request bring its own template
    #[arg(long)]
    pub trust_request_chat_template: bool,
    /// Keep tools out of the prompt when tool_choice is none
    #[arg(long)]
    pub exclude_tools_when_tool_choice_none: bool,
    /// What the template gets in place of a request's reasoning effort, such as {"xhigh": "high"}
    #[arg(long, value_name = "JSON", value_parser = effort_map)]
    pub reasoning_effort_map: Option<BTreeMap<String, String>>,
    /// The effort of a Messages request with thinking disabled. `auto` is none, or low if the template lacks that
    #[arg(long, value_name = "EFFORT", default_value = "auto")]
    #[arg(value_parser = ["auto", "none", "low", "medium", "high", "xhigh", "max"])]
    pub anthropic_disabled_thinking_effort: String,
    /// For /tokenize, /detokenize and count_tokens; 0 lifts it [default: twice --max-model-len, at least 128K]
    #[arg(long, value_name = "TOKENS", value_parser = positive_limit)]
    pub max_tokenize_tokens: Option<usize>,
    /// What replies have as their system_fingerprint
    #[arg(long, value_name = "MODE", default_value = "full")]
    pub fingerprint_mode: FingerprintMode,
    /// With --fingerprint-mode custom
    #[arg(long, value_name = "TEXT")]
    pub fingerprint_value: Option<String>,
    /// The role of replies
    #[arg(long, value_name = "ROLE", default_value = "assistant")]
    pub response_role: String,
    /// Sampling defaults: `auto` reads the model's, `vllm` none, and a folder its generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub generation_config: String,
    /// Changes to those defaults
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub override_generation_config: Option<Object>,
    /// Alternatives that a request may ask for; -1 lifts the limit
    #[arg(long, value_name = "N", default_value = "20", value_parser = limit)]
    pub max_logprobs: usize,
    /// Report scores from before or after sampling's adjustments
    #[arg(long, value_name = "MODE", default_value = "raw_logprobs")]
    pub logprobs_mode: LogprobsMode,
    /// Write logprob tokens as token_id:N
    #[arg(long)]
    pub return_tokens_as_token_ids: bool,
    /// Report cached tokens in usage
    #[arg(long)]
    pub enable_prompt_tokens_details: bool,
    /// Put usage in every stream
    #[arg(long)]
    pub enable_force_include_usage: bool,
    /// Tokens in each chunk of a stream
    #[arg(long, value_name = "TOKENS", default_value = "1")]
    pub stream_interval: NonZeroUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Dtype {
    Auto,
    Bfloat16,
    #[value(alias = "half")]
    Float16,
    #[value(alias = "float")]
    Float32,
}

impl Dtype {
    pub fn precision(self) -> Option<Precision> {
        match self {
            Self::Auto => None,
            Self::Bfloat16 => Some(Precision::Bf16),
            Self::Float16 => Some(Precision::F16),
            Self::Float32 => Some(Precision::F32),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum CacheDtype {
    Auto,
    #[value(alias = "fp8_e4m3")]
    Fp8,
    Bfloat16,
    Float16,
    Float32,
}

impl CacheDtype {
    pub fn precision(self) -> Option<Precision> {
        match self {
            Self::Auto => None,
            Self::Fp8 => Some(Precision::Fp8),
            Self::Bfloat16 => Some(Precision::Bf16),
            Self::Float16 => Some(Precision::F16),
            Self::Float32 => Some(Precision::F32),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LoadFormat {
    Auto,
    /// vLLM's other names are ways of reading the same files
    #[value(aliases = ["hf", "fastsafetensors", "runai_streamer", "instanttensor"])]
    Safetensors,
    Dummy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum FingerprintMode {
    /// The version, and a hash of the settings that replies depend on
    #[value(alias = "hash")]
    Full,
    Custom,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Policy {
    Fcfs,
    Priority,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ContentFormat {
    Auto,
    String,
    Openai,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum LogprobsMode {
    RawLogprobs,
    RawLogits,
    ProcessedLogprobs,
    ProcessedLogits,
}
