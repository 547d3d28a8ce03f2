//! What the engine reports about itself as a whole.

use std::collections::BTreeSet;

use crate::EngineState;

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
    /// For each new prompt that was looked up in the prefix cache, its tokens and how many were found.
    pub prefix_lookups: Vec<(usize, usize)>,
}

/// Called on the engine's thread, so it must be quick.
pub trait Observer: Send + Sync {
    fn load(&self, _load: Load) {}
    fn engine_state(&self, _condition: EngineState) {}
    fn step(&self, _step: &StepStats) {}
    /// An image has arrived, which the executor has `known` or is to encode.
    fn image(&self, _known: bool) {}
    /// The names of the adapters of running sequences, and of waiting ones, if the model takes any.
    fn adapters(&self, _names: [BTreeSet<&str>; 2]) {}
    /// One sequence's drafts of one step.
    fn drafts(&self, _made: usize, _accepted: usize) {}
}

impl Observer for () {}
