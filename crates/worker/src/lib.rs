//! One model on one device, as the engine's executor.
//!
//! [`Device::plan`] fits a declared model into memory by arithmetic alone. [`Worker::load`] then reads its weights and
//! warms it up.

mod config;
mod device;
#[cfg(feature = "cuda")]
mod gpu;
mod memory_plan;
mod runner;
mod worker;

pub use config::{CacheConfig, DeviceChoice, Length, WorkerConfig};
pub use device::{Backends, Device};
pub use memory_plan::{CacheSize, MemoryPlan, Steps, gib, plan_for_stated_gpu};
pub use runner::Runner;
pub use worker::{LoadPlan, Source, Worker};

/// Ends each message about a fault that only a maintainer can mend.
pub const WHAT_TO_SEND: &str = "To report a fault, send sconce's maintainers the output of `sconce doctor --json`, \
                                with the server's command line and log";
