//! Continuous batching over a paged cache. No tensors and no HTTP: tokens go in, events come out.
//!
//! A [`Request`] is valid by construction. [`Engine::submit`] hands it to the engine's thread, where the
//! scheduler plans steps and an [`Executor`] runs them.

mod adapter;
mod cache;
mod constraint;
mod control;
mod event;
mod executor;
mod handle;
mod media;
mod memory;
mod params;
mod pooling;
mod queue;
mod replicas;
mod request;
mod scheduler;
mod search;
mod sequence;
mod speculation;
mod stats;
mod step_loop;
#[cfg(test)]
mod tests;
mod watchdog;

pub use adapter::Adapter;
pub use cache::{
    CacheEvent, CacheGroup, CacheLayout, Contents, Medium, PAGE_TOKENS, PageHash, Pages, Snapshot,
};
pub use constraint::{Cancel, Constraint, Grammar, Mask};
pub use control::{
    Broadcasts, CommandError, Control, EngineState, Fault, NewWeights, PauseMode, Rendezvous, TrainerGroup,
    Transfer, WorkerCommand,
};
pub use event::{Event, EventKind, Failure, Finish, Token, TokenLogprobs};
pub use executor::{BlockCopy, Drafts, Executor, ModelTraits, Outcome, SampleRequest, Scoring, Span};
pub use handle::{Engine, Events};
pub use media::MediaItem;
pub use memory::{Charge, Loan, MemoryBudget, OverBudget};
pub use params::{Logprobs, LogprobsMode, Repetition, Sampling, Stopping};
pub use pooling::{Pooling, PoolingType};
pub use queue::{QueueFull, QueueLimits};
pub use replicas::{LoadReplica, NotScaled, Replica, Replicas};
pub use request::{Invalid, Limits, Overflow, Refused, Request, RequestSpec};
pub use scheduler::EngineConfig;
pub use search::Search;
pub use speculation::{Costs, MAX_DRAFTS, Method, Speculation};
pub use stats::{Load, Observer, OffloadStats, StepStats};
pub use watchdog::Heartbeat;
