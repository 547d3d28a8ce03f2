//! The operations that models spend their time in.
//!
//! [`Backend`] names them, and [`op`] spells each out in plain candle. [`Cpu`] and `cuda::Cuda` override them with tuned
//! kernels, which [`selftest`] holds to that reference.

mod abi;
mod activation;
mod attention;
mod backend;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta;
mod dummy;
mod elementwise;
mod host;
mod linear;
mod lora;
mod moe;
pub mod op;
pub mod plan;
mod precision;
mod presence;
mod quant;
mod rank;
mod reference;
mod sampling;
pub mod selftest;
mod step;
mod trace;

pub use activation::Activation;
pub use attention::{
    CacheShape, Footprint, KvCache, KvGroup, KvLayer, Mask, PAGE_TOKENS, Position, Projected, QkNorm, Rope,
    Softmax, Span,
};
pub use backend::{Backend, EncoderWorkspace};
pub use cpu::{Bf16Dot, Cpu, Isa};
pub use delta::{DELTA_TAPS, DeltaShape, DeltaWeights, StateSpan};
pub use dummy::{DummyWeights, QuantizedNoise};
pub use elementwise::{ActFn, Gelu, Norm, PerLayerInputs, Pointwise};
pub use linear::{Epilogue, GemmInput, LinearWeight, PostNorm, Prologue, RowSource, Zeros, cut_columns};
pub use lora::{Lora, LoraPart, LoraShape};
pub use moe::{ClampedSwiglu, ExpertShards, ExpertVectors, Moe, MoeShape, MoeShards, PendingMoe, Routing};
pub use precision::Precision;
pub use presence::machine_has_gpu;
pub use quant::{
    ActQuant, FP4_GROUP, FP4_VALUES, FP8_MAX, Format, IntFormat, IntGroup, Quantized, SCALE_BLOCK, Shard,
    fp8_code, fp8_value, scale_at,
};
pub use rank::Rank;
pub use reference::Reference;
pub use sampling::{
    Filters, GREEDY, LogitIds, LogprobsSpec, NeededLogits, Penalties, SampleError, SampleResults, SampleRow,
    SampledToken, TokenLogprobs,
};
pub use step::{
    Batch, BlockCopy, DeviceRunner, InputToken, Inputs, Network, Networks, PendingSpan, Replayed, Stage,
};
pub use trace::Trace;
