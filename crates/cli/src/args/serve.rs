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
    /// A model's id on the Hugging Face hub, or a folder
    #[arg(value_name = "MODEL")]
    pub model_tag: Option<String>,
    /// The same as MODEL
    #[arg(long)]
    pub model: Option<String>,
    /// A YAML file with flag names as keys; the command line wins
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Check the flags and the model, print the memory plan and exit. No weight is loaded
    #[arg(long)]
    pub dry_run: bool,
    /// Do a dry run for a GPU with this much memory, such as 80G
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
    /// Where the model runs: auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = device)]
    pub device: DeviceChoice,
    /// On a GPU, the type of weights, activations and KV cache. On the CPU, the type of the cache;
    /// float32 also keeps GEMMs from rounding their inputs to BF16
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
    /// A branch, tag or commit for the tokenizer
    #[arg(long, value_name = "REVISION")]
    pub tokenizer_revision: Option<String>,
    /// The token for the hub [default: HF_TOKEN, or the stored token]
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    pub hf_token: Option<String>,
    /// Where downloads are cached [default: the standard Hugging Face cache]
    #[arg(long, value_name = "FOLDER")]
    pub download_dir: Option<PathBuf>,
    /// `dummy` makes random weights from the config
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    pub load_format: LoadFormat,
    /// Keys that override those of config.json
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub hf_overrides: Option<Object>,
    /// Sets rope_scaling in --hf-overrides
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub rope_scaling: Option<Object>,
    /// Sets rope_theta in --hf-overrides
    #[arg(long, value_name = "BASE")]
    pub rope_theta: Option<f64>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Scheduling and cache")]
pub struct Engine {
    /// The most tokens of prompt and output together; `auto` is the most that fit [default: the model's]
    #[arg(long, value_name = "TOKENS", value_parser = length)]
    pub max_model_len: Option<Length>,
    /// The most sequences that run at once [default: 256; 1024 on a GPU of 70 GiB or more; 128 on the CPU]
    #[arg(long, value_name = "N")]
    pub max_num_seqs: Option<NonZeroUsize>,
    /// The most tokens in one step; longer prompts are chunked
    /// [default: 2048; 8192 on a GPU of 70 GiB or more; 512 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    pub max_num_batched_tokens: Option<usize>,
    /// Reuse the KV cache of prompts with a common prefix [default: on]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub enable_prefix_caching: Option<bool>,
    /// Schedule the next step while the current one runs [default: on for a GPU, off for the CPU]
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
    /// The random seed for requests without one of their own
    #[arg(long, default_value_t = 0)]
    pub seed: i64,
    /// The type of the KV cache. `auto` is fp8 if the checkpoint has scales for that, and otherwise follows
    /// --dtype. On the CPU, a --dtype other than `auto` comes first
    #[arg(long, value_name = "DTYPE", default_value = "auto")]
    pub kv_cache_dtype: CacheDtype,
    /// Refused with an FP8 cache, and without effect otherwise
    #[arg(long, value_name = "LAYER", num_args = 1..)]
    kv_cache_dtype_skip_layers: Vec<String>,
    /// The size of the KV cache, in place of --gpu-memory-utilization
    #[arg(long, value_name = "BYTES", value_parser = size)]
    pub kv_cache_memory_bytes: Option<usize>,
    /// The share of the device's memory for weights, working memory and cache [default on a GPU: 0.92]
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", value_parser = fraction)]
    pub gpu_memory_utilization: Option<f64>,
    /// The size of the KV cache, in blocks of --block-size tokens
    #[arg(long, value_name = "N")]
    pub num_gpu_blocks_override: Option<NonZeroUsize>,
    /// The unit of --num-gpu-blocks-override, and nothing else: the cache's pages always have 16 tokens
    #[arg(long, value_name = "TOKENS", default_value = "16")]
    pub block_size: NonZeroUsize,
}

impl Engine {
    /// `--max-model-len`, if it is given as a number.
    pub fn stated_max_model_len(&self) -> Option<usize> {
        match self.max_model_len {
            Some(Length::Tokens(length)) => Some(length),
            _ => None,
        }
    }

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
    /// The chat template, as a Jinja file or as text [default: the model's]
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<String>,
    /// Whether the template gets content as a string or as a list of parts
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    pub chat_template_content_format: ContentFormat,
    /// Variables for the chat template, which a request may override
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
    /// The reasoning effort of a /v1/messages request with thinking disabled. `auto` is none, or low if the
    /// template lacks that
    #[arg(long, value_name = "EFFORT", default_value = "auto")]
    #[arg(value_parser = ["auto", "none", "low", "medium", "high", "xhigh", "max"])]
    pub anthropic_disabled_thinking_effort: String,
    /// The most tokens for /tokenize, /detokenize and count_tokens; 0 is no limit
    /// [default: twice --max-model-len, at least 128K]
    #[arg(long, value_name = "TOKENS", value_parser = positive_limit)]
    pub max_tokenize_tokens: Option<usize>,
    /// What replies have as their system_fingerprint
    #[arg(long, value_name = "MODE", default_value = "full")]
    pub fingerprint_mode: FingerprintMode,
    /// The system_fingerprint for --fingerprint-mode custom
    #[arg(long, value_name = "TEXT")]
    pub fingerprint_value: Option<String>,
    /// The `role` of chat replies
    #[arg(long, value_name = "ROLE", default_value = "assistant")]
    pub response_role: String,
    /// Sampling defaults: `auto` reads the model's, `vllm` none, and a folder its generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub generation_config: String,
    /// Keys that override the sampling defaults, such as {"temperature": 0.2}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub override_generation_config: Option<Object>,
    /// The most top logprobs that a request may ask for; -1 is no limit
    #[arg(long, value_name = "N", default_value = "20", value_parser = limit)]
    pub max_logprobs: usize,
    /// Report logprobs or logits, from before (raw) or after (processed) penalties, temperature and filters
    #[arg(long, value_name = "MODE", default_value = "raw_logprobs")]
    pub logprobs_mode: LogprobsMode,
    /// Write logprob tokens as token_id:N
    #[arg(long)]
    pub return_tokens_as_token_ids: bool,
    /// Report cached tokens in usage
    #[arg(long)]
    pub enable_prompt_tokens_details: bool,
    /// Report usage in every stream, even if the request does not ask for it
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
    /// Also hf, fastsafetensors, runai_streamer and instanttensor, which read the same files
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
