//! The HTTP server: vLLM's routes, errors and metrics over a [`sconce_chat::Frontend`].

mod access;
mod app;
mod auth;
mod body;
mod error;
mod json;
mod listen;
mod metrics;
mod openai;
mod routes;
mod vllm;

pub use app::ServerConfig;
pub use listen::{Socket, serve};
pub use metrics::{CacheInfo, Metrics};
