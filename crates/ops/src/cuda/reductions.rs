//! The small buffers through which blocks, and kernels, add up their parts.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::memset_d8_async;
use candle_core::{DType, Result};

use super::Gpu;
use super::memory::Buffer;
use crate::Activation;
use crate::plan::skinny::MAX_ROWS;
use crate::plan::{COUNTERS, MAX_SQUARE_PARTS};

pub struct Reductions {
    /// For `arrives_last`. All are zero between two kernels.
    pub counters: Buffer,
    squares: Buffer,
    /// Has a second owner while the squares are lent.
    loan: Arc<()>,
}

impl Reductions {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let counters = Buffer::new(&gpu.device, DType::U32, COUNTERS)?;
        // SAFETY: the buffer has these many bytes.
        unsafe { memset_d8_async(counters.address, 0, 4 * COUNTERS, gpu.bound()?) }.w()?;
        let squares = Buffer::new(&gpu.device, DType::F32, MAX_ROWS * MAX_SQUARE_PARTS)?;
        Ok(Self { counters, squares, loan: Arc::default() })
    }

    /// Room for partial sums of the squares of each row, if it is large enough and not in use.
    pub fn lend_squares(&self, rows: usize, parts: usize) -> Option<Activation> {
        let sums = self.squares.tensor.narrow(0, 0, rows * parts).ok()?.reshape((rows, parts)).ok()?;
        (Arc::strong_count(&self.loan) == 1).then(|| Activation::in_slot(sums, self.loan.clone()))
    }
}
