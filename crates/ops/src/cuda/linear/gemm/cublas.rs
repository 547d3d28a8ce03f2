//! 16-bit GEMMs by cuBLAS. It is column-major, so it sees each matrix transposed, and is asked for `W · xᵀ`. Where
//! the target has a bias, it must hold it already.

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::{result::gemm_ex, sys as blas};

use super::{GemmKernel, GemmProblem, Segment};
use crate::Precision;
use crate::abi::GemmOut;
use crate::cuda::Cuda;
use crate::plan::Path;

/// # Safety
/// `weight` is 16-bit and of this shape, `x` has its inputs and the target's rows, and the target its outputs.
pub(super) unsafe fn gemm(
    cuda: &Cuda,
    weight: u64,
    shape: (usize, usize),
    alpha: f32,
    x: u64,
    target: GemmOut,
) -> Result<()> {
    use blas::cudaDataType_t::{CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};

    let kind = if cuda.precision == Precision::Bf16 { CUDA_R_16BF } else { CUDA_R_16F };
    let (beta, inputs) = (f32::from(target.bias != 0), shape.1 as i32);
    cuda.gpu.bound()?;
    // SAFETY: by the caller's promise.
    unsafe {
        gemm_ex(
            *cuda.gpu.blas.handle(),
            blas::cublasOperation_t::CUBLAS_OP_T,
            blas::cublasOperation_t::CUBLAS_OP_N,
            shape.0 as i32,
            target.rows,
            inputs,
            (&raw const alpha).cast(),
            weight as *const _,
            kind,
            inputs,
            x as *const _,
            kind,
            inputs,
            (&raw const beta).cast(),
            target.first as *mut _,
            if target.is_f32 == 1 { CUDA_R_32F } else { kind },
            target.stride,
            blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
        )
    }
    .w()
}

pub struct Cublas;

impl GemmKernel for Cublas {
    fn supports(&self, problem @ GemmProblem { cuda, .. }: GemmProblem) -> bool {
        problem.quantized().is_none()
            && cuda.uses(Path::Cublas)
            && (problem.prefers_library() || !cuda.uses(Path::SkinnyGemm))
    }

    unsafe fn run(&self, problem: GemmProblem, x: u64, target: GemmOut) -> Result<bool> {
        let (cuda, Segment::Dense(weight)) = (problem.cuda, problem.segment) else { return Ok(false) };
        // SAFETY: by the caller's promise.
        unsafe { gemm(cuda, weight.elements.address, (weight.outputs, weight.inputs), 1.0, x, target) }
            .map(|()| true)
    }
}
