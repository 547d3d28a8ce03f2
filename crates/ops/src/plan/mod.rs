//! What a model takes of a GPU, by arithmetic alone, so that a machine without one can work it out.
#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "the rest is for `cuda`"))]

mod capacity;
mod choices;
mod moe;
mod paths;
mod sizes;
pub(crate) mod skinny;
pub(crate) mod tiles;

#[cfg(feature = "cuda")]
pub(crate) use self::capacity::CUBLASLT_ROWS;
pub use self::capacity::Capacity;
pub use self::choices::{GemmChoice, KernelChoices};
pub use self::paths::{Native, Path, Paths};
pub use self::sizes::footprint;
#[cfg(feature = "cuda")]
pub(crate) use self::sizes::*;

#[derive(Clone, Debug)]
pub struct DeviceInfo {
    pub name: String,
    /// 90 for sm_90.
    pub capability: i32,
    pub multiprocessors: usize,
    pub shared_bytes_per_multiprocessor: usize,
    pub total_bytes: usize,
    /// What was free when the card was opened.
    pub free_bytes: usize,
    /// Whether its memory is the host's, as on GB10.
    pub integrated: bool,
}

impl DeviceInfo {
    /// An H100 with this much memory, for a plan that is made without a card.
    pub fn h100(total_bytes: usize, free_bytes: usize) -> Self {
        Self {
            name: String::new(),
            capability: 90,
            multiprocessors: 132,
            shared_bytes_per_multiprocessor: 228 << 10,
            total_bytes,
            free_bytes,
            integrated: false,
        }
    }
}
