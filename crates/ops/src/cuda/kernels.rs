//! The embedded kernels, all loaded at start so that none is on a first request.

use std::marker::PhantomData;
use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaModule, CudaStream};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::{Error, Result};

use crate::Precision;
use crate::abi::*;
use crate::plan::tiles::{Form, HEAD_SIZES};
use crate::plan::{DeviceInfo, skinny};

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
    stream: &'a Arc<CudaStream>,
    module: Arc<CudaModule>,
    /// The suffix of the kernels for the activations' type.
    suffix: &'static str,
    overlaps: bool,
}

impl<'a> Loaded<'a> {
    fn new(
        stream: &'a Arc<CudaStream>,
        module: &Module,
        precision: Precision,
        overlap: bool,
    ) -> Result<Self> {
        let overlaps = overlap && module.capability >= 90;
        let module =
            stream.context().load_module(Ptx::from_binary(module.image.to_vec())).map_err(|error| {
                Error::msg(format!("the driver cannot load kernels built with {}: {error}", super::BUILD))
            })?;
        Ok(Self {
            stream,
            module,
            suffix: if precision == Precision::Bf16 { "bf16" } else { "f16" },
            overlaps,
        })
    }

    fn typed<A>(&self, name: &str) -> Result<Kernel<A>> {
        self.sharing(name, 0)
    }

    /// A kernel for the activations' type that may have this much dynamic shared memory.
    fn sharing<A>(&self, name: &str, shared_bytes: usize) -> Result<Kernel<A>> {
        let kernel = Kernel { shared_bytes, ..self.untyped(&format!("{name}_{}", self.suffix))? };
        if shared_bytes > 0 {
            let limit = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            kernel.function.set_attribute(limit, shared_bytes as i32).w()?;
        }
        Ok(kernel)
    }

    fn untyped<A>(&self, name: &str) -> Result<Kernel<A>> {
        let (function, stream) = (self.module.load_function(name).w()?, self.stream.clone());
        Ok(Kernel {
            name: name.into(),
            function,
            shared_bytes: 0,
            overlaps: self.overlaps,
            stream,
            args: PhantomData,
        })
    }
}

/// A kernel whose one argument is the struct `A`.
pub struct Kernel<A> {
    name: String,
    function: CudaFunction,
    shared_bytes: usize,
    /// Whether it may start before the kernels before it have ended, and waits for them itself.
    overlaps: bool,
    stream: Arc<CudaStream>,
    args: PhantomData<A>,
}

impl<A> Kernel<A> {
    /// The same kernel on another stream, where it overlaps nothing.
    pub fn on(&self, stream: Arc<CudaStream>) -> Self {
        Self { name: self.name.clone(), function: self.function.clone(), overlaps: false, stream, ..*self }
    }

    /// # Safety
    /// The addresses in `args` must be good for all that the kernel does with them.
    pub unsafe fn launch(&self, grid: [usize; 3], threads: usize, args: A) -> Result<()> {
        // SAFETY: by the caller's promise.
        unsafe { self.launch_sharing(grid, threads, self.shared_bytes, args) }
    }

    /// [`Self::launch`] with less dynamic shared memory than the kernel may have.
    ///
    /// # Safety
    /// As for [`Self::launch`], and that memory is enough for `args`.
    pub unsafe fn launch_sharing(
        &self,
        [x, y, z]: [usize; 3],
        threads: usize,
        shared_bytes: usize,
        mut args: A,
    ) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { pad: [0; 64] },
        };
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let config = sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: z as u32,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: self.overlaps.into(),
        };
        self.stream.context().bind_to_thread().w()?;
        let mut parameters = [(&raw mut args).cast()];
        // SAFETY: the caller vouches for the struct, which the driver copies before it returns.
        unsafe {
            sys::cuLaunchKernelEx(
                &config,
                self.function.cu_function(),
                parameters.as_mut_ptr(),
                std::ptr::null_mut(),
            )
        }
        .result()
        .map_err(|error| Error::msg(format!("cannot launch {}: {error}", self.name)))
    }
}

/// For a 16-bit cache and an FP8 one, and for each of [`HEAD_SIZES`].
pub type AttentionKernels = [Vec<Kernel<AttentionArgs>>; 2];

/// The kernels that need the FP8 instructions of sm_89.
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
    pub pointwise: Kernel<PointwiseArgs>,
    pub gate_per_layer_inputs: Kernel<PerLayerArgs>,
    pub softcap: Kernel<SoftcapArgs>,
    pub permute_inputs: Kernel<PermuteArgs>,
    pub spread_bias: Kernel<BiasArgs>,
    pub embedding: Kernel<EmbeddingArgs>,
    pub cos_sin: Kernel<CosSinArgs>,
    pub apply_patches: Kernel<PatchArgs>,
    pub feed_sampled: Kernel<FeedArgs>,
    pub add_layer_norm: Kernel<LayerNormArgs>,
    pub gelu: Kernel<GeluArgs>,
    pub interpolate: Kernel<InterpolateArgs>,
    pub lora_shrink: Kernel<LoraArgs>,
    pub lora_expand: Kernel<LoraArgs>,
    /// For each of [`skinny::Code::NAMES`] and of [`skinny::ROWS`].
    pub skinny_gemm: Vec<Vec<Kernel<SkinnyGemmArgs>>>,
    pub dequantize: Kernel<DequantizeArgs>,
    quant_kernels: Option<QuantKernels>,
    pub moe_decode: Kernel<MoeArgs>,
    pub moe_route: Kernel<MoeArgs>,
    pub moe_permute: Kernel<MoeArgs>,
    pub moe_tiles: Kernel<MoeArgs>,
    pub cache_write: Kernel<CacheWriteArgs>,
    pub attn_decode: AttentionKernels,
    pub attn_prefill: AttentionKernels,
    /// Only sm_90 has them, for heads of one slice of values.
    pub attn_wgmma: Option<AttentionKernels>,
    pub merge_partials: Kernel<AttentionArgs>,
    pub delta_step: Kernel<DeltaArgs>,
    pub delta_prepare: Kernel<DeltaArgs>,
    pub delta_scan: Kernel<DeltaArgs>,
    pub delta_finish: Kernel<DeltaArgs>,
    pub shift: Kernel<ShiftArgs>,
    pub join_columns: Kernel<JoinArgs>,
    pub best_logit: Kernel<BestLogitArgs>,
    pub spread_logits: Kernel<SpreadArgs>,
    pub copy_blocks: Kernel<BlockCopyArgs>,
    pub sample: Kernel<SampleArgs>,
}

