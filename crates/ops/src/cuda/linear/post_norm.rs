//! A skinny GEMM with a norm of its result, and then the residual and the next norm, as Gemma's blocks end.
//!
//! The first norm needs whole rows, so its second half is left to the GEMM's last blocks to finish.

use bytemuck::Zeroable;
use candle_core::{Result, Tensor, bail};

use super::Weight;
use super::fused::{MIN_WEIGHT, fuse_norm};
use crate::abi::{NormEpilogue, PostNormArgs, Squares};
use crate::cuda::rowwise;
use crate::plan::MAX_SQUARE_PARTS;
use crate::{Epilogue, GemmInput, LinearWeight, PostNorm, Prologue};

/// How many columns make one of the kernel's partial sums of squares.
const PART_WIDTH: usize = 256;

impl Weight {
    /// The GPU's [`LinearWeight::gemm_post_norm`]. What it cannot fuse runs as separate operations.
    pub(super) fn multiply_post_norm<'a>(
        &self,
        input: GemmInput,
        bias: Option<&Tensor>,
        post_norm: PostNorm,
        mut next: Prologue<'a>,
    ) -> Result<GemmInput<'a>> {
        let (cuda, rows, width) = (&self.cuda, input.x.rows(), self.outputs);
        let next_parts = width.div_ceil(PART_WIDTH);
        let segments = self.as_one_launch(rows).filter(|segments| {
            segments.tail.is_none()
                && segments.shape(cuda, rows).square_parts(width) + next_parts <= MAX_SQUARE_PARTS
                && cuda.reductions.lend_squares(rows, next_parts).is_some()
        });
        let (Some(segments), Prologue::AddNorm { residual, .. }) = (segments, &mut next) else {
            let x = self.gemm(cuda, input, Epilogue { bias, gelu: None })?;
            return post_norm.before(cuda, x, next);
        };
        let mut finish = PostNormArgs { chunks: (width / 8) as i32, scale: 1.0, ..Zeroable::zeroed() };
        if let Some((stream, scale)) = post_norm.scaled_sum {
            if residual.replace(stream).is_some() {
                bail!("a post-norm has two residual streams");
            }
            finish.scale = scale;
        }
        // The input and the old residual keep their memory until the launches.
        let (_input, mut args) = self.skinny_input(input)?;
        let mut old_residual = None;
        let prologue = fuse_norm(cuda, next, (rows, width, next_parts), &mut finish.next, &mut old_residual)?;
        if !matches!(prologue, Prologue::DivideByRms { .. }) {
            bail!("the residual stream does not fit {rows} rows of {width}");
        }
        let shape = segments.shape(cuda, rows);
        let (out, target) = self.output((rows, width), bias, cuda.precision.dtype())?;
        (args.target, finish.x) = (target, target.first);
        // The post-norm's sums of squares follow the next norm's in the same buffer.
        finish.x_squares = Squares {
            sums: finish.next.squares.sums + (4 * rows * next_parts) as u64,
            parts: shape.square_parts(width) as i32,
            eps: post_norm.norm.eps,
            max_weight: post_norm.max_weight.max(MIN_WEIGHT),
            unused: 0,
        };
        let weight = rowwise::vector(post_norm.norm.weight, width)?;
        args.norm = NormEpilogue { weight, residual: 0, sum: finish.next.sum, squares: finish.x_squares };
        args.post_norm = finish;
        // SAFETY: `x` has been checked against the weight, the squares have room for both norms' parts, and all else has
        // been made or checked for this shape.
        unsafe { segments.launch(cuda, args) }?;
        Ok(GemmInput { x: out, prologue })
    }
}
