//! The periodic log line, in vLLM's words, which people have written alerts for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use prometheus::IntCounter;

use super::{Metrics, ReplicaMetrics};

/// A replica as it was at the last line.
#[derive(Default)]
struct Before {
    totals: [u64; 3],
    was_busy: bool,
    drafts: Vec<u64>,
}

impl Metrics {
    pub(crate) async fn log_stats(self: Arc<Self>, interval: Duration) {
        let mut before = HashMap::<usize, Before>::new();
        loop {
            let since = Instant::now();
            tokio::time::sleep(interval).await;
            for (index, replica) in (0..).map_while(|index| self.replica(index)).enumerate() {
                replica.log(
                    index,
                    self.cache.device,
                    before.entry(index).or_default(),
                    since.elapsed().as_secs_f64(),
                );
            }
        }
    }
}

/// Empty until there has been a query.
fn hit_rate(cache: &str, queries: &IntCounter, hits: &IntCounter) -> String {
    match queries.get() as f64 {
        0.0 => String::new(),
        queries => format!(", {cache} cache hit rate: {:.1}%", 100.0 * hits.get() as f64 / queries),
    }
}

impl ReplicaMetrics {
    fn log(&self, index: usize, device: &str, before: &mut Before, seconds: f64) {
        let (engine, requests) = (&self.engine, &self.requests);
        let now = [&requests.computed_prompt_tokens, &requests.generation_tokens, &engine.preemptions]
            .map(IntCounter::get);
        let [prompt, generated, preempted] = std::array::from_fn(|at| now[at] - before.totals[at]);
        let (running, waiting) = (engine.running.get(), engine.waiting.get());
        let busy = now != before.totals || running + waiting > 0.0;
        if busy || before.was_busy {
            tracing::info!(
                "Engine {index:03}: Avg prompt throughput: {:.1} tokens/s, Avg generation throughput: {:.1} tokens/s, \
                 Running: {running} reqs, Waiting: {waiting} reqs, {}{device} KV cache usage: {:.1}%, \
                 Prefix cache hit rate: {:.1}%{}{}",
                prompt as f64 / seconds,
                generated as f64 / seconds,
                if preempted > 0 { format!("Preemptions: {preempted}, ") } else { String::new() },
                engine.cache_usage.get() * 100.0,
                engine.recent_hit_rate() * 100.0,
                hit_rate("External prefix", &engine.external_queries, &engine.external_hits),
                hit_rate("MM", &engine.image_queries, &engine.image_hits),
            );
        }
        self.drafts.iter().for_each(|drafts| drafts.log(&mut before.drafts, seconds));
        (before.totals, before.was_busy) = (now, busy);
    }
}
