//! The CPU form: F32 activations, weights and cache in their stored types, SIMD chosen at run time.
//!
//! Every output element is summed in one fixed order, which depends neither on the other rows of the batch nor
//! on the number of threads. That makes a request's results bit-identical however it is batched or chunked.
#![allow(unsafe_code)]

mod amx_gemm;
mod attention;
mod bf16_linear;
mod cache;
mod compress;
mod delta;
mod gemm;
mod gemm_job;
mod linear;
mod lora;
mod math;
mod memory;
mod merged;
mod moe;
mod pack;
mod paired_gemm;
mod pool;
mod prefetch;
mod qweight;
mod rowwise;
mod sampling;
mod scales;
mod shares;
mod simd;
mod vision;

use std::ops::{Deref, Range};
use std::sync::Arc;

use candle_core::{CpuStorage, Device, Result, Storage, StorageRef, Tensor, bail};
use half::{bf16, f16};

use self::cache::PagedCache;
use self::memory::{Output, Slabs};
use self::pool::ThreadPool;
pub(crate) use self::pool::spin_until;
use self::shares::Shares;
use self::simd::E4m3;
pub use self::simd::Isa;
pub use self::simd::dot::Bf16Dot;
use crate::host::{HostCache, HostRunner, HostSampler};
use crate::{
    ActFn, Activation, Backend, CacheShape, DeviceRunner, EncoderWorkspace, Footprint, Gelu, LinearWeight,
    LogprobsSpec, Lora, LoraShape, Moe, MoeShards, Norm, PerLayerInputs, Pointwise, Precision, Rank, Rope,
    SampleResults, SampleRow, Shard, TokenLogprobs,
};

/// The fewest numbers that are worth handing to another thread.
const ELEMENTS_PER_TASK: usize = 8192;

#[derive(Clone)]
pub struct Cpu {
    isa: Isa,
    bf16_dot: Option<Bf16Dot>,
    /// Whether weights in F16 and F32 become BF16 for it.
    rounds_weights: bool,
    compresses_weights: bool,
    pool: Arc<ThreadPool>,
    slabs: Arc<Slabs>,
    rank: Option<Rank>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> std::io::Result<Self> {
        Ok(Self {
            isa,
            bf16_dot: None,
            rounds_weights: false,
            compresses_weights: false,
            pool: Arc::new(ThreadPool::new(threads)?),
            slabs: Arc::default(),
            rank: None,
        })
    }

    /// The same, but GEMMs with a BF16 or quantized weight, and attention over a BF16 cache, round their inputs to BF16
    /// and use this dot product.
    pub fn with_bf16_dot(&self, dot: Bf16Dot) -> Self {
        Self { bf16_dot: Some(dot), compresses_weights: dot.gains_by_compression(), ..self.clone() }
    }

    /// The same, but weights in F16 and F32 are rounded to BF16 if it has such a dot product.
    pub fn rounding_weights(self, rounds_weights: bool) -> Self {
        Self { rounds_weights, ..self }
    }

    /// Overrides whether a dot product of vectors has its BF16 weights compressed, which changes no result.
    pub fn compressing_weights(self, compresses_weights: bool) -> Self {
        Self { compresses_weights, ..self }
    }

    /// For a weight with so many inputs, which have to make pairs.
    fn dot_for(&self, inputs: usize) -> Option<Bf16Dot> {
        self.bf16_dot.filter(|_| inputs.is_multiple_of(2))
    }

    /// The same threads, with memory that is freed apart from this one's, and perhaps as one of several ranks.
    pub fn sibling(&self, rank: Option<Rank>) -> Self {
        Self { slabs: Arc::default(), rank, ..self.clone() }
    }

    fn exchange(&self, x: &Activation) -> Result<Vec<Tensor>> {
        let Some(rank) = &self.rank else { bail!("this device has no other ranks") };
        rank.exchange(x.tensor())
    }

    /// It keeps changing for as long as work goes on.
    pub fn heartbeat(&self) -> u64 {
        self.pool.heartbeat()
    }

