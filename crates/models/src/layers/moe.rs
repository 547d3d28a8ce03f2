//! A mixture of gated MLPs: a softmax router, its `experts`, and perhaps a `shared_expert`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_nn::VarBuilder;
use sconce_ops::{
    ActFn, Activation, Backend, ClampedSwiglu, ExpertVectors, GemmInput, Moe, PendingMoe, Prologue, Routing,
    SCALE_BLOCK,
};

use super::FeedForward;
use super::linear::projections;
use crate::loader::{LinearSpec, Loader, MoeSpec, Part, Role, Split, Stack};

/// The names that most families give an expert's projections.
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

/// What only some families' mixtures have.
pub struct MoeExtras {
    /// The name of the router's module.
    pub router: &'static str,
    /// gpt-oss's activation. With it, the stored rows of the gate and up projections are interleaved.
    pub clamped: Option<ClampedSwiglu>,
    /// These are on the host. The experts' biases have a row for each expert.
    pub vectors: ExpertVectors,
}

impl MoeConfig {
    pub fn load(self, vb: &VarBuilder, cx: &Loader) -> Result<FeedForward> {
        let plain = MoeExtras { router: "gate", clamped: None, vectors: ExpertVectors::default() };
        self.load_with(plain, vb, cx).map(FeedForward::Sparse)
    }

    pub fn load_with(self, extras: MoeExtras, vb: &VarBuilder, cx: &Loader) -> Result<Arc<dyn Moe>> {
        let Self { hidden, experts, top_k, renormalize, act_fn, .. } = self;
        ensure!(
            experts <= Routing::MAX_EXPERTS && top_k <= Routing::MAX_TOP_K,
            "config.json: {top_k} of {experts} experts are more than the {} of {} that are supported",
            Routing::MAX_TOP_K,
            Routing::MAX_EXPERTS
        );
        ensure!(top_k <= experts, "config.json: a token cannot take {top_k} of {experts} experts");
        let has_shared_expert = self.shared_intermediate.is_some();
        let routing =
            Routing { experts, top_k, renormalize, has_shared_expert, act_fn, clamped: extras.clamped };
        let (ranks, rank) = (cx.wanted.parallelism, cx.wanted.rank);
        let weights = self.expert_weights(routing, vb, cx)?;

        let gates = [(extras.router, experts), ("shared_expert_gate", 1)];
        let router = LinearSpec {
            role: Role::Router,
            // cuBLAS is slow for rows of a result that are not aligned.
            padding: routing.all_experts().next_multiple_of(8) - routing.all_experts(),
            ..projections(&gates[..1 + usize::from(has_shared_expert)], hidden, vb)
        };
        let ExpertVectors { router_bias, gate_up_bias, down_bias, scales } = extras.vectors;
        let router_bias = router_bias.map(|bias| bias.pad_with_zeros(0, 0, router.padding)).transpose()?;
        let gate_up_bias = match (gate_up_bias, &weights[0][1].split) {
            (Some(bias), Split::Columns(inner)) => Some(Part::take(&[inner.times(2)], rank, &bias, 1)?),
            (bias, _) => bias,
        };
        // Only one rank adds this bias, since the ranks' results are summed.
        let down_bias = down_bias.filter(|_| rank == 0);
        let to_device = |host: Option<Tensor>| host.map(|host| cx.vector(host)).transpose();
        let vectors = ExpertVectors {
            router_bias: to_device(router_bias)?,
            gate_up_bias: to_device(gate_up_bias)?,
            down_bias: to_device(down_bias)?,
            scales: to_device(scales)?,
        };
        let own = cx.moe(MoeSpec { routing, router, vectors, experts: weights })?;
        Ok(if ranks.ranks == 1 { own } else { Arc::new(AllReduced(own)) })
    }

    /// The two weights of each routed expert, and then those of the shared expert.
    fn expert_weights(self, routing: Routing, vb: &VarBuilder, cx: &Loader) -> Result<Vec<[LinearSpec; 2]>> {
        let (experts, ranks) = (self.experts, cx.wanted.parallelism);
        let are_whole = ranks.ranks == 1 || ranks.expert_parallel || cx.wanted.reorders_inputs;
        if are_whole && experts < ranks.ranks {
            // This fails, since a rank would have no expert.
            ranks.divide(experts, "experts")?;
        }
        let all = vb.pp("experts");
        let [gate_ups, downs] = ["gate_up_proj", "down_proj"].map(|name| all.pp(name).prefix());
        let mut weights = Vec::new();
        for index in 0..experts {
            let owner = are_whole.then(|| ranks.owner(index, experts));
            let [mut gate_up, mut down] =
                self.expert(self.intermediate, owner, Role::Expert, &all.pp(index), cx)?;
            let stack = |name: &str, sibling: &str, is_interleaved| {
                Some(Stack { name: name.into(), index, routing, sibling: sibling.into(), is_interleaved })
            };
            gate_up.stack = stack(&gate_ups, &downs, routing.clamped.is_some());
            down.stack = stack(&downs, &gate_ups, false);
            weights.push([gate_up, down]);
        }
        if let Some(inner) = self.shared_intermediate {
            // Every token takes the shared expert, so the ranks split it wherever all formats would allow that.
            let can_cut = !cx.wanted.reorders_inputs && inner.is_multiple_of(ranks.ranks * SCALE_BLOCK);
            let owner = (are_whole && !can_cut).then_some(0);
            weights.push(self.expert(inner, owner, Role::SharedExpert, &vb.pp("shared_expert"), cx)?);
        }
        Ok(weights)
    }

    /// One expert's two weights. They are whole on the rank `owner`, or without one are split like an MLP's.
    fn expert(
        self,
        inner: usize,
        owner: Option<usize>,
        role: Role,
        vb: &VarBuilder,
        cx: &Loader,
    ) -> Result<[LinearSpec; 2]> {
        let [gate, up, down] = self.projections;
        let gate_up = LinearSpec { role, ..projections(&[(gate, inner), (up, inner)], self.hidden, vb) };
        let down = LinearSpec { role, ..projections(&[(down, self.hidden)], inner, vb) };
        if let Some(owner) = owner {
            return Ok([gate_up, down].map(|spec| LinearSpec { split: Split::Owned(owner), ..spec }));
        }
        let inner = cx.wanted.parallelism.divide(inner, "dimensions of an expert")?;
        Ok([gate_up.split_rows(vec![vec![inner]; 2]), down.split_columns(inner)])
    }
}

/// One rank's share of a mixture, whose result is added to the others'.
struct AllReduced(Arc<dyn Moe>);

impl Moe for AllReduced {
    fn forward(
        self: Arc<Self>,
        backend: &dyn Backend,
        input: GemmInput,
        router_input: Option<&Activation>,
    ) -> candle_core::Result<PendingMoe> {
        let own = self.0.clone().forward(backend, input, router_input)?(Prologue::None)?;
        let x = backend.all_reduce(own.compute(backend)?)?;
        Ok(Box::new(|prologue| Ok(GemmInput { x, prologue })))
    }
}
