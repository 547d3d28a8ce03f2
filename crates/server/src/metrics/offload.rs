//! Metrics of the KV cache's tier in host memory, which exist only with it.

use prometheus::{Gauge, IntCounter, Result};
use sconce_engine::OffloadStats;

use super::CacheInfo;
use super::series::Series;

pub struct OffloadMetrics {
    cache: CacheInfo,
    loaded_bytes: IntCounter,
    stored_bytes: IntCounter,
    pub usage: Gauge,
}

impl OffloadMetrics {
    pub fn new(series: &Series, cache: &CacheInfo) -> Result<Self> {
        Ok(Self {
            cache: *cache,
            loaded_bytes: series
                .counter("kv_offload_load_bytes_total", "KV cache copied back from host memory.")?,
            stored_bytes: series
                .counter("kv_offload_store_bytes_total", "KV cache copied to host memory.")?,
            usage: series.gauge(
                "kv_offload_cpu_cache_usage_perc",
                "The share of --kv-offloading-size in use, from 0 to 1.",
            )?,
        })
    }

    pub fn record(&self, stats: OffloadStats) {
        self.loaded_bytes.inc_by((stats.loaded_blocks * self.cache.block_bytes) as u64);
        self.stored_bytes.inc_by((stats.stored_blocks * self.cache.block_bytes) as u64);
        self.usage.set(stats.cached_blocks as f64 / self.cache.host_blocks as f64);
    }
}
