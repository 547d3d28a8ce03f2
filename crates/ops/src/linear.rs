//! Linear weights, and the GEMM that takes them.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};

use crate::{ActFn, Activation, Backend, Gelu, Norm, Pointwise, Precision};

/// A stored row-major matrix that is read a few rows at a time, so that loading never holds a second copy.
pub trait RowSource: Sync {
    fn precision(&self) -> Precision;
    /// Rows and columns.
    fn shape(&self) -> (usize, usize);
    /// Fills `bytes` with exactly these rows.
    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()>;

    /// Reads only the bytes `columns` of each of these rows.
    fn read_columns(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        bytes: &mut [u8],
    ) -> std::io::Result<()> {
        cut_columns((rows, columns), self.shape().1 * self.precision().bytes(), bytes, |rows, whole| {
            self.read(rows, whole)
        })
    }

    /// These rows in host memory, upcast to F32.
    fn upcast(&self, rows: Range<usize>) -> Result<Tensor> {
        let (shape, precision) = ([rows.len(), self.shape().1], self.precision());
        let mut bytes = vec![0; shape[0] * shape[1] * precision.bytes()];
        self.read(rows, &mut bytes)?;
        Tensor::from_raw_buffer(&bytes, precision.dtype(), &shape, &Device::Cpu)?.to_dtype(DType::F32)
    }
}

/// Fills `bytes` with some columns of rows of `width` bytes, from a source that can only `read` them whole.
pub fn cut_columns(
    (rows, columns): (Range<usize>, Range<usize>),
    width: usize,
    bytes: &mut [u8],
    read: impl FnOnce(Range<usize>, &mut [u8]) -> std::io::Result<()>,
) -> std::io::Result<()> {
    if columns.len() == width {
        return read(rows, bytes);
    }
    let mut whole = vec![0; rows.len() * width];
    read(rows, &mut whole)?;
    for (own, row) in bytes.chunks_exact_mut(columns.len()).zip(whole.chunks_exact(width)) {
        own.copy_from_slice(&row[columns.clone()]);
    }
    Ok(())
}

/// A matrix of zeros, of this type and shape.
pub struct Zeros(pub Precision, pub (usize, usize));

impl RowSource for Zeros {
    fn precision(&self) -> Precision {
        self.0
    }

    fn shape(&self) -> (usize, usize) {
        self.1
    }

    fn read(&self, _rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        bytes.fill(0);
        Ok(())
    }
}

/// A weight `[N, K]`, laid out for its device.
pub trait LinearWeight: Send + Sync {
    /// `x · Wᵀ + bias` for `x` of `[rows, K]`.
    fn linear(&self, x: &Activation, bias: Option<&Tensor>) -> Result<Activation>;

    /// [`Self::linear`] with what comes before and after it. What a device cannot fuse runs as an operation of its own.
    fn gemm(&self, backend: &dyn Backend, input: GemmInput, epilogue: Epilogue) -> Result<Activation> {
        let product = self.linear(&input.compute(backend)?, epilogue.bias)?;
        epilogue.activate(backend, product)
    }

    /// A GEMM whose result goes to another, with that one's prologue `next`. A device may do some or all of that prologue
    /// in this GEMM's epilogue. It returns what is left.
    fn gemm_before<'a>(
        &self,
        backend: &dyn Backend,
        input: GemmInput,
        bias: Option<&Tensor>,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        Ok(GemmInput { x: self.gemm(backend, input, Epilogue { bias, gelu: None })?, prologue: next })
    }

    /// [`Self::gemm_before`] with a norm between the GEMM and `next`.
    fn gemm_post_norm<'a>(
        &self,
        backend: &dyn Backend,
        input: GemmInput,
        bias: Option<&Tensor>,
        post_norm: PostNorm,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        let x = self.gemm(backend, input, Epilogue { bias, gelu: None })?;
        post_norm.before(backend, x, next)
    }

    /// `x · Wᵀ` in F32, for at most [`crate::DeviceRunner::logit_rows`] rows.
    fn logits(&self, x: &Activation) -> Result<Activation> {
        self.linear(x, None)
    }

    /// The rows of the U32 `ids`, times `scale`. The weight has those from `first_id` on, and any other is zeros.
    fn embedding(&self, ids: &Tensor, first_id: usize, scale: f32) -> Result<Activation>;
}

/// The rows of a GEMM, with what is still to be done to them.
pub struct GemmInput<'a> {
    pub x: Activation,
    pub prologue: Prologue<'a>,
}

pub enum Prologue<'a> {
    None,
    /// [`Backend::add_norm`], whose sum becomes the residual.
    AddNorm {
        residual: &'a mut Option<Activation>,
        norm: Norm<'a>,
        /// No element of the norm's weight is larger in size.
        max_weight: f32,
    },
    GatedActivation(ActFn),
    /// What a GEMM's epilogue leaves of `AddNorm`. The rows are `sum` times the norm's weight, over `max_weight` so that
    /// they are no larger than `sum`.
    DivideByRms {
        max_weight: f32,
        sum: Activation,
        /// For each row, parts of the sum of its squares.
        squares: Activation,
        norm: Norm<'a>,
    },
}

/// Gemma's norm of a block's result, which comes before that joins the residual stream.
pub struct PostNorm<'a> {
    pub norm: Norm<'a>,
    /// No element of the norm's weight is larger in size.
    pub max_weight: f32,
    /// If given, the result is added to this residual stream at once, and the sum is multiplied by the number.
    pub scaled_sum: Option<(Activation, f32)>,
}

impl PostNorm<'_> {
    /// Runs it as operations of its own, and leaves `next` to the GEMM that follows.
    pub fn before<'a>(
        self,
        backend: &dyn Backend,
        x: Activation,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        let normed = backend.add_norm(&x, None, self.norm)?.0;
        drop(x);
        let x = match self.scaled_sum {
            Some((stream, scale)) => {
                backend.pointwise(&normed, Pointwise { scale, ..Pointwise::adding(&stream) })?
            }
            None => normed,
        };
        Ok(GemmInput { x, prologue: next })
    }
}

#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a Tensor>,
    pub gelu: Option<Gelu>,
}

impl From<Activation> for GemmInput<'_> {
    fn from(x: Activation) -> Self {
        Self { x, prologue: Prologue::None }
    }
}

impl GemmInput<'_> {
    /// Runs the prologue by itself.
    pub fn compute<B: Backend + ?Sized>(self, backend: &B) -> Result<Activation> {
        match self.prologue {
            Prologue::None => Ok(self.x),
            Prologue::AddNorm { residual, norm, .. } => {
                let (normed, sum) = backend.add_norm(&self.x, residual.as_ref(), norm)?;
                *residual = Some(sum);
                Ok(normed)
            }
            Prologue::GatedActivation(act_fn) => backend.gated_activation(&self.x, act_fn),
            Prologue::DivideByRms { sum, norm, .. } => {
                drop(self.x);
                Ok(backend.add_norm(&sum, None, norm)?.0)
            }
        }
    }
}

impl Epilogue<'_> {
    /// Runs the part of the epilogue that follows the bias.
    pub(crate) fn activate(self, backend: &dyn Backend, x: Activation) -> Result<Activation> {
        match self.gelu {
            Some(form) => backend.gelu(x, form),
            None => Ok(x),
        }
    }
}
