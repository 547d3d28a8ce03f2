//! A stand-in CUDA driver that interprets PTX, and faults on much that a GPU would let pass.
//!
//! `api` exports the C functions and turns each into a call on a [`Device`], which queues work on streams. A
//! kernel is parsed by `ptx`, turned into closures by `decode` and run by `machine`.

mod api;
mod card;
mod decode;
mod driver;
mod error;
mod machine;
mod memory;
mod minifloat;
mod ptx;

pub use card::{BlasLt, Card};
pub use driver::{
    Collective, Device, Element, Gemm, Handle, Matrix, Operation, Place, ScaleMode, Scales, Shape,
};
pub use error::{Error, Result, Status};