    /// Makes `N` tensors of `[rows, width]` on all threads. `fill` gets a row's index, and that row of each.
    fn by_rows<const N: usize>(
        &self,
        shape: (usize, usize),
        fill: impl Fn(usize, [&mut [f32]; N]) + Sync,
    ) -> Result<[Tensor; N]> {
        self.by_costly_rows(shape, shape.1, fill)
    }

    /// [`Self::by_rows`] for rows that each take as long as `cost` numbers would.
    fn by_costly_rows<const N: usize>(
        &self,
        (rows, width): (usize, usize),
        cost: usize,
        fill: impl Fn(usize, [&mut [f32]; N]) + Sync,
    ) -> Result<[Tensor; N]> {
        let outputs: [Output; N] = std::array::from_fn(|_| Output::new(rows * width));
        // As in a GEMM, so that each thread meets the rows that it has in its cache.
        let rows_per_piece = rows.div_ceil((rows * cost / ELEMENTS_PER_TASK).max(1)).max(1);
        let shares = Shares::new(rows.div_ceil(rows_per_piece), self.pool.threads());
        self.pool.run(shares.count(), &|task| {
            for piece in shares.claims(task) {
                self.isa.run(
                    #[inline(always)]
                    || {
                        let end = rows.min((piece + 1) * rows_per_piece);
                        for row in piece * rows_per_piece..end {
                            if row + 1 < end {
                                outputs.iter().for_each(|output| output.prefetch((row + 1) * width, width));
                            }
                            // SAFETY: each row belongs to one piece.
                            fill(
                                row,
                                outputs.each_ref().map(|output| unsafe { output.part(row * width, width) }),
                            );
                        }
                    },
                )
            }
        });
        // SAFETY: the pieces covered every row.
        let tensors =
            outputs.map(|output| Tensor::from_vec(unsafe { output.finish() }, (rows, width), &Device::Cpu));
        let tensors = tensors.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|index| tensors[index].clone()))
    }
}

/// A contiguous F32 tensor's numbers, borrowed in place.
struct Floats<'a> {
    storage: StorageRef<'a>,
    range: Range<usize>,
}

impl<'a> Floats<'a> {
    fn of(tensor: &'a Tensor) -> Result<Self> {
        let (storage, layout) = tensor.storage_and_layout();
        match (&*storage, layout.contiguous_offsets()) {
            (Storage::Cpu(CpuStorage::F32(_)), Some((start, end))) => Ok(Self { storage, range: start..end }),
            _ => bail!("CPU kernels take contiguous F32 tensors, not {:?} with {layout:?}", tensor.dtype()),
        }
    }
}

impl Deref for Floats<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match &*self.storage {
            Storage::Cpu(CpuStorage::F32(elements)) => &elements[self.range.clone()],
            _ => unreachable!("`Floats::of` checked the storage"),
        }
    }
}

impl Backend for Cpu {
    fn encoder_workspace(&self, _encoder_workspace: EncoderWorkspace) -> Box<dyn Backend> {
        Box::new(self.clone())
    }

    fn linear_weight(&self, parts: &[Shard], _offloaded_rows: usize) -> Result<Box<dyn LinearWeight>> {
        Ok(Box::new(merged::weight(self, parts)?))
    }

    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>> {
        Ok(Arc::new(lora::CpuLora::new(self, shape)))
    }

    fn moe(&self, shards: &MoeShards) -> Result<Arc<dyn Moe>> {
        Ok(Arc::new(moe::CpuMoe::new(self, shards)?))
    }

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint> {
        let block_bytes = cache::block_bytes(shape);
        let cells = shape.delta.map(|delta| delta::Cells::new(delta, block_bytes)).transpose()?;
        Ok(Footprint { block_bytes, state_blocks: cells.map_or(0, |cells| cells.blocks()) })
    }

    fn device_runner(&self, shape: &CacheShape, blocks: usize) -> Result<Box<dyn DeviceRunner>> {
        let cache: Box<dyn HostCache> = match shape.precision {
            Precision::Fp8 => Box::new(PagedCache::<E4m3>::new(self, shape, blocks)?),
            Precision::Bf16 => Box::new(PagedCache::<bf16>::new(self, shape, blocks)?),
            Precision::F16 => Box::new(PagedCache::<f16>::new(self, shape, blocks)?),
            Precision::F32 => Box::new(PagedCache::<f32>::new(self, shape, blocks)?),
        };
        Ok(HostRunner::boxed(self.clone(), cache, shape))
    }

