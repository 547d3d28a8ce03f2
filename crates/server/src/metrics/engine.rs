//! Metrics of the engine as a whole.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prometheus::{Gauge, Histogram, IntCounter, Result};
use sconce_engine::{CacheEvent, EngineState, Load, Observer, StepStats};

use super::series::Series;
use super::{AdapterMetrics, ReplicaMetrics};
use crate::Publisher;

const HIT_RATE_REQUESTS: usize = 1000;

/// Counters that vLLM has from the start, and which stay at 0 there too without the feature that they count.
const WITHOUT_FEATURE: [(&str, &str); 3] = [
    ("estimated_flops_per_gpu_total", "Not estimated."),
    ("estimated_read_bytes_per_gpu_total", "Not estimated."),
    ("estimated_write_bytes_per_gpu_total", "Not estimated."),
];

pub struct EngineMetrics {
    pub running: Gauge,
    pub waiting: Gauge,
    waiting_for_capacity: Gauge,
    pub cache_usage: Gauge,
    pub preemptions: IntCounter,
    prefix_queries: IntCounter,
    prefix_hits: IntCounter,
    pub external_queries: IntCounter,
    pub external_hits: IntCounter,
    pub image_queries: IntCounter,
    pub image_hits: IntCounter,
    step_tokens: Histogram,
    /// One gauge for each level of sleep, of which 0 is awake.
    sleep: [Gauge; 3],
    recent_lookups: Mutex<VecDeque<(usize, usize)>>,
}

impl EngineMetrics {
    pub fn new(series: &Series) -> Result<Self> {
        for (name, help) in WITHOUT_FEATURE {
            series.counter(name, help)?;
        }
        let states = ["awake", "weights_offloaded", "discard_all"];
        let sleep = series.gauges(
            "engine_sleep_state",
            "1 for the state that the engine is in.",
            "sleep_state",
            states,
        )?;
        sleep[0].set(1.0);
        let [waiting_for_capacity, _] = series.gauges(
            "num_requests_waiting_by_reason",
            "Queued sequences, by cause.",
            "reason",
            ["capacity", "deferred"],
        )?;
        let step_sizes: Vec<f64> =
            [1].into_iter().chain((3..=14).map(|power| 1 << power)).map(f64::from).collect();
        Ok(Self {
            running: series.gauge("num_requests_running", "Sequences in the running batch.")?,
            waiting: series.gauge("num_requests_waiting", "Queued sequences.")?,
            waiting_for_capacity,
            sleep,
            cache_usage: series
                .gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.")?,
            preemptions: series
                .counter("num_preemptions_total", "Sequences put back in the queue for lack of memory.")?,
            prefix_queries: series
                .counter("prefix_cache_queries_total", "Tokens looked up in the prefix cache.")?,
            prefix_hits: series.counter("prefix_cache_hits_total", "Tokens found in the prefix cache.")?,
            external_queries: series.counter(
                "external_prefix_cache_queries_total",
                "Tokens that the device lacked, looked up in host memory.",
            )?,
            external_hits: series
                .counter("external_prefix_cache_hits_total", "Tokens found in host memory.")?,
            image_queries: series.counter("mm_cache_queries_total", "Images that requests have brought.")?,
            image_hits: series.counter("mm_cache_hits_total", "Images that were already encoded.")?,
            step_tokens: series.histogram(
                "iteration_tokens_total",
                "Tokens computed in one step.",
                &step_sizes,
            )?,
            recent_lookups: Mutex::default(),
        })
    }

    fn recent_lookups(&self) -> MutexGuard<'_, VecDeque<(usize, usize)>> {
        self.recent_lookups.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn recent_hit_rate(&self) -> f64 {
        let (queried, found) =
            self.recent_lookups().iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        found as f64 / queried.max(1) as f64
    }
}

pub struct EngineObserver {
    pub replica: usize,
    pub(super) metrics: Arc<ReplicaMetrics>,
    pub adapters: Option<Arc<AdapterMetrics>>,
    pub publisher: Option<Publisher>,
}

impl Observer for EngineObserver {
    fn load(&self, load: Load) {
        self.metrics.engine.running.set(load.running as f64);
        self.metrics.engine.waiting.set(load.waiting as f64);
        self.metrics.engine.waiting_for_capacity.set(load.waiting as f64);
        self.metrics.engine.cache_usage.set(load.cache_usage);
    }

    fn engine_state(&self, engine_state: EngineState) {
        let state = [None, Some(1), Some(2)].map(|level| engine_state.sleep == level);
        self.metrics.engine.sleep.iter().zip(state).for_each(|(gauge, holds)| gauge.set(f64::from(holds)));
    }

    fn image(&self, known: bool) {
        self.metrics.engine.image_queries.inc();
        self.metrics.engine.image_hits.inc_by(known.into());
    }

    fn adapters(&self, names: [BTreeSet<&str>; 2]) {
        if let Some(adapters) = &self.adapters {
            adapters.record(self.replica, names);
        }
    }

    fn drafts(&self, made: usize, accepted: usize) {
        self.metrics.drafts.iter().for_each(|drafts| drafts.record(made, accepted));
    }

    fn step(&self, step: &StepStats) {
        let engine = &self.metrics.engine;
        if step.tokens > 0 {
            engine.step_tokens.observe(step.tokens as f64);
        }
        engine.preemptions.inc_by(step.preemptions as u64);
        for &(queried, found) in &step.prefix_lookups {
            engine.prefix_queries.inc_by(queried as u64);
            engine.prefix_hits.inc_by(found as u64);
            let mut recent = engine.recent_lookups();
            recent.truncate(HIT_RATE_REQUESTS - 1);
            recent.push_front((queried, found));
        }
        if let Some((offload, stats)) = self.metrics.offload.as_ref().zip(step.offload) {
            offload.record(stats);
            engine
                .external_queries
                .inc_by(step.prefix_lookups.iter().map(|(queried, found)| (queried - found) as u64).sum());
            engine.external_hits.inc_by(step.restored_tokens as u64);
        }
    }

    fn wants_cache_events(&self) -> bool {
        self.publisher.is_some()
    }

    fn cache_events(&self, events: Vec<CacheEvent>) {
        if let Some(publisher) = &self.publisher {
            publisher.publish(events);
        }
    }
}

/// A replica that has been removed has no load.
impl Drop for EngineObserver {
    fn drop(&mut self) {
        self.load(Load::default());
        self.adapters(Default::default());
        self.metrics.offload.iter().for_each(|offload| offload.usage.set(0.0));
    }
}
