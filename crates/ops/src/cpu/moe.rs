//! A mixture of experts. Rows are grouped by expert, and the GEMMs of all the chosen experts are one job, so that
//! every thread has panels to take even for one row.

use std::sync::Arc;

use candle_core::Result;

use super::gemm::Target;
use super::linear::{Weight, multiply};
use super::memory::Output;
use super::{Cpu, Floats, merged, rowwise};
use crate::moe::finished;
use crate::{Backend, GemmInput, LinearWeight, Moe, MoeShape, MoeShards, PendingMoe};

pub struct CpuMoe {
    cpu: Cpu,
    shape: MoeShape,
    router: Weight,
    /// The gate and up projections, and the down projection.
    experts: Vec<[Weight; 2]>,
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
            Ok([weight(&shards.experts[index].gate_up)?, weight(&shards.experts[index].down)?])
        });
        let (router, experts) = (weight(&shards.router)?, experts.into_iter().collect::<Result<_>>()?);
        Ok(Self { cpu: cpu.clone(), shape, router, experts })
    }

    /// Takes each of the `rows` through one of the two weights of its expert, in rows of `stride`. The `experts` are sorted.
    fn multiply(&self, which: usize, experts: &[usize], rows: &[&[f32]], stride: usize) -> Vec<f32> {
        let (out, mut gemms, mut first) = (Output::new(rows.len() * stride), Vec::new(), 0);
        for alike in experts.chunk_by(usize::eq) {
            let (weight, own) = (&self.experts[alike[0]][which], first..first + alike.len());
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
            multiply(&self.cpu, &gemms);
            drop(gemms);
            out.finish()
        }
    }
}

impl Moe for CpuMoe {
    fn forward(self: Arc<Self>, backend: &dyn Backend, input: GemmInput) -> Result<PendingMoe> {
        let (MoeShape { routing, router_outputs, hidden, inner }, x) = (self.shape, input.compute(backend)?);
        let logits = self.router.linear(&x, None)?;
        let (logits, rows, x) = (Floats::of(logits.tensor())?, x.rows(), Floats::of(x.tensor())?);
        let choices = Vec::from_iter(logits.chunks(router_outputs).enumerate().flat_map(|(row, logits)| {
            routing.choose(logits).map(move |(expert, weight)| Choice { row, expert, weight })
        }));
        let (mut sorted, mut places) = (Vec::from_iter(0..choices.len()), vec![0; choices.len()]);
        sorted.sort_by_key(|&choice| choices[choice].expert);
        sorted.iter().enumerate().for_each(|(place, &choice)| places[choice] = place);
        let experts = Vec::from_iter(sorted.iter().map(|&choice| choices[choice].expert));
        let width = |place: usize| self.experts[experts[place]][1].inputs;

        let inputs =
            Vec::from_iter(sorted.iter().map(|&choice| &x[choices[choice].row * hidden..][..hidden]));
        let gate_up = self.multiply(0, &experts, &inputs, 2 * inner);
        let [activated] = self.cpu.by_rows(
            (sorted.len(), inner),
            #[inline(always)]
            |place, [out]| {
                rowwise::gate(&gate_up[2 * inner * place..][..2 * width(place)], routing.act_fn, out)
            },
        )?;
        drop(gate_up);
        let activated = Floats::of(&activated)?;
        let inputs =
            Vec::from_iter(activated.chunks(inner).enumerate().map(|(place, row)| &row[..width(place)]));
        let results = self.multiply(1, &experts, &inputs, hidden);
        let [sums] = self.cpu.by_rows(
            (rows, hidden),
            #[inline(always)]
            |row, [sum]| {
                for choice in row * routing.choices()..(row + 1) * routing.choices() {
                    let (weight, result) = (choices[choice].weight, &results[places[choice] * hidden..]);
                    sum.iter_mut().zip(result).for_each(|(sum, element)| *sum += weight * element);
                }
            },
        )?;
        Ok(finished(sums.into()))
    }
}
