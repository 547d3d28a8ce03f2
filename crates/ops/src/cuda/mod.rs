//! The CUDA form: 16-bit activations, through the kernels in `kernels/` and cuBLAS.
//!
//! candle only holds the memory; none of its kernels is ever loaded. All work goes to one stream, whose order is
//! what makes it safe to reuse a buffer while the device is still behind. Every buffer is sized from a
//! [`Capacity`], and exists once the model has been warmed up, so a step allocates nothing.
#![allow(unsafe_code)]

mod arena;
mod build;
mod cache;
mod collectives;
mod delta;
mod device_runner;
mod gpu;
mod graph;
mod graph_sampler;
mod history;
mod host_blocks;
mod kernels;
mod linear;
mod loader;
mod lora;
mod memory;
mod moe;
mod nccl;
mod pages;
mod pinned;
mod receiver;
mod reductions;
mod resident;
mod rowwise;
mod sample_rows;
mod sampler;
mod self_test;
mod speed;
mod staging;
mod state_spans;
mod transfer;
mod upload;
mod vision;

use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Result, Tensor, bail};

use self::arena::Arena;
pub use self::build::BUILD;
pub use self::device_runner::GraphUse;
pub use self::gpu::Gpu;
use self::kernels::Kernels;
use self::linear::Scratch;
pub use self::loader::{Libraries, Unavailable, libraries, nccl as load_nccl};
pub use self::nccl::Communicator;
pub use self::receiver::Receiver;
use self::reductions::Reductions;
pub use self::self_test::{Needs, Tested, self_test};
pub use self::speed::{Ceilings, Speed, Workload, autotune, measure};
pub use crate::plan::{Capacity, DeviceInfo, Native, Path, Paths, footprint};
use crate::{
    ActFn, Activation, Backend, CacheShape, DeviceRunner, EncoderWorkspace, Footprint, Gelu, LinearWeight,
    LogitIds, Lora, LoraShape, Moe, MoeShards, Norm, PerLayerInputs, Pointwise, Precision, Rope, Shard, op,
};

#[derive(Clone)]
pub struct Cuda(Arc<Shared>);

#[doc(hidden)]
pub struct Shared {
    gpu: Gpu,
    precision: Precision,
    capacity: Capacity,
    kernels: Arc<Kernels>,
    arena: Arena,
    reductions: Arc<Reductions>,
    uploader: Arc<upload::Uploader>,
    /// Only a model with quantized weights has it.
    scratch: Option<Scratch>,
    /// Each rope's frequencies and axes on the device.
    ropes: Mutex<Vec<(Rope, Tensor, Tensor)>>,
    graph_use: GraphUse,
    /// Set by each wait for a tensor, which no graph can have.
    has_waited: AtomicBool,
    /// During a forward pass, the address of how many of its rows are not padding.
    live_rows: AtomicU64,
    /// Only one of several ranks has it.
    communicator: Option<Communicator>,
}

impl Deref for Cuda {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Cuda {
    pub fn new(gpu: Gpu, precision: Precision, capacity: Capacity) -> Result<Self> {
        Self::serving(gpu, precision, capacity, GraphUse::default(), None)
    }

    pub fn serving(
        gpu: Gpu,
        precision: Precision,
        capacity: Capacity,
        graph_use: GraphUse,
        communicator: Option<Communicator>,
    ) -> Result<Self> {
        if precision.bytes() != 2 {
            bail!("the GPU computes in bfloat16 or float16, not in {}", precision.name());
        }
        Ok(Self(Arc::new(Shared {
            kernels: gpu.kernels(precision, capacity.paths.uses(Path::DependentLaunch))?,
            reductions: Reductions::new(&gpu)?.into(),
            scratch: (capacity.quantized_inputs > 0).then(|| Scratch::new(&gpu, &capacity)).transpose()?,
            arena: Arena::new(gpu.device.clone(), capacity.arena_bytes()),
            uploader: Arc::default(),
            ropes: Mutex::default(),
            has_waited: false.into(),
            live_rows: 0.into(),
            graph_use,
            communicator,
            gpu,
            precision,
            capacity,
        })))
    }

