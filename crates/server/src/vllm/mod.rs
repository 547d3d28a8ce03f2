//! The routes that are vLLM's own.

pub mod control;
pub mod decisions;
pub mod derender;
pub mod generate;
pub mod hosting;
mod labels;
pub mod render;
pub mod replicas;
pub mod scoring;
pub mod status;
pub mod tokens;
mod trainer;
pub mod weights;
