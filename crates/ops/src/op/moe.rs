//! A mixture of experts, row by row and expert by expert, routed on the host.

use std::sync::Arc;

use candle_core::Result;

use super::{load, store};
use crate::moe::finished;
use crate::{Backend, GemmInput, LinearWeight, Moe, MoeShards, PendingMoe, Routing};

struct PlainMoe {
    routing: Routing,
    router: Box<dyn LinearWeight>,
    /// The gate and up projections, and the down projection.
    experts: Vec<[Box<dyn LinearWeight>; 2]>,
}

pub fn moe<B: Backend + ?Sized>(backend: &B, shards: &MoeShards) -> Result<Arc<dyn Moe>> {
    let (routing, weight) = (shards.shape()?.routing, |parts| backend.linear_weight(parts, 0));
    let experts = shards.experts.iter().map(|expert| Ok([weight(&expert.gate_up)?, weight(&expert.down)?]));
    Ok(Arc::new(PlainMoe {
        routing,
        router: weight(&shards.router)?,
        experts: experts.collect::<Result<_>>()?,
    }))
}

impl Moe for PlainMoe {
    fn forward(self: Arc<Self>, backend: &dyn Backend, input: GemmInput) -> Result<PendingMoe> {
        let (x, mut sums) = (input.compute(backend)?, Vec::new());
        for (row, logits) in load(backend, &self.router.linear(&x, None)?)?.to_vec2()?.iter().enumerate() {
            let row = x.narrow(row..row + 1)?;
            let mut sum = load(backend, &row)?.zeros_like()?;
            for (expert, weight) in self.routing.choose(logits) {
                let [gate_up, down] = &self.experts[expert];
                let inner = backend.gated_activation(&gate_up.linear(&row, None)?, self.routing.act_fn)?;
                sum = (sum + load(backend, &down.linear(&inner, None)?)? * f64::from(weight))?;
            }
            sums.push(sum);
        }
        store(backend, candle_core::Tensor::cat(&sums, 0)?).map(finished)
    }
}