    /// Room for an operation's result, and its address.
    fn output(&self, rows: usize, width: usize) -> Result<(Activation, u64)> {
        self.arena.lend(self.precision.dtype(), (rows, width), self.capacity.padded_rows())
    }

    /// [`Self::output`] in any type. Rows in F32 are logits, of which there are fewer than a batch has rows.
    fn lend(&self, dtype: DType, shape: (usize, usize)) -> Result<(Activation, u64)> {
        let max_rows =
            if dtype == DType::F32 { self.capacity.logit_rows() } else { self.capacity.padded_rows() };
        self.arena.lend(dtype, shape, max_rows)
    }

    /// [`Self::lend`] for what are not logits: F32 too has room for a whole batch, though not for cuBLASLt's padding.
    fn lend_for_batch(&self, dtype: DType, shape: (usize, usize)) -> Result<(Activation, u64)> {
        let max_rows = if dtype == DType::F32 { self.capacity.rows } else { self.capacity.padded_rows() };
        self.arena.lend(dtype, shape, max_rows)
    }

    fn uses(&self, path: Path) -> bool {
        self.capacity.paths.uses(path)
    }

    fn scratch(&self) -> Result<&Scratch> {
        self.scratch.as_ref().ok_or_else(|| candle_core::Error::msg("the plan has no quantized weights"))
    }

    fn communicator(&self) -> Result<&Communicator> {
        self.communicator.as_ref().ok_or_else(|| candle_core::Error::msg("this device has no other ranks"))
    }

    /// The address of activations.
    fn input(&self, x: &Tensor) -> Result<u64> {
        memory::address(x, self.precision.dtype())
    }
}

/// What these locks guard is whole between any two statements, so another thread's panic does not spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Backend for Cuda {
    fn device(&self) -> &Device {
        &self.gpu.device
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn encoder_workspace(&self, encoder_workspace: EncoderWorkspace) -> Box<dyn Backend> {
        let capacity = self.capacity.encoder_workspace(encoder_workspace);
        Box::new(Self(Arc::new(Shared {
            gpu: self.gpu.clone(),
            precision: self.precision,
            capacity,
            kernels: self.kernels.clone(),
            arena: Arena::new(self.gpu.device.clone(), capacity.arena_bytes()),
            reductions: self.reductions.clone(),
            uploader: self.uploader.clone(),
            scratch: None,
            ropes: Mutex::default(),
            has_waited: false.into(),
            live_rows: 0.into(),
            graph_use: GraphUse::default(),
            communicator: None,
        })))
    }

    fn linear_weight(&self, parts: &[Shard], offloaded_rows: usize) -> Result<Box<dyn LinearWeight>> {
        Ok(Box::new(linear::Weight::new(self, parts, offloaded_rows)?))
    }

    fn lora(&self, shape: &LoraShape) -> Result<Arc<dyn Lora>> {
        Ok(Arc::new(lora::GpuLora::new(self, shape)?))
    }

    fn moe(&self, shards: &MoeShards) -> Result<Arc<dyn Moe>> {
        Ok(Arc::new(moe::GpuMoe::new(self, shards)?))
    }

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint> {
        footprint(shape)
    }

    fn device_runner(&self, shape: &CacheShape, blocks: usize) -> Result<Box<dyn DeviceRunner>> {
        Ok(Box::new(device_runner::GpuRunner::new(self, shape, blocks)?))
    }

    fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        transfer::to_host(self, tensor)
    }

    fn upload(&self, host: &Tensor) -> Result<Activation> {
        let (x, _) = self.lend_for_batch(host.dtype(), host.dims2()?)?;
        transfer::overwrite(self, x.tensor(), 0, host).map(|()| x)
    }

    fn upload_logits(&self, host: &Tensor) -> Result<Activation> {
        let (x, _) = self.lend(DType::F32, host.dims2()?)?;
        transfer::overwrite(self, x.tensor(), 0, host).map(|()| x)
    }

