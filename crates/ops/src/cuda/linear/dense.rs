//! A 16-bit segment. Our own kernel multiplies a few rows by it, and cuBLAS more.

use candle_core::Result;

use super::{GemmOut, Piece, cublas, read_pieces};
use crate::Shard;
use crate::abi::GemvArgs;
use crate::cuda::Cuda;
use crate::cuda::upload::{Load, Resident};
use crate::plan::Path;

/// What `gemv.cu` takes at most, makes in one block, and needs in threads.
pub const GEMV_ROWS: usize = 8;
const OUTPUTS_PER_BLOCK: usize = 16;
const THREADS: usize = 256;

pub struct Dense {
    pub elements: Resident,
    pub outputs: usize,
    inputs: usize,
}

impl Dense {
    pub(super) fn new(cuda: &Cuda, pieces: &[Piece], (outputs, inputs): (usize, usize)) -> Result<Self> {
        let load = Load { rows: outputs, row_bytes: 2 * inputs, on_host: pieces[0].on_host };
        let elements = cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| {
            read_pieces(pieces, rows, bytes, |part, rows, bytes| {
                match part {
                    Shard::Dense(source) if source.precision() == cuda.precision => {
                        source.read(rows, bytes)?
                    }
                    Shard::Dense(source) => {
                        cuda.precision.encode(source.upcast(rows)?.flatten_all()?.to_vec1()?, bytes)
                    }
                    Shard::Quantized(_) => candle_core::bail!("a segment has one format"),
                }
                Ok(())
            })
        })?;
        Ok(Self { elements, outputs, inputs })
    }

    /// # Safety
    /// `x` has the target's rows and this segment's inputs, and the target has room for its outputs.
    pub(super) unsafe fn multiply(&self, cuda: &Cuda, x: u64, target: GemmOut) -> Result<()> {
        let (weight, paths) = (self.elements.address, cuda.capacity.paths);
        if paths.uses(Path::Cublas) && (target.rows as usize > GEMV_ROWS || !paths.uses(Path::Gemv)) {
            // SAFETY: by the caller's promise.
            return unsafe { cublas::gemm(cuda, weight, (self.outputs, self.inputs), 1.0, x, target) };
        }
        target.groups(GEMV_ROWS).try_for_each(|(first, target)| {
            let x = x + (2 * first * self.inputs) as u64;
            let args =
                GemvArgs { target, x, weight, outputs: self.outputs as i32, chunks: self.inputs as i32 / 8 };
            // SAFETY: by the caller's promise. Each group of rows is part of them.
            unsafe {
                cuda.kernels.gemv.launch([self.outputs.div_ceil(OUTPUTS_PER_BLOCK), 1, 1], THREADS, args)
            }
        })
    }
}
