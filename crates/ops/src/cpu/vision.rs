//! The operations that only encoders have: vision towers, and BERT.

use candle_core::{Result, Tensor, bail};

use super::{Cpu, Floats, math};
use crate::op::interpolation_steps;
use crate::{ActFn, Gelu, Norm};

pub fn add_layer_norm(
    cpu: &Cpu,
    x: &Tensor,
    residual: &Tensor,
    norm: Norm,
    bias: &Tensor,
) -> Result<[Tensor; 2]> {
    let shape @ (_, width) = x.dims2()?;
    if norm.weight.dims() != [width] || bias.dims() != [width] || residual.shape() != x.shape() {
        bail!("add_layer_norm: the weight, the bias or the residual does not fit {shape:?}");
    }
    let (x, residual) = (&*Floats::of(x)?, &*Floats::of(residual)?);
    let (weight, bias) = (&*Floats::of(norm.weight)?, &*Floats::of(bias)?);
    cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [normed, sum]| {
            for ((sum, x), residual) in sum.iter_mut().zip(&x[row * width..]).zip(&residual[row * width..]) {
                *sum = x + residual;
            }
            let mean = math::sum(sum) / width as f32;
            normed.iter_mut().zip(&*sum).for_each(|(normed, sum)| *normed = sum - mean);
            let scale = 1.0 / (math::squares(normed) / width as f32 + norm.eps).sqrt();
            for ((normed, weight), bias) in normed.iter_mut().zip(weight).zip(bias) {
                *normed = *normed * scale * weight + bias;
            }
        },
    )
}

pub fn gelu(cpu: &Cpu, x: &Tensor, form: Gelu) -> Result<Tensor> {
    let ((linear, cubic), shape @ (_, width)) = (ActFn::GeluTanh.coefficients(), x.dims2()?);
    let x = &*Floats::of(x)?;
    let [out] = cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [out]| {
            let pairs = out.iter_mut().zip(&x[row * width..]);
            if form == Gelu::Erf {
                for (out, &x) in pairs {
                    *out = x * math::normal_cdf(x);
                }
            } else {
                for (out, &x) in pairs {
                    *out = x * math::sigmoid(x * (linear + cubic * x * x));
                }
            }
        },
    )?;
    Ok(out)
}

pub fn interpolate(cpu: &Cpu, table: &Tensor, grid: (usize, usize), positions: &Tensor) -> Result<Tensor> {
    let (steps, (side, _, width)) = (interpolation_steps(table, grid)?, table.dims3()?);
    let (table, positions) = (&*Floats::of(table)?, positions.to_vec2::<u32>()?);
    let [out] = cpu.by_rows(
        (positions.len(), width),
        #[inline(always)]
        |row, [out]| {
            // The two nearest lines, each with its share.
            let [down, across] = [0, 1].map(|axis| {
                let at = positions[row][1 + axis] as f32 * steps[axis];
                [(at as usize, 1.0 - at.fract()), (at as usize + 1, at.fract())]
                    .map(|(line, share)| (line.min(side - 1), share))
            });
            out.fill(0.0);
            for (y, x) in down.into_iter().flat_map(|y| across.map(|x| (y, x))) {
                let corner = &table[(y.0 * side + x.0) * width..];
                out.iter_mut().zip(corner).for_each(|(out, number)| *out += y.1 * x.1 * number);
            }
        },
    )?;
    Ok(out)
}
