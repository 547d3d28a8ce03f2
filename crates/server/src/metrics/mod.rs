//! `/metrics`, under vLLM's names, labels and buckets.

mod adapters;
mod drafts;
mod engine;
mod http;
mod requests;
mod series;
mod stats_line;
mod tools;

use std::collections::HashMap;

use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use sconce_engine::QueueFull;

use self::adapters::AdapterMetrics;
use self::drafts::DraftMetrics;
use self::engine::EngineMetrics;
use self::http::HttpMetrics;
use self::requests::RequestMetrics;
use self::series::Series;
use self::tools::ToolMetrics;
pub(crate) use self::tools::{Dialect, ToolOutcomes};

/// The cache's settings, which `vllm:cache_config_info` reports as labels.
#[derive(Clone, Copy)]
pub struct CacheInfo {
    /// As the stats line names it: CPU or GPU.
    pub device: &'static str,
    pub blocks: usize,
    pub tokens: usize,
    pub dtype: &'static str,
    pub prefix_caching: bool,
    pub memory_utilization: Option<f64>,
}

pub struct Metrics {
    registry: Registry,
    pub(crate) cache: CacheInfo,
    engine: EngineMetrics,
    drafts: Option<DraftMetrics>,
    adapters: Option<AdapterMetrics>,
    requests: RequestMetrics,
    /// For requests, and for tokens.
    rejections: [IntCounter; 2],
    pub(crate) request_memory: IntGauge,
    pub(crate) http: HttpMetrics,
    pub(crate) tools: ToolMetrics,
}

impl Metrics {
    pub fn new(
        model_name: &str,
        max_model_len: usize,
        cache: &CacheInfo,
        most_drafts: Option<usize>,
    ) -> prometheus::Result<Self> {
        let registry = Registry::new();
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;
        register_cache_info(&registry, cache)?;
        let series = Series::for_model(&registry, model_name);
        let rejections =
            Opts::new("vllm:admission_rejections_total", "Requests that a full queue has refused.");
        let rejections = IntCounterVec::new(rejections.const_label("model_name", model_name), &["reason"]);
        let rejections = series::register(&registry, rejections)?;
        let request_memory = IntGauge::new(
            "sconce_request_memory_bytes",
            "Host memory that is charged to --request-memory-bytes.",
        );
        Ok(Self {
            request_memory: series::register(&registry, request_memory)?,
            rejections: ["max_num_queued_reqs", "max_num_queued_tokens"]
                .map(|reason| rejections.with_label_values(&[reason])),
            cache: *cache,
            engine: EngineMetrics::new(&series)?,
            drafts: most_drafts.map(|most| DraftMetrics::new(&series, most)).transpose()?,
            adapters: None,
            requests: RequestMetrics::new(&series, max_model_len)?,
            http: HttpMetrics::new(&registry)?,
            tools: ToolMetrics::new(&registry, model_name)?,
            registry,
        })
    }

    /// For a model that has so many slots for adapters, or 0.
    pub fn with_adapters(self, slots: usize) -> prometheus::Result<Self> {
        Ok(Self {
            adapters: (slots > 0).then(|| AdapterMetrics::new(&self.registry, slots)).transpose()?,
            ..self
        })
    }

    pub(crate) fn count_rejection(&self, full: QueueFull) {
        self.rejections[usize::from(matches!(full, QueueFull::Tokens(_)))].inc();
    }

    pub(crate) fn render(&self) -> prometheus::Result<String> {
        let mut families = self.registry.gather();
        families.iter_mut().for_each(http::sizes_to_summaries);
        TextEncoder::new().encode_to_string(&families)
    }
}

fn register_cache_info(registry: &Registry, cache: &CacheInfo) -> prometheus::Result<()> {
    // Dashboards match these as Python prints them.
    let labels = [
        ("engine", "0".to_owned()),
        ("block_size", sconce_engine::PAGE_TOKENS.to_string()),
        ("num_gpu_blocks", cache.blocks.to_string()),
        ("kv_cache_size_tokens", cache.tokens.to_string()),
        ("cache_dtype", cache.dtype.to_owned()),
        ("enable_prefix_caching", if cache.prefix_caching { "True" } else { "False" }.to_owned()),
        (
            "gpu_memory_utilization",
            cache.memory_utilization.map_or("None".to_owned(), |share| share.to_string()),
        ),
    ];
    let labels: HashMap<String, String> =
        labels.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
    let info = IntGauge::with_opts(
        Opts::new("vllm:cache_config_info", "The KV cache's settings.").const_labels(labels),
    )?;
    info.set(1);
    registry.register(Box::new(info))
}
