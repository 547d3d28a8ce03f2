//! LoRA adapters on the CPU. A task takes a few rows of one adapter, so that it reads that adapter's matrices once.

use std::sync::{PoisonError, RwLock};

use candle_core::{DType, Device, Result, Tensor, bail};
use half::bf16;

use super::memory::Output;
use super::simd::{Element, GROUP, HALF, Kernel, Simd, accumulate};
use super::{Cpu, Floats};
use crate::{Activation, Backend, Lora, LoraPart, LoraShape};

const ROWS_PER_TASK: usize = 4;
/// In groups. Neither matrix is long enough for the processor to learn that it is read in order.
const PREFETCH_DISTANCE: usize = 32;

pub struct CpuLora {
    cpu: Cpu,
    shape: LoraShape,
    slots: RwLock<Vec<Vec<Box<dyn Module>>>>,
}

impl CpuLora {
    pub fn new(cpu: &Cpu, shape: &LoraShape) -> Self {
        Self {
            cpu: cpu.clone(),
            shape: shape.clone(),
            slots: RwLock::new((0..shape.slots).map(|_| Vec::new()).collect()),
        }
    }
}

/// A task's rows. One with fewer repeats its last.
#[derive(Clone, Copy)]
struct Rows<'a> {
    /// Each in whole groups.
    x: [&'a [f32]; ROWS_PER_TASK],
    /// Each has room for all modules' outputs, and belongs to this task.
    y: [*mut f32; ROWS_PER_TASK],
}

/// One adapter's matrices for one module.
trait Module: Send + Sync {
    /// Adds `x · aᵀ · b` to its columns of `y`.
    fn update(&self, cpu: &Cpu, rows: Rows);
}

struct Matrices<E> {
    /// Those of `a` by rank, and then those of `b` by their outputs, in the order in which they are read.
    groups: Vec<[E; GROUP]>,
    rank: usize,
    outputs: std::ops::Range<usize>,
}

impl<E: Element> Matrices<E> {
    fn boxed(LoraPart { a, b }: &LoraPart, first: usize) -> Result<Box<dyn Module>> {
        let [a, b] = [a, b].map(|matrix| matrix.to_dtype(DType::F32)?.to_vec2::<f32>());
        let (a, b) = (a?, b?);
        let group = |numbers: &[f32]| {
            let mut group = [E::zeroed(); GROUP];
            numbers
                .iter()
                .take(GROUP)
                .enumerate()
                .for_each(|(at, &number)| group[E::place(at)] = E::downcast(number));
            group
        };
        let of_b = (0..b[0].len()).step_by(GROUP).flat_map(|at| b.iter().map(move |row| &row[at..]));
        let groups = a.iter().flat_map(|row| row.chunks(GROUP)).chain(of_b).map(group).collect();
        Ok(Box::new(Self { groups, rank: a.len(), outputs: first..first + b[0].len() }))
    }
}

impl<E: Element> Module for Matrices<E> {
    fn update(&self, cpu: &Cpu, rows: Rows) {
        cpu.isa.run(Update(self, rows));
    }
}

struct Update<'a, E>(&'a Matrices<E>, Rows<'a>);

