//! `--otlp-traces-endpoint`: a span for each request, under vLLM's names.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use axum::http::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanKind, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use sconce_chat::{ChoiceRecord, Generation};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct TraceConfig {
    pub endpoint: String,
    /// Or else gRPC.
    pub over_http: bool,
    pub service: String,
}

pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Tracer {
    pub fn new(config: &TraceConfig) -> Result<Self> {
        let exporter = match config.over_http {
            true => SpanExporter::builder().with_http().with_endpoint(&config.endpoint).build(),
            false => SpanExporter::builder().with_tonic().with_endpoint(&config.endpoint).build(),
        };
        let resource = Resource::builder().with_service_name(config.service.clone()).build();
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter?).build();
        Ok(Self { tracer: provider.tracer("sconce"), provider })
    }

    /// The caller's span, if the request names one.
    pub fn parent(headers: &HeaderMap) -> Context {
        let named = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<String, String> =
            ["traceparent", "tracestate"].into_iter().filter_map(named).collect();
        TraceContextPropagator::new().extract(&carrier)
    }

    pub fn record(&self, generation: &Generation, parent: &Context) {
        let Some(arrived) = generation.records().map(|record| record.arrived).next() else { return };
        let (request, usage) = (generation.request(), generation.usage());
        let earliest =
            |moment: fn(&ChoiceRecord) -> Option<Instant>| generation.records().filter_map(moment).min();
        let latencies = [
            ("gen_ai.latency.time_in_queue", earliest(|record| record.scheduled)),
            ("gen_ai.latency.time_to_first_token", earliest(|record| record.first_token)),
            ("gen_ai.latency.e2e", Some(Instant::now())),
        ];
        let latencies = latencies
            .into_iter()
            .filter_map(|(name, at)| Some(KeyValue::new(name, (at? - arrived).as_secs_f64())));
        let attributes = [
            KeyValue::new("gen_ai.request.id", request.name.clone()),
            KeyValue::new("gen_ai.request.temperature", f64::from(request.sampling.temperature)),
            KeyValue::new("gen_ai.request.top_p", f64::from(request.sampling.top_p)),
            KeyValue::new("gen_ai.request.max_tokens", request.stopping.max_tokens as i64),
            KeyValue::new("gen_ai.request.n", request.n as i64),
            KeyValue::new("gen_ai.usage.prompt_tokens", usage.prompt_tokens as i64),
            KeyValue::new("gen_ai.usage.completion_tokens", usage.completion_tokens as i64),
        ];
        let span = self.tracer.span_builder("llm_request").with_kind(SpanKind::Server);
        let span = span
            .with_start_time(SystemTime::now() - arrived.elapsed())
            .with_attributes(attributes.into_iter().chain(latencies));
        span.start_with_context(&self.tracer, parent).end();
    }

    pub async fn flush(&self) {
        let provider = self.provider.clone();
        // Spans that are not sent in time are lost.
        _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIMEOUT)).await;
    }
}
