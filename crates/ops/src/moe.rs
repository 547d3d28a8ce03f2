//! A mixture of experts: a router, and gated MLPs of which each row takes a few.

use std::sync::Arc;

use candle_core::{Result, Tensor, bail};

use crate::{ActFn, Activation, Backend, GemmInput, Prologue, Shard};

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    /// How many experts the router's softmax chooses among.
    pub experts: usize,
    pub top_k: usize,
    /// Whether the weights of a row's chosen experts are scaled to add up to 1.
    pub renormalize: bool,
    /// Whether every row also takes one more expert, weighted by the sigmoid of one more logit.
    pub has_shared_expert: bool,
    pub act_fn: ActFn,
    /// If given, it takes the place of `act_fn`.
    pub clamped: Option<ClampedSwiglu>,
}

/// gpt-oss's `(up + 1) · gate · sigmoid(alpha · gate)`, where `gate` is at most `limit`, and `up` within it both ways.
#[derive(Clone, Copy, Debug)]
pub struct ClampedSwiglu {
    pub alpha: f32,
    pub limit: f32,
}

impl Routing {
    /// No released model has half as many.
    pub const MAX_EXPERTS: usize = 1024;
    /// With the shared expert, a warp has a lane for each.
    pub const MAX_TOP_K: usize = 31;

    pub fn all_experts(self) -> usize {
        self.experts + usize::from(self.has_shared_expert)
    }

    /// How many experts a row takes in all.
    pub fn choices(self) -> usize {
        self.top_k + usize::from(self.has_shared_expert)
    }

    /// A row's experts and their weights, the best first and the shared one last. The earlier of equals wins.
    pub(crate) fn choose(self, logits: &[f32]) -> impl Iterator<Item = (usize, f32)> + use<> {
        let mut chosen: Vec<(usize, f32)> = Vec::with_capacity(self.top_k + 1);
        for (expert, &logit) in logits[..self.experts].iter().enumerate() {
            if chosen.len() < self.top_k || logit > chosen[self.top_k - 1].1 {
                chosen.insert(chosen.partition_point(|other| other.1 >= logit), (expert, logit));
                chosen.truncate(self.top_k);
            }
        }
        let best = chosen[0].1;
        let mass = move |logit: f32| (logit - best).exp();
        let total: f32 = match self.renormalize {
            true => chosen.iter().map(|&(_, logit)| mass(logit)).sum(),
            false => logits[..self.experts].iter().copied().map(mass).sum(),
        };
        let shared =
            self.has_shared_expert.then(|| (self.experts, 1.0 / (1.0 + (-logits[self.experts]).exp())));
        chosen.into_iter().map(move |(expert, logit)| (expert, mass(logit) / total)).chain(shared)
    }
}

pub struct ExpertShards<'a> {
    /// The gates, and then what they gate.
    pub gate_up: Vec<Shard<'a>>,
    pub down: Vec<Shard<'a>>,
    /// Whether a device with memory of its own leaves each of the two in the host's.
    pub offloaded: [bool; 2],
}

/// The F32 vectors that some mixtures have, flat and on the device. They have no shared expert.
#[derive(Clone, Default)]
pub struct ExpertVectors {
    pub router_bias: Option<Tensor>,
    /// `[experts][inner][gate, up]`.
    pub gate_up_bias: Option<Tensor>,
    /// `[experts][hidden]`.
    pub down_bias: Option<Tensor>,
    /// For each expert, a factor of its weight in the sum.
    pub scales: Option<Tensor>,
}

impl ExpertVectors {
    fn fit(&self, MoeShape { routing, router_outputs, hidden, inner }: MoeShape) -> bool {
        let experts = routing.experts;
        let lengths = [router_outputs, experts * 2 * inner, experts * hidden, experts];
        let vectors = [&self.router_bias, &self.gate_up_bias, &self.down_bias, &self.scales];
        vectors.into_iter().zip(lengths).all(|(vector, length)| {
            vector.as_ref().is_none_or(|vector| vector.dims() == [length] && !routing.has_shared_expert)
        })
    }
}

pub struct MoeShards<'a> {
    pub routing: Routing,
    /// It may have more rows than there are experts.
    pub router: Vec<Shard<'a>>,
    /// The shared one is last, and may have another width. One that another rank has is `None`, and gives only its bias.
    pub experts: Vec<Option<ExpertShards<'a>>>,
    pub vectors: ExpertVectors,
}

/// Rows and columns, if the shards can be stacked.
pub(crate) fn stacked_shape(shards: &[Shard]) -> Option<(usize, usize)> {
    let inputs = shards.first()?.shape().1;
    let fit = shards.iter().all(|shard| shard.shape().1 == inputs);
    fit.then(|| (shards.iter().map(|shard| shard.shape().0).sum(), inputs))
}

#[derive(Clone, Copy, Debug)]
pub struct MoeShape {
    pub routing: Routing,
    pub router_outputs: usize,
    pub hidden: usize,
    /// The intermediate size of the widest expert.
    pub inner: usize,
}

impl MoeShards<'_> {
    /// Checks that all the weights fit each other.
    pub(crate) fn shape(&self) -> Result<MoeShape> {
        let (routing, (router_outputs, hidden)) =
            (self.routing, stacked_shape(&self.router).unwrap_or_default());
        let width = |expert: &ExpertShards| {
            let (outputs, inner) = stacked_shape(&expert.down)?;
            (outputs == hidden && stacked_shape(&expert.gate_up)? == (2 * inner, hidden)).then_some(inner)
        };
        let inner =
            self.experts.iter().flatten().try_fold(0, |widest, expert| Some(width(expert)?.max(widest)));
        let can_route = self.experts.len() == routing.all_experts()
            && router_outputs >= routing.all_experts()
            && routing.experts <= Routing::MAX_EXPERTS
            && (1..=routing.experts.min(Routing::MAX_TOP_K)).contains(&routing.top_k);
        let shape =
            inner.filter(|&inner| inner > 0).map(|inner| MoeShape { routing, router_outputs, hidden, inner });
        match shape.filter(|&shape| can_route && self.vectors.fit(shape)) {
            Some(shape) => Ok(shape),
            None => bail!("the weights of a mixture of experts do not fit each other, or {routing:?}"),
        }
    }
}

/// What is left of a mixture once its inputs have been read. As [`crate::LinearWeight::gemm_before`], it takes the
/// prologue of the next GEMM.
pub type PendingMoe = Box<dyn for<'a> FnOnce(Prologue<'a>) -> Result<GemmInput<'a>>>;

pub(crate) fn finished(x: Activation) -> PendingMoe {
    Box::new(|prologue| Ok(GemmInput { x, prologue }))
}

/// A mixture's weights, laid out for their device.
pub trait Moe: Send + Sync {
    /// Takes each row through its experts, and adds up their weighted results in the order of its choices. The router
    /// reads the same rows, unless it has a `router_input` of its own.
    fn forward(
        self: Arc<Self>,
        backend: &dyn Backend,
        input: GemmInput,
        router_input: Option<&Activation>,
    ) -> Result<PendingMoe>;
}
