//! The gated MLP.

use std::sync::Arc;

use candle_core::Result;
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, GemmInput, Moe, Prologue};

use super::{Deferred, Linear, Step};
use crate::loader::Loader;

pub struct Mlp {
    gate_up: Linear,
    down: Linear,
    act_fn: ActFn,
}

impl Mlp {
    pub fn new(
        (hidden, inner): (usize, usize),
        biased: bool,
        act_fn: ActFn,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let gate_up = Linear::new(&[("gate_proj", inner), ("up_proj", inner)], hidden, biased, vb, cx)?;
        Ok(Self { gate_up, down: Linear::new(&[("down_proj", hidden)], inner, biased, vb, cx)?, act_fn })
    }

    /// From a checkpoint that has one `gate_up_proj`.
    pub fn stored_merged(
        (hidden, inner): (usize, usize),
        act_fn: ActFn,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let gate_up = Linear::new(&[("gate_up_proj", 2 * inner)], hidden, false, vb, cx)?;
        Ok(Self { gate_up, down: Linear::new(&[("down_proj", hidden)], inner, false, vb, cx)?, act_fn })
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
