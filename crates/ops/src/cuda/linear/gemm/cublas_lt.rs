//! FP8 and FP4 GEMMs by cuBLASLt. It is column-major, so it sees each matrix transposed, and is asked for `W · xᵀ`.

use std::collections::HashMap;
use std::sync::Mutex;

use candle_core::cuda::cudarc::cublas::sys::cublasOperation_t;
use candle_core::cuda::cudarc::cublaslt::result::{self as lt, CublasError};
use candle_core::cuda::cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute, cublasLtMatmulMatrixScale_t as Scale,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType_t as Type,
};
use candle_core::{Error, Result, bail};

use super::{GemmKernel, GemmProblem};
use crate::abi::GemmOut;
use crate::cuda::{Cuda, lock};
use crate::plan::{BLAS_WORKSPACE_BYTES, CUBLASLT_ROWS, Native};
use crate::{ActQuant, Format, Precision};

type LtResult<T> = std::result::Result<T, CublasError>;

/// One of cuBLASLt's objects, with the call that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> LtResult<()>);

// SAFETY: they belong to no thread, and the handle is documented as safe to share.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it was made by the matching call, and queued work does not refer to it.
        let _only_a_leak = unsafe { self.1(self.0) };
    }
}

/// All that an algorithm depends on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    weight: Type,
    weight_scale: Scale,
    out: Type,
    /// Outputs and inputs.
    shape: (usize, usize),
    stride: usize,
    /// The result's alignment in bytes. It may be some columns of a wider one.
    alignment: u32,
    rows: usize,
}

pub struct CublasLt {
    handle: Owned<sys::cublasLtContext>,
    /// What its heuristic has answered.
    algorithms: Mutex<HashMap<Problem, Option<sys::cublasLtMatmulAlgo_t>>>,
}

/// Each pair is the address of codes and of their scales.
pub(super) struct ScaledGemm {
    pub format: Format,
    pub weight: [u64; 2],
    pub x: [u64; 2],
    pub shape: (usize, usize),
    pub alpha: f32,
}

/// A GEMM as cuBLASLt's objects describe it.
struct Descriptors {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// The layouts of the weight, of `x` and of the result.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
}

impl CublasLt {
    /// It belongs to the context that is current.
    pub fn new() -> Result<Self> {
        let handle = Owned(lt::create_handle().map_err(Error::wrap)?, lt::destroy_handle);
        Ok(Self { handle, algorithms: Mutex::default() })
    }

    /// Returns false if the library has no algorithm for this shape. Where the target has a bias, it must hold it
    /// already.
    ///
    /// # Safety
    /// The addresses are of a weight of this shape and of an `x` with the target's rows, with scales in the library's
    /// layouts. `x` and the target have room for rows up to a multiple of [`CUBLASLT_ROWS`].
    pub(super) unsafe fn multiply(&self, cuda: &Cuda, gemm: ScaledGemm, target: GemmOut) -> Result<bool> {
        let (weight, weight_scale) = match gemm.format {
            Format::Fp8Rows => (Type::CUDA_R_8F_E4M3, Scale::CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F),
            Format::Fp8Blocks => (Type::CUDA_R_8F_E4M3, Scale::CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F),
            Format::Nvfp4 => (Type::CUDA_R_4F_E2M1, Scale::CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3),
            Format::Int(_) => return Ok(false),
        };
        let problem = Problem {
            weight,
            weight_scale,
            out: if cuda.precision == Precision::Bf16 { Type::CUDA_R_16BF } else { Type::CUDA_R_16F },
            shape: gemm.shape,
            stride: target.stride as usize,
            alignment: 1 << (target.first | (2 * target.stride as u64) | 256).trailing_zeros(),
            rows: (target.rows as usize).next_multiple_of(CUBLASLT_ROWS),
        };
        let (stream, descriptors) = (cuda.gpu.bound()?, problem.describe(&gemm).map_err(Error::wrap)?);
        let mut algorithms = lock(&self.algorithms);
        let known = algorithms.get(&problem).copied();
        let Descriptors { operation, layouts: [a, b, out] } = &descriptors;
        let launch = |algorithm: sys::cublasLtMatmulAlgo_t| {
            let beta = f32::from(target.bias != 0);
            // SAFETY: by the caller's promise, and the algorithm was chosen for this problem and workspace.
            unsafe {
                lt::matmul(
                    self.handle.0,
                    operation.0,
                    (&raw const gemm.alpha).cast(),
                    (&raw const beta).cast(),
                    gemm.weight[0] as *const _,
                    a.0,
                    gemm.x[0] as *const _,
                    b.0,
                    target.first as *const _,
                    out.0,
                    target.first as *mut _,
                    out.0,
                    &algorithm,
                    cuda.gpu.workspace.address as *mut _,
                    BLAS_WORKSPACE_BYTES,
                    stream.cast(),
                )
            }
            .map(|()| algorithm)
        };
        let launched = match known {
            Some(None) => return Ok(false),
            Some(Some(algorithm)) => launch(algorithm),
            None => self.heuristic(&descriptors, problem.alignment).and_then(launch),
        };
        let algorithm = match launched {
            Ok(algorithm) => Some(algorithm),
            Err(CublasError(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED)) => None,
            Err(error) => return Err(Error::wrap(error)),
        };
        if algorithm.is_none() {
            let ((outputs, inputs), format, rows) = (gemm.shape, gemm.format, target.rows);
            let lack = format!(
                "cuBLASLt has no algorithm for {rows} rows by a weight of {outputs}x{inputs} in {format}"
            );
            if cuda.capacity.paths.strict {
                bail!("{lack}");
            }
            // Once for each weight's shape, however many sizes of batch it is true of.
            let same_weight = |other: &Problem| Problem { rows: problem.rows, ..*other } == problem;
            if !algorithms.iter().any(|(other, found)| found.is_none() && same_weight(other)) {
                tracing::warn!("{lack}, so such steps dequantize the weight");
            }
        }
        algorithms.insert(problem, algorithm);
        Ok(algorithm.is_some())
    }

