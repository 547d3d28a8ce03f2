//! The embedded kernels, all loaded at start so that none is on a first request.

use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUfunction_attribute as Attribute;
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream, result};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{Error, Result};

use super::Gpu;
use super::linear::{QUANT_GEMM_ROWS, quant_gemm_shared_bytes};
use crate::Precision;
use crate::abi::*;
use crate::plan::tiles::{Form, HEAD_SIZES};

/// One file of `kernels/`.
struct Module {
    name: &'static str,
    capability: i32,
    /// It runs on that architecture alone, and not on later ones.
    is_specific: bool,
    image: &'static [u8],
}

const MODULES: &[Module] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// Of the files with this name, the one that is made most closely for the card.
fn best_module<'a>(modules: &'a [Module], name: &str, card: i32) -> Option<&'a Module> {
    let runs = |module: &Module| {
        if module.is_specific { card == module.capability } else { card >= module.capability }
    };
    let usable = modules.iter().filter(|module| module.name == name && runs(module));
    usable.max_by_key(|module| (module.capability, module.is_specific))
}

/// A module on a card.
struct Loaded<'a> {
    gpu: &'a Gpu,
    module: Arc<CudaModule>,
    /// Of the activations' type.
    suffix: &'static str,
}

impl<'a> Loaded<'a> {
    fn new(gpu: &'a Gpu, name: &str, precision: Precision) -> Result<Self> {
        let module = best_module(MODULES, name, gpu.card.capability);
        let image = module.ok_or_else(|| Error::msg(format!("{name}.cu has no form for this card")))?.image;
        let module = gpu.stream.context().load_module(Ptx::from_binary(image.to_vec())).map_err(|error| {
            Error::msg(format!("the driver cannot load kernels built with {}: {error}", super::BUILD))
        })?;
        Ok(Self { gpu, module, suffix: if precision == Precision::Bf16 { "bf16" } else { "f16" } })
    }

    fn typed<A>(&self, name: &str) -> Result<Kernel<A>> {
        self.sharing(name, 0)
    }

    /// A typed one with dynamic shared memory.
    fn sharing<A>(&self, name: &str, shared_bytes: usize) -> Result<Kernel<A>> {
        let kernel = Kernel { shared_bytes, ..self.untyped(&format!("{name}_{}", self.suffix))? };
        if shared_bytes > 0 {
            let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            kernel.function.set_attribute(limit, shared_bytes as i32).w()?;
        }
        Ok(kernel)
    }

    fn untyped<A>(&self, name: &str) -> Result<Kernel<A>> {
        let (function, stream) = (self.module.load_function(name).w()?, self.gpu.stream.clone());
        Ok(Kernel { name: name.into(), function, shared_bytes: 0, stream, args: PhantomData })
    }
}

/// It takes the struct `A`.
pub struct Kernel<A> {
    name: String,
    function: CudaFunction,
    shared_bytes: usize,
    stream: Arc<CudaStream>,
    args: PhantomData<A>,
}

impl<A> Kernel<A> {
    /// # Safety
    /// The addresses in `args` must be good for all that the kernel does with them.
    pub unsafe fn launch(&self, [x, y, z]: [usize; 3], threads: usize, mut args: A) -> Result<()> {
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
    pub quantize_rows: Kernel<QuantizeArgs>,
    pub add_norm: Kernel<AddNormQuantArgs>,
    pub gated_activation: Kernel<GateQuantArgs>,
    pub fp8_gemm: Kernel<Fp8Args>,
}

pub struct Kernels {
    pub add_norm: Kernel<AddNormArgs>,
    pub gated_activation: Kernel<GateArgs>,
    pub gate_heads: Kernel<HeadGateArgs>,
    pub concat: Kernel<ConcatArgs>,
    pub spread_bias: Kernel<BiasArgs>,
    pub embedding: Kernel<EmbeddingArgs>,
    pub cos_sin: Kernel<CosSinArgs>,
    pub feed_sampled: Kernel<FeedArgs>,
    pub add_layer_norm: Kernel<LayerNormArgs>,
    pub gelu: Kernel<GeluArgs>,
    pub interpolate: Kernel<InterpolateArgs>,
    pub gemv: Kernel<GemvArgs>,
    /// For FP8 and for FP4, with room for each of [`QUANT_GEMM_ROWS`].
    pub quant_gemm: [Vec<Kernel<QuantGemmArgs>>; 2],
    pub add_partials: Kernel<QuantGemmArgs>,
    pub dequantize: Kernel<DequantizeArgs>,
    quant_kernels: Option<QuantKernels>,
    pub cache_write: Kernel<CacheWriteArgs>,
    /// For a 16-bit cache and an FP8 one, and for each of [`HEAD_SIZES`], in the order of [`Form::both`].
    pub attend: [Vec<[Kernel<AttentionArgs>; 2]>; 2],
    pub merge_partials: Kernel<AttentionArgs>,
    pub delta_step: Kernel<DeltaArgs>,
    pub delta_chunks: Kernel<DeltaArgs>,
    pub shift: Kernel<ShiftArgs>,
    pub sample: Kernel<SampleArgs>,
}

impl Kernels {
    pub fn quant_kernels(&self) -> Result<&QuantKernels> {
        self.quant_kernels.as_ref().ok_or_else(|| Error::msg("this card has no FP8 instructions"))
    }

