//! The gated MLP.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, GemmInput, Moe, Prologue};

use super::linear::column_parallel;
use super::{Deferred, Linear, Step};
use crate::loader::Loader;

/// How a checkpoint stores the gate and up projections.
enum GateUp {
    Apart,
    Merged,
}

pub struct Mlp {
    gate_up: Linear,
    down: Linear,
    act_fn: ActFn,
}

impl Mlp {
    pub fn new(
        sizes: (usize, usize),
        biased: bool,
        act_fn: ActFn,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        Self::load(sizes, GateUp::Apart, biased, act_fn, vb, cx)
    }

    /// From a checkpoint that has one `gate_up_proj`.
    pub fn stored_merged(
        sizes: (usize, usize),
        act_fn: ActFn,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        Self::load(sizes, GateUp::Merged, false, act_fn, vb, cx)
    }

    fn load(
        (hidden, inner): (usize, usize),
        stored: GateUp,
        biased: bool,
        act_fn: ActFn,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let inner = cx.wanted.parallelism.divide(inner, "dimensions of an MLP")?;
        let gate_up = match stored {
            GateUp::Apart => column_parallel(&[("gate_proj", &[inner]), ("up_proj", &[inner])], hidden, vb),
            GateUp::Merged => column_parallel(&[("gate_up_proj", &[inner, inner])], hidden, vb),
        };
        Ok(Self {
            gate_up: Linear::of(gate_up, biased, vb, cx)?,
            down: Linear::row_parallel(("down_proj", hidden), inner, biased, vb, cx)?,
            act_fn,
        })
    }

    pub fn forward(&self, step: &Step, x: GemmInput) -> Result<Deferred> {
        Ok(self.down.defer(self.gate_up.before(step, x, Prologue::GatedActivation(self.act_fn))?))
    }
}

/// What follows attention in a layer.
pub enum FeedForward {
    Dense(Mlp),
    Sparse(Arc<dyn Moe>),
}

impl FeedForward {
    pub fn forward(&self, step: &Step, x: GemmInput) -> Result<Deferred> {
        match self {
            Self::Dense(mlp) => mlp.forward(step, x),
            Self::Sparse(moe) => moe.clone().forward(step.backend, x, None).map(Deferred::Moe),
        }
    }
}
