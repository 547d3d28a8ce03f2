//! A mixture of experts, row by row and expert by expert, routed on the host.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::{load, store};
use crate::moe::finished;
use crate::{
    Activation, Backend, ClampedSwiglu, ExpertVectors, GemmInput, LinearWeight, Moe, MoeShards, PendingMoe,
    Routing,
};

struct PlainMoe {
    routing: Routing,
    router: Box<dyn LinearWeight>,
    /// The gate and up projections, and the down projection.
    experts: Vec<Option<[Box<dyn LinearWeight>; 2]>>,
    vectors: ExpertVectors,
}

pub fn moe<B: Backend + ?Sized>(backend: &B, shards: &MoeShards) -> Result<Arc<dyn Moe>> {
    let (routing, weight) = (shards.shape()?.routing, |parts| backend.linear_weight(parts, 0));
    let experts = shards.experts.iter().map(|expert| {
        expert.as_ref().map(|expert| Ok([weight(&expert.gate_up)?, weight(&expert.down)?])).transpose()
    });
    Ok(Arc::new(PlainMoe {
        routing,
        vectors: shards.vectors.clone(),
        router: weight(&shards.router)?,
        experts: experts.collect::<Result<_>>()?,
    }))
}

impl PlainMoe {
    /// An expert's row of a vector.
    fn own(&self, backend: &dyn Backend, all: &Tensor, expert: usize) -> Result<Tensor> {
        backend.to_host(all)?.reshape((self.routing.experts, ()))?.narrow(0, expert, 1)
    }

    /// One expert's result for one row, before its weight in the sum.
    fn expert(&self, backend: &dyn Backend, expert: usize, row: &Activation) -> Result<Tensor> {
        let (vectors, own) = (&self.vectors, |all| self.own(backend, all, expert));
        let mut result = self.mlp(backend, expert, row)?;
        if let Some(bias) = &vectors.down_bias {
            result = (result + own(bias)?)?;
        }
        vectors.scales.as_ref().map_or(Ok(result.clone()), |scales| result.broadcast_mul(&own(scales)?))
    }

    fn mlp(&self, backend: &dyn Backend, expert: usize, row: &Activation) -> Result<Tensor> {
        let Some([gate_up, down]) = &self.experts[expert] else { return load(backend, row)?.zeros_like() };
        let mut both = load(backend, &gate_up.linear(row, None)?)?;
        if let Some(bias) = &self.vectors.gate_up_bias {
            both = (both + self.own(backend, bias, expert)?.reshape(((), 2))?.t()?.reshape((1, ()))?)?;
        }
        let inner = match self.routing.clamped {
            Some(ClampedSwiglu { alpha, limit }) => {
                let halves = both.chunk(2, 1)?;
                let (gate, up) = (halves[0].minimum(limit)?, halves[1].clamp(-limit, limit)?);
                let sigmoid = candle_nn::ops::sigmoid(&(&gate * f64::from(alpha))?)?;
                store(backend, ((up + 1.0)? * gate * sigmoid)?)?
            }
            None => backend.gated_activation(&store(backend, both)?, self.routing.act_fn)?,
        };
        load(backend, &down.linear(&inner, None)?)
    }
}

impl Moe for PlainMoe {
    fn forward(
        self: Arc<Self>,
        backend: &dyn Backend,
        input: GemmInput,
        router_input: Option<&Activation>,
    ) -> Result<PendingMoe> {
        let (x, mut sums) = (input.compute(backend)?, Vec::new());
        let logits = self.router.linear(router_input.unwrap_or(&x), self.vectors.router_bias.as_ref())?;
        for (row, logits) in load(backend, &logits)?.to_vec2()?.iter().enumerate() {
            let row = x.narrow(row..row + 1)?;
            let mut sum = load(backend, &row)?.zeros_like()?;
            for (expert, weight) in self.routing.choose(logits) {
                sum = (sum + self.expert(backend, expert, &row)? * f64::from(weight))?;
            }
            sums.push(sum);
        }
        store(backend, Tensor::cat(&sums, 0)?).map(finished)
    }
}
