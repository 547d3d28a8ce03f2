//! Makes and registers `vllm:` series, which all carry the model's name and exist from the start.

use std::collections::HashMap;

use prometheus::core::Collector;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, Result,
};

pub fn register<T: Collector + Clone + 'static>(registry: &Registry, metric: Result<T>) -> Result<T> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

pub struct Series<'a> {
    registry: &'a Registry,
    labels: HashMap<String, String>,
}

impl<'a> Series<'a> {
    pub fn for_replica(registry: &'a Registry, model_name: &str, replica: usize) -> Self {
        Self {
            registry,
            labels: [("model_name".into(), model_name.into()), ("engine".into(), replica.to_string())].into(),
        }
    }

    fn options(&self, name: &str, help: &str) -> Opts {
        Opts::new(format!("vllm:{name}"), help).const_labels(self.labels.clone())
    }

    pub fn gauge(&self, name: &str, help: &str) -> Result<Gauge> {
        register(self.registry, Gauge::with_opts(self.options(name, help)))
    }

    pub fn counter(&self, name: &str, help: &str) -> Result<IntCounter> {
        register(self.registry, IntCounter::with_opts(self.options(name, help)))
    }

    pub fn histogram(&self, name: &str, help: &str, buckets: &[f64]) -> Result<Histogram> {
        register(
            self.registry,
            Histogram::with_opts(HistogramOpts::from(self.options(name, help)).buckets(buckets.to_vec())),
        )
    }

    /// One gauge for each of the label's values.
    pub fn gauges<const N: usize>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: [&str; N],
    ) -> Result<[Gauge; N]> {
        let family = register(self.registry, GaugeVec::new(self.options(name, help), &[label]))?;
        Ok(values.map(|value| family.with_label_values(&[value])))
    }

    pub fn counter_family(&self, name: &str, help: &str, label: &str) -> Result<IntCounterVec> {
        register(self.registry, IntCounterVec::new(self.options(name, help), &[label]))
    }

    /// One counter for each of the label's values.
    pub fn counters<const N: usize>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: [&str; N],
    ) -> Result<[IntCounter; N]> {
        let family = self.counter_family(name, help, label)?;
        Ok(values.map(|value| family.with_label_values(&[value])))
    }
}
