//! Communicators of NCCL, which is loaded when the first is needed.

use std::ffi::CStr;
use std::sync::mpsc::channel;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::{memcpy_dtoh_async, memcpy_htod_async};
use candle_core::{DType, Error, Result, bail};
use cudarc::nccl::result::{self as nccl, NcclError};
use cudarc::nccl::sys::{self, ncclComm_t, ncclDataType_t};

use super::{Gpu, loader, lock};
use crate::Rank;

/// 2.24, whose API the bindings are for.
pub(super) const OLDEST_NCCL: i32 = 22_400;
/// How long an abort waits for a call that is under way. A call that takes longer is waiting for a lost rank.
const ABORT_PATIENCE: Duration = Duration::from_secs(1);
/// NCCL chooses its protocol by size, and connects each as it is first used.
const SELF_TEST_ELEMENTS: [usize; 2] = [8, 1 << 18];

pub(super) fn described(NcclError(code): NcclError) -> Error {
    // SAFETY: it returns a terminated string that is never freed.
    let text = unsafe { CStr::from_ptr(sys::ncclGetErrorString(code)) };
    Error::msg(format!("NCCL: {}", text.to_string_lossy()))
}

/// Runs `work` on a thread of its own, and abandons it after `patience`, since NCCL waits for its peers without a
/// limit.
pub(super) fn within<T: Send + 'static>(
    patience: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = channel();
    std::thread::spawn(move || drop(sender.send(work())));
    result.recv_timeout(patience).unwrap_or_else(|_| bail!("NCCL has not answered within {patience:?}"))
}

/// One card's end of a communicator.
pub(super) struct Comm {
    /// `None` once it is aborted.
    raw: Mutex<Option<usize>>,
    /// Held during each call.
    in_use: Mutex<()>,
    pub gpu: Gpu,
}

impl Comm {
    pub fn new(raw: ncclComm_t, gpu: &Gpu) -> Arc<Self> {
        Arc::new(Self {
            raw: Some(raw.expose_provenance()).into(),
            in_use: Mutex::default(),
            gpu: gpu.clone(),
        })
    }

    /// Gives `call` the communicator and the card's stream, with its context current.
    pub fn with<T>(
        &self,
        call: impl FnOnce(ncclComm_t, sys::cudaStream_t) -> std::result::Result<T, NcclError>,
    ) -> Result<T> {
        let (_in_use, stream) = (lock(&self.in_use), self.gpu.bound()?);
        let Some(raw) = *lock(&self.raw) else { bail!("the communicator has been aborted") };
        call(std::ptr::with_exposed_provenance_mut(raw), stream.cast()).map_err(described)
    }

    /// Ends its kernels. NCCL then waits for the graphs that have any, so that is left to a thread of its own.
    pub fn abort(self: &Arc<Self>) {
        let Some(raw) = lock(&self.raw).take() else { return };
        let (comm, began) = (self.clone(), Instant::now());
        std::thread::spawn(move || {
            while comm.in_use.try_lock().is_err() && began.elapsed() < ABORT_PATIENCE {
                std::thread::sleep(ABORT_PATIENCE / 100);
            }
            // SAFETY: no later call gets it, and a call that is still under way is one that only this can end.
            let _nobody_to_tell = unsafe { nccl::comm_abort(std::ptr::with_exposed_provenance_mut(raw)) };
        });
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        // After a fault of the device it would wait for ever, and is better leaked.
        if self.gpu.settle().is_ok() {
            // SAFETY: its work is done, and whatever has graphs with it has kept it alive until those were gone.
            let _nobody_to_tell = self.with(|raw, _| unsafe { nccl::comm_destroy(raw) });
        }
    }
}

/// One rank's collectives.
#[derive(Clone)]
pub struct Communicator {
    pub(super) rank: Rank,
    own: Arc<Comm>,
    /// Every rank's communicator, so that any rank can abort them all.
    all: Vec<std::sync::Weak<Comm>>,
}

impl Communicator {
    /// One for each card, all self-tested. Cards that cannot reach each other often hang, hence the `patience`.
    pub fn connect(gpus: &[Gpu], patience: Duration) -> Result<Vec<Self>> {
        const REMEDY: &str = "NCCL_DEBUG=INFO makes NCCL log why, and NCCL_P2P_DISABLE=1 helps where cards cannot \
                              reach each other's memory";
        loader::nccl().map_err(Error::msg)?;
        let gpus = gpus.to_vec();
        within(patience, move || Self::connect_and_test(&gpus))
            .map_err(|error| Error::msg(format!("cannot connect the GPUs: {error}. {REMEDY}")))
    }

