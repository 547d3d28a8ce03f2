//! `fp8_gemm.cu`: many rows in FP8 by an FP8 weight.

use candle_core::Result;

use super::{GemmKernel, GemmProblem};
use crate::abi::{Fp8Args, GemmOut};
use crate::plan::{CUBLASLT_ROWS, Native};
use crate::{ActQuant, Format};

/// How many tiles of rows its blocks go through together.
const BAND: usize = 8;
/// The rows and the outputs that a block of `fp8_gemm.cu` makes.
const TILE: usize = 128;
const TILE_THREADS: usize = 256;

pub struct Fp8Gemm;

impl GemmKernel for Fp8Gemm {
    fn supports(&self, problem: GemmProblem) -> bool {
        self.act_quant(problem).is_some()
    }

    fn act_quant(&self, problem: GemmProblem) -> Option<ActQuant> {
        problem.native(Native::Own)
    }

    unsafe fn run(&self, problem: GemmProblem, _x: u64, target: GemmOut) -> Result<bool> {
        let (cuda, Some(weight)) = (problem.cuda, problem.quantized()) else { return Ok(false) };
        let (scratch, tiles) = (cuda.scratch()?, problem.rows.div_ceil(TILE));
        let padded_rows = problem.rows.next_multiple_of(CUBLASLT_ROWS) as i32;
        let args = Fp8Args {
            weight: weight.layout,
            target,
            x: scratch.values.address,
            x_scales: scratch.scales.address,
            x_scale_stride: if weight.format == Format::Fp8Blocks { padded_rows } else { 0 },
        };
        let grid = [BAND.min(tiles), weight.shape.0.div_ceil(TILE), tiles.div_ceil(BAND)];
        // SAFETY: by the caller's promise, and the scratch holds the rows.
        unsafe { cuda.kernels.quant_kernels()?.fp8_gemm.launch(grid, TILE_THREADS, args) }.map(|()| true)
    }
}
