//! The kernels that multiply rows by one segment of a weight. A new one is a file here, and an entry in [`KERNELS`].

mod cublas;
mod cublas_lt;
mod dequantize;
mod fp8_gemm;
mod skinny;

use candle_core::Result;

pub use self::cublas_lt::CublasLt;
pub use self::skinny::{Segments, Skinny};
use super::Segment;
use super::quant::QuantLinear;
use crate::ActQuant;
use crate::abi::GemmOut;
use crate::cuda::Cuda;
use crate::plan::{GemmChoice, Native};

/// The first that supports a problem serves it. The last supports all.
pub const KERNELS: [&dyn GemmKernel; 5] =
    [&cublas_lt::ScaledKernel, &fp8_gemm::Fp8Gemm, &dequantize::Dequantize, &cublas::Cublas, &skinny::Skinny];

#[derive(Clone, Copy)]
pub struct GemmProblem<'a> {
    pub cuda: &'a Cuda,
    pub segment: &'a Segment,
    pub rows: usize,
    pub is_f32: bool,
}

pub trait GemmKernel {
    fn supports(&self, problem: GemmProblem) -> bool;

    /// If it reads its rows from the scratch, how they have to be quantized.
    fn act_quant(&self, _problem: GemmProblem) -> Option<ActQuant> {
        None
    }

    /// Returns false if a library turns out to have nothing for the shape.
    ///
    /// # Safety
    /// It supports the problem. `x` has its rows and the segment's inputs. `out` has room for the segment's outputs,
    /// and if it is 16-bit, for rows up to a multiple of [`crate::plan::CUBLASLT_ROWS`].
    unsafe fn run(&self, problem: GemmProblem, x: u64, out: GemmOut) -> Result<bool>;
}

impl<'a> GemmProblem<'a> {
    pub fn kernels(self) -> impl Iterator<Item = &'static dyn GemmKernel> + 'a {
        KERNELS.into_iter().filter(move |kernel| kernel.supports(self))
    }

    /// Whether no kernel comes before the skinny GEMM.
    pub fn is_skinny(self) -> bool {
        self.kernels().nth(1).is_none()
    }

    fn prefers_library(self) -> bool {
        self.cuda.capacity.paths.choices.gemm(self.rows) == GemmChoice::Library
    }

    fn quantized(self) -> Option<&'a QuantLinear> {
        if let Segment::QuantLinear(weight) = self.segment { Some(weight) } else { None }
    }

    /// How to quantize the rows, if that `kernel` is to multiply in the weight's own format. Few rows take no longer in
    /// 16 bits.
    fn native(self, kernel: Native) -> Option<ActQuant> {
        let (chosen, act_quant) = self.quantized()?.native?;
        (chosen == kernel && self.prefers_library() && !self.is_f32).then_some(act_quant)
    }
}
