//! A case for a mixture of experts, between the two norms that its kernels share in.

use candle_core::{Device, Result, Tensor};

use super::{Case, TestLimits, TestRun, format_name, linear, quant};
use crate::{
    ActFn, ClampedSwiglu, ExpertShards, ExpertVectors, Format, MoeShards, Norm, Prologue, Routing, Shard,
};

#[derive(Clone, Copy, Debug)]
pub struct Experts {
    /// `None` for 16-bit weights.
    pub format: Option<Format>,
    pub routing: Routing,
    pub hidden: usize,
    pub inner: usize,
    /// The inner size of the shared expert, which is 16-bit.
    pub shared_inner: usize,
    /// Whether each weight has its columns in an order of its own.
    pub is_shuffled: bool,
    /// How many experts are in host memory.
    pub offloaded: usize,
    /// An expert that another rank has.
    pub absent: Option<usize>,
    pub rows: &'static [usize],
}

enum Stored {
    Dense(linear::Stored),
    Quantized(quant::Stored),
}

impl Stored {
    fn shard(&self) -> Shard<'_> {
        match self {
            Self::Dense(stored) => Shard::Dense(stored),
            Self::Quantized(stored) => Shard::Quantized(stored),
        }
    }
}

impl Experts {
    pub const fn small(format: Option<Format>) -> Self {
        let routing = Routing {
            experts: 3,
            top_k: 2,
            renormalize: true,
            has_shared_expert: true,
            act_fn: ActFn::Silu,
            clamped: None,
        };
        Self {
            format,
            routing,
            hidden: 160,
            inner: 96,
            shared_inner: 40,
            is_shuffled: false,
            offloaded: 0,
            absent: None,
            rows: &[1, 3, 19],
        }
    }

    /// With all that gpt-oss and Gemma 4 add: biases, clamps, scales, and for an even number of rows a router with an
    /// input of its own.
    pub const fn biased(format: Option<Format>) -> Self {
        let (small, clamped) = (Self::small(format), Some(ClampedSwiglu { alpha: 1.702, limit: 0.75 }));
        Self {
            routing: Routing { has_shared_expert: false, clamped, ..small.routing },
            rows: &[1, 4, 19],
            absent: Some(1),
            ..small
        }
    }

    fn vectors(&self, test: &mut TestRun, router_outputs: usize) -> Result<ExpertVectors> {
        let Some(experts) = self.routing.clamped.map(|_| self.routing.experts) else {
            return Ok(ExpertVectors::default());
        };
        Ok(ExpertVectors {
            router_bias: Some(test.random_vector(router_outputs)?),
            gate_up_bias: Some(test.random_vector(experts * 2 * self.inner)?),
            down_bias: Some(test.random_vector(experts * self.hidden)?),
            scales: Some(test.random_vector(experts)?),
        })
    }

    /// Its gate, up and down projections.
    fn expert(&self, test: &mut TestRun, index: usize) -> Result<[Stored; 3]> {
        let (format, inner) =
            if index < self.routing.experts { (self.format, self.inner) } else { (None, self.shared_inner) };
        let [gate, up, down] =
            [(inner, self.hidden), (inner, self.hidden), (self.hidden, inner)].map(|shape| {
                Ok(match format.map(|format| quant::Stored::new(&mut test.rng, format, shape)) {
                    Some(stored) if self.is_shuffled => Stored::Quantized(stored.shuffled(index as u64)),
                    Some(stored) => Stored::Quantized(stored),
                    None => {
                        let elements =
                            test.random(&[shape.0 * shape.1], (shape.1 as f32).powf(-0.5))?.to_vec1()?;
                        Stored::Dense(linear::Stored { precision: test.precision, width: shape.1, elements })
                    }
                }) as Result<_>
            });
        Ok([gate?, up?, down?])
    }
}

fn matrix(
    test: &TestRun,
    (rows, width): (usize, usize),
    number: impl Fn(usize, usize) -> f32,
) -> linear::Stored {
    let elements = (0..rows * width).map(|index| number(index / width, index % width)).collect();
    linear::Stored { precision: test.precision, width, elements }
}

impl Case for Experts {
    fn name(&self) -> String {
        format!(
            "experts in {}{}",
            format_name(self.format),
            if self.is_shuffled {
                " in activation order"
            } else {
                self.routing.clamped.map_or("", |_| " with biases")
            }
        )
    }

    fn limits(&self) -> TestLimits {
        TestLimits::for_batches(self.rows)
    }

    fn limit(&self) -> f32 {
        4e-5
    }

    /// Each expert's input, weights, activations and result, and the sum of those.
    fn roundings(&self) -> f32 {
        5.0
    }

    /// The router has few bits, and so have the rows. So no rounding can change a choice, and some are ties.
    fn run(&self, test: &mut TestRun) -> Result<()> {
        let (backend, Self { routing, hidden, .. }) = (test.backend, *self);
        let stored =
            (0..routing.all_experts()).map(|index| self.expert(test, index)).collect::<Result<Vec<_>>>()?;
        let columns = Vec::from_iter((0..routing.all_experts() + 3).map(|_| test.rng.usize(..hidden)));
        let router = matrix(test, (columns.len(), hidden), |row, column| f32::from(columns[row] == column));
        let experts = stored.iter().enumerate().map(|(index, [gate, up, down])| ExpertShards {
            gate_up: vec![gate.shard(), up.shard()],
            down: vec![down.shard()],
            offloaded: [index < self.offloaded, index + 1 < self.offloaded],
        });
        let moe = backend.moe(&MoeShards {
            routing,
            router: vec![Shard::Dense(&router)],
            experts: experts
                .enumerate()
                .map(|(index, expert)| (Some(index) != self.absent).then_some(expert))
                .collect(),
            vectors: self.vectors(test, columns.len())?,
        })?;
        let identity = matrix(test, (hidden, hidden), |row, column| f32::from(row == column));
        let identity = backend.linear_weight(&[Shard::Dense(&identity)], 0)?;
        let halves = test.on_device(&Tensor::new(vec![0.5f32; hidden], &Device::Cpu)?)?;
        let next_weight = test.random_vector(hidden)?;
        for &rows in self.rows {
            let x = (test.random(&[rows, hidden], 64.0)?.round()? / 32.0)?;
            let mut residual = None;
            let before = Prologue::AddNorm {
                residual: &mut residual,
                norm: Norm { weight: &halves, eps: 1e-6 },
                max_weight: 1.0,
            };
            let input = identity.gemm_before(backend, test.activations(&x)?.into(), None, before)?;
            let others = (routing.clamped.is_some() && rows % 2 == 0)
                .then(|| test.activations(&x.neg()?))
                .transpose()?;
            let pending = moe.clone().forward(backend, input, others.as_ref())?;
            if rows % 2 == 0 {
                test.keep(&pending(Prologue::None)?.x)?;
                continue;
            }
            let norm = Norm { weight: &next_weight, eps: 1e-6 };
            let normed = pending(Prologue::AddNorm { residual: &mut residual, norm, max_weight: 3.0 })?;
            test.keep(&identity.gemm(backend, normed, Default::default())?)?;
            test.keep(&residual.ok_or_else(|| candle_core::Error::msg("the sum is lost"))?)?;
        }
        Ok(())
    }
}
