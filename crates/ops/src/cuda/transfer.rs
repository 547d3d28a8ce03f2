//! Copies of activations between the host and the device, outside any graph.

use std::sync::atomic::Ordering;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result;
use candle_core::{CpuStorage, Device, Result, Storage, Tensor, bail};

use super::Cuda;
use super::memory::address;

pub fn overwrite(cuda: &Cuda, x: &Tensor, first: usize, host: &Tensor) -> Result<()> {
    let target = x.narrow(0, first, host.dim(0)?)?;
    let (storage, layout) = host.storage_and_layout();
    let fits = target.shape() == host.shape() && target.dtype() == host.dtype();
    let bytes: &[u8] = match (&*storage, layout.contiguous_offsets().filter(|_| fits)) {
        (Storage::Cpu(CpuStorage::BF16(all)), Some((start, end))) => bytemuck::cast_slice(&all[start..end]),
        (Storage::Cpu(CpuStorage::F16(all)), Some((start, end))) => bytemuck::cast_slice(&all[start..end]),
        (Storage::Cpu(CpuStorage::F32(all)), Some((start, end))) => bytemuck::cast_slice(&all[start..end]),
        _ => bail!("overwrite: {host:?} does not fit {x:?}"),
    };
    // SAFETY: the target has as many bytes, and the driver is done with pageable memory when the call returns.
    unsafe { result::memcpy_htod_async(address(&target, host.dtype())?, bytes, cuda.gpu.bound()?) }.w()
}

/// candle would copy the whole of a slot, which is sized for the largest batch.
pub fn to_host(cuda: &Cuda, x: &Tensor) -> Result<Tensor> {
    cuda.has_waited.store(true, Ordering::Relaxed);
    let mut bytes = vec![0u8; x.dtype().size_in_bytes() * x.elem_count()];
    // SAFETY: `x` has as many bytes, and they are not touched before the wait.
    unsafe { result::memcpy_dtoh_async(&mut bytes, address(x, x.dtype())?, cuda.gpu.bound()?) }.w()?;
    cuda.gpu.stream.synchronize().w()?;
    Tensor::from_raw_buffer(&bytes, x.dtype(), x.dims(), &Device::Cpu)
}
