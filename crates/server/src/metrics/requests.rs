//! Metrics of single requests: tokens, latencies and endings. As in vLLM, each choice counts as a request.

use std::time::{Duration, Instant};

use prometheus::{Histogram, IntCounter, Result};
use sconce_chat::{ChoiceRecord, End, Recorder};

use super::ReplicaMetrics;
use super::series::Series;

#[rustfmt::skip]
mod buckets {
    pub const FIRST_TOKEN: &[f64] = &[
        0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1., 2.5, 5., 7.5, 10., 20., 40., 80.,
        160., 640., 2560.,
    ];
    pub const TOKEN: &[f64] =
        &[0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1., 2.5, 5., 7.5, 10., 20., 40., 80.];
    pub const REQUEST: &[f64] =
        &[0.3, 0.5, 0.8, 1., 1.5, 2., 2.5, 5., 10., 15., 20., 30., 40., 50., 60., 120., 240., 480., 960., 1920., 7680.];
    pub const CHOICES: &[f64] = &[1., 2., 5., 10., 20.];
    pub const PREEMPTIONS: &[f64] = &[1., 2., 3., 4., 5., 10., 20.];
}

const ENDS: [&str; 5] = [
    End::Stop(None).name(),
    End::Length.name(),
    End::Abort.name(),
    End::Error.name(),
    End::Repetition.name(),
];

pub struct RequestMetrics {
    prompt_tokens: IntCounter,
    pub computed_prompt_tokens: IntCounter,
    cached_prompt_tokens: IntCounter,
    /// The cached tokens from the device, and those from host memory, each under two names.
    cached_by_source: [[IntCounter; 2]; 2],
    pub generation_tokens: IntCounter,
    ends: [IntCounter; ENDS.len()],
    time_to_first_token: Histogram,
    inter_token_latency: Histogram,
    time_per_output_token: Histogram,
    total_time: Histogram,
    queue_time: Histogram,
    inference_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    prompt_length: Histogram,
    computed_length: Histogram,
    output_length: Histogram,
    longest_output: Histogram,
    max_tokens: Histogram,
    n: Histogram,
    preemptions: Histogram,
}

impl RequestMetrics {
    pub fn new(series: &Series, max_model_len: usize) -> Result<Self> {
        let lengths = (0..).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
        let lengths: Vec<f64> = lengths.take_while(|&length| length <= max_model_len as f64).collect();
        let length = |name: &str, help: &str| series.histogram(name, help, &lengths);
        let phase = |name: &str, help: &str| series.histogram(name, help, buckets::REQUEST);
        let sources = ["local_compute", "local_cache_hit", "external_kv_transfer"];
        let [computed, hit, external] = series.counters(
            "prompt_tokens_by_source_total",
            "Prompt tokens, by origin.",
            "source",
            sources,
        )?;
        let tiers = ["device", "host", "p2p", "disk", "external_unspecified"];
        let [device, host, ..] = series.counters(
            "prompt_tokens_cached_by_source_total",
            "Cached prompt tokens, by tier.",
            "source",
            tiers,
        )?;
        Ok(Self {
            prompt_tokens: series.counter("prompt_tokens_total", "Prompt tokens, cached or not.")?,
            computed_prompt_tokens: computed,
            cached_prompt_tokens: series.counter("prompt_tokens_cached_total", "Cached prompt tokens.")?,
            cached_by_source: [[hit, device], [external, host]],
            generation_tokens: series.counter("generation_tokens_total", "Output tokens.")?,
            ends: series.counters(
                "request_success_total",
                "Ended requests, by reason.",
                "finished_reason",
                ENDS,
            )?,
            time_to_first_token: series.histogram(
                "time_to_first_token_seconds",
                "Arrival to first token.",
                buckets::FIRST_TOKEN,
            )?,
            inter_token_latency: series.histogram(
                "inter_token_latency_seconds",
                "One token to the next.",
                buckets::TOKEN,
            )?,
            time_per_output_token: series.histogram(
                "request_time_per_output_token_seconds",
                "A request's mean token gap.",
                buckets::TOKEN,
            )?,
            total_time: phase("e2e_request_latency_seconds", "Arrival to last token.")?,
            queue_time: phase("request_queue_time_seconds", "Arrival to first step.")?,
            inference_time: phase("request_inference_time_seconds", "First step to last token.")?,
            prefill_time: phase("request_prefill_time_seconds", "First step to first token.")?,
            decode_time: phase("request_decode_time_seconds", "First token to last token.")?,
            prompt_length: length("request_prompt_tokens", "A request's prompt tokens.")?,
            computed_length: length(
                "request_prefill_kv_computed_tokens",
                "A request's uncached prompt tokens.",
            )?,
            output_length: length("request_generation_tokens", "A request's output tokens.")?,
            longest_output: length(
                "request_max_num_generation_tokens",
                "The tokens of a request's longest choice.",
            )?,
            max_tokens: length("request_params_max_tokens", "A request's max_tokens.")?,
            n: series.histogram("request_params_n", "A request's n.", buckets::CHOICES)?,
            preemptions: series.histogram(
                "request_num_preemptions",
                "A request's preemptions.",
                buckets::PREEMPTIONS,
            )?,
        })
    }
}

