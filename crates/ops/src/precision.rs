//! The types of whole bytes that numbers are stored in.

use candle_core::DType;
use half::{bf16, f16};

use crate::{fp8_code, fp8_value};

/// How a number is stored, in a weight or in the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// Only for the cache.
    Fp8,
    Bf16,
    F16,
    F32,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::Fp8 => DType::F8E4M3,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
        }
    }

    pub fn bytes(self) -> usize {
        self.dtype().size_in_bytes()
    }

    /// Rounds `elements` into `bytes`, as a checkpoint would hold them.
    pub(crate) fn encode(self, elements: impl IntoIterator<Item = f32>, bytes: &mut [u8]) {
        for (number, bytes) in elements.into_iter().zip(bytes.chunks_exact_mut(self.bytes())) {
            match self {
                Self::Fp8 => bytes[0] = fp8_code(number),
                Self::Bf16 => bytes.copy_from_slice(&bf16::from_f32(number).to_le_bytes()),
                Self::F16 => bytes.copy_from_slice(&f16::from_f32(number).to_le_bytes()),
                Self::F32 => bytes.copy_from_slice(&number.to_le_bytes()),
            }
        }
    }

    /// The nearest number of this type.
    pub fn round(self, number: f32) -> f32 {
        match self {
            Self::Fp8 => fp8_value(fp8_code(number)),
            Self::Bf16 => bf16::from_f32(number).to_f32(),
            Self::F16 => f16::from_f32(number).to_f32(),
            Self::F32 => number,
        }
    }

    /// The name that PyTorch gives it, and so configs and flags.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp8 => "fp8",
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
        }
    }
}
