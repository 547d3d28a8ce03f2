//! A mixture of experts. Rows are grouped by expert, and the GEMMs of all the chosen experts are one job, so that
//! every thread has panels to take even for one row.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::gemm::Target;
use super::gemm_job::multiply;
use super::linear::Weight;
use super::memory::Output;
use super::{Cpu, Floats, math, merged, rowwise};
use crate::moe::finished;
use crate::{
    Activation, Backend, ClampedSwiglu, ExpertVectors, GemmInput, LinearWeight, Moe, MoeShape, MoeShards,
    PendingMoe,
};

pub struct CpuMoe {
    cpu: Cpu,
    shape: MoeShape,
    router: Weight,
    /// The gate and up projections, and the down projection.
    experts: Vec<Option<[Weight; 2]>>,
    vectors: ExpertVectors,
}

/// One of a row's experts.
struct Choice {
    row: usize,
    expert: usize,
    weight: f32,
}

impl CpuMoe {
    pub fn new(cpu: &Cpu, shards: &MoeShards) -> Result<Self> {
        let (shape, weight) = (shards.shape()?, |parts| merged::weight(cpu, parts));
        // An expert is too small to share out well.
        let experts = cpu.pool.map(shards.experts.len(), |index| {
            let expert = shards.experts[index].as_ref();
            expert.map(|expert| Ok([weight(&expert.gate_up)?, weight(&expert.down)?])).transpose()
        });
        let (router, experts) = (weight(&shards.router)?, experts.into_iter().collect::<Result<_>>()?);
        Ok(Self { cpu: cpu.clone(), shape, router, experts, vectors: shards.vectors.clone() })
    }
}

/// Takes each of the `rows` through one of the two weights of its expert, in rows of `stride`. The `experts` are sorted.
fn multiply_by_experts(
    cpu: &Cpu,
    which: usize,
    experts: &[&[Weight; 2]],
    rows: &[&[f32]],
    stride: usize,
) -> Vec<f32> {
    let (out, mut gemms, mut first) = (Output::new(rows.len() * stride), Vec::new(), 0);
    for alike in experts.chunk_by(|a, b| std::ptr::eq(*a, *b)) {
        let (weight, own) = (&alike[0][which], first..first + alike.len());
        for row in own.clone().filter(|_| weight.outputs < stride) {
            // SAFETY: no GEMM has begun. This zeroes what a narrower expert leaves of its rows.
            unsafe { out.part(row * stride, stride) };
        }
        gemms.extend(
            weight.gemms(&rows[own], Target { out: &out, first: first * stride, stride, bias: None }),
        );
        first += alike.len();
    }
    // SAFETY: each expert has rows of its own, and together they have all.
    unsafe {
        multiply(cpu, &gemms);
        drop(gemms);
        out.finish()
    }
}

fn floats(vector: &Option<Tensor>) -> Result<Option<Floats<'_>>> {
    vector.as_ref().map(Floats::of).transpose()
}

/// Of one row, whose `bias` has pairs.
fn add_gate_up_bias(gate_up: &mut [f32], bias: &[f32]) {
    let (gates, ups) = gate_up.split_at_mut(gate_up.len() / 2);
    for ((gate, up), pair) in gates.iter_mut().zip(ups).zip(bias.as_chunks::<2>().0) {
        (*gate, *up) = (*gate + pair[0], *up + pair[1]);
    }
}

#[inline(always)]
fn clamped_gate(gate_up: &[f32], ClampedSwiglu { alpha, limit }: ClampedSwiglu, out: &mut [f32]) {
    let (gates, ups) = gate_up.split_at(gate_up.len() / 2);
    for ((out, &gate), &up) in out.iter_mut().zip(gates).zip(ups) {
        let gate = if gate > limit { limit } else { gate };
        let up = if up.abs() > limit { limit.copysign(up) } else { up };
        *out = (up + 1.0) * gate * math::sigmoid(alpha * gate);
    }
}

impl Moe for CpuMoe {
    fn forward(
        self: Arc<Self>,
        backend: &dyn Backend,
        input: GemmInput,
        router_input: Option<&Activation>,
    ) -> Result<PendingMoe> {
        let (MoeShape { routing, router_outputs, hidden, inner }, x) = (self.shape, input.compute(backend)?);
        let logits = self.router.linear(router_input.unwrap_or(&x), self.vectors.router_bias.as_ref())?;
        let (scales, down_bias) = (floats(&self.vectors.scales)?, floats(&self.vectors.down_bias)?);
        let (scales, down_bias) = (scales.as_deref(), down_bias.as_deref());
        let (logits, rows, x) = (Floats::of(logits.tensor())?, x.rows(), Floats::of(x.tensor())?);
        let choices = Vec::from_iter(logits.chunks(router_outputs).enumerate().flat_map(|(row, logits)| {
            routing.choose(logits).map(move |(expert, weight)| Choice {
                row,
                expert,
                weight: weight * scales.map_or(1.0, |scales| scales[expert]),
            })
        }));
        let weights = |choice: usize| self.experts[choices[choice].expert].as_ref();
        let mut sorted = Vec::from_iter((0..choices.len()).filter(|&choice| weights(choice).is_some()));
        sorted.sort_by_key(|&choice| choices[choice].expert);
        let mut places = vec![None; choices.len()];
        sorted.iter().enumerate().for_each(|(place, &choice)| places[choice] = Some(place));
        let experts = Vec::from_iter(sorted.iter().filter_map(|&choice| weights(choice)));
        let width = |place: usize| experts[place][1].inputs;

        let inputs =
            Vec::from_iter(sorted.iter().map(|&choice| &x[choices[choice].row * hidden..][..hidden]));
        let mut gate_up = multiply_by_experts(&self.cpu, 0, &experts, &inputs, 2 * inner);
        if let Some(bias) = floats(&self.vectors.gate_up_bias)? {
            for (row, &choice) in gate_up.chunks_mut(2 * inner).zip(&sorted) {
                add_gate_up_bias(row, &bias[2 * inner * choices[choice].expert..]);
            }
        }
        let [activated] = self.cpu.by_rows(
            (sorted.len(), inner),
            #[inline(always)]
            |place, [out]| {
                let gate_up = &gate_up[2 * inner * place..][..2 * width(place)];
                match routing.clamped {
                    Some(clamped) => clamped_gate(gate_up, clamped, out),
                    None => rowwise::gate(self.cpu.isa, gate_up, routing.act_fn, width(place), out),
                }
            },
        )?;
        drop(gate_up);
        let activated = Floats::of(&activated)?;
        let inputs =
            Vec::from_iter(activated.chunks(inner).enumerate().map(|(place, row)| &row[..width(place)]));
        let results = multiply_by_experts(&self.cpu, 1, &experts, &inputs, hidden);
        let [sums] = self.cpu.by_rows(
            (rows, hidden),
            #[inline(always)]
            |row, [sum]| {
                for choice in row * routing.choices()..(row + 1) * routing.choices() {
                    let Choice { expert, weight, .. } = choices[choice];
                    let bias = down_bias.map(|bias| &bias[expert * hidden..]);
                    for term in places[choice].map(|place| &results[place * hidden..]).into_iter().chain(bias)
                    {
                        sum.iter_mut().zip(term).for_each(|(sum, element)| *sum += weight * element);
                    }
                }
            },
        )?;
        Ok(finished(sums.into()))
    }
}
