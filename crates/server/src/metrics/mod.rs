//! `/metrics`, under vLLM's names, labels and buckets.

mod adapters;
mod drafts;
mod engine;
mod http;
mod offload;
mod requests;
mod series;
mod stats_line;
mod tools;

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};

use prometheus::{IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};
use sconce_chat::Recorder;
use sconce_engine::{Observer, QueueFull};

use self::adapters::AdapterMetrics;
use self::drafts::DraftMetrics;
use self::engine::{EngineMetrics, EngineObserver};
use self::http::HttpMetrics;
use self::offload::OffloadMetrics;
use self::requests::RequestMetrics;
use self::series::Series;
use self::tools::ToolMetrics;
pub(crate) use self::tools::ToolOutcomes;
use crate::Publisher;

/// The cache's settings, which `vllm:cache_config_info` reports as labels.
#[derive(Clone, Copy, Default)]
pub struct CacheInfo {
    /// As the stats line names it: CPU or GPU.
    pub device: &'static str,
    pub blocks: usize,
    pub tokens: usize,
    pub dtype: &'static str,
    pub prefix_caching: bool,
    pub memory_utilization: Option<f64>,
    /// The blocks of the tier in host memory, or 0.
    pub host_blocks: usize,
    /// A block's size on all ranks together.
    pub block_bytes: usize,
}

/// The series with one `engine` label. They outlast a replica that is removed, so that no counter falls.
struct ReplicaMetrics {
    engine: EngineMetrics,
    drafts: Option<DraftMetrics>,
    offload: Option<OffloadMetrics>,
    requests: RequestMetrics,
}

pub struct Metrics {
    registry: Registry,
    pub(crate) cache: CacheInfo,
    model_name: String,
    max_model_len: usize,
    most_drafts: Option<usize>,
    replicas: RwLock<Vec<Arc<ReplicaMetrics>>>,
    adapters: Option<Arc<AdapterMetrics>>,
    /// Refusals by the queue's limit on requests, and by its limit on tokens.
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
        let rejections =
            Opts::new("vllm:admission_rejections_total", "Requests that a full queue has refused.");
        let rejections = IntCounterVec::new(rejections.const_label("model_name", model_name), &["reason"]);
        let rejections = series::register(&registry, rejections)?;
        let request_memory = IntGauge::new(
            "sconce_request_memory_bytes",
            "Host memory that is charged to --request-memory-bytes.",
        );
        let metrics = Self {
            request_memory: series::register(&registry, request_memory)?,
            rejections: ["max_num_queued_reqs", "max_num_queued_tokens"]
                .map(|reason| rejections.with_label_values(&[reason])),
            cache: *cache,
            model_name: model_name.into(),
            max_model_len,
            most_drafts,
            replicas: RwLock::default(),
            adapters: None,
            http: HttpMetrics::new(&registry)?,
            tools: ToolMetrics::new(&registry, model_name)?,
            registry,
        };
        metrics.register_replica(0).map(|_| metrics)
    }

    /// Registers the series of this replica and of all before it, unless they exist.
    fn register_replica(&self, replica: usize) -> prometheus::Result<Arc<ReplicaMetrics>> {
        let mut replicas = self.replicas.write().unwrap_or_else(PoisonError::into_inner);
        for index in replicas.len()..=replica {
            register_cache_info(&self.registry, &self.cache, index)?;
            let series = Series::for_replica(&self.registry, &self.model_name, index);
            replicas.push(Arc::new(ReplicaMetrics {
                engine: EngineMetrics::new(&series)?,
                drafts: self.most_drafts.map(|most| DraftMetrics::new(&series, most)).transpose()?,
                offload: (self.cache.host_blocks > 0)
                    .then(|| OffloadMetrics::new(&series, &self.cache))
                    .transpose()?,
                requests: RequestMetrics::new(&series, self.max_model_len)?,
            }));
        }
        Ok(replicas[replica].clone())
    }

    fn replica(&self, replica: usize) -> Option<Arc<ReplicaMetrics>> {
        self.replicas.read().unwrap_or_else(PoisonError::into_inner).get(replica).cloned()
    }

    /// The observer for this replica's engine.
    pub fn observer(
        &self,
        replica: usize,
        publisher: Option<Publisher>,
    ) -> prometheus::Result<Arc<dyn Observer>> {
        let (metrics, adapters) = (self.register_replica(replica)?, self.adapters.clone());
        Ok(Arc::new(EngineObserver { replica, metrics, adapters, publisher }))
    }

    /// The recorder for this replica's requests. It records nothing until the replica's series are registered.
    pub(crate) fn recorder(&self, replica: usize) -> Arc<dyn Recorder> {
        self.replica(replica).map_or_else(|| Arc::new(()) as _, |metrics| metrics as _)
    }

    /// Adds the metric of LoRA adapters, unless the model has no slots for them.
    pub fn with_adapters(self, slots: usize) -> prometheus::Result<Self> {
        Ok(Self {
            adapters: (slots > 0)
                .then(|| AdapterMetrics::new(&self.registry, slots).map(Arc::new))
                .transpose()?,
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

fn register_cache_info(registry: &Registry, cache: &CacheInfo, replica: usize) -> prometheus::Result<()> {
    // Dashboards match these as Python prints them.
    let labels = [
        ("engine", replica.to_string()),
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