    fn add_norm(
        &self,
        x: &Activation,
        residual: Option<&Activation>,
        norm: Norm,
    ) -> Result<(Activation, Activation)> {
        let (normed, sum) = rowwise::add_norm(self, x.tensor(), residual.map(Activation::tensor), norm)?;
        Ok((normed.into(), sum.into()))
    }

    fn add_layer_norm(
        &self,
        x: &Activation,
        residual: &Activation,
        norm: Norm,
        bias: &Tensor,
    ) -> Result<(Activation, Activation)> {
        let [normed, sum] = vision::add_layer_norm(self, x.tensor(), residual.tensor(), norm, bias)?;
        Ok((normed.into(), sum.into()))
    }

    fn gelu(&self, x: Activation, form: Gelu) -> Result<Activation> {
        Ok(vision::gelu(self, x.tensor(), form)?.into())
    }

    fn interpolate(&self, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Activation> {
        Ok(vision::interpolate(self, table, grid, positions)?.into())
    }

    fn gated_activation(&self, gate_up: &Activation, activation: ActFn) -> Result<Activation> {
        Ok(rowwise::gated_activation(self, gate_up.tensor(), activation)?.into())
    }

    fn gate_heads(&self, x: &Activation, projected: &Activation, head_dim: usize) -> Result<Activation> {
        Ok(rowwise::gate_heads(self, x.tensor(), projected.tensor(), head_dim)?.into())
    }

    fn pointwise(&self, x: &Activation, terms: Pointwise) -> Result<Activation> {
        Ok(rowwise::pointwise(self, x.tensor(), terms)?.into())
    }

    fn gate_per_layer_inputs(&self, gates: &Activation, inputs: PerLayerInputs) -> Result<Activation> {
        Ok(rowwise::gate_per_layer_inputs(self, gates, inputs)?.into())
    }

    fn softcap(&self, logits: Activation, cap: f32) -> Result<Activation> {
        Ok(rowwise::softcap(self, logits.tensor(), cap)?.into())
    }

    fn cos_sin(&self, rope: &Rope, positions: &Tensor) -> Result<Activation> {
        Ok(rowwise::cos_sin(self, rope, positions)?.into())
    }

    fn all_reduce(&self, x: Activation) -> Result<Activation> {
        let (terms, width) = (self.exchange(&x)?, x.width());
        let terms = terms.iter().map(Floats::of).collect::<Result<Vec<_>>>()?;
        let terms = Vec::from_iter(terms.iter().map(|term| &**term));
        let [sum] = self.by_rows((x.rows(), width), |row, [sum]| {
            for term in &terms {
                sum.iter_mut().zip(&term[row * width..]).for_each(|(sum, term)| *sum += term);
            }
        })?;
        Ok(sum.into())
    }

    fn all_gather(&self, x: &Activation, width: usize) -> Result<Activation> {
        Ok(Tensor::cat(&self.exchange(x)?, 1)?.narrow(1, 0, width)?.contiguous()?.into())
    }

    fn abort_collectives(&self) {
        self.rank.iter().for_each(Rank::abort);
    }
}

impl HostSampler for Cpu {
    fn sample(&self, logits: &Tensor, requests: &[SampleRow]) -> Result<SampleResults> {
        let (width, logits) = (logits.dim(1)?, &*Floats::of(logits)?);
        Ok(self.pool.map(requests.len(), |index| {
            let request = &requests[index];
            self.isa.run(
                #[inline(always)]
                || sampling::sample(&logits[request.row * width..][..width], request),
            )
        }))
    }

    fn score(&self, logits: &Tensor, tokens: &[u32], report: &LogprobsSpec) -> Result<Vec<TokenLogprobs>> {
        let (width, logits) = (logits.dim(1)?, &*Floats::of(logits)?);
        Ok(self.pool.map(tokens.len(), |row| {
            self.isa.run(
                #[inline(always)]
                || sampling::score(&logits[row * width..][..width], tokens[row], report),
            )
        }))
    }
}
