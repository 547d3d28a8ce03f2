//! Which of several ways to compute the same thing a GPU takes.

use super::skinny::MAX_ROWS;
use super::{GemmChoice, KernelChoices};
use crate::Format;

/// A card's own arithmetic for a quantized format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Native {
    /// `fp8_gemm.cu`
    Own,
    Library,
}

impl Native {
    pub fn name(self) -> &'static str {
        match self {
            Self::Own => "sconce's kernel",
            Self::Library => "cuBLASLt",
        }
    }
}

/// A kernel or a feature of the driver whose work another can do, more slowly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    DependentLaunch,
    Fusion,
    SkinnyGemm,
    Cublas,
    QuantizedGemm,
    Dequantize,
    DecodeAttention,
    PrefillAttention,
    WgmmaAttention,
    SplitKv,
    DeltaStep,
    DeltaChunks,
    MoeDecode,
    Graphs,
    Rowwise,
    Vision,
}

impl Path {
    /// Its name, and what happens without it.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::DependentLaunch => {
                ("programmatic dependent launch", "each kernel starts after the one before has ended")
            }
            Self::Fusion => ("kernel fusion", "norms, activations and RoPE have launches of their own"),
            Self::SkinnyGemm => ("the GEMM kernel skinny_gemm_16bit", "cuBLAS does GEMMs of every size"),
            Self::WgmmaAttention => ("the prefill kernel attn_wgmma", "prefill attention uses mma.sync"),
            Self::Cublas => ("cuBLAS's GEMM", "sconce's kernels take 64 rows at a time, which is far slower"),
            Self::QuantizedGemm => (
                "the skinny GEMM kernels for quantized weights",
                "every step dequantizes its weights for cuBLAS",
            ),
            Self::Dequantize => {
                ("the dequantizing kernel dequantize", "quantized GEMMs take 64 rows at a time")
            }
            Self::DecodeAttention => {
                ("the decode kernel attn_decode", "the prefill kernel does all attention")
            }
            Self::PrefillAttention => {
                ("the prefill kernel attn_prefill", "the decode kernel does all attention")
            }
            Self::SplitKv => ("split-KV attention (merge_partials)", "long contexts are not split"),
            Self::DeltaStep => ("the decode kernel delta_step", "the chunked kernel decodes too"),
            Self::DeltaChunks => {
                ("the prefill kernels of delta_chunks", "prompts take the delta rule token by token")
            }
            Self::MoeDecode => ("the decode kernel moe_decode", "experts take tiles of tokens at every size"),
            Self::Rowwise => (
                "the kernels for norms, activations and RoPE",
                "the host computes those, which is far slower",
            ),
            Self::Vision => {
                ("the vision tower's own kernels", "the host computes those, which is far slower")
            }
            Self::Graphs => ("CUDA graph replay", "steps are launched kernel by kernel"),
        }
    }
}

/// By default every [`Path`], and no native arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Paths {
    native: [Option<Native>; Format::FLOATS.len()],
    /// A bit for each path that is not taken.
    left_out: u16,
    pub choices: KernelChoices,
    /// For tests: what the driver or cuBLASLt refuses is an error, and nothing takes its place.
    pub(crate) strict: bool,
}

impl Paths {
    /// The paths on which a row's arithmetic depends on nothing but its own sequence. A prompt takes the decode
    /// kernels.
    pub fn batch_invariant() -> Self {
        let varying = [
            Path::Cublas,
            Path::PrefillAttention,
            Path::SplitKv,
            Path::DeltaChunks,
            Path::MoeDecode,
            Path::Fusion,
        ];
        Self {
            left_out: varying.into_iter().map(|path| 1 << path as u16).sum(),
            choices: KernelChoices { gemm: [GemmChoice::skinny(MAX_ROWS); _], ..KernelChoices::default() },
            ..Self::default()
        }
    }

    /// For a test of one native path, with nothing to fall back on.
    pub fn only(format: Format, path: Native) -> Self {
        Self { strict: true, ..Self::default() }.with(format, path)
    }

    pub fn with(mut self, format: Format, path: Native) -> Self {
        if let Some(index) = format.float_index() {
            self.native[index] = Some(path);
        }
        self
    }

    pub fn choosing(self, choices: KernelChoices) -> Self {
        Self { choices, ..self }
    }

    pub fn native(self, format: Format) -> Option<Native> {
        self.native[format.float_index()?]
    }

    pub fn uses(self, path: Path) -> bool {
        let needed = match path {
            Path::Dequantize => Some(Path::Cublas),
            Path::WgmmaAttention => Some(Path::PrefillAttention),
            Path::Graphs => Some(Path::Rowwise),
            _ => None,
        };
        self.left_out & 1 << path as u16 == 0 && needed.is_none_or(|needed| self.uses(needed))
    }

    /// `None` if it is not in use, or if nothing would be left to do its work.
    pub fn without(self, path: Path) -> Option<Self> {
        let rest = Self { left_out: self.left_out | 1 << path as u16, ..self };
        let pairs = [
            [Path::SkinnyGemm, Path::Cublas],
            [Path::QuantizedGemm, Path::Dequantize],
            [Path::DecodeAttention, Path::PrefillAttention],
            [Path::DeltaStep, Path::DeltaChunks],
        ];
        let whole = pairs.into_iter().all(|[first, second]| rest.uses(first) || rest.uses(second));
        (self.uses(path) && whole).then_some(rest)
    }
}