    fn connect_and_test(gpus: &[Gpu]) -> Result<Vec<Self>> {
        let ordinals = Vec::from_iter(gpus.iter().map(|gpu| gpu.ordinal() as i32));
        let mut raw = vec![std::ptr::null_mut(); gpus.len()];
        // SAFETY: both lists have an entry for each rank.
        unsafe { nccl::comm_init_all(raw.as_mut_ptr(), gpus.len() as i32, ordinals.as_ptr()) }
            .map_err(described)?;
        let comms = Vec::from_iter(raw.into_iter().zip(gpus).map(|(raw, gpu)| Comm::new(raw, gpu)));
        let all = Vec::from_iter(comms.iter().map(Arc::downgrade));
        let ranks = Rank::group(gpus.len()).into_iter().zip(comms);
        let ranks = Vec::from_iter(ranks.map(|(rank, own)| Self { rank, own, all: all.clone() }));
        let first_failure = Mutex::new(Ok(()));
        std::thread::scope(|scope| {
            for rank in &ranks {
                scope.spawn(|| {
                    if let Err(error) = rank.self_test() {
                        let mut first = lock(&first_failure);
                        *first = std::mem::replace(&mut *first, Ok(())).and(Err(error));
                        rank.abort();
                    }
                });
            }
        });
        std::mem::replace(&mut *lock(&first_failure), Ok(())).map(|()| ranks)
    }

    /// Each rank's numbers are its index plus 1. They are summed, and then gathered.
    fn self_test(&self) -> Result<()> {
        let (gpu, size) = (&self.own.gpu, self.rank.size());
        for count in SELF_TEST_ELEMENTS.map(|count| count.div_ceil(size)) {
            let [summed, own, gathered] = [0, 1, 2].map(|part| gpu.workspace.at(4 * count * part));
            let mut numbers = vec![self.rank.index() as f32 + 1.0; (2 + size) * count];
            // SAFETY: the workspace is larger than all of them, and the download ends before they are read.
            unsafe {
                memcpy_htod_async(summed, &numbers, gpu.bound()?).w()?;
                self.all_reduce(summed, count, DType::F32)?;
                self.all_gather(own, gathered, 4 * count)?;
                memcpy_dtoh_async(&mut numbers, summed, gpu.bound()?).w()?;
            }
            gpu.settle()?;
            let expected = [size * (size + 1) / 2, self.rank.index() + 1].into_iter().chain(1..=size);
            if !numbers.into_iter().eq(expected.flat_map(|number| std::iter::repeat_n(number as f32, count)))
            {
                bail!("the self-test of collectives gives wrong numbers on cuda:{}", gpu.ordinal());
            }
        }
        Ok(())
    }

    /// Makes a launch that has collectives, while the other ranks do nothing else. A call of the driver that waits for
    /// every card, as loading a kernel may, would otherwise wait for a collective that lacks its own rank.
    pub(super) fn together<T>(&self, launch: impl FnOnce() -> Result<T>) -> Result<T> {
        self.rank.barrier()?;
        let result = launch()?;
        self.rank.barrier().map(|()| result)
    }

    /// # Safety
    /// `x` has `count` elements of this type.
    pub(super) unsafe fn all_reduce(&self, x: u64, count: usize, dtype: DType) -> Result<()> {
        let dtype = match dtype {
            DType::BF16 => ncclDataType_t::ncclBfloat16,
            DType::F16 => ncclDataType_t::ncclFloat16,
            _ => ncclDataType_t::ncclFloat32,
        };
        let sum = sys::ncclRedOp_t::ncclSum;
        // SAFETY: by the caller's promise.
        let reduce =
            |raw, stream| unsafe { nccl::all_reduce(x as _, x as _, count, dtype, sum, raw, stream) };
        self.together(|| self.own.with(reduce)).map(drop)
    }

    /// # Safety
    /// `own` has these many bytes, and `all` has them for each rank.
    pub(super) unsafe fn all_gather(&self, own: u64, all: u64, bytes: usize) -> Result<()> {
        let dtype = ncclDataType_t::ncclUint8;
        // SAFETY: by the caller's promise.
        let gather = |raw, stream| unsafe { nccl::all_gather(own as _, all as _, bytes, dtype, raw, stream) };
        self.together(|| self.own.with(gather)).map(drop)
    }

    /// Aborts the collectives of all ranks.
    pub(super) fn abort(&self) {
        self.rank.abort();
        self.all.iter().filter_map(std::sync::Weak::upgrade).for_each(|comm| comm.abort());
    }
}
