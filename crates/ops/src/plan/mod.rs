//! What a model takes of a GPU, by arithmetic alone, so that a machine without one can work it out.
#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "the rest is for `cuda`"))]

mod capacity;
mod sizes;
pub(crate) mod tiles;

pub use self::capacity::Capacity;
pub use self::sizes::footprint;
#[cfg(feature = "cuda")]
pub(crate) use self::sizes::*;
use crate::Format;

#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    /// 90 for sm_90.
    pub capability: i32,
    pub multiprocessors: usize,
    pub shared_bytes_per_multiprocessor: usize,
    pub total_bytes: usize,
    /// When it was opened.
    pub free_bytes: usize,
    /// The newest CUDA that the driver runs.
    pub driver: String,
}

/// A card's own arithmetic for a quantised format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Native {
    /// `fp8_linear.cu`
    Own,
    Library,
}

/// For each format, the native arithmetic that it takes. None by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Paths(pub(crate) [Option<Native>; Format::ALL.len()]);
