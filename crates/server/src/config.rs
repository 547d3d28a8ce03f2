//! The server's settings, which the command line fills in.

use std::collections::BTreeMap;
use std::time::Duration;

use sconce_engine::{LogprobsMode, MemoryBudget, QueueLimits};

use crate::{Adapters, Cors, KvEventsConfig, MediaConfig, Tls, TraceConfig};

#[derive(Default)]
pub struct ServerConfig {
    /// The model as it was given on the command line.
    pub model: String,
    /// Not empty. Replies carry the first.
    pub served_names: Vec<String>,
    pub adapters: Option<Adapters>,
    pub api_keys: Vec<String>,
    pub max_stop_strings: usize,
    pub max_prompts: usize,
    /// `None` is the default, which depends on the model.
    pub max_tokenize_tokens: Option<usize>,
    pub media: MediaConfig,
    pub queue: QueueLimits,
    pub memory: MemoryBudget,
    /// The ranks of each replica.
    pub tensor_parallel_size: usize,
    pub kv_events: Option<KvEventsConfig>,
    /// Whether a trainer may send weights over NCCL.
    pub weight_transfer: bool,

    pub fingerprint: Option<String>,
    pub response_role: String,
    /// From a request's reasoning effort to the one that the template gets.
    pub effort_map: BTreeMap<String, String>,
    /// `None` leaves it to the template.
    pub disabled_thinking_effort: Option<String>,
    pub logprobs_mode: LogprobsMode,
    pub trust_request_chat_template: bool,
    pub trust_request_mm_kwargs: bool,
    pub exclude_tools_when_tool_choice_none: bool,
    pub tokens_as_ids: bool,
    pub prompt_tokens_details: bool,
    pub force_include_usage: bool,
    pub stream_interval: usize,
    pub sse_keep_alive: Option<Duration>,

    pub dev_mode: bool,
    /// Whether clients may abort requests by their ids.
    pub scale_out: bool,
    pub store_responses: bool,
    pub track_load: bool,
    pub request_id_headers: bool,
    pub openapi: bool,
    pub tls: Option<Tls>,
    pub cors: Option<Cors>,
    /// Empty, or with a `/` at its start and none at its end.
    pub root_path: String,
    /// How long a connection waits for its next request.
    pub keep_alive: Duration,
    /// How long a client may stop sending or reading.
    pub client_timeout: Duration,
    pub step_timeout: Duration,
    pub shutdown_timeout: Duration,

    /// `None` turns the access log off; otherwise these paths are left out of it.
    pub access_log_except: Option<Vec<String>>,
    pub stats_interval: Option<Duration>,
    pub log_requests: bool,
    pub log_outputs: bool,
    pub max_log_len: Option<usize>,
    pub traces: Option<TraceConfig>,
}
