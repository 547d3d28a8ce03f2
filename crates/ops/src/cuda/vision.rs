//! The operations of `vision.cu`.

use candle_core::{DType, Result, Tensor, bail};

use super::Cuda;
use super::memory::address;
use super::rowwise::{MAX_NORM_THREADS, THREADS, chunks, grid, position_count, vector};
use crate::abi::{GeluArgs, InterpolateArgs, LayerNormArgs};
use crate::op::interpolation_steps;
use crate::{ActFn, Activation, Gelu, Norm};

pub fn add_layer_norm(
    cuda: &Cuda,
    x: &Tensor,
    residual: &Tensor,
    norm: Norm,
    bias: &Tensor,
) -> Result<(Activation, Activation)> {
    let (rows, width) = x.dims2()?;
    let chunks = chunks(width)?;
    if chunks > MAX_NORM_THREADS || residual.shape() != x.shape() {
        bail!(
            "add_layer_norm: {x:?} is wider than {}, or the residual does not fit it",
            8 * MAX_NORM_THREADS
        );
    }
    let (normed, sum) = (cuda.output(rows, width)?, cuda.output(rows, width)?);
    let args = LayerNormArgs {
        x: cuda.input(x)?,
        residual: cuda.input(residual)?,
        weight: vector(norm.weight, width)?,
        bias: vector(bias, width)?,
        normed: normed.1,
        sum: sum.1,
        chunks: chunks as i32,
        eps: norm.eps,
    };
    // SAFETY: all four tensors are `[rows, width]`, and both vectors have that width.
    unsafe { cuda.kernels.add_layer_norm.launch([rows, 1, 1], chunks.next_multiple_of(32), args) }?;
    Ok((normed.0, sum.0))
}

/// In place.
pub fn gelu(cuda: &Cuda, x: &Tensor, form: Gelu) -> Result<()> {
    let (rows, chunks) = (x.dim(0)?, chunks(x.dims2()?.1)?);
    let [linear, cubic] = if form == Gelu::Tanh { ActFn::GeluTanh.coefficients().into() } else { [0.0; 2] };
    let args = GeluArgs { x: cuda.input(x)?, chunks: chunks as i32, linear, cubic };
    // SAFETY: it stays within `x`, which the caller has given up.
    unsafe { cuda.kernels.gelu.launch(grid(rows, chunks), THREADS, args) }
}

pub fn interpolate(
    cuda: &Cuda,
    table: &Tensor,
    size: (usize, usize),
    positions: &Tensor,
) -> Result<Activation> {
    let (rows, (side, _, width)) = (position_count(positions)?, table.dims3()?);
    let (chunks, (result, out)) = (chunks(width)?, cuda.output(rows, width)?);
    let [step_down, step_across] = interpolation_steps(table, size)?;
    let args = InterpolateArgs {
        table: address(table, DType::F32)?,
        positions: address(positions, DType::U32)?,
        out,
        chunks: chunks as i32,
        side: side as i32,
        step_down,
        step_across,
    };
    // SAFETY: the table is square, and the kernel keeps within it whatever the positions are.
    unsafe { cuda.kernels.interpolate.launch(grid(rows, chunks), THREADS, args) }?;
    Ok(result)
}
