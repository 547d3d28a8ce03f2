//! `vllm:lora_requests_info`, by which routers find the replicas that have an adapter at work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use prometheus::{GaugeVec, Opts, Registry, Result};

use super::series::register;
use crate::app::since_epoch;

pub struct AdapterMetrics {
    info: GaugeVec,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// For each replica, the adapters of its running requests and those of its waiting ones.
    names: BTreeMap<usize, [Vec<String>; 2]>,
    /// The labels of the one series, which has no `engine` label.
    labels: Option<[String; 2]>,
}

impl AdapterMetrics {
    pub fn new(registry: &Registry, slots: usize) -> Result<Self> {
        let options =
            Opts::new("vllm:lora_requests_info", "The adapters of requests, and when they last changed.");
        let info = GaugeVec::new(
            options.const_label("max_lora", slots.to_string()),
            &["running_lora_adapters", "waiting_lora_adapters"],
        );
        let metrics = Self { info: register(registry, info)?, state: Mutex::default() };
        metrics.record(0, Default::default());
        Ok(metrics)
    }

    pub fn record(&self, replica: usize, own: [BTreeSet<&str>; 2]) {
        let State { names, labels } = &mut *self.state.lock().unwrap_or_else(PoisonError::into_inner);
        names.insert(replica, own.map(|names| names.into_iter().map(String::from).collect()));
        let new = [0, 1].map(|which| {
            let all = BTreeSet::from_iter(names.values().flat_map(|names| &names[which]).map(String::as_str));
            Vec::from_iter(all).join(",")
        });
        if labels.as_ref() != Some(&new) {
            // The new series comes first, so that no scrape finds none.
            self.info.with_label_values(&new).set(since_epoch().as_secs_f64());
            labels.replace(new).map(|old| self.info.remove_label_values(&old));
        }
    }
}
