//! The flags for logs and traces.

use clap::{Args, ValueEnum};

use super::values::LogLevel;

#[derive(Args, Debug)]
#[command(next_help_heading = "Logs")]
pub struct Logs {
    /// debug, info, warning or error [default: VLLM_LOGGING_LEVEL, or info]
    #[arg(long, value_name = "LEVEL")]
    pub log_level: Option<LogLevel>,
    /// With `json`, each line is one object
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Send a span for each request to this OpenTelemetry collector
    #[arg(long, value_name = "URL")]
    pub otlp_traces_endpoint: Option<String>,
    /// Do not log the periodic line of throughput and cache use
    #[arg(long)]
    pub disable_log_stats: bool,
    /// With each periodic line, log a table of the steps' sizes and of the CUDA graphs that ran them
    #[arg(long)]
    pub cudagraph_metrics: bool,
    /// Turn off the access log. Refused requests are still logged
    #[arg(long)]
    pub disable_uvicorn_access_log: bool,
    /// A level above info turns off the access log
    #[arg(long, value_name = "LEVEL")]
    pub uvicorn_log_level: Option<LogLevel>,
    /// Keep these paths out of the access log, separated by commas
    #[arg(long, value_name = "PATHS")]
    pub disable_access_log_for_endpoints: Option<String>,
    /// Log each request's settings
    #[arg(long)]
    pub enable_log_requests: bool,
    /// Log generated text
    #[arg(long)]
    pub enable_log_outputs: bool,
    /// The most characters of generated text in one log line
    #[arg(long, value_name = "N")]
    pub max_log_len: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}
