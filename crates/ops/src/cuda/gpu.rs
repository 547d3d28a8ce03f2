//! An open GPU: its stream, its cuBLAS handle and what there is to know about the card.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, DriverError};
use candle_core::{DType, Device, Result, bail};

use super::memory::Buffer;
use crate::plan::{BLAS_WORKSPACE_BYTES, Card};

#[derive(Clone)]
pub struct Gpu {
    pub card: Card,
    pub(super) device: Device,
    pub(super) stream: Arc<CudaStream>,
    pub(super) blas: Arc<CudaBlas>,
    pub(super) workspace: Buffer,
}

impl Gpu {
    pub fn count() -> Result<usize> {
        match CudaContext::device_count() {
            Ok(count) => Ok(count as usize),
            Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => Ok(0),
            Err(error) => bail!("the NVIDIA driver does not start: {error}"),
        }
    }

    pub fn open(index: usize) -> Result<Self> {
        let (driver, built_for) = (driver_version()?, sys::CUDA_VERSION as i32);
        if driver / 1000 < built_for / 1000 {
            bail!(
                "the NVIDIA driver runs CUDA up to {}, and this build needs {}. Update the driver, or build with \
                 an older toolkit",
                dotted(driver),
                dotted(built_for)
            );
        }
        let device = Device::new_cuda_with_stream(index)?;
        let cuda = device.as_cuda_device()?;
        // SAFETY: there is one stream, which orders all uses of memory by itself.
        unsafe { cuda.disable_event_tracking() };
        let (stream, blas) = (cuda.cuda_stream(), cuda.cublas_handle());
        let card = describe(stream.context(), driver).w()?;
        if card.capability < 80 {
            bail!("{} is sm_{}, and the kernels need sm_80 (Ampere) or later", card.name, card.capability);
        }

        let workspace = Buffer::new(&device, DType::U8, BLAS_WORKSPACE_BYTES)?;
        // SAFETY: the handle is live, and every clone of this struct keeps the workspace alive beside it.
        unsafe {
            let (handle, address) = (*blas.handle(), workspace.address as *mut _);
            cublas::sys::cublasSetWorkspace_v2(handle, address, BLAS_WORKSPACE_BYTES).result().w()?;
            // Or the parts of a split sum would be rounded to 16 bits.
            let mode = cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            cublas::sys::cublasSetMathMode(handle, mode).result().w()?;
        }
        Ok(Self { card, device, stream, blas, workspace })
    }

    /// Waits for all work. Only then does the driver give freed memory back to other programs.
    pub fn settle(&self) -> Result<()> {
        self.stream.synchronize().w()
    }

    /// The stream for a raw call from this thread.
    pub(super) fn bound(&self) -> Result<sys::CUstream> {
        self.stream.context().bind_to_thread().w()?;
        Ok(self.stream.cu_stream())
    }
}

fn driver_version() -> Result<i32> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().w()?;
    Ok(version)
}

fn dotted(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn describe(context: &CudaContext, driver: i32) -> std::result::Result<Card, DriverError> {
    let size = |attribute| context.attribute(attribute).map(|value| value as usize);
    let ((major, minor), (free_bytes, total_bytes)) =
        (context.compute_capability()?, context.mem_get_info()?);
    Ok(Card {
        name: context.name()?,
        capability: 10 * major + minor,
        multiprocessors: size(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes_per_multiprocessor: size(
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        )?,
        total_bytes,
        free_bytes,
        driver: dotted(driver),
    })
}