impl Recorder for ReplicaMetrics {
    fn prompt(&self, &ChoiceRecord { usage, restored_tokens, .. }: &ChoiceRecord) {
        let metrics = &self.requests;
        metrics.prompt_tokens.inc_by(usage.prompt_tokens as u64);
        metrics.computed_prompt_tokens.inc_by((usage.prompt_tokens - usage.cached_tokens) as u64);
        metrics.cached_prompt_tokens.inc_by(usage.cached_tokens as u64);
        for (counters, tokens) in
            metrics.cached_by_source.iter().zip([usage.cached_tokens - restored_tokens, restored_tokens])
        {
            counters.iter().for_each(|counter| counter.inc_by(tokens as u64));
        }
    }

    fn token(&self, first: bool, wait: Duration) {
        let metrics = &self.requests;
        metrics.generation_tokens.inc();
        if first { &metrics.time_to_first_token } else { &metrics.inter_token_latency }
            .observe(wait.as_secs_f64());
    }

    fn choice_ended(&self, record: &ChoiceRecord, end: &End) {
        let (metrics, usage) = (&self.requests, record.usage);
        // A choice that ends before its first token has no phases to time.
        if let (Some(scheduled), Some(first), Some(last)) =
            (record.scheduled, record.first_token, record.last_token)
        {
            let seconds = |from: Instant, to: Instant| to.saturating_duration_since(from).as_secs_f64();
            metrics.total_time.observe(seconds(record.arrived, last));
            metrics.queue_time.observe(seconds(record.arrived, scheduled));
            metrics.inference_time.observe(seconds(scheduled, last));
            metrics.prefill_time.observe(seconds(scheduled, first));
            metrics.decode_time.observe(seconds(first, last));
            metrics
                .time_per_output_token
                .observe(seconds(first, last) / (usage.completion_tokens.max(2) - 1) as f64);
            metrics.computed_length.observe((usage.prompt_tokens - usage.cached_tokens) as f64);
        }
        metrics.prompt_length.observe(usage.prompt_tokens as f64);
        metrics.output_length.observe(usage.completion_tokens as f64);
        metrics.max_tokens.observe(record.max_tokens as f64);
        metrics.preemptions.observe(record.preemptions as f64);
        if let Some(index) = ENDS.iter().position(|&name| name == end.name()) {
            metrics.ends[index].inc();
        }
    }

    fn request_ended(&self, n: usize, longest_output: usize) {
        self.requests.n.observe(n as f64);
        self.requests.longest_output.observe(longest_output as f64);
    }
}
