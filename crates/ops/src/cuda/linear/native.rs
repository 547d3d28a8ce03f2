//! GEMMs of many rows in FP8 or FP4 arithmetic, and the rounding of their activations.

use std::sync::Mutex;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::memset_d8_async;
use candle_core::{DType, Result, Tensor, TensorId};

use super::cublas_lt::ScaledGemm;
use super::quant::QuantLinear;
use super::{GemmOut, Native};
use crate::abi::{ActQuantOut, Fp8Args, QuantizeArgs};
use crate::cuda::kernels::{Kernel, QuantKernels};
use crate::cuda::memory::Buffer;
use crate::cuda::{Capacity, Cuda, Gpu, lock};
use crate::plan::CUBLASLT_ROWS;
use crate::{ActQuant, FP4_GROUP, Format, SCALE_BLOCK};

/// How many tiles of rows its blocks go through together.
const BAND: usize = 8;
/// The rows and the outputs that a block of `fp8_gemm.cu` makes.
const TILE: usize = 128;
const TILE_THREADS: usize = 256;
/// The chunks that a thread of `quantize.cu` holds.
const TURNS: usize = 4;

pub fn takes_width(inputs: usize) -> bool {
    inputs.is_multiple_of(SCALE_BLOCK) && inputs <= 8 * TURNS * 1024
}

/// What quantized weights need beside themselves. One GEMM at a time uses it.
pub struct Scratch {
    /// For a slab of a weight in 16 bits, or for partial sums.
    pub wide: Buffer,
    values: Buffer,
    scales: Buffer,
    /// The activations that `values` and `scales` hold.
    rounded: Mutex<Option<(TensorId, ActQuant)>>,
}

impl Scratch {
    pub fn new(gpu: &Gpu, capacity: &Capacity) -> Result<Self> {
        let [wide, values, scales] =
            crate::plan::scratch_bytes(capacity).map(|bytes| Buffer::new(&gpu.device, DType::U8, bytes));
        Ok(Self { wide: wide?, values: values?, scales: scales?, rounded: Mutex::default() })
    }

    /// Launches the kernel that makes `result` from `source` and rounds it on the way, with at least these `threads`.
    ///
    /// # Safety
    /// `source` is the twin of that kernel's, and makes a tensor of the shape of `result`. Some quantized weight has
    /// asked for this rounding of it.
    pub unsafe fn quantize<A>(
        &self,
        cuda: &Cuda,
        kernel: fn(&QuantKernels) -> &Kernel<A>,
        (args, threads): (impl FnOnce(ActQuantOut) -> A, usize),
        result: &Tensor,
        act_quant: ActQuant,
    ) -> Result<()> {
        let (rows, width) = result.dims2()?;
        if rows > cuda.capacity.rows || width > cuda.capacity.quantized_inputs || !takes_width(width) {
            candle_core::bail!("{result:?} does not fit the room for rounded activations");
        }
        let to = ActQuantOut {
            values: self.values.address,
            scales: self.scales.address,
            span: act_quant.format as i32,
            padded_rows: rows.next_multiple_of(CUBLASLT_ROWS) as i32,
            global_scale: act_quant.global_scale,
            chunks: width as i32 / 8,
        };
        // cuBLASLt wants zeros in the scales of the rows that fill the last tiles.
        if act_quant.format == Format::Nvfp4 && !rows.is_multiple_of(SCALE_BLOCK) {
            let band = SCALE_BLOCK * width / FP4_GROUP;
            // SAFETY: the buffer has whole bands of tiles for these rows.
            unsafe { memset_d8_async(self.scales.at(rows / SCALE_BLOCK * band), 0, band, cuda.gpu.bound()?) }
                .w()?;
        }
        *lock(&self.rounded) = Some((result.id(), act_quant));
        let threads = threads.max((width / 8).div_ceil(TURNS).next_multiple_of(32));
        // SAFETY: by the caller's promise, and the buffers have room for these rows.
        unsafe { kernel(cuda.kernels.quant_kernels()?).launch([rows, 1, 1], threads, args(to)) }
    }
}

/// Returns false if cuBLASLt has nothing for this shape.
///
/// # Safety
/// As for [`QuantLinear::multiply`], with a 16-bit target.
pub(super) unsafe fn multiply(
    cuda: &Cuda,
    weight: &QuantLinear,
    path: Native,
    act_quant: ActQuant,
    x: &Tensor,
    target: GemmOut,
) -> Result<bool> {
    let (scratch, &QuantLinear { layout, format, shape, .. }) = (cuda.scratch()?, weight);
    let (rows, values, scales) = (target.rows as usize, scratch.values.address, scratch.scales.address);
    // SAFETY: by the caller's promise, and the scratch holds `x` once it has been rounded.
    unsafe {
        if *lock(&scratch.rounded) != Some((x.id(), act_quant)) {
            let source = cuda.input(x)?;
            scratch.quantize(
                cuda,
                |kernels| &kernels.quantize_rows,
                (|to| QuantizeArgs { source, to }, 0),
                x,
                act_quant,
            )?;
        }
        if path == Native::Library {
            let (weight, alpha) = match format {
                Format::Nvfp4 => {
                    ([layout.qweight, layout.group_scales], weight.global_scale / act_quant.global_scale)
                }
                _ => ([layout.qweight, layout.scales], 1.0),
            };
            let gemm = ScaledGemm { format, weight, x: [values, scales], shape, alpha };
            return cuda.gpu.blas_lt.multiply(cuda, gemm, target);
        }
        let x_scale_stride =
            if format == Format::Fp8Blocks { rows.next_multiple_of(CUBLASLT_ROWS) as i32 } else { 0 };
        let (args, tiles) = (
            Fp8Args { weight: layout, target, x: values, x_scales: scales, x_scale_stride },
            rows.div_ceil(TILE),
        );
        let grid = [BAND.min(tiles), shape.0.div_ceil(TILE), tiles.div_ceil(BAND)];
        cuda.kernels.quant_kernels()?.fp8_gemm.launch(grid, TILE_THREADS, args).map(|()| true)
    }
}
