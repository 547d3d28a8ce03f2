//! Many rows by a quantized weight, which is dequantized for cuBLAS in slabs of about one size that fit the scratch.

use candle_core::Result;

use super::{GemmKernel, GemmProblem, cublas};
use crate::abi::{DequantizeArgs, GemmOut};
use crate::plan::Path;
use crate::{Format, SCALE_BLOCK};

/// Up to here, reading a weight once for every 64 rows costs less than dequantizing it in memory.
const MAX_REPEATED_ROWS: usize = 256;
const THREADS: usize = 256;

pub struct Dequantize;

impl GemmKernel for Dequantize {
    fn supports(&self, problem @ GemmProblem { cuda, rows, .. }: GemmProblem) -> bool {
        problem.quantized().is_some()
            && cuda.uses(Path::Dequantize)
            && (rows > MAX_REPEATED_ROWS || !cuda.uses(Path::QuantizedGemm))
    }

    unsafe fn run(&self, problem: GemmProblem, x: u64, target: GemmOut) -> Result<bool> {
        let (cuda, Some(weight)) = (problem.cuda, problem.quantized()) else { return Ok(false) };
        let ((outputs, inputs), wide) = (weight.shape, &cuda.scratch()?.wide);
        let max = wide.tensor.elem_count() / (2 * inputs) / SCALE_BLOCK * SCALE_BLOCK;
        let slab = outputs.div_ceil(outputs.div_ceil(max)).next_multiple_of(SCALE_BLOCK);
        let alpha = if weight.format == Format::Nvfp4 { weight.global_scale } else { 1.0 };
        for first in (0..outputs).step_by(slab) {
            let (count, octets) = (slab.min(outputs - first), inputs / 8);
            let args = DequantizeArgs {
                weight: weight.layout,
                out: wide.address,
                first_row: first as i32,
                octets: octets as i32,
            };
            // SAFETY: by the caller's promise, and the slab fits the scratch.
            unsafe {
                cuda.kernels.dequantize.launch([count, octets.div_ceil(THREADS), 1], THREADS, args)?;
                cublas::gemm(cuda, wide.address, (count, inputs), alpha, x, target.at(0, first))?;
            }
        }
        Ok(true)
    }
}
