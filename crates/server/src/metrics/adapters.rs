//! `vllm:lora_requests_info`, by which routers find the replicas that have an adapter at work.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use prometheus::{GaugeVec, Opts, Registry, Result};

use super::series::register;

pub struct AdapterMetrics {
    info: GaugeVec,
    /// Of its one series.
    labels: Mutex<Option<[String; 2]>>,
}

impl AdapterMetrics {
    pub fn new(registry: &Registry, slots: usize) -> Result<Self> {
        let options =
            Opts::new("vllm:lora_requests_info", "The adapters of requests, and when they last changed.");
        let info = GaugeVec::new(
            options.const_label("max_lora", slots.to_string()),
            &["running_lora_adapters", "waiting_lora_adapters"],
        );
        let metrics = Self { info: register(registry, info)?, labels: Mutex::default() };
        metrics.record(Default::default());
        Ok(metrics)
    }

    pub fn record(&self, names: [BTreeSet<&str>; 2]) {
        let (new, mut labels) = (
            names.map(|names| Vec::from_iter(names).join(",")),
            self.labels.lock().unwrap_or_else(PoisonError::into_inner),
        );
        if labels.as_ref() != Some(&new) {
            // The new series comes first, so that no scrape finds none.
            self.info
                .with_label_values(&new)
                .set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64());
            labels.replace(new).map(|old| self.info.remove_label_values(&old));
        }
    }
}
