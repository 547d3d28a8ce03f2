//! The few fused operations that models spend their time in, on candle tensors.
//!
//! [`Backend`] names them. [`Reference`] spells each one out in plain candle operations; [`Cpu`] and `cuda::Cuda`
//! are the fast forms, which [`trials`] hold to the reference.

mod attention;
mod backend;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta;
mod host;
mod narrow;
mod noise;
pub mod plan;
mod precision;
mod presence;
mod reference;
mod rows;
mod sampling;
mod step;
pub mod trials;

pub use attention::{CacheShape, Footprint, KvCache, PAGE_TOKENS, Position, QkNorm, Rope, Seat, Span};
pub use backend::{Activation, Annex, Backend, Gelu, Matrix, Norm, RowSource};
pub use cpu::{Cpu, Isa};
pub use delta::{DELTA_TAPS, DeltaShape, DeltaWeights, Run};
pub use narrow::{
    FP4_GROUP, FP4_VALUES, FP8_MOST, Format, Part, Quantised, Rounding, SCALE_BLOCK, fp8_code, fp8_value,
    scale_at,
};
pub use noise::{Noise, QuantisedNoise};
pub use precision::Precision;
pub use presence::machine_has_gpu;
pub use reference::Reference;
pub use rows::Rows;
pub use sampling::{Filters, GREEDY, Penalties, Pick, PickResults, Picked, Report, Scores, Unpickable};
pub use step::{Batch, Fed, Head, Inputs, Network, Replayed, Stage, Stepper};
