//! LoRA adapters on the CPU. A task takes a few rows of one adapter, so that it reads that adapter's matrices once.

use candle_core::{Device, Result, Tensor, bail};

use super::memory::Output;
use super::{Cpu, Floats};
use crate::lora::HostLora;
use crate::{Activation, Backend, Lora, LoraPart, LoraShape};

const ROWS_PER_TASK: usize = 8;
/// Sums that are kept apart, so that they fill several registers.
const LANES: usize = 32;

pub struct CpuLora {
    cpu: Cpu,
    host: HostLora,
}

impl CpuLora {
    pub fn new(cpu: &Cpu, shape: &LoraShape) -> Self {
        Self { cpu: cpu.clone(), host: HostLora::new(shape) }
    }
}

#[inline(always)]
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    let halves: [f32; LANES / 2] = std::array::from_fn(|lane| sums[lane] + sums[lane + LANES / 2]);
    let quarters: [f32; 4] =
        std::array::from_fn(|lane| halves[lane] + halves[lane + 4] + (halves[lane + 8] + halves[lane + 12]));
    let rest = left_rest.iter().zip(right_rest).map(|(left, right)| left * right);
    rest.fold(quarters[0] + quarters[1] + (quarters[2] + quarters[3]), |sum, term| sum + term)
}

/// Adds each row of `b` times its factor.
#[inline(always)]
fn add_rows(y: &mut [f32], factors: &[f32], b: &[f32]) {
    let (outputs, (whole, rest)) = (y.len(), y.as_chunks_mut::<LANES>());
    for (index, y) in whole.iter_mut().enumerate() {
        let mut sums = *y;
        for (factor, row) in factors.iter().zip(b.chunks_exact(outputs)) {
            let row = &row.as_chunks::<LANES>().0[index];
            sums = std::array::from_fn(|lane| sums[lane] + factor * row[lane]);
        }
        *y = sums;
    }
    let first = outputs - rest.len();
    for (factor, row) in factors.iter().zip(b.chunks_exact(outputs)) {
        rest.iter_mut().zip(&row[first..]).for_each(|(sum, weight)| *sum += factor * weight);
    }
}

impl Lora for CpuLora {
    fn load(&self, slot: usize, parts: &[Option<LoraPart>]) -> Result<()> {
        self.host.load(slot, parts)
    }

    fn add(
        &self,
        _backend: &dyn Backend,
        x: &Activation,
        y: Activation,
        adapters: &Tensor,
    ) -> Result<Activation> {
        let (adapters, slots, shape) = (adapters.to_vec1::<u32>()?, self.host.slots(), &self.host.shape);
        let (rows, inputs, width) = (y.rows(), shape.inputs, y.width());
        if x.tensor().dims() != [rows, inputs] || adapters.len() != rows || width < shape.parts.iter().sum() {
            bail!("lora: {rows} rows of {width} do not fit their inputs or {shape:?}");
        }
        // Number 0 is no adapter.
        let mut matrices = vec![Vec::new()];
        for parts in slots.iter() {
            let floats = self
                .host
                .placed(parts)
                .map(|(first, part)| Ok((first, Floats::of(&part.a)?, Floats::of(&part.b)?)));
            matrices.push(floats.collect::<Result<_>>()?);
        }
        let of_row = |row: usize| matrices.get(adapters[row] as usize).map_or(&[][..], Vec::as_slice);
        if (0..rows).all(|row| of_row(row).is_empty()) {
            return Ok(y);
        }
        let mut order = Vec::from_iter(0..rows);
        order.sort_by_key(|&row| adapters[row]);
        let tasks =
            order.chunk_by(|&a, &b| adapters[a] == adapters[b]).flat_map(|rows| rows.chunks(ROWS_PER_TASK));
        let tasks = Vec::from_iter(tasks.map(|rows| {
            (rows, Vec::from_iter(of_row(rows[0]).iter().map(|(first, a, b)| (*first, &**a, &**b))))
        }));
        let (x, y, sum) = (&*Floats::of(x.tensor())?, &*Floats::of(y.tensor())?, Output::new(rows * width));
        self.cpu.pool.run(tasks.len(), &|task| {
            let (rows, parts) = &tasks[task];
            self.cpu.isa.run(
                #[inline(always)]
                || {
                    let mut factors = Vec::with_capacity(shape.max_rank);
                    for &row in *rows {
                        // SAFETY: each row belongs to one task.
                        let (x, own) =
                            (&x[row * inputs..][..inputs], unsafe { sum.part(row * width, width) });
                        own.copy_from_slice(&y[row * width..][..width]);
                        for &(first, a, b) in parts {
                            factors.clear();
                            for a in a.chunks_exact(inputs) {
                                factors.push(dot(x, a));
                            }
                            add_rows(&mut own[first..][..b.len() / factors.len()], &factors, b);
                        }
                    }
                },
            )
        });
        // SAFETY: the tasks covered every row.
        Ok(Tensor::from_vec(unsafe { sum.finish() }, (rows, width), &Device::Cpu)?.into())
    }
}
