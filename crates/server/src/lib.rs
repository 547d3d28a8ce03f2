//! The HTTP server: vLLM's routes, errors and metrics over a [`sconce_chat::Frontend`].
//!
//! A request comes in by `listen`, `access` and `auth` to a handler in `openai`, `anthropic`, `pooling` or `vllm`.
//! The handler has `intake` prepare its body, starts a `run`, and writes that run's deltas in its own dialect.

mod access;
mod adapters;
mod anthropic;
mod app;
mod auth;
mod blocks;
mod body;
mod config;
mod cors;
mod error;
mod intake;
mod json;
mod kv_events;
mod listen;
mod media;
mod metrics;
mod openai;
mod params;
mod pooling;
mod reply_size;
mod routes;
mod run;
mod sse;
mod start;
mod traces;
mod unsupported;
mod vllm;

pub use adapters::{Adapters, Unloadable};
pub use config::ServerConfig;
pub use cors::Cors;
pub use kv_events::{KvEventsConfig, Publisher, Publishers};
pub use listen::{Socket, Tls, serve};
pub use media::MediaConfig;
pub use metrics::{CacheInfo, Metrics};
pub use traces::TraceConfig;
pub use vllm::status::VERSION;
