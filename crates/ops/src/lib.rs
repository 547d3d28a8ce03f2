//! The few fused operations that models spend their time in, on candle tensors.
//!
//! [`Backend`] names them. [`Reference`] spells each one out in plain candle operations; [`Cpu`] and `cuda::Cuda`
//! are the fast forms, which [`selftest`] hold to the reference.

mod abi;
mod attention;
mod backend;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta;
mod dummy;
mod host;
pub mod plan;
mod precision;
mod presence;
mod quant;
mod reference;
mod rows;
mod sampling;
pub mod selftest;
mod step;

pub use attention::{CacheShape, Footprint, KvCache, KvLayer, PAGE_TOKENS, Position, QkNorm, Rope, Span};
pub use backend::{ActFn, Backend, EncoderWorkspace, Gelu, LinearWeight, Norm, RowSource};
pub use cpu::{Cpu, Isa};
pub use delta::{DELTA_TAPS, DeltaShape, DeltaWeights, StateSpan};
pub use dummy::{DummyWeights, QuantizedNoise};
pub use precision::Precision;
pub use presence::machine_has_gpu;
pub use quant::{
    ActQuant, FP4_GROUP, FP4_VALUES, FP8_MAX, Format, Quantized, SCALE_BLOCK, Shard, fp8_code, fp8_value,
    scale_at,
};
pub use reference::Reference;
pub use rows::Rows;
pub use sampling::{
    Filters, GREEDY, LogprobsSpec, Penalties, SampleError, SampleResults, SampleRow, SampledToken,
    TokenLogprobs,
};
pub use step::{Batch, DeviceRunner, Head, InputToken, Inputs, Network, Replayed, Stage};
