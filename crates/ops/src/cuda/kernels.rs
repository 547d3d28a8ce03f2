//! The embedded kernels, all loaded at start so that none is on a first request.

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUfunction_attribute as Attribute;
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream, result};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{Error, Result};

use super::Gpu;
use super::linear::{FP8_SHARED_BYTES, QUANT_GEMM_ROWS, quant_gemm_shared_bytes};
use crate::Precision;
use crate::plan::tiles::{Form, HEAD_SIZES};

pub struct Kernel {
    name: String,
    function: CudaFunction,
    shared_bytes: usize,
    stream: Arc<CudaStream>,
}

impl Kernel {
    fn new(gpu: &Gpu, module: &Arc<CudaModule>, name: String, shared_bytes: usize) -> Result<Self> {
        let function = module.load_function(&name).w()?;
        if shared_bytes > 0 {
            let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(limit, shared_bytes as i32).w()?;
        }
        Ok(Self { name, function, shared_bytes, stream: gpu.stream.clone() })
    }

    /// # Safety
    /// `A` must be the twin of the kernel's struct, and its addresses good for all that the kernel does with them.
    pub unsafe fn launch<A>(&self, [x, y, z]: [usize; 3], threads: usize, mut args: A) -> Result<()> {
        let (grid, block) = ((x as u32, y as u32, z as u32), (threads as u32, 1, 1));
        self.stream.context().bind_to_thread().w()?;
        let (function, stream) = (self.function.cu_function(), self.stream.cu_stream());
        let parameters = &mut [(&raw mut args).cast()];
        // SAFETY: the caller vouches for the struct, which the driver copies before it returns.
        unsafe { result::launch_kernel(function, grid, block, self.shared_bytes as u32, stream, parameters) }
            .map_err(|error| Error::msg(format!("cannot launch {}: {error}", self.name)))
    }
}

/// Those that need sm_89.
pub struct QuantKernels {
    pub quantize_rows: Kernel,
    pub add_norm: Kernel,
    pub gated_activation: Kernel,
    pub fp8_gemm: Kernel,
}

pub struct Kernels {
    pub add_norm: Kernel,
    pub gated_activation: Kernel,
    pub gate_heads: Kernel,
    pub concat: Kernel,
    pub spread_bias: Kernel,
    pub embedding: Kernel,
    pub cos_sin: Kernel,
    pub feed_sampled: Kernel,
    pub add_layer_norm: Kernel,
    pub gelu: Kernel,
    pub interpolate: Kernel,
    pub gemv: Kernel,
    /// For FP8 and for FP4, with room for each of [`QUANT_GEMM_ROWS`].
    pub quant_gemm: [Vec<Kernel>; 2],
    pub add_partials: Kernel,
    pub dequantize: Kernel,
    quant_kernels: Option<QuantKernels>,
    pub cache_write: Kernel,
    /// For a 16-bit cache and an FP8 one, and for each of [`HEAD_SIZES`], in the order of [`Form::both`].
    pub attend: [Vec<[Kernel; 2]>; 2],
    pub merge_partials: Kernel,
    pub delta_step: Kernel,
    pub delta_chunks: Kernel,
    pub shift: Kernel,
    pub sample: Kernel,
}

impl Kernels {
    pub fn quant_kernels(&self) -> Result<&QuantKernels> {
        self.quant_kernels.as_ref().ok_or_else(|| Error::msg("this card has no FP8 instructions"))
    }

