//! One model on the devices of one replica, as the engine's executor.
//!
//! [`Device::plan`] fits a declared model into memory by arithmetic alone, and [`Backends::new`] self-tests the
//! devices. [`Worker::load`] then reads the weights and warms up.

mod backends;
mod config;
mod device;
#[cfg(feature = "cuda")]
mod gpu;
mod memory_plan;
mod numa;
mod placement;
mod ranks;
mod runner;
#[cfg(feature = "cuda")]
mod trainer;
mod worker;

pub use backends::Backends;
pub use config::{CacheConfig, DeviceChoice, Length, WorkerConfig};
pub use device::Device;
pub use memory_plan::{CacheSize, MemoryPlan, Steps, gib, plan_for_stated_gpu};
pub use placement::{Placement, in_parallel};
pub use ranks::Ranks;
pub use runner::Runner;
pub use worker::{LoadPlan, Source, Worker};

/// Ends each message about a fault that only a maintainer can mend.
pub const WHAT_TO_SEND: &str = "To report a fault, send sconce's maintainers the output of `sconce doctor --json`, \
                                with the server's command line and log";