    /// Left to choose by itself, the library would take every matrix to be aligned to 256 bytes, and could add the
    /// parts of a split sum in 16 bits.
    fn heuristic(&self, descriptors: &Descriptors, alignment: u32) -> LtResult<sys::cublasLtMatmulAlgo_t> {
        let Descriptors { operation, layouts: [a, b, out] } = descriptors;
        let preference = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        let reduction = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        for (attribute, value) in [
            (
                Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                &(BLAS_WORKSPACE_BYTES as u64).to_ne_bytes()[..],
            ),
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduction.to_ne_bytes()),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &alignment.to_ne_bytes()),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &alignment.to_ne_bytes()),
        ] {
            // SAFETY: each value has its attribute's size, and is copied.
            unsafe {
                lt::set_matmul_pref_attribute(preference.0, attribute, value.as_ptr().cast(), value.len())
            }?;
        }
        // SAFETY: all these objects are live.
        unsafe {
            lt::get_matmul_algo_heuristic(self.handle.0, operation.0, a.0, b.0, out.0, out.0, preference.0)
        }
        .map(|found| found.algo)
    }
}

impl Problem {
    fn describe(self, gemm: &ScaledGemm) -> LtResult<Descriptors> {
        let Self { weight, weight_scale, out, shape: (outputs, inputs), stride, rows, .. } = self;
        let layout = |kind, height: usize, width: usize, stride: usize| {
            lt::create_matrix_layout(kind, height as u64, width as u64, stride as i64)
                .map(|made| Owned(made, lt::destroy_matrix_layout))
        };
        let layouts = [
            layout(weight, inputs, outputs, inputs)?,
            layout(weight, inputs, rows, inputs)?,
            layout(out, outputs, rows, stride)?,
        ];
        let made = lt::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, Type::CUDA_R_32F)?;
        let operation = Owned(made, lt::destroy_matmul_desc);
        let x_scale = if gemm.format == Format::Fp8Blocks {
            Scale::CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F
        } else {
            weight_scale
        };
        for (attribute, value) in [
            (
                Attribute::CUBLASLT_MATMUL_DESC_TRANSA,
                &(cublasOperation_t::CUBLAS_OP_T as u32).to_ne_bytes()[..],
            ),
            (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_MODE, &(weight_scale as u32).to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_MODE, &(x_scale as u32).to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &gemm.weight[1].to_ne_bytes()),
            (Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &gemm.x[1].to_ne_bytes()),
        ] {
            // SAFETY: each value has its attribute's size, and is copied.
            unsafe {
                lt::set_matmul_desc_attribute(operation.0, attribute, value.as_ptr().cast(), value.len())
            }?;
        }
        Ok(Descriptors { operation, layouts })
    }
}

pub struct ScaledKernel;

impl GemmKernel for ScaledKernel {
    fn supports(&self, problem: GemmProblem) -> bool {
        self.act_quant(problem).is_some()
    }

    fn act_quant(&self, problem: GemmProblem) -> Option<ActQuant> {
        problem.native(Native::Library)
    }

    unsafe fn run(&self, problem: GemmProblem, _x: u64, target: GemmOut) -> Result<bool> {
        let (cuda, Some(weight)) = (problem.cuda, problem.quantized()) else { return Ok(false) };
        let (scratch, layout, format) = (cuda.scratch()?, weight.layout, weight.format);
        let (scales, alpha) = match weight.native {
            Some((_, act_quant)) if format == Format::Nvfp4 => {
                (layout.group_scales, weight.global_scale / act_quant.global_scale)
            }
            _ => (layout.scales, 1.0),
        };
        let x = [scratch.values.address, scratch.scales.address];
        let gemm = ScaledGemm { format, weight: [layout.qweight, scales], x, shape: weight.shape, alpha };
        // SAFETY: by the caller's promise, and the scratch holds the rows.
        unsafe { cuda.gpu.blas_lt.multiply(cuda, gemm, target) }
    }
}
