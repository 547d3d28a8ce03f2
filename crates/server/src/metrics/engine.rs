//! Metrics of the engine as a whole.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use prometheus::{Gauge, Histogram, IntCounter, Result};
use sconce_engine::{EngineState, Load, Observer, StepStats};

use super::Metrics;
use super::series::Series;

const HIT_RATE_REQUESTS: usize = 1000;

/// Counters that vLLM has from the start, and which stay at 0 there too without the feature that they count.
const WITHOUT_FEATURE: [(&str, &str); 5] = [
    ("external_prefix_cache_queries_total", "Tokens looked up in an external cache. There is none."),
    ("external_prefix_cache_hits_total", "Tokens found in an external cache. There is none."),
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
    pub image_queries: IntCounter,
    pub image_hits: IntCounter,
    step_tokens: Histogram,
    /// By level.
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

impl Observer for Metrics {
    fn load(&self, load: Load) {
        self.engine.running.set(load.running as f64);
        self.engine.waiting.set(load.waiting as f64);
        self.engine.waiting_for_capacity.set(load.waiting as f64);
        self.engine.cache_usage.set(load.cache_usage);
    }

    fn engine_state(&self, engine_state: EngineState) {
        let state = [None, Some(1), Some(2)].map(|level| engine_state.sleep == level);
        self.engine.sleep.iter().zip(state).for_each(|(gauge, holds)| gauge.set(f64::from(holds)));
    }

    fn image(&self, known: bool) {
        self.engine.image_queries.inc();
        self.engine.image_hits.inc_by(known.into());
    }

    fn adapters(&self, names: [BTreeSet<&str>; 2]) {
        if let Some(adapters) = &self.adapters {
            adapters.record(names);
        }
    }

    fn drafts(&self, made: usize, accepted: usize) {
        self.drafts.iter().for_each(|drafts| drafts.record(made, accepted));
    }

    fn step(&self, step: &StepStats) {
        let engine = &self.engine;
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
    }
}
