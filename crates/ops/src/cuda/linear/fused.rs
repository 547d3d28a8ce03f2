//! A whole weight in one launch of the skinny GEMM, with the norm before it, and the activation or the residual after.

use bytemuck::Zeroable;
use candle_core::{DType, Result, Tensor};

use super::gemm::Segments;
use super::{Segment, Weight};
use crate::abi::{NormEpilogue, SkinnyGemmArgs, Squares};
use crate::cuda::{Cuda, memory, rowwise};
use crate::plan::skinny::MAX_ROWS;
use crate::plan::{MAX_SQUARE_PARTS, Path};
use crate::{Activation, GemmInput, Prologue};

/// Rows are divided by a norm's largest weight, and by no less than this.
pub const MIN_WEIGHT: f32 = 1e-6;

fn describe(sums: &Activation, eps: f32, max_weight: f32) -> Result<Squares> {
    Ok(Squares {
        sums: memory::address(sums.tensor(), DType::F32)?,
        parts: sums.width() as i32,
        eps,
        max_weight: max_weight.max(MIN_WEIGHT),
        unused: 0,
    })
}

/// The rows for a kernel that can divide its results by their root mean square.
pub struct NormInput {
    pub x: Activation,
    /// The sums of squares to divide by, or zeros if the rows need no division.
    pub squares: Squares,
    _sums: Option<Activation>,
}

impl NormInput {
    /// Leaves `DivideByRms` to the kernel, and runs any other prologue now.
    pub fn new(cuda: &Cuda, input: GemmInput) -> Result<Self> {
        Ok(match input {
            GemmInput { x, prologue: Prologue::DivideByRms { squares, norm, max_weight, .. } } => {
                Self { x, squares: describe(&squares, norm.eps, max_weight)?, _sums: Some(squares) }
            }
            input => Self { x: input.compute(cuda)?, squares: Zeroable::zeroed(), _sums: None },
        })
    }
}

/// Moves what it can of `next` to the `epilogue` of a kernel that sums the squares of a row in these many `parts`, and
/// returns the rest. `old_residual` has to be kept until the launch.
pub fn fuse_norm<'a>(
    cuda: &Cuda,
    next: Prologue<'a>,
    (rows, width, parts): (usize, usize, usize),
    epilogue: &mut NormEpilogue,
    old_residual: &mut Option<Activation>,
) -> Result<Prologue<'a>> {
    let fits = rows <= MAX_ROWS && parts <= MAX_SQUARE_PARTS && cuda.uses(Path::Fusion);
    Ok(match (next, cuda.reductions.lend_squares(rows, parts).filter(|_| fits)) {
        (Prologue::AddNorm { residual, norm, max_weight }, Some(squares))
            if residual.as_ref().is_none_or(|residual| residual.tensor().dims() == [rows, width]) =>
        {
            let (sum, address) = cuda.output(rows, width)?;
            *old_residual = residual.replace(sum.view());
            *epilogue = NormEpilogue {
                weight: rowwise::vector(norm.weight, width)?,
                residual: old_residual.as_ref().map_or(Ok(0), |residual| cuda.input(residual.tensor()))?,
                sum: address,
                squares: describe(&squares, norm.eps, max_weight)?,
            };
            Prologue::DivideByRms { sum, squares, norm, max_weight }
        }
        (next, _) => next,
    })
}

impl Weight {
    /// The weight's segments, if one launch of the skinny GEMM is the best way to multiply these many rows.
    pub(super) fn as_one_launch(&self, rows: usize) -> Option<Segments<'_>> {
        let segments = match &self.segments[..] {
            [(_, main)] => Segments { main, tail: None },
            // A large tail is better off with all the card's blocks.
            [(_, main @ Segment::QuantLinear(_)), (first, tail @ Segment::Dense(_))]
                if self.outputs - first <= first.div_ceil(32).max(16) =>
            {
                Segments { main, tail: Some(tail) }
            }
            _ => return None,
        };
        let is_best = self.problem(segments.main, rows, self.cuda.precision.dtype()).is_skinny();
        let is_allowed = (segments.tail.is_none() || self.cuda.uses(Path::SkinnyGemm))
            && segments.main.input_order().is_none();
        (rows <= MAX_ROWS && self.cuda.uses(Path::Fusion) && is_best && is_allowed).then_some(segments)
    }

    /// Begins a launch's arguments with its input, which the caller has to keep until the launch.
    pub(super) fn skinny_input(&self, input: GemmInput) -> Result<(NormInput, SkinnyGemmArgs)> {
        let input = NormInput::new(&self.cuda, input)?;
        self.check_input(input.x.tensor())?;
        let x = self.cuda.input(input.x.tensor())?;
        let args = SkinnyGemmArgs { x, x_squares: input.squares, ..Zeroable::zeroed() };
        Ok((input, args))
    }

    /// [`crate::LinearWeight::gemm_before`] in one launch.
    pub(super) fn multiply_fused<'a>(
        &self,
        segments: Segments,
        input: GemmInput,
        bias: Option<&Tensor>,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        let (cuda, rows) = (&self.cuda, input.x.rows());
        let (_input, mut args) = self.skinny_input(input)?;
        let (shape, is_whole, dtype) =
            (segments.shape(cuda, rows), segments.tail.is_none(), cuda.precision.dtype());
        let parts = shape.square_parts(self.outputs);
        let can_gate = is_whole && self.outputs.is_multiple_of(2) && shape.pairs(self.outputs / 2);

        let (mut width, mut old_residual) = (self.outputs, None);
        let prologue = match next {
            Prologue::GatedActivation(act_fn) if can_gate => {
                (width, (args.linear, args.cubic)) = (self.outputs / 2, act_fn.coefficients());
                Prologue::None
            }
            next if is_whole => {
                fuse_norm(cuda, next, (rows, width, parts), &mut args.norm, &mut old_residual)?
            }
            next => next,
        };
        let out;
        (out, args.target) = self.output((rows, width), bias, dtype)?;
        // SAFETY: `x` has been checked against the weight, and all else has been made or checked for this shape.
        unsafe { segments.launch(cuda, args) }?;
        drop(old_residual);
        Ok(GemmInput { x: out, prologue })
    }
}
