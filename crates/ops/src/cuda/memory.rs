//! Device memory by address.

use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{DType, Device, Result, Storage, Tensor, bail};

/// The address of a contiguous tensor's first number, aligned for the kernels' widest access.
pub fn address(tensor: &Tensor, dtype: DType) -> Result<u64> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cuda(storage), true) = (&*storage, layout.is_contiguous() && tensor.dtype() == dtype)
    else {
        bail!("a kernel needs a contiguous {dtype:?} tensor on the GPU, not {tensor:?}");
    };
    let stream = storage.device.cuda_stream();
    let base = match &storage.slice {
        Slice::U8(slice) => slice.device_ptr(&stream).0,
        Slice::U32(slice) => slice.device_ptr(&stream).0,
        Slice::BF16(slice) => slice.device_ptr(&stream).0,
        Slice::F16(slice) => slice.device_ptr(&stream).0,
        Slice::F32(slice) => slice.device_ptr(&stream).0,
        _ => bail!("no kernel takes {dtype:?}"),
    };
    let address = base + (layout.start_offset() * dtype.size_in_bytes()) as u64;
    if dtype != DType::U32 && !address.is_multiple_of(16) {
        bail!("{tensor:?} does not begin at a multiple of 16 bytes");
    }
    Ok(address)
}

/// A one-dimensional tensor that begins unwritten.
#[derive(Clone)]
pub struct Buffer {
    pub tensor: Tensor,
    pub address: u64,
}

impl Buffer {
    pub fn new(device: &Device, dtype: DType, len: usize) -> Result<Self> {
        // SAFETY: any bits are a number of these types, and only the device reads them.
        let tensor = unsafe { Tensor::empty(len, dtype, device) }.map_err(|error| {
            let mib = len.saturating_mul(dtype.size_in_bytes()).div_ceil(1 << 20);
            candle_core::Error::msg(format!("cannot take {mib} MiB of GPU memory: {error}"))
        })?;
        Ok(Self { address: address(&tensor, dtype)?, tensor })
    }

    /// The address of an element.
    pub fn at(&self, index: usize) -> u64 {
        self.address + (index * self.tensor.dtype().size_in_bytes()) as u64
    }
}
