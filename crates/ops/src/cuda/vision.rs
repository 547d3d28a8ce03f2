//! The operations of `vision.cu`, and the copies that take an image in and its features out.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result;
use candle_core::{DType, Device, Result, Storage, Tensor, bail};

use super::Cuda;
use super::memory::address;
use super::rowwise::MAX_NORM_THREADS;
use super::rowwise::{THREADS, chunks, grid, position_count, vector};
use crate::abi::{GeluArgs, InterpolateArgs, LayerNormArgs};
use crate::backend::interpolation_steps;
use crate::{ActFn, Gelu, Norm, Rows};

pub fn add_layer_norm(
    cuda: &Cuda,
    x: &Tensor,
    residual: &Tensor,
    norm: Norm,
    bias: &Tensor,
) -> Result<(Rows, Rows)> {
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

pub fn gelu(cuda: &Cuda, x: Rows, form: Gelu) -> Result<Rows> {
    let (rows, chunks) = (x.dim(0)?, chunks(x.dims2()?.1)?);
    let [linear, cubic] = if form == Gelu::Tanh { ActFn::GeluTanh.coefficients().into() } else { [0.0; 2] };
    let args = GeluArgs { x: cuda.input(&x)?, chunks: chunks as i32, linear, cubic };
    // SAFETY: it stays within `x`, which the caller has given up.
    unsafe { cuda.kernels.gelu.launch(grid(rows, chunks), THREADS, args) }?;
    Ok(x)
}

pub fn interpolate(cuda: &Cuda, table: &Tensor, size: (usize, usize), positions: &Tensor) -> Result<Rows> {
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

pub fn overwrite(cuda: &Cuda, x: &Tensor, first: usize, host: &Tensor) -> Result<()> {
    let target = x.narrow(0, first, host.dim(0)?)?;
    let (storage, layout) = host.storage_and_layout();
    let fits = target.shape() == host.shape() && target.dtype() == host.dtype();
    let (Storage::Cpu(storage), Some((start, end)), true) = (&*storage, layout.contiguous_offsets(), fits)
    else {
        bail!("overwrite: {host:?} does not fit {x:?}");
    };
    let elements: &[u16] = match host.dtype() {
        DType::BF16 => bytemuck::cast_slice(storage.as_slice::<half::bf16>()?),
        _ => bytemuck::cast_slice(storage.as_slice::<half::f16>()?),
    };
    // SAFETY: the target has as many numbers, and the driver is done with pageable memory when the call returns.
    unsafe { result::memcpy_htod_async(cuda.input(&target)?, &elements[start..end], cuda.gpu.bound()?) }.w()
}

pub fn download(cuda: &Cuda, x: &Tensor) -> Result<Tensor> {
    // candle would copy the whole of a buffer that is sized for the largest batch.
    let mut bytes = vec![0u8; 2 * x.elem_count()];
    // SAFETY: `x` has as many bytes, and they are not touched before the wait.
    unsafe { result::memcpy_dtoh_async(&mut bytes, cuda.input(x)?, cuda.gpu.bound()?) }.w()?;
    cuda.gpu.stream.synchronize().w()?;
    Tensor::from_raw_buffer(&bytes, x.dtype(), x.dims(), &Device::Cpu)
}
