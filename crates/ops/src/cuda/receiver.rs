//! One card's place in a trainer's communicator, over which it is sent weights.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::{memcpy_dtoh_async, memset_d8_async};
use candle_core::{DType, Error, Result};
use cudarc::nccl::result as nccl;
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use super::memory::Buffer;
use super::nccl::{Comm, described, within};
use super::{Gpu, loader};

const DOWNLOAD_BYTES: usize = 32 << 20;

pub struct Receiver {
    comm: Arc<Comm>,
    /// How long to wait for the trainer in each collective.
    patience: Duration,
}

impl Receiver {
    /// `id` is the communicator's `ncclUniqueId`.
    pub fn join(
        gpu: &Gpu,
        id: [u8; 128],
        (rank, world_size): (usize, usize),
        patience: Duration,
    ) -> Result<Self> {
        loader::nccl().map_err(Error::msg)?;
        let gpu = gpu.clone();
        let comm = within(patience, move || {
            let (mut raw, id) = (std::ptr::null_mut(), ncclUniqueId { internal: bytemuck::cast(id) });
            gpu.bound()?;
            // SAFETY: it writes one handle, for the device whose context is current.
            unsafe { nccl::comm_init_rank(&mut raw, world_size as i32, id, rank as i32) }
                .map_err(described)?;
            Ok(Comm::new(raw, &gpu))
        })?;
        let receiver = Self { comm, patience };
        // vLLM's side of the group begins with an all-reduce of one number.
        receiver.run(|comm| {
            let (one, dtype) = (comm.gpu.workspace.address, ncclDataType_t::ncclFloat32);
            // SAFETY: the workspace has room for it, and no step is under way.
            unsafe {
                memset_d8_async(one, 0, 4, comm.gpu.bound()?).w()?;
                comm.with(|raw, stream| {
                    nccl::all_reduce(one as _, one as _, 1, dtype, ncclRedOp_t::ncclSum, raw, stream)
                })
            }
        })?;
        Ok(receiver)
    }

    /// Launches a collective and waits for it. After a failure the card is free again, and the group is of no more use.
    fn run<T>(&self, launch: impl FnOnce(&Comm) -> Result<T> + Send + 'static) -> Result<()> {
        let comm = self.comm.clone();
        within(self.patience, move || launch(&comm).and_then(|_| comm.gpu.settle()))
            .inspect_err(|_| self.comm.abort())
    }

    /// Takes broadcasts of these sizes from rank 0, and writes their bytes to `out`, if there is one.
    pub fn receive(&self, sizes: &[usize], mut out: Option<&mut dyn Write>) -> Result<()> {
        let gpu = &self.comm.gpu;
        let buffer = Buffer::new(&gpu.device, DType::U8, sizes.iter().copied().fold(1, usize::max))?;
        let (address, mut piece, mut written) = (buffer.address, Vec::new(), Ok(()));
        for &size in sizes {
            // NCCL broadcasts any type as its bytes.
            let dtype = ncclDataType_t::ncclUint8;
            self.run(move |comm| {
                // SAFETY: the buffer is as large as the largest, and is freed in the stream's order.
                comm.with(|raw, stream| unsafe {
                    nccl::broadcast(address as _, address as _, size, dtype, 0, raw, stream)
                })
            })?;
            for first in (0..size).step_by(DOWNLOAD_BYTES) {
                // After a failure to write, the trainer's broadcasts still have to end.
                let Some(out) = out.as_mut().filter(|_| written.is_ok()) else { break };
                piece.resize(DOWNLOAD_BYTES.min(size - first), 0u8);
                // SAFETY: the buffer has these bytes, and they are not touched before the wait.
                unsafe { memcpy_dtoh_async(&mut piece, buffer.at(first), gpu.bound()?) }.w()?;
                gpu.settle()?;
                written = out.write_all(&piece);
            }
        }
        Ok(written?)
    }
}
