//! A row-major 16-bit weight. Our own kernel multiplies a few rows by it, and cuBLAS more.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::cublas::result::gemm_ex;
use candle_core::cuda::cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType_t,
};
use candle_core::{DType, Result, Tensor, bail};

use super::memory::address;
use super::{Cuda, rowwise};
use crate::{Matrix, RowSource, Rows};

/// What `linear.cu` takes at most, makes in one block, and needs in threads.
const FEW_ROWS: usize = 8;
const OUTPUTS_PER_BLOCK: usize = 16;
const THREADS: usize = 256;

pub struct Dense {
    cuda: Cuda,
    weight: Tensor,
    outputs: usize,
    inputs: usize,
}

impl Dense {
    pub fn new(cuda: &Cuda, parts: &[&dyn RowSource]) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.shape().1);
        rowwise::chunks(inputs)?;
        let weight = cuda.uploader.upload(cuda, parts, inputs)?.tensor.reshape(((), inputs))?;
        Ok(Self { cuda: cuda.clone(), outputs: weight.dim(0)?, inputs, weight })
    }

    fn multiply(&self, x: &Tensor, bias: Option<&Tensor>, dtype: DType, most_rows: usize) -> Result<Rows> {
        let (rows, inputs) = x.dims2()?;
        if inputs != self.inputs {
            bail!("linear: {x:?} does not fit a weight of {:?}", self.weight.shape());
        }
        let (out, _) = self.cuda.pool.lend(dtype, (rows, self.outputs), most_rows)?;
        if rows <= FEW_ROWS { self.few_rows(x, bias, &out) } else { self.many_rows(x, bias, &out) }?;
        Ok(out)
    }

    fn few_rows(&self, x: &Tensor, bias: Option<&Tensor>, out: &Tensor) -> Result<()> {
        #[repr(C)]
        struct Args {
            x: u64,
            weight: u64,
            bias: u64,
            out: u64,
            rows: i32,
            outputs: i32,
            chunks: i32,
            out_is_f32: i32,
        }

        let args = Args {
            x: self.cuda.input(x)?,
            weight: self.cuda.input(&self.weight)?,
            bias: bias.map_or(Ok(0), |bias| rowwise::vector(bias, self.outputs))?,
            out: address(out, out.dtype())?,
            rows: x.dim(0)? as i32,
            outputs: self.outputs as i32,
            chunks: rowwise::chunks(self.inputs)? as i32,
            out_is_f32: (out.dtype() == DType::F32).into(),
        };
        let grid = [self.outputs.div_ceil(OUTPUTS_PER_BLOCK), 1, 1];
        // SAFETY: `multiply` has checked `x` against the weight, and made `out` to fit both.
        unsafe { self.cuda.kernels.few_rows.launch(grid, THREADS, args) }
    }

    /// cuBLAS is column-major, so it sees each matrix transposed, and is asked for `W · xᵀ`.
    fn many_rows(&self, x: &Tensor, bias: Option<&Tensor>, out: &Tensor) -> Result<()> {
        let kind = |tensor: &Tensor| match tensor.dtype() {
            DType::BF16 => cudaDataType_t::CUDA_R_16BF,
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            _ => cudaDataType_t::CUDA_R_32F,
        };
        if let Some(bias) = bias {
            rowwise::spread_bias(&self.cuda, bias, out)?;
        }
        let (alpha, beta) = (1f32, f32::from(bias.is_some()));
        let (outputs, inputs) = (self.outputs as i32, self.inputs as i32);
        self.cuda.gpu.bound()?;
        // SAFETY: `multiply` has checked `x` against the weight, and made `out` to fit both.
        unsafe {
            gemm_ex(
                *self.cuda.gpu.blas.handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                outputs,
                x.dim(0)? as i32,
                inputs,
                (&raw const alpha).cast(),
                self.cuda.input(&self.weight)? as *const _,
                kind(&self.weight),
                inputs,
                self.cuda.input(x)? as *const _,
                kind(x),
                inputs,
                (&raw const beta).cast(),
                address(out, out.dtype())? as *mut _,
                kind(out),
                outputs,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        }
        .w()
    }
}

impl Matrix for Dense {
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Rows> {
        self.multiply(x, bias, self.weight.dtype(), self.cuda.capacity.rows)
    }

    fn logits(&self, x: &Tensor) -> Result<Rows> {
        self.multiply(x, None, DType::F32, self.cuda.capacity.logit_rows())
    }

    fn gather(&self, ids: &Tensor, scale: f32) -> Result<Rows> {
        rowwise::gather(&self.cuda, &self.weight, ids, scale)
    }
}
