//! The layers that families are made of. None of them knows a device or a storage format.

mod attention;
mod delta;
mod linear;
mod mlp;
mod norm;
mod step;

pub use self::attention::{Attention, AttentionConfig};
pub use self::delta::DeltaNet;
pub use self::linear::{Deferred, Embedding, Linear};
pub use self::mlp::{Mlp, MoeConfig, SparseMoe};
pub use self::norm::{NormConfig, RmsNorm};
pub use self::step::{Residual, Step};
