//! What a device has to offer to run a model.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use crate::{ActQuant, CacheShape, DeviceRunner, Footprint, Precision, Rope, Rows, Shard};

/// A stored row-major matrix that is read a few rows at a time, so that loading never holds a second copy.
pub trait RowSource: Sync {
    fn precision(&self) -> Precision;
    /// Rows and columns.
    fn shape(&self) -> (usize, usize);
    /// Fills `bytes` with exactly these rows.
    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()>;

    /// These rows in host memory, dequantized to F32.
    fn upcast(&self, rows: Range<usize>) -> Result<Tensor> {
        let (shape, precision) = ([rows.len(), self.shape().1], self.precision());
        let mut bytes = vec![0; shape[0] * shape[1] * precision.bytes()];
        self.read(rows, &mut bytes)?;
        Tensor::from_raw_buffer(&bytes, precision.dtype(), &shape, &Device::Cpu)?.to_dtype(DType::F32)
    }
}

/// A weight `[outputs, inputs]`, laid out for its device.
pub trait LinearWeight: Send + Sync {
    /// `x · Wᵀ + bias` for `x` of `[rows, inputs]`.
    fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Rows>;

    /// `x · Wᵀ` in F32, for at most [`DeviceRunner::logit_rows`] rows.
    fn logits(&self, x: &Tensor) -> Result<Rows> {
        self.linear(x, None)
    }

    /// The weight's rows at the U32 indices `ids`, times `scale`: an embedding.
    fn embedding(&self, ids: &Tensor, scale: f32) -> Result<Rows>;

    /// How [`Self::linear`] will round these many rows, if at all.
    fn act_quant(&self, _rows: usize) -> Option<ActQuant> {
        None
    }
}

/// RMS normalisation over the last dimension, times `weight`.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    pub weight: &'a Tensor,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActFn {
    Silu,
    GeluTanh,
}

impl ActFn {
    /// Both are `x · sigmoid(linear · x + cubic · x³)`. Returns `linear` and `cubic`.
    pub(crate) fn coefficients(self) -> (f32, f32) {
        match self {
            Self::Silu => (1.0, 0.0),
            Self::GeluTanh => (1.595_769_2, 1.595_769_2 * 0.044_715),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gelu {
    Tanh,
    Erf,
}

/// What a second network, which takes one sequence at a time, needs of a device.
#[derive(Clone, Copy, Debug)]
pub struct EncoderWorkspace {
    pub rows: usize,
    /// The activations that it holds for each of them.
    pub elements_per_row: usize,
}

/// One device's operations. Activations are contiguous `[rows, width]` tensors with one row per token. Biases and
/// the weights of norms are F32.
pub trait Backend: Send + Sync {
    /// Where this back end's tensors live.
    fn device(&self) -> &Device;

    /// The type of its activations.
    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// The same device, with working memory of its own.
    fn encoder_workspace(&self, encoder_workspace: EncoderWorkspace) -> Box<dyn Backend>;

    /// Stacks `parts` into one weight, so that one GEMM serves several projections. A device with memory of its own
    /// leaves about the first `offloaded_rows` in the host's.
    fn linear_weight(&self, parts: &[Shard], offloaded_rows: usize) -> Result<Box<dyn LinearWeight>>;

    fn footprint(&self, shape: &CacheShape) -> Result<Footprint>;

    /// Makes a cache of these many blocks, and what runs steps over it.
    fn device_runner(&self, shape: &CacheShape, blocks: usize) -> Result<Box<dyn DeviceRunner>>;

    /// Returns `norm(x + residual)` and `x + residual`.
    fn add_norm(&self, x: &Tensor, residual: Option<&Tensor>, norm: Norm) -> Result<(Rows, Rows)>;

    /// The same with a norm that first takes off the mean, and adds `bias` last.
    fn add_layer_norm(
        &self,
        x: &Tensor,
        residual: &Tensor,
        norm: Norm,
        bias: &Tensor,
    ) -> Result<(Rows, Rows)>;

    /// The result may take the memory of `x`.
    fn gelu(&self, x: Rows, form: Gelu) -> Result<Rows>;

    /// Stretches an F32 `table` of `[side, side, width]` bilinearly over a grid of this height and width, corner to
    /// corner. Returns what lies at each of the `positions`.
    fn interpolate(&self, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Rows>;

    /// `activation(gate) · up`, where each row is `gate` followed by `up`.
    fn gated_activation(&self, gate_up: &Tensor, activation: ActFn) -> Result<Rows>;

    /// [`Self::add_norm`] whose first result goes straight to `next`, which may then find it rounded already.
    fn add_norm_for(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        norm: Norm,
        _next: &dyn LinearWeight,
    ) -> Result<(Rows, Rows)> {
        self.add_norm(x, residual, norm)
    }

    /// The same for [`Self::gated_activation`].
    fn gated_activation_for(
        &self,
        gate_up: &Tensor,
        activation: ActFn,
        _next: &dyn LinearWeight,
    ) -> Result<Rows> {
        self.gated_activation(gate_up, activation)
    }

    /// Attention's results times the sigmoid of their gates, which follow each query head in `projected`.
    fn gate_heads(&self, x: &Tensor, projected: &Tensor, head_dim: usize) -> Result<Rows>;

    /// For each of the `positions`, the F32 cosines and then the sines of its rotation.
    fn cos_sin(&self, rope: &Rope, positions: &Tensor) -> Result<Rows>;

    /// Each row of `left`, followed by that of `right`. They have one shape.
    fn concat(&self, left: &Tensor, right: &Tensor) -> Result<Rows> {
        Ok(Tensor::cat(&[left, right], 1)?.contiguous()?.into())
    }

    /// The rows of `x` at the U32 indices `rows`.
    fn select(&self, x: &Tensor, rows: &Tensor) -> Result<Rows> {
        Ok(x.index_select(rows, 0)?.into())
    }

    /// Here, in [`Self::overwrite`] and in [`Self::download`], the tensor on the host has the activations' type.
    fn upload(&self, host: &Tensor) -> Result<Rows> {
        Ok(host.clone().into())
    }

    /// Replaces the rows of `x` from `first` on.
    fn overwrite(&self, x: &mut Rows, first: usize, host: &Tensor) -> Result<()> {
        x.slice_set(host, 0, first)
    }

    fn download(&self, x: &Tensor) -> Result<Tensor> {
        Ok(x.clone())
    }
}

/// For [`Backend::interpolate`]: the table's lines from one line of the grid to the next, down and across.
pub(crate) fn interpolation_steps(table: &Tensor, (height, width): (usize, usize)) -> Result<[f32; 2]> {
    let (side, across, _) = table.dims3()?;
    if side != across || side == 0 {
        candle_core::bail!("stretch: {table:?} is not square");
    }
    Ok([height, width].map(|lines| (side - 1) as f32 / lines.saturating_sub(1).max(1) as f32))
}
