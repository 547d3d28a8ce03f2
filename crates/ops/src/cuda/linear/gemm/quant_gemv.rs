//! `quant_gemm.cu`: a few 16-bit rows by a quantized weight, which is dequantized in registers. Every card has it.

use candle_core::Result;

use super::{GemmKernel, GemmProblem, QuantLinear};
use crate::Format;
use crate::abi::{GemmOut, QuantGemmArgs};
use crate::cuda::Cuda;

/// The rows of each of the kernel's shapes.
pub const ROWS: [usize; 4] = [8, 16, 32, 64];
pub const MAX_ROWS: usize = ROWS[3];
const THREADS: usize = 256;
/// Of the shapes whose warps share `x`. A block of the others makes a quarter of these outputs.
const OUTPUTS_PER_BLOCK: usize = 128;
const SHARING_THREADS: usize = 128;

/// Shapes that keep `x` in shared memory take two turns of it.
pub fn shared_bytes(fp4: bool, rows: usize) -> usize {
    if rows <= 16 { 0 } else { 2 * rows * if fp4 { 512 } else { 256 } }
}

pub struct QuantGemv;

impl GemmKernel for QuantGemv {
    fn supports(&self, problem: GemmProblem) -> bool {
        problem.quantized().is_some()
    }

    unsafe fn run(&self, problem: GemmProblem, x: u64, target: GemmOut) -> Result<bool> {
        let (cuda, Some(weight)) = (problem.cuda, problem.quantized()) else { return Ok(false) };
        for (first, target) in target.groups(MAX_ROWS) {
            // SAFETY: by the caller's promise. Each group of rows is part of them.
            unsafe { launch(cuda, weight, x + (2 * first * weight.shape.1) as u64, target) }?;
        }
        Ok(true)
    }
}

/// # Safety
/// As for [`GemmKernel::run`], with up to [`MAX_ROWS`].
unsafe fn launch(cuda: &Cuda, weight: &QuantLinear, x: u64, target: GemmOut) -> Result<()> {
    let (rows, outputs) = (target.rows as usize, weight.shape.0);
    let form = ROWS.partition_point(|&max| max < rows);
    let kernel = &cuda.kernels.quant_gemm[usize::from(weight.format == Format::Nvfp4)][form];
    // Two blocks for each multiprocessor, as long as each has a few turns.
    let (blocks, scratch) = (outputs.div_ceil(OUTPUTS_PER_BLOCK), cuda.scratch()?);
    let max_splits =
        (weight.layout.chunks as usize / 32).min(scratch.wide.tensor.elem_count() / (4 * rows * outputs));
    let splits = (2 * cuda.gpu.card.multiprocessors / blocks).min(max_splits).max(1);
    let args = QuantGemmArgs {
        weight: weight.layout,
        target,
        x,
        partials: scratch.wide.address,
        splits: splits as i32,
    };
    // SAFETY: by the caller's promise, and the scratch has room for the partial sums.
    unsafe {
        if ROWS[form] <= 16 {
            return kernel.launch([4 * blocks, 1, 1], THREADS, args);
        }
        kernel.launch([blocks, splits, 1], SHARING_THREADS, args)?;
        if splits > 1 {
            cuda.kernels.add_partials.launch([outputs.div_ceil(THREADS), rows, 1], THREADS, args)?;
        }
    }
    Ok(())
}
