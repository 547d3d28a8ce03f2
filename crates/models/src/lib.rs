//! Checkpoints, and the model families that they hold.
//!
//! Starting has two stages, so that what can be refused is refused before any long wait. [`Model::declare`]
//! needs only the config, and gives the sizes for the memory plan. [`Model::load`] then reads the weights.

mod adapters;
mod arena_plan;
mod cache_plan;
mod causal_lm;
mod checkpoint;
mod classifier;
mod config;
mod drafters;
mod families;
mod layers;
mod loader;
mod model;
mod quantization;
mod rope;
#[cfg(feature = "testing")]
pub mod testing;
mod unread;
mod vision;

pub use adapters::{ADAPTER_CONFIG, AdapterReader, AdapterWeights, LoraRoom};
pub use causal_lm::CausalLm;
pub use checkpoint::{
    Checkpoint, HubOptions, HubSettings, NotDownloaded, Shards, TensorStore, read_json, read_text,
};
pub use classifier::{Dense, labels};
pub use config::{WITHOUT_OVERRIDES, merge_json};
pub use drafters::{DrafterKind, SeparateDrafter};
pub use families::own_head;
pub use layers::Step;
pub use loader::{Head, Parallelism, WeightTraffic};
pub use model::{ImageRoom, Model, Offloaded, Options};
pub use vision::{Image, Resizing, Stream, VisionTokens, VisionTower};
