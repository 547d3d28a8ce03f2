//! The gated MLP, and a mixture of them.

use anyhow::ensure;
use candle_core::Result;
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, Activation, Expert, GemmInput, Moe, Prologue};

use super::linear::projections;
use super::{Deferred, Linear, Step};
use crate::loader::{LinearSpec, Loader, Role};

/// No release has half as many, and a config can claim any number.
const MAX_EXPERTS: usize = 1024;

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

#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub top_k: usize,
    pub renormalize: bool,
    pub act_fn: ActFn,
}

/// A softmax router named `gate`, and its `experts`.
pub struct SparseMoe {
    gate: Linear,
    experts: Vec<Expert>,
    config: MoeConfig,
}

impl SparseMoe {
    pub fn new(config: MoeConfig, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let MoeConfig { hidden, intermediate, experts, top_k, act_fn, .. } = config;
        ensure!(
            experts <= MAX_EXPERTS,
            "config.json: {experts} experts are more than the {MAX_EXPERTS} that are supported"
        );
        ensure!(top_k <= experts, "config.json: a token cannot take {top_k} of {experts} experts");
        let gate = Linear::unbiased(
            LinearSpec { role: Role::Router, ..projections(&[("gate", experts)], hidden, vb) },
            cx,
        )?;
        let expert = |index| {
            let Mlp { gate_up, down, .. } =
                Mlp::new((hidden, intermediate), false, act_fn, &vb.pp("experts").pp(index), cx)?;
            Ok(Expert { gate_up: gate_up.weight, down: down.weight })
        };
        Ok(Self { gate, experts: (0..experts).map(expert).collect::<anyhow::Result<_>>()?, config })
    }

    pub fn forward(&self, step: &Step, x: GemmInput) -> Result<Activation> {
        let (x, MoeConfig { top_k, renormalize, act_fn, .. }) = (x.compute(step.backend)?, self.config);
        let router_logits = self.gate.forward(step, x.view())?;
        step.backend.moe(&x, &router_logits, Moe { experts: &self.experts, top_k, renormalize, act_fn })
    }
}
