//! How often a reply that was searched for tool calls had one.

use prometheus::{IntCounter, IntCounterVec, Opts, Registry, Result};

use super::series::register;
use crate::start::Dialect;

pub struct ToolMetrics(IntCounterVec);

/// The counters of one dialect, either streamed or whole.
pub struct ToolOutcomes {
    with_call: IntCounter,
    without_call: IntCounter,
}

impl ToolMetrics {
    pub fn new(registry: &Registry, model_name: &str) -> Result<Self> {
        let options =
            Opts::new("vllm:tool_call_parser_invocations_total", "Choices that the tool parser has read.");
        let options = options.const_label("model_name", model_name);
        register(registry, IntCounterVec::new(options, &["mode", "outcome", "request_type"])).map(Self)
    }

    pub fn start_at_zero(&self) {
        _ = [true, false].map(|streaming| self.of(Dialect::Chat, streaming));
    }

    pub fn of(&self, dialect: Dialect, streaming: bool) -> ToolOutcomes {
        let request_type = match dialect {
            Dialect::Chat => "chat_completions",
            Dialect::Responses => "responses",
            Dialect::Other => "other",
        };
        let mode = if streaming { "streaming" } else { "non_streaming" };
        let counter = |outcome| self.0.with_label_values(&[mode, outcome, request_type]);
        ToolOutcomes { with_call: counter("tool_call"), without_call: counter("no_tool_call") }
    }
}

impl ToolOutcomes {
    pub fn count(&self, called: bool) {
        if called { &self.with_call } else { &self.without_call }.inc();
    }
}
