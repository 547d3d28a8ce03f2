//! An open GPU: its stream, its libraries' handles, its kernels and what there is to know about the card.

use std::sync::{Arc, Mutex};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream, DriverError};
use candle_core::{DType, Device, Error, Result};

use super::kernels::Kernels;
use super::linear::CublasLt;
use super::loader::{Libraries, libraries};
use super::memory::Buffer;
use super::{BUILD, lock};
use crate::Precision;
use crate::plan::{BLAS_WORKSPACE_BYTES, DeviceInfo};

#[derive(Clone)]
pub struct Gpu {
    pub card: DeviceInfo,
    pub libraries: &'static Libraries,
    pub(super) device: Device,
    pub(super) stream: Arc<CudaStream>,
    pub(super) blas: Arc<CudaBlas>,
    pub(super) blas_lt: Arc<CublasLt>,
    /// Scratch memory for cuBLAS, and for any one of our kernels at a time.
    pub(super) workspace: Buffer,
    /// The kernels for BF16 and for F16, each without and with dependent launch. A set is loaded when first asked for.
    kernels: Arc<Mutex<[Option<Arc<Kernels>>; 4]>>,
}

impl Gpu {
    pub fn open(index: usize) -> Result<Self> {
        let libraries = libraries().map_err(Error::msg)?;
        // First, since cuBLAS does not start on a card that it is too new for, and does not say why.
        let context = CudaContext::new(index).w()?;
        let DeviceInfo { name, capability, .. } = describe(&context).w()?;
        BUILD.check(&name, capability, libraries.driver)?;

        let device = Device::new_cuda_with_stream(index)?;
        let cuda = device.as_cuda_device()?;
        // SAFETY: there is one stream, which orders all uses of memory by itself.
        unsafe { cuda.disable_event_tracking() };
        let (stream, blas) = (cuda.cuda_stream(), cuda.cublas_handle());
        let (blas_lt, card) = (CublasLt::new()?.into(), describe(&context).w()?);

        let workspace = Buffer::new(&device, DType::U8, BLAS_WORKSPACE_BYTES)?;
        // SAFETY: the handle is live, and every clone of this struct keeps the workspace alive beside it.
        unsafe {
            let (handle, address) = (*blas.handle(), workspace.address as *mut _);
            cublas::sys::cublasSetWorkspace_v2(handle, address, BLAS_WORKSPACE_BYTES).result().w()?;
            // Without this mode, the parts of a split sum would be rounded to 16 bits.
            let mode = cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
            cublas::sys::cublasSetMathMode(handle, mode).result().w()?;
        }
        Ok(Self { card, libraries, device, stream, blas, blas_lt, workspace, kernels: Arc::default() })
    }

    pub(super) fn kernels(&self, precision: Precision, overlap: bool) -> Result<Arc<Kernels>> {
        let index = 2 * usize::from(precision == Precision::F16) + usize::from(overlap);
        Ok(match &mut lock(&self.kernels)[index] {
            Some(kernels) => kernels.clone(),
            none => none.insert(Kernels::load(&self.stream, &self.card, precision, overlap)?.into()).clone(),
        })
    }

    /// Its index among the cards that the driver shows.
    pub fn ordinal(&self) -> usize {
        self.stream.context().ordinal()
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

fn describe(context: &CudaContext) -> std::result::Result<DeviceInfo, DriverError> {
    let size = |attribute| context.attribute(attribute).map(|value| value as usize);
    let ((major, minor), (free_bytes, total_bytes)) =
        (context.compute_capability()?, context.mem_get_info()?);
    Ok(DeviceInfo {
        name: context.name()?,
        capability: 10 * major + minor,
        multiprocessors: size(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        shared_bytes_per_multiprocessor: size(
            Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
        )?,
        total_bytes,
        free_bytes,
        integrated: size(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
    })
}
