//! The flags for the network.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::values::{List, count, list, not_empty, seconds, size};

#[derive(Args, Debug)]
#[command(next_help_heading = "HTTP")]
pub struct Http {
    /// The address to listen on
    #[arg(long, default_value = "0.0.0.0")]
    pub host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    pub port: u16,
    /// Listen on this Unix socket instead
    #[arg(long, value_name = "FILE")]
    pub uds: Option<PathBuf>,
    /// The path under which a proxy shows the server
    #[arg(long, value_name = "PATH", default_value = "", hide_default_value = true)]
    pub root_path: String,
    /// Answer 503 while this many requests wait to start, counting each choice as one [default: 65536]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_num_queued_reqs: Option<usize>,
    /// Answer 503 while this many prompt tokens wait to start [default: 256M]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    pub max_num_queued_tokens: Option<usize>,
    /// Host memory for all requests together: bodies, images, grammars, replies and stored responses
    #[arg(long, value_name = "BYTES", default_value = "896M", value_parser = request_memory)]
    pub request_memory_bytes: usize,
    /// The model's names in the API [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    pub served_model_name: Vec<String>,
    /// Require one of these keys, except on /health, /ping, /version, /metrics and the docs [default: VLLM_API_KEY]
    #[arg(long, value_name = "KEY", num_args = 1.., value_parser = not_empty)]
    pub api_key: Vec<String>,
    /// Let any client end any request whose id it knows, at /inference/v1/abort_requests
    #[arg(long)]
    pub enable_scale_out: bool,
    /// Put X-Request-Id on responses
    #[arg(long)]
    pub enable_request_id_headers: bool,
    /// Count requests in flight for /load
    #[arg(long)]
    pub enable_server_load_tracking: bool,
    /// Remove /openapi.json, /docs and /redoc
    #[arg(long)]
    pub disable_fastapi_docs: bool,
    /// Send a comment when a stream has been silent this long; 0 never does
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    pub sse_keep_alive_interval: Duration,
    /// How long requests may go on after SIGTERM, before they are aborted
    #[arg(long, value_name = "SECONDS", default_value = "25", value_parser = seconds)]
    pub shutdown_timeout: Duration,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "TLS and CORS")]
pub struct Security {
    /// Serve HTTPS with this certificate and its chain, as PEM
    #[arg(long, value_name = "FILE")]
    pub ssl_certfile: Option<String>,
    /// The certificate's private key [default: in the certificate's file]
    #[arg(long, value_name = "FILE")]
    pub ssl_keyfile: Option<String>,
    /// The certificate authorities against which clients' certificates are checked
    #[arg(long, value_name = "FILE")]
    pub ssl_ca_certs: Option<String>,
    /// A client's certificate is 0: not asked for, 1: checked if it has one, 2: required
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=2))]
    pub ssl_cert_reqs: u8,
    /// The sites whose pages may call the server, such as ["https://example.com"] or ["*"]
    #[arg(long, value_name = "JSON", default_value = "[]", value_parser = list)]
    pub allowed_origins: List,
    /// The HTTP methods that those sites may use
    #[arg(long, value_name = "JSON", default_value = r#"["*"]"#, value_parser = list)]
    pub allowed_methods: List,
    /// The headers that those sites may send
    #[arg(long, value_name = "JSON", default_value = r#"["*"]"#, value_parser = list)]
    pub allowed_headers: List,
    /// Let those sites send cookies
    #[arg(long)]
    pub allow_credentials: bool,
}

/// A small number without a unit is probably meant as MiB or GiB. Taken as bytes, it would refuse every request.
fn request_memory(text: &str) -> anyhow::Result<usize> {
    let bytes = size(text)?;
    anyhow::ensure!(bytes >= 1 << 20, "write a size of 1M or more, such as 2G");
    Ok(bytes)
}