impl Kernels {
    pub fn quant_kernels(&self) -> Result<&QuantKernels> {
        self.quant_kernels.as_ref().ok_or_else(|| Error::msg("this card has no FP8 instructions"))
    }

    /// With `overlap`, they use programmatic dependent launch where the card has it.
    pub fn load(
        stream: &Arc<CudaStream>,
        card: &DeviceInfo,
        precision: Precision,
        overlap: bool,
    ) -> Result<Self> {
        let module = |name: &str| match best_module(MODULES, name, card.capability) {
            Some(module) => Loaded::new(stream, module, precision, overlap),
            None => Err(Error::msg(format!("{name}.cu has no form for this card"))),
        };
        let (lora, gather, inputs) = (module("lora")?, module("gather")?, module("inputs")?);
        let (rowwise, prefill, vision) =
            (module("rowwise")?, module("attention_prefill")?, module("vision")?);
        let skinny_gemm = |code: &str| -> Result<Vec<_>> {
            let name = format!("skinny_gemm_{code}");
            let module = module(&name)?;
            let kernel = |rows| module.sharing(&format!("{name}_{rows}"), skinny::max_shared_bytes(card));
            skinny::ROWS.into_iter().map(kernel).collect()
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
        let attention = |module: &Loaded, name: &str, form: fn(usize) -> Form| -> Result<AttentionKernels> {
            let [wide, fp8] = ["", "_fp8"].map(|cache| {
                let kernel =
                    |size| module.sharing(&format!("attn_{name}_{size}{cache}"), form(size).shared_bytes);
                HEAD_SIZES
                    .into_iter()
                    .filter(|&size| name != "wgmma" || size <= VALUE_SLICE)
                    .map(kernel)
                    .collect::<Result<_>>()
            });
            Ok([wide?, fp8?])
        };
        let attn_wgmma = || attention(&module("attention_wgmma")?, "wgmma", Form::wgmma);
        let (delta_chunks, moe_tiles) = (module("delta_chunks")?, module("moe_tiles")?);
        Ok(Self {
            add_norm: rowwise.typed("add_norm")?,
            gated_activation: rowwise.typed("gated_activation")?,
            pointwise: rowwise.typed("pointwise")?,
            gate_per_layer_inputs: rowwise.typed("gate_per_layer_inputs")?,
            softcap: rowwise.untyped("softcap")?,
            permute_inputs: rowwise.untyped("permute_inputs")?,
            spread_bias: rowwise.typed("spread_bias")?,
            gate_heads: rowwise.typed("gate_heads")?,
            concat: rowwise.untyped("concat")?,
            embedding: rowwise.typed("embedding")?,
            cos_sin: rowwise.untyped("cos_sin")?,
            apply_patches: inputs.untyped("apply_patches")?,
            // Later kernels read page tables before they wait, so the patches have to be in by then.
            feed_sampled: Kernel { overlaps: false, ..inputs.untyped("feed_sampled")? },
            add_layer_norm: vision.typed("add_layer_norm")?,
            lora_shrink: lora.typed("lora_shrink")?,
            lora_expand: lora.typed("lora_expand")?,
            join_columns: gather.untyped("join_columns")?,
            best_logit: gather.untyped("best_logit")?,
            spread_logits: gather.untyped("spread_logits")?,
            copy_blocks: module("copy_blocks")?.untyped("copy_blocks")?,
            gelu: vision.typed("gelu")?,
            interpolate: vision.typed("interpolate")?,
            skinny_gemm: skinny::Code::NAMES.into_iter().map(skinny_gemm).collect::<Result<_>>()?,
            dequantize: module("dequantize")?.typed("dequantize")?,
            quant_kernels: (card.capability >= 89).then(quant_kernels).transpose()?,
            moe_decode: module("moe_decode")?.typed("moe_decode")?,
            moe_route: moe_tiles.untyped("moe_route")?,
            moe_permute: moe_tiles.untyped("moe_permute")?,
            moe_tiles: moe_tiles.sharing("moe_tiles", MOE_TILE_SHARED_BYTES)?,
            cache_write: module("cache_write")?.typed("cache_write")?,
            attn_decode: attention(&module("attention_decode")?, "decode", Form::decode)?,
            attn_prefill: attention(&prefill, "prefill", Form::prefill)?,
            attn_wgmma: (card.capability == 90).then(attn_wgmma).transpose()?,
            merge_partials: prefill.typed("merge_partials")?,
            delta_step: module("delta_step")?.typed("delta_step")?,
            delta_prepare: delta_chunks.typed("delta_prepare")?,
            delta_scan: delta_chunks.typed("delta_scan")?,
            delta_finish: delta_chunks.typed("delta_finish")?,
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