    pub fn load(gpu: &Gpu, precision: Precision) -> Result<Self> {
        macro_rules! module {
            ($file:literal) => {{
                let image = include_bytes!(concat!(env!("OUT_DIR"), "/", $file, ".fatbin"));
                &gpu.stream.context().load_module(Ptx::from_binary(image.to_vec())).map_err(|error| {
                    Error::msg(format!("the driver cannot load kernels built with {}: {error}", super::BUILD))
                })?
            }};
        }
        let suffix = if precision == Precision::Bf16 { "bf16" } else { "f16" };
        let typed =
            |module: &Arc<CudaModule>, name: &str| Kernel::new(gpu, module, format!("{name}_{suffix}"), 0);
        let untyped = |module, name: &str| Kernel::new(gpu, module, name.to_owned(), 0);
        let (rowwise, attention) = (module!("rowwise"), module!("attention"));
        let (delta_step, delta_chunks) = (module!("delta_step"), module!("delta_chunks"));
        let (linear, cache_write, sampling) = (module!("gemv"), module!("cache_write"), module!("sampling"));
        let (narrow, shift, vision) = (module!("quant_gemm"), module!("shift"), module!("vision"));
        let quant_gemm = |bits: usize| {
            let kernel = |rows| {
                Kernel::new(
                    gpu,
                    narrow,
                    format!("fp{bits}_gemv_{rows}_{suffix}"),
                    quant_gemm_shared_bytes(bits == 4, rows),
                )
            };
            QUANT_GEMM_ROWS.into_iter().map(kernel).collect::<Result<_>>()
        };
        let quant_kernels = || -> Result<QuantKernels> {
            let (act_quant, fp8) = (module!("quantize"), module!("fp8_gemm"));
            Ok(QuantKernels {
                quantize_rows: typed(act_quant, "quantize_rows")?,
                add_norm: typed(act_quant, "add_norm_quant")?,
                gated_activation: typed(act_quant, "gated_activation_quant")?,
                fp8_gemm: Kernel::new(gpu, fp8, format!("fp8_gemm_{suffix}"), FP8_SHARED_BYTES)?,
            })
        };
        let attend = |size: usize, cache: &str| {
            let [few, many] = Form::both(size).map(|form| {
                Kernel::new(
                    gpu,
                    attention,
                    format!("attn_{}_{size}{cache}_{suffix}", form.name),
                    form.shared_bytes,
                )
            });
            Ok([few?, many?])
        };
        let attend = |cache| HEAD_SIZES.into_iter().map(|size| attend(size, cache)).collect::<Result<_>>();
        Ok(Self {
            add_norm: typed(rowwise, "add_norm")?,
            gated_activation: typed(rowwise, "gated_activation")?,
            spread_bias: typed(rowwise, "spread_bias")?,
            gate_heads: typed(rowwise, "gate_heads")?,
            concat: untyped(rowwise, "concat")?,
            embedding: typed(rowwise, "embedding")?,
            cos_sin: untyped(rowwise, "cos_sin")?,
            feed_sampled: untyped(rowwise, "feed_sampled")?,
            add_layer_norm: typed(vision, "add_layer_norm")?,
            gelu: typed(vision, "gelu")?,
            interpolate: typed(vision, "interpolate")?,
            gemv: typed(linear, "gemv")?,
            quant_gemm: [quant_gemm(8)?, quant_gemm(4)?],
            add_partials: typed(narrow, "add_partials")?,
            dequantize: typed(narrow, "dequantize")?,
            quant_kernels: (gpu.card.capability >= 89).then(quant_kernels).transpose()?,
            cache_write: typed(cache_write, "cache_write")?,
            attend: [attend("")?, attend("_fp8")?],
            merge_partials: typed(attention, "merge_partials")?,
            delta_step: typed(delta_step, "delta_step")?,
            delta_chunks: Kernel::new(
                gpu,
                delta_chunks,
                format!("delta_chunks_{suffix}"),
                super::delta::ROUND_BYTES,
            )?,
            shift: untyped(shift, "shift")?,
            sample: untyped(sampling, "sample")?,
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_kernel_spills_or_has_a_stack_on_any_card() {
        let report = include_str!(concat!(env!("OUT_DIR"), "/ptxas.log"));
        let kernels: Vec<&str> = report.split("Compiling entry function").skip(1).collect();
        assert!(kernels.iter().any(|kernel| kernel.contains("'attn_prefill_256_bf16' for 'sm_90'")));
        // Those cards imitate its instruction, and run it only for `sconce doctor`.
        let serves = |kernel: &&str| {
            !(kernel.contains("'fp8_gemm") && (kernel.contains("'sm_90'") || kernel.contains("'sm_100'")))
        };
        for kernel in kernels.into_iter().filter(serves) {
            assert!(
                kernel.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"),
                "{kernel}"
            );
        }
    }
}
