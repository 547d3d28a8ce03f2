//! A mixture of gated MLPs: a softmax router named `gate`, its `experts`, and perhaps a `shared_expert`.

use anyhow::{Result, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{ActFn, Routing};

use super::FeedForward;
use super::linear::projections;
use crate::loader::{LinearSpec, Loader, MoeSpec, Role, Stack};

/// As most families name an expert's projections.
pub const GATE_UP_DOWN: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

#[derive(Clone, Copy)]
pub struct MoeConfig {
    pub hidden: usize,
    pub intermediate: usize,
    pub experts: usize,
    pub top_k: usize,
    pub renormalize: bool,
    /// The width of the shared expert, if there is one.
    pub shared_intermediate: Option<usize>,
    pub act_fn: ActFn,
    pub projections: [&'static str; 3],
}

impl MoeConfig {
    pub fn load(self, vb: &VarBuilder, cx: &Loader) -> Result<FeedForward> {
        let Self { hidden, experts, top_k, renormalize, act_fn, projections: [gate, up, down], .. } = self;
        ensure!(
            experts <= Routing::MAX_EXPERTS && top_k <= Routing::MAX_TOP_K,
            "config.json: {top_k} of {experts} experts are more than the {} of {} that are supported",
            Routing::MAX_TOP_K,
            Routing::MAX_EXPERTS
        );
        ensure!(top_k <= experts, "config.json: a token cannot take {top_k} of {experts} experts");
        let has_shared_expert = self.shared_intermediate.is_some();
        let routing = Routing { experts, top_k, renormalize, has_shared_expert, act_fn };

        let mlp = |inner: usize, role: Role, vb: &VarBuilder| {
            [
                projections(&[(gate, inner), (up, inner)], hidden, vb),
                projections(&[(down, hidden)], inner, vb),
            ]
            .map(|spec| LinearSpec { role, ..spec })
        };
        let all = vb.pp("experts");
        let routed = (0..experts).map(|index| {
            let mut specs = mlp(self.intermediate, Role::Expert, &all.pp(index));
            for (spec, name) in specs.iter_mut().zip(["gate_up_proj", "down_proj"]) {
                spec.stack = Some(Stack { name: all.pp(name).prefix(), index, routing });
            }
            specs
        });
        let shared =
            self.shared_intermediate.map(|inner| mlp(inner, Role::SharedExpert, &vb.pp("shared_expert")));

        let gates = [("gate", experts), ("shared_expert_gate", 1)];
        let router = LinearSpec {
            role: Role::Router,
            // cuBLAS is slow for rows of a result that are not aligned.
            padding: routing.all_experts().next_multiple_of(8) - routing.all_experts(),
            ..projections(&gates[..1 + usize::from(has_shared_expert)], hidden, vb)
        };
        cx.moe(MoeSpec { routing, router, experts: routed.chain(shared).collect() }).map(FeedForward::Sparse)
    }
}
