//! The CUDA form: 16-bit activations, through the kernels in `kernels/` and cuBLAS.
//!
//! candle only holds the memory; none of its kernels is ever loaded. All work goes to one stream, whose order is
//! what makes it safe to reuse a buffer while the device is still behind. Every buffer is sized from a
//! [`Capacity`], and exists once the model has been warmed up, so a step allocates nothing.
#![allow(unsafe_code)]

mod build;
mod cache;
mod delta;
mod device_runner;
mod gpu;
mod graph;
mod graph_sampler;
mod kernels;
mod linear;
mod loader;
mod memory;
mod pool;
mod rowwise;
mod sample_rows;
mod sampler;
mod self_test;
mod speed;
mod staging;
mod upload;
mod vision;

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{Device, Result, Tensor, bail};

pub use self::build::BUILD;
pub use self::device_runner::GraphUse;
pub use self::gpu::Gpu;
use self::kernels::Kernels;
use self::linear::Scratch;
pub use self::loader::{Libraries, Unavailable, libraries};
use self::pool::Pool;
pub use self::self_test::{Needs, Tested, self_test};
pub use self::speed::{Ceilings, Speed, measure};
pub use crate::plan::{Capacity, DeviceInfo, Native, Path, Paths, footprint};
use crate::{
    ActFn, Backend, CacheShape, DeviceRunner, EncoderWorkspace, Footprint, Gelu, LinearWeight, Norm,
    Precision, Rope, Rows, Shard,
};

#[derive(Clone)]
pub struct Cuda(Arc<Shared>);

#[doc(hidden)]
pub struct Shared {
    gpu: Gpu,
    precision: Precision,
    capacity: Capacity,
    kernels: Arc<Kernels>,
    pool: Pool,
    uploader: Arc<upload::Uploader>,
    /// If there are quantized weights.
    scratch: Option<Scratch>,
    /// Each rope's frequencies and axes on the device.
    ropes: Mutex<Vec<(Rope, Tensor, Tensor)>>,
    graph_use: GraphUse,
}

impl Deref for Cuda {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Cuda {
    pub fn new(gpu: Gpu, precision: Precision, capacity: Capacity) -> Result<Self> {
        Self::counted(gpu, precision, capacity, GraphUse::default())
    }

    pub fn counted(gpu: Gpu, precision: Precision, capacity: Capacity, graph_use: GraphUse) -> Result<Self> {
        if precision.bytes() != 2 {
            bail!("the GPU computes in bfloat16 or float16, not in {}", precision.name());
        }
        Ok(Self(Arc::new(Shared {
            kernels: gpu.kernels(precision)?,
            scratch: (capacity.quantized_inputs > 0).then(|| Scratch::new(&gpu, &capacity)).transpose()?,
            pool: Pool::new(gpu.device.clone(), capacity.pool_bytes()),
            uploader: Arc::default(),
            ropes: Mutex::default(),
            graph_use,
            gpu,
            precision,
            capacity,
        })))
    }

    /// Room for an operation's result, and its address.
    fn output(&self, rows: usize, width: usize) -> Result<(Rows, u64)> {
        self.pool.lend(self.precision.dtype(), (rows, width), self.capacity.padded_rows())
    }

    fn scratch(&self) -> Result<&Scratch> {
        self.scratch.as_ref().ok_or_else(|| candle_core::Error::msg("the plan has no quantized weights"))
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
            pool: Pool::new(self.gpu.device.clone(), capacity.pool_bytes()),
            uploader: self.uploader.clone(),
            scratch: None,
            ropes: Mutex::default(),
            graph_use: GraphUse::default(),
        })))
    }

    fn linear_weight(&self, parts: &[Shard], offloaded_rows: usize) -> Result<Box<dyn LinearWeight>> {
        Ok(Box::new(linear::Weight::new(self, parts, offloaded_rows)?))
    }

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint> {
        footprint(shape)
    }

    fn device_runner(&self, shape: &CacheShape, blocks: usize) -> Result<Box<dyn DeviceRunner>> {
        Ok(Box::new(device_runner::GpuRunner::new(self, shape, blocks)?))
    }

    fn add_norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: Norm) -> Result<(Rows, Rows)> {
        rowwise::add_norm(self, x, residual, norm, None)
    }

    fn add_norm_for(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        norm: Norm,
        next: &dyn LinearWeight,
    ) -> Result<(Rows, Rows)> {
        rowwise::add_norm(self, x, residual, norm, next.act_quant(x.dim(0)?))
    }

    fn add_layer_norm(
        &self,
        x: &Tensor,
        residual: &Tensor,
        norm: Norm,
        bias: &Tensor,
    ) -> Result<(Rows, Rows)> {
        vision::add_layer_norm(self, x, residual, norm, bias)
    }

    fn gelu(&self, x: Rows, form: Gelu) -> Result<Rows> {
        vision::gelu(self, x, form)
    }

    fn interpolate(&self, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Rows> {
        vision::interpolate(self, table, grid, positions)
    }

    fn gated_activation(&self, gate_up: &Tensor, activation: ActFn) -> Result<Rows> {
        rowwise::gated_activation(self, gate_up, activation, None)
    }

    fn gated_activation_for(
        &self,
        gate_up: &Tensor,
        activation: ActFn,
        next: &dyn LinearWeight,
    ) -> Result<Rows> {
        rowwise::gated_activation(self, gate_up, activation, next.act_quant(gate_up.dim(0)?))
    }

    fn gate_heads(&self, x: &Tensor, projected: &Tensor, head_dim: usize) -> Result<Rows> {
        rowwise::gate_heads(self, x, projected, head_dim)
    }

    fn cos_sin(&self, rope: &Rope, positions: &Tensor) -> Result<Rows> {
        rowwise::cos_sin(self, rope, positions)
    }

    fn concat(&self, left: &Tensor, right: &Tensor) -> Result<Rows> {
        rowwise::concat(self, left, right)
    }

    fn select(&self, x: &Tensor, rows: &Tensor) -> Result<Rows> {
        let (count, width) = x.dims2()?;
        // SAFETY: the tensor has those rows.
        unsafe { rowwise::embedding(self, &[(self.input(x)?, 0..count)], width, rows, 1.0) }
    }

    fn upload(&self, host: &Tensor) -> Result<Rows> {
        let (rows, width) = host.dims2()?;
        let (x, _) = self.output(rows, width)?;
        vision::overwrite(self, &x, 0, host).map(|()| x)
    }

    fn overwrite(&self, x: &mut Rows, first: usize, host: &Tensor) -> Result<()> {
        vision::overwrite(self, x, first, host)
    }

    fn download(&self, x: &Tensor) -> Result<Tensor> {
        vision::download(self, x)
    }
}