    fn overwrite(&self, x: &mut Activation, first: usize, host: &Tensor) -> Result<()> {
        transfer::overwrite(self, x.tensor(), first, host)
    }

    fn add_norm(
        &self,
        x: &Activation,
        residual: Option<&Activation>,
        norm: Norm,
    ) -> Result<(Activation, Activation)> {
        match self.uses(Path::Rowwise) {
            true => rowwise::add_norm(self, x.tensor(), residual.map(Activation::tensor), norm, None),
            false => op::add_norm(self, x, residual, norm),
        }
    }

    fn add_layer_norm(
        &self,
        x: &Activation,
        residual: &Activation,
        norm: Norm,
        bias: &Tensor,
    ) -> Result<(Activation, Activation)> {
        match self.uses(Path::Vision) {
            true => vision::add_layer_norm(self, x.tensor(), residual.tensor(), norm, bias),
            false => op::add_layer_norm(self, x, residual, norm, bias),
        }
    }

    fn gelu(&self, x: Activation, form: Gelu) -> Result<Activation> {
        match self.uses(Path::Vision) {
            true => vision::gelu(self, x.tensor(), form).map(|()| x),
            false => op::gelu(self, x, form),
        }
    }

    fn interpolate(&self, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Activation> {
        match self.uses(Path::Vision) {
            true => vision::interpolate(self, table, grid, positions),
            false => op::interpolate(self, table, grid, positions),
        }
    }

    fn gated_activation(&self, gate_up: &Activation, act_fn: ActFn) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::gated_activation(self, gate_up.tensor(), act_fn, None),
            false => op::gated_activation(self, gate_up, act_fn),
        }
    }

    fn gate_heads(&self, x: &Activation, projected: &Activation, head_dim: usize) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::gate_heads(self, x.tensor(), projected.tensor(), head_dim),
            false => op::gate_heads(self, x, projected, head_dim),
        }
    }

    fn pointwise(&self, x: &Activation, terms: Pointwise) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::pointwise(self, x.tensor(), terms),
            false => op::pointwise(self, x, terms),
        }
    }

    fn gate_per_layer_inputs(&self, gates: &Activation, inputs: PerLayerInputs) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::gate_per_layer_inputs(self, gates, inputs),
            false => op::gate_per_layer_inputs(self, gates, inputs),
        }
    }

    fn softcap(&self, logits: Activation, cap: f32) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::softcap(self, logits.tensor(), cap).map(|()| logits),
            false => op::softcap(self, logits, cap),
        }
    }

    fn cos_sin(&self, rope: &Rope, positions: &Tensor) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::cos_sin(self, rope, positions),
            false => op::cos_sin(self, rope, positions),
        }
    }

    fn concat(&self, left: &Activation, right: &Activation) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::concat(self, left.tensor(), right.tensor()),
            false => op::concat(self, left, right),
        }
    }

    fn select(&self, x: &Activation, rows: &Tensor) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => rowwise::select(self, x.tensor(), rows),
            false => op::select(self, x, rows),
        }
    }

    fn best_logits(&self, logits: &Activation, ids: &LogitIds) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => collectives::best_logits(self, logits, ids),
            false => op::best_logits(self, logits, ids),
        }
    }

    fn spread_logits(&self, best: &Activation, vocabulary: usize) -> Result<Activation> {
        match self.uses(Path::Rowwise) {
            true => collectives::spread_logits(self, best, vocabulary),
            false => op::spread_logits(self, best, vocabulary),
        }
    }

    fn all_reduce(&self, x: Activation) -> Result<Activation> {
        collectives::all_reduce(self, &x).map(|()| x)
    }

    fn all_gather(&self, x: &Activation, width: usize) -> Result<Activation> {
        collectives::all_gather(self, x, width)
    }

    fn abort_collectives(&self) {
        self.communicator.iter().for_each(Communicator::abort);
    }
}
