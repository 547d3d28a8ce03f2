//! The routes that are vLLM's own.

pub mod status;
pub mod tokens;
