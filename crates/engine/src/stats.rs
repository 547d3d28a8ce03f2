//! What the engine reports about itself as a whole.

use std::collections::BTreeSet;

use crate::{CacheEvent, EngineState};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    /// The share of blocks that sequences hold. Blocks that are only cached do not count.
    pub cache_usage: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StepStats {
    pub tokens: usize,
    pub preemptions: usize,
    /// For each new prompt that was looked up in the prefix cache, its tokens and how many were on the device.
    pub prefix_lookups: Vec<(usize, usize)>,
    /// How many further tokens of those prompts were found in host memory.
    pub restored_tokens: usize,
    pub offload: Option<OffloadStats>,
}

/// One step's use of the cache's tier in host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OffloadStats {
    pub stored_blocks: usize,
    pub loaded_blocks: usize,
    /// All the blocks that the tier has.
    pub cached_blocks: usize,
}

/// Called on the engine's thread, so it must be quick.
pub trait Observer: Send + Sync {
    fn load(&self, _load: Load) {}
    fn engine_state(&self, _state: EngineState) {}
    fn step(&self, _step: &StepStats) {}
    /// An image has arrived, which the executor has `known` or is to encode.
    fn image(&self, _known: bool) {}
    /// The names of the adapters of running sequences, and of waiting ones, if the model takes any.
    fn adapters(&self, _names: [BTreeSet<&str>; 2]) {}
    /// One sequence's drafts of one step.
    fn drafts(&self, _made: usize, _accepted: usize) {}
    /// Asked once, as the engine starts.
    fn wants_cache_events(&self) -> bool {
        false
    }
    fn cache_events(&self, _events: Vec<CacheEvent>) {}
}

impl Observer for () {}
