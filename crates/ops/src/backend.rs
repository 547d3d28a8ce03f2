//! What a device has to offer to run a model.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use crate::{CacheShape, KvCache, Pick, Picked, Report, Rope, Scores, Unpickable};

/// How a number is stored, in a weight or in the KV cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    F16,
    F32,
}

impl Precision {
    pub fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
        }
    }

    pub fn bytes(self) -> usize {
        self.dtype().size_in_bytes()
    }

    /// The name that PyTorch gives it, and so configs and flags.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
        }
    }
}

/// A stored row-major matrix that is read a few rows at a time, so that loading never holds a second copy.
pub trait RowSource: Sync {
    fn precision(&self) -> Precision;
    /// Rows and columns.
    fn shape(&self) -> (usize, usize);
    /// Fills `bytes` with exactly these rows.
    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()>;

    /// The whole matrix, widened to F32.
    fn to_tensor(&self, device: &Device) -> Result<Tensor> {
        let (rows, columns) = self.shape();
        let mut bytes = vec![0; rows * columns * self.precision().bytes()];
        self.read(0..rows, &mut bytes)?;
        Tensor::from_raw_buffer(&bytes, self.precision().dtype(), &[rows, columns], device)?
            .to_dtype(DType::F32)
    }
}

/// A weight `[outputs, inputs]`, laid out for its device and as narrow as it was stored.
pub trait Matrix: Send + Sync {
    /// `x · Wᵀ + bias` for `x` of `[rows, inputs]`.
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor>;
    /// The weight's rows at the U32 indices `ids`: an embedding.
    fn gather(&self, ids: &Tensor) -> Result<Tensor>;
}

/// RMS normalisation over the last dimension, times `weight`.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a Tensor,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    GeluTanh,
}

/// One device's operations. Activations are contiguous `[rows, width]` tensors with one row per token.
pub trait Backend: Send + Sync {
    /// Where this back end's tensors live.
    fn device(&self) -> &Device;

    /// Stacks `parts` into one weight, so that one product serves several projections.
    fn matrix(&self, parts: &[&dyn RowSource]) -> Result<Box<dyn Matrix>>;

    /// The size of one cache block of this shape.
    fn block_bytes(&self, shape: &CacheShape) -> usize;

    fn kv_cache(&self, shape: &CacheShape, blocks: usize) -> Result<Box<dyn KvCache>>;

    /// Returns `norm(x + residual)` and `x + residual`.
    fn add_norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: Norm) -> Result<(Tensor, Tensor)>;

    /// `activation(gate) · up`, where each row is `gate` followed by `up`.
    fn gated_activation(&self, gate_up: &Tensor, activation: Activation) -> Result<Tensor>;

    /// For each of the U32 `positions`, the cosines and then the sines of its rotation.
    fn rotations(&self, rope: &Rope, positions: &Tensor) -> Result<Tensor>;

    /// Chooses a token for each pick from its row of `logits`.
    fn sample(&self, logits: &Tensor, picks: &[Pick])
    -> Result<Vec<std::result::Result<Picked, Unpickable>>>;

    /// How each row of `logits` rates the token of the same index.
    fn score(&self, logits: &Tensor, tokens: &[u32], report: &Report) -> Result<Vec<Scores>>;
}