impl<E: Element> Kernel for Update<'_, E> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self(Matrices { groups, rank, outputs }, Rows { x, y }) = self;
        let (a, b) = groups.split_at(rank * x[0].len() / GROUP);
        let mut shrunk = Vec::with_capacity(*rank);
        // SAFETY: the caller vouches for `S`. Vectors lie within groups, and only `outputs` of `y` are touched.
        unsafe {
            for a in a.chunks_exact(x[0].len() / GROUP) {
                let mut sums = [[S::splat(0.0); 2]; ROWS_PER_TASK];
                for (index, group) in a.iter().enumerate() {
                    S::prefetch(group.as_ptr().wrapping_add(PREFETCH_DISTANCE * GROUP).cast());
                    for lane in (0..HALF).step_by(S::LANES) {
                        let weights = E::load::<S>(group.as_ptr(), lane);
                        for (sums, x) in sums.iter_mut().zip(x) {
                            let inputs = f32::load::<S>(x.as_ptr().add(index * GROUP), lane);
                            *sums = [
                                S::mul_add(inputs[0], weights[0], sums[0]),
                                S::mul_add(inputs[1], weights[1], sums[1]),
                            ];
                        }
                    }
                }
                let mut totals = [0.0; ROWS_PER_TASK];
                for (total, sums) in totals.iter_mut().zip(sums) {
                    let mut lanes = [0.0; HALF];
                    S::store(lanes.as_mut_ptr(), S::mul_add(sums[0], S::splat(1.0), sums[1]));
                    for width in [8, 4, 2, 1] {
                        (0..width).for_each(|lane| lanes[lane] += lanes[lane + width]);
                    }
                    *total = lanes[0];
                }
                shrunk.push(totals);
            }
            for (b, at) in b.chunks_exact(*rank).zip(outputs.clone().step_by(GROUP)) {
                let mut changes = [[0.0; GROUP]; ROWS_PER_TASK];
                for lane in (0..HALF).step_by(S::LANES) {
                    let mut sums = [[S::splat(0.0); 2]; ROWS_PER_TASK];
                    for (group, factors) in b.iter().zip(&shrunk) {
                        S::prefetch(group.as_ptr().wrapping_add(PREFETCH_DISTANCE * GROUP).cast());
                        accumulate::<S, ROWS_PER_TASK>(
                            &mut sums,
                            factors.as_ptr(),
                            1,
                            E::load::<S>(group.as_ptr(), lane),
                        );
                    }
                    for (changes, sums) in changes.iter_mut().zip(sums) {
                        S::store(changes.as_mut_ptr().add(lane), sums[0]);
                        S::store(changes.as_mut_ptr().add(HALF + lane), sums[1]);
                    }
                }
                for row in (0..ROWS_PER_TASK).take_while(|&row| row == 0 || y[row] != y[row - 1]) {
                    let own = std::slice::from_raw_parts_mut(y[row].add(at), GROUP.min(outputs.end - at));
                    own.iter_mut().zip(&changes[row]).for_each(|(y, change)| *y += change);
                }
            }
        }
    }
}

impl Lora for CpuLora {
    /// Matrices in BF16 stay so, and any others become F32.
    fn load(&self, slot: usize, parts: &[Option<LoraPart>]) -> Result<()> {
        self.shape.check(slot, parts)?;
        let modules = self.shape.placed(parts).map(|(first, part)| match [part.a.dtype(), part.b.dtype()] {
            [DType::BF16, DType::BF16] => Matrices::<bf16>::boxed(part, first),
            _ => Matrices::<f32>::boxed(part, first),
        });
        self.slots.write().unwrap_or_else(PoisonError::into_inner)[slot] = modules.collect::<Result<_>>()?;
        Ok(())
    }

    fn add(
        &self,
        _backend: &dyn Backend,
        x: &Activation,
        y: Activation,
        adapters: &Tensor,
    ) -> Result<Activation> {
        let (adapters, shape) = (adapters.to_vec1::<u32>()?, &self.shape);
        let slots = self.slots.read().unwrap_or_else(PoisonError::into_inner);
        let (rows, inputs, width) = (y.rows(), shape.inputs, y.width());
        if x.tensor().dims() != [rows, inputs] || adapters.len() != rows || width < shape.parts.iter().sum() {
            bail!("lora: {rows} rows of {width} do not fit their inputs or {shape:?}");
        }
        // Number 0 is no adapter.
        let of_row =
            |row: usize| slots.get((adapters[row] as usize).wrapping_sub(1)).map_or(&[][..], Vec::as_slice);
        if (0..rows).all(|row| of_row(row).is_empty()) {
            return Ok(y);
        }
        let mut order = Vec::from_iter(0..rows);
        order.sort_by_key(|&row| adapters[row]);
        let tasks =
            order.chunk_by(|&a, &b| adapters[a] == adapters[b]).flat_map(|rows| rows.chunks(ROWS_PER_TASK));
        let (tasks, stride) = (Vec::from_iter(tasks), inputs.next_multiple_of(GROUP));
        let x = x.tensor().pad_with_zeros(1, 0, stride - inputs)?;
        let (x, y, sum) = (&*Floats::of(&x)?, &*Floats::of(y.tensor())?, Output::new(rows * width));
        self.cpu.pool.run(tasks.len(), &|task| {
            let rows = tasks[task];
            let mut places = [std::ptr::null_mut(); ROWS_PER_TASK];
            for (index, &row) in rows.iter().enumerate() {
                // SAFETY: each row belongs to one task.
                let own = unsafe { sum.part(row * width, width) };
                own.copy_from_slice(&y[row * width..][..width]);
                places[index..].fill(own.as_mut_ptr());
            }
            let x = std::array::from_fn(|index| &x[rows[index.min(rows.len() - 1)] * stride..][..stride]);
            // The check above has made sure that the modules fit a row, and `load` that each fits its part.
            of_row(rows[0]).iter().for_each(|module| module.update(&self.cpu, Rows { x, y: places }));
        });
        // SAFETY: the tasks covered every row.
        Ok(Tensor::from_vec(unsafe { sum.finish() }, (rows, width), &Device::Cpu)?.into())
    }
}
