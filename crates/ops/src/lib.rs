//! The few fused operations that models spend their time in, on candle tensors.
//!
//! [`Backend`] names them. [`Reference`] spells each one out in plain candle operations, and [`Cpu`] is the
//! fast form; `tests/agreement.rs` holds the second to the first.

mod attention;
mod backend;
mod cpu;
mod reference;
mod sampling;

pub use attention::{CacheShape, KvCache, PAGE_TOKENS, QkNorm, Rope, Site, Span};
pub use backend::{Activation, Backend, Matrix, Norm, Precision, RowSource};
pub use cpu::{Cpu, Isa};
pub use reference::Reference;
pub use sampling::{Filters, Penalties, Pick, Picked, Report, Scores, Unpickable};
