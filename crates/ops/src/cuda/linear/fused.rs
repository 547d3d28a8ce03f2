//! A whole weight in one launch of the skinny GEMM, with the norm before it, and the activation or the residual after.

use bytemuck::Zeroable;
use candle_core::{Result, Tensor};

use super::gemm::Segments;
use super::{Segment, Weight};
use crate::abi::{SkinnyGemmArgs, Squares};
use crate::cuda::{memory, rowwise};
use crate::plan::skinny::MAX_ROWS;
use crate::plan::{MAX_SQUARE_PARTS, Path};
use crate::{Activation, GemmInput, Prologue};

impl Weight {
    /// If one launch is the way to multiply these many rows.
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
        let is_allowed = segments.tail.is_none() || self.cuda.uses(Path::SkinnyGemm);
        (rows <= MAX_ROWS && self.cuda.uses(Path::Fusion) && is_best && is_allowed).then_some(segments)
    }

    /// As [`crate::LinearWeight::gemm_before`].
    pub(super) fn multiply_fused<'a>(
        &self,
        segments: Segments,
        input: GemmInput,
        bias: Option<&Tensor>,
        next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        let (cuda, rows) = (&self.cuda, input.x.rows());
        let squares = |sums: &Activation, (eps, max_weight): (f32, f32)| -> Result<Squares> {
            Ok(Squares {
                sums: memory::address(sums.tensor(), candle_core::DType::F32)?,
                parts: sums.width() as i32,
                eps,
                max_weight: max_weight.max(1e-6),
                unused: 0,
            })
        };
        let (x, x_squares) = match input {
            GemmInput { x, prologue: Prologue::DivideByRms { squares, norm, max_weight, .. } } => {
                (x, Some((squares, (norm.eps, max_weight))))
            }
            input => (input.compute(cuda)?, None),
        };
        self.check_input(x.tensor())?;
        let mut args = SkinnyGemmArgs {
            x: cuda.input(x.tensor())?,
            x_squares: x_squares
                .as_ref()
                .map_or(Ok(Zeroable::zeroed()), |(sums, norm)| squares(sums, *norm))?,
            ..Zeroable::zeroed()
        };
        let (shape, is_whole, dtype) =
            (segments.shape(cuda, rows), segments.tail.is_none(), cuda.precision.dtype());
        let parts = shape.square_parts(self.outputs);
        let can_norm = is_whole && parts <= MAX_SQUARE_PARTS;
        let can_gate = is_whole && self.outputs.is_multiple_of(2) && shape.pairs(self.outputs / 2);

        let (mut width, mut old_residual) = (self.outputs, None);
        let prologue = match (next, cuda.reductions.lend_squares(rows, parts).filter(|_| can_norm)) {
            (Prologue::GatedActivation(act_fn), _) if can_gate => {
                (width, (args.linear, args.cubic)) = (self.outputs / 2, act_fn.coefficients());
                Prologue::None
            }
            (Prologue::AddNorm { residual, norm, max_weight }, Some(sums))
                if residual.as_ref().is_none_or(|residual| residual.tensor().dims() == [rows, width]) =>
            {
                let (sum, address) = cuda.output(rows, width)?;
                old_residual = residual.replace(sum.view());
                args.residual =
                    old_residual.as_ref().map_or(Ok(0), |residual| cuda.input(residual.tensor()))?;
                (args.sum, args.sum_squares) = (address, squares(&sums, (norm.eps, max_weight))?);
                args.norm_weight = rowwise::vector(norm.weight, width)?;
                Prologue::DivideByRms { sum, squares: sums, norm, max_weight }
            }
            (next, _) => next,
        };
        let out;
        (out, args.target) = self.output((rows, width), bias, dtype)?;
        // SAFETY: `x` has been checked against the weight, and all else has been made or checked for this shape.
        unsafe { segments.launch(cuda, args) }?;
        drop(old_residual);
        Ok(GemmInput { x: out, prologue })
    }
}
