//! Checkpoints, the architectures that they hold, and the runner that executes the engine's steps.
//!
//! Starting has two stages, so that what can be refused is refused before any long wait. [`Model::declare`]
//! needs only the config, and gives the sizes for the memory plan. [`Model::load`] then reads the weights.

mod architectures;
mod cache_plan;
mod checkpoint;
mod config;
mod images;
mod layers;
mod manifest;
mod model;
mod quantization;
mod rope;
mod runner;
#[cfg(feature = "testing")]
pub mod testing;
mod unread;
mod weights;

pub use checkpoint::{
    Checkpoint, HubOptions, HubSettings, NotDownloaded, Shards, TensorStore, read_json, read_text,
};
pub use config::{WITHOUT_OVERRIDES, merge_json};
pub use manifest::WeightTraffic;
pub use model::{ImageRoom, Model, Offloaded, Options};
pub use runner::Runner;
