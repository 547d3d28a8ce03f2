//! The layers that families are made of. None of them knows a device or a storage format. Each says how
//! ranks split its weights.

mod attention;
mod delta;
mod linear;
mod mlp;
mod moe;
mod norm;
mod step;
mod vocabulary;

pub use self::attention::{Attention, AttentionConfig};
pub use self::delta::DeltaNet;
pub use self::linear::{Deferred, Linear, projections, single};
pub use self::mlp::{FeedForward, Mlp};
pub use self::moe::{GATE_UP_DOWN, MoeConfig, MoeExtras};
pub use self::norm::{LayerNorm, NormConfig, RmsNorm};
pub use self::step::{Residual, Step};
pub use self::vocabulary::{Embedding, LmHead};
