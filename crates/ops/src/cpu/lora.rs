//! LoRA adapters on the CPU. A task takes a few rows of one adapter, so that it reads that adapter's matrices once.

use candle_core::{Device, Result, Tensor, bail};

use super::memory::{CACHE_LINE, Output};
use super::simd::{HALF, Kernel, Simd, accumulate};
use super::{Cpu, Floats, math};
use crate::lora::HostLora;
use crate::{Activation, Backend, Lora, LoraPart, LoraShape};

const ROWS_PER_TASK: usize = 4;

pub struct CpuLora {
    cpu: Cpu,
    host: HostLora,
}

impl CpuLora {
    pub fn new(cpu: &Cpu, shape: &LoraShape) -> Self {
        Self { cpu: cpu.clone(), host: HostLora::new(shape) }
    }
}

/// Adds `x · aᵀ · b` to `y`. A task with fewer rows repeats its last, which then gets the same numbers twice.
struct Update<'a> {
    x: [&'a [f32]; ROWS_PER_TASK],
    /// Each has room for a row of `b`, and belongs to this task.
    y: [*mut f32; ROWS_PER_TASK],
    a: &'a [f32],
    b: &'a [f32],
}

impl Kernel for Update<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let (inputs, Self { x, y, a, b }) = (self.x[0].len(), self);
        let outputs = b.len() / (a.len() / inputs);
        let (whole_inputs, whole_outputs) = (inputs - inputs % S::LANES, outputs - outputs % (2 * S::LANES));
        let mut shrunk = Vec::with_capacity(a.len() / inputs);
        // SAFETY: the caller vouches for `S`. Vectors end before `inputs` and `outputs`, and have at most `HALF` lanes.
        unsafe {
            for (a, b) in a.chunks_exact(inputs).zip(b.chunks_exact(outputs)) {
                // The second product reads `b` by columns, which the processor does not foresee.
                for at in (0..outputs).step_by(CACHE_LINE / size_of::<f32>()) {
                    S::prefetch(b.as_ptr().add(at).cast());
                }
                let (mut sums, mut totals) = ([S::splat(0.0); ROWS_PER_TASK], [0.0; ROWS_PER_TASK]);
                for at in (0..whole_inputs).step_by(S::LANES) {
                    let weights = S::load_f32(a.as_ptr().add(at));
                    for row in 0..ROWS_PER_TASK {
                        sums[row] = S::mul_add(S::load_f32(x[row].as_ptr().add(at)), weights, sums[row]);
                    }
                }
                for row in 0..ROWS_PER_TASK {
                    let mut lanes = [0.0; HALF];
                    S::store(lanes.as_mut_ptr(), sums[row]);
                    let rest = (whole_inputs..inputs).map(|at| x[row][at] * a[at]);
                    totals[row] = rest.fold(math::sum(&lanes), |sum, term| sum + term);
                }
                shrunk.push(totals);
            }
            for at in (0..whole_outputs).step_by(2 * S::LANES) {
                let mut sums = [[S::splat(0.0); 2]; ROWS_PER_TASK];
                for row in 0..ROWS_PER_TASK {
                    sums[row] = [S::load_f32(y[row].add(at)), S::load_f32(y[row].add(at + S::LANES))];
                }
                for (index, factors) in shrunk.iter().enumerate() {
                    let b = b.as_ptr().add(index * outputs + at);
                    let columns = [S::load_f32(b), S::load_f32(b.add(S::LANES))];
                    accumulate::<S, ROWS_PER_TASK>(&mut sums, factors.as_ptr(), 1, columns);
                }
                for row in 0..ROWS_PER_TASK {
                    S::store(y[row].add(at), sums[row][0]);
                    S::store(y[row].add(at + S::LANES), sums[row][1]);
                }
            }
            for at in whole_outputs..outputs {
                let mut sums = y.map(|y| *y.add(at));
                for (factors, b) in shrunk.iter().zip(b.chunks_exact(outputs)) {
                    sums = std::array::from_fn(|row| sums[row] + factors[row] * b[at]);
                }
                y.iter().zip(sums).for_each(|(y, sum)| *y.add(at) = sum);
            }
        }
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
            let mut places = [std::ptr::null_mut(); ROWS_PER_TASK];
            for (index, &row) in rows.iter().enumerate() {
                // SAFETY: each row belongs to one task.
                let own = unsafe { sum.part(row * width, width) };
                own.copy_from_slice(&y[row * width..][..width]);
                places[index..].fill(own.as_mut_ptr());
            }
            let x = std::array::from_fn(|index| &x[rows[index.min(rows.len() - 1)] * inputs..][..inputs]);
            for &(first, a, b) in parts {
                // The check above has made sure that the parts fit a row, and `load` that `b` fits its part.
                self.cpu.isa.run(Update { x, y: places.map(|row| row.wrapping_add(first)), a, b });
            }
        });
        // SAFETY: the tasks covered every row.
        Ok(Tensor::from_vec(unsafe { sum.finish() }, (rows, width), &Device::Cpu)?.into())
    }
}
