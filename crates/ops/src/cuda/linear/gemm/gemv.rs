//! `gemv.cu`: a few rows by a 16-bit weight.

use candle_core::Result;

use super::{GemmKernel, GemmProblem, Segment};
use crate::abi::{GemmOut, GemvArgs};

pub const MAX_ROWS: usize = 8;
const OUTPUTS_PER_BLOCK: usize = 16;
const THREADS: usize = 256;

pub struct Gemv;

impl GemmKernel for Gemv {
    fn supports(&self, problem: GemmProblem) -> bool {
        problem.quantized().is_none()
    }

    unsafe fn run(&self, problem: GemmProblem, x: u64, target: GemmOut) -> Result<bool> {
        let (cuda, Segment::Dense(weight)) = (problem.cuda, problem.segment) else { return Ok(false) };
        for (first, target) in target.groups(MAX_ROWS) {
            let args = GemvArgs {
                target,
                x: x + (2 * first * weight.inputs) as u64,
                weight: weight.elements.address,
                outputs: weight.outputs as i32,
                chunks: weight.inputs as i32 / 8,
            };
            // SAFETY: by the caller's promise. Each group of rows is part of them.
            unsafe {
                cuda.kernels.gemv.launch([weight.outputs.div_ceil(OUTPUTS_PER_BLOCK), 1, 1], THREADS, args)
            }?;
        }
        Ok(true)
    }
}