    pub fn load(gpu: &Gpu, precision: Precision) -> Result<Self> {
        let module = |name| Loaded::new(gpu, name, precision);
        let (rowwise, attention) = (module("rowwise")?, module("attention")?);
        let (quant_gemm, vision) = (module("quant_gemm")?, module("vision")?);
        let quantized = |bits: usize| {
            let kernel = |rows| {
                quant_gemm.sharing(&format!("fp{bits}_gemv_{rows}"), quant_gemm_shared_bytes(bits == 4, rows))
            };
            QUANT_GEMM_ROWS.into_iter().map(kernel).collect::<Result<_>>()
        };
        let quant_kernels = || -> Result<QuantKernels> {
            let quantize = module("quantize")?;
            Ok(QuantKernels {
                quantize_rows: quantize.typed("quantize_rows")?,
                add_norm: quantize.typed("add_norm_quant")?,
                gated_activation: quantize.typed("gated_activation_quant")?,
                fp8_gemm: module("fp8_gemm")?.sharing("fp8_gemm", FP8_GEMM_SHARED_BYTES)?,
            })
        };
        let attend = |size: usize, cache: &str| {
            let [decode, prefill] = Form::both(size).map(|form| {
                attention.sharing(&format!("attn_{}_{size}{cache}", form.name), form.shared_bytes)
            });
            Ok([decode?, prefill?])
        };
        let attend = |cache| HEAD_SIZES.into_iter().map(|size| attend(size, cache)).collect::<Result<_>>();
        Ok(Self {
            add_norm: rowwise.typed("add_norm")?,
            gated_activation: rowwise.typed("gated_activation")?,
            spread_bias: rowwise.typed("spread_bias")?,
            gate_heads: rowwise.typed("gate_heads")?,
            concat: rowwise.untyped("concat")?,
            embedding: rowwise.typed("embedding")?,
            cos_sin: rowwise.untyped("cos_sin")?,
            feed_sampled: rowwise.untyped("feed_sampled")?,
            add_layer_norm: vision.typed("add_layer_norm")?,
            gelu: vision.typed("gelu")?,
            interpolate: vision.typed("interpolate")?,
            gemv: module("gemv")?.typed("gemv")?,
            quant_gemm: [quantized(8)?, quantized(4)?],
            add_partials: quant_gemm.typed("add_partials")?,
            dequantize: quant_gemm.typed("dequantize")?,
            quant_kernels: (gpu.card.capability >= 89).then(quant_kernels).transpose()?,
            cache_write: module("cache_write")?.typed("cache_write")?,
            attend: [attend("")?, attend("_fp8")?],
            merge_partials: attention.typed("merge_partials")?,
            delta_step: module("delta_step")?.typed("delta_step")?,
            delta_chunks: module("delta_chunks")?.sharing("delta_chunks", DELTA_CHUNKS_SHARED_BYTES)?,
            shift: module("shift")?.untyped("shift")?,
            sample: module("sampling")?.untyped("sample")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_gets_the_module_that_is_made_most_closely_for_it() {
        let modules = [(80, false), (89, false), (90, true), (120, true)]
            .map(|(capability, is_specific)| Module { name: "a", capability, is_specific, image: &[] });
        let chosen = [75, 86, 89, 90, 100, 120, 121]
            .map(|card| best_module(&modules, "a", card).map_or(0, |module| module.capability));
        assert_eq!(chosen, [0, 80, 89, 90, 89, 120, 89]);
    }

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
