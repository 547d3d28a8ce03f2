//! The working memory of quantized GEMMs, and the kernels that quantize activations into it.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::memset_d8_async;
use candle_core::{DType, Result, Tensor};

use crate::abi::ActQuantOut;
use crate::cuda::kernels::{Kernel, QuantKernels};
use crate::cuda::memory::Buffer;
use crate::cuda::{Capacity, Cuda, Gpu};
use crate::plan::CUBLASLT_ROWS;
use crate::{ActQuant, FP4_GROUP, Format, SCALE_BLOCK};

/// The chunks that a thread of `quantize.cu` holds.
const TURNS: usize = 4;

pub fn takes_width(inputs: usize) -> bool {
    inputs.is_multiple_of(SCALE_BLOCK) && inputs <= 8 * TURNS * 1024
}

/// What quantized weights need beside themselves. One GEMM at a time uses it.
pub struct Scratch {
    /// For a slab of a weight in 16 bits.
    pub wide: Buffer,
    /// Activations that are quantized, or permuted.
    pub values: Buffer,
    pub scales: Buffer,
}

impl Scratch {
    pub fn new(gpu: &Gpu, capacity: &Capacity) -> Result<Self> {
        let [wide, values, scales] =
            crate::plan::scratch_bytes(capacity).map(|bytes| Buffer::new(&gpu.device, DType::U8, bytes));
        Ok(Self { wide: wide?, values: values?, scales: scales? })
    }

    /// Launches the kernel that makes `result` and quantizes it on the way, with at least these `threads`.
    ///
    /// # Safety
    /// With its `args`, the kernel makes a tensor of the shape of `result`. Some quantized weight has
    /// asked for this `act_quant`.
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
            candle_core::bail!("{result:?} does not fit the room for quantized activations");
        }
        let to = ActQuantOut {
            values: self.values.address,
            scales: self.scales.address,
            span: act_quant.format.float_index().unwrap_or_default() as i32,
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
        let threads = threads.max((width / 8).div_ceil(TURNS).next_multiple_of(32));
        // SAFETY: by the caller's promise, and the buffers have room for these rows.
        unsafe { kernel(cuda.kernels.quant_kernels()?).launch([rows, 1, 1], threads, args(to)) }
    }
}
