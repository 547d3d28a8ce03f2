//! A run's figures, under the keys of vLLM's result files.

use serde_json::{Value, json};

use super::args::{BenchArgs, Latency};

pub struct Timing {
    /// When each chunk came, in seconds from the request. Not empty.
    pub chunks: Vec<f64>,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

impl Latency {
    /// The latency's key in the JSON, and its label in the table.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Ttft => ("ttft", "Time to first token"),
            Self::Tpot => ("tpot", "Time per output token"),
            Self::Itl => ("itl", "Time between chunks"),
            Self::E2el => ("e2el", "Whole request"),
        }
    }

    fn seconds(self, Timing { chunks, output_tokens, .. }: &Timing) -> Vec<f64> {
        let (first, last) = (chunks[0], chunks[chunks.len() - 1]);
        match self {
            Self::Ttft => vec![first],
            Self::Tpot => {
                Vec::from_iter((*output_tokens > 1).then(|| (last - first) / (output_tokens - 1) as f64))
            }
            Self::Itl => chunks.windows(2).map(|pair| pair[1] - pair[0]).collect(),
            Self::E2el => vec![last],
        }
    }
}

/// Interpolates between the two nearest values, as NumPy does.
fn percentile(sorted: &[f64], percent: f64) -> Option<f64> {
    let place = percent / 100.0 * sorted.len().checked_sub(1)? as f64;
    Some(sorted[place as usize] * (1.0 - place.fract()) + sorted[place.ceil() as usize] * place.fract())
}

/// The percentiles to report, each with its name.
fn percents(args: &BenchArgs) -> impl Iterator<Item = (String, f64)> {
    [("median".into(), 50.0)]
        .into_iter()
        .chain(args.metric_percentiles.iter().map(|&percent| (format!("p{percent}"), percent)))
}

pub fn summary(args: &BenchArgs, model: &str, timings: &[Timing], seconds: f64) -> Value {
    let (input, output) =
        timings.iter().fold((0, 0), |sums, one| (sums.0 + one.input_tokens, sums.1 + one.output_tokens));
    let mut summary = json!({
        "model_id": model, "num_prompts": args.num_prompts, "max_concurrency": args.max_concurrency,
        "request_rate": if args.request_rate.is_finite() { json!(args.request_rate) } else { json!("inf") },
        "duration": seconds, "completed": timings.len(), "failed": args.num_prompts - timings.len(),
        "total_input_tokens": input, "total_output_tokens": output, "request_throughput": timings.len() as f64 / seconds,
        "output_throughput": output as f64 / seconds, "total_token_throughput": (input + output) as f64 / seconds,
    });
    for &latency in &args.percentile_metrics {
        let mut values = Vec::from_iter(
            timings.iter().flat_map(|timing| latency.seconds(timing)).map(|seconds| 1000.0 * seconds),
        );
        values.sort_by(f64::total_cmp);
        let mean = ("mean".into(), Some(values.iter().sum::<f64>() / values.len() as f64));
        for (name, value) in [mean]
            .into_iter()
            .chain(percents(args).map(|(name, percent)| (name, percentile(&values, percent))))
        {
            summary[format!("{name}_{}_ms", latency.names().0)] = json!(value);
        }
    }
    summary
}

pub fn table(args: &BenchArgs, summary: &Value) -> String {
    let cell = |key: &str| match &summary[key] {
        Value::Number(count) if count.is_u64() => format!("{:>12}", count.to_string()),
        other => other.as_f64().map_or(format!("{:>12}", "-"), |number| format!("{number:>12.2}")),
    };
    let totals = [
        ("Successful requests", "completed"),
        ("Failed requests", "failed"),
        ("Duration (s)", "duration"),
        ("Input tokens", "total_input_tokens"),
        ("Output tokens", "total_output_tokens"),
        ("Requests a second", "request_throughput"),
        ("Output tokens a second", "output_throughput"),
        ("All tokens a second", "total_token_throughput"),
    ];
    let mut lines = Vec::from(totals.map(|(label, key)| format!("{label:24}{}", cell(key))));
    let columns = Vec::from_iter(["mean".into()].into_iter().chain(percents(args).map(|column| column.0)));
    lines.push(format!(
        "\n{:24}{}",
        "Milliseconds",
        String::from_iter(columns.iter().map(|name| format!("{name:>12}")))
    ));
    for (key, label) in args.percentile_metrics.iter().map(|latency| latency.names()) {
        lines.push(format!(
            "{label:24}{}",
            String::from_iter(columns.iter().map(|name| cell(&format!("{name}_{key}_ms"))))
        ));
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::args::Command;

    #[test]
    fn the_figures_of_a_known_run() {
        let Command::Bench(args) =
            Command::parse_from(["sconce", "bench", "--num-prompts=3", "--metric-percentiles=75"])
        else {
            panic!()
        };
        let timings = [(vec![0.5, 0.75, 1.5], 5), (vec![0.25], 1)].map(|(chunks, output_tokens)| Timing {
            chunks,
            input_tokens: 7,
            output_tokens,
        });
        let summary = summary(&args, "m", &timings, 2.0);
        let keys = "failed output_throughput total_token_throughput mean_ttft_ms p75_ttft_ms median_tpot_ms mean_itl_ms p75_e2el_ms";
        assert_eq!(
            Value::from_iter(keys.split(' ').map(|key| summary[key].clone())),
            json!([1, 3.0, 10.0, 375.0, 437.5, 250.0, 500.0, 1187.5])
        );
        assert!(
            table(&args, &summary).contains("Time to first token           375.00      375.00      437.50")
        );
    }
}
