//! Operations in which a row of the result depends on one row of the input.

use candle_core::{Result, Tensor, bail};

use super::simd::{GROUP, Kernel, Simd};
use super::{Cpu, Floats, Isa, math};
use crate::{ActFn, Activation, Norm, PerLayerInputs, Pointwise, Rope};

pub fn add_norm(cpu: &Cpu, x: &Tensor, residual: Option<&Tensor>, norm: Norm) -> Result<(Tensor, Tensor)> {
    let shape @ (_, width) = x.dims2()?;
    if norm.weight.dims1()? != width || residual.is_some_and(|residual| residual.shape() != x.shape()) {
        bail!("add_norm: the weight or the residual does not fit {shape:?}");
    }
    let (x, weight) = (&*Floats::of(x)?, &*Floats::of(norm.weight)?);
    let residual = residual.map(Floats::of).transpose()?;
    let residual = residual.as_deref();
    let [normed, sum] = cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [normed, sum]| {
            let x = &x[row * width..][..width];
            match residual {
                Some(residual) => {
                    for ((sum, x), residual) in sum.iter_mut().zip(x).zip(&residual[row * width..]) {
                        *sum = x + residual;
                    }
                }
                None => sum.copy_from_slice(x),
            }
            math::rms_norm(sum, weight, norm.eps, normed);
        },
    )?;
    Ok((normed, sum))
}

/// The gated activation of rows that have `width` gates, and then what those gate.
#[inline(always)]
pub fn gate(isa: Isa, gate_up: &[f32], activation: ActFn, width: usize, out: &mut [f32]) {
    isa.run(Gate { gate_up, activation, width, out });
}

#[inline(always)]
fn activate<S: Simd>(x: f32, (linear, cubic): (f32, f32)) -> f32 {
    x / (1.0 + math::exp_by(-x * (linear + cubic * x * x), S::FUSES))
}

struct Gate<'a> {
    gate_up: &'a [f32],
    activation: ActFn,
    width: usize,
    out: &'a mut [f32],
}

impl Kernel for Gate<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let coefficients = self.activation.coefficients();
        for (gate_up, out) in self.gate_up.chunks_exact(2 * self.width).zip(self.out.chunks_mut(self.width)) {
            let (gates, ups) = gate_up.split_at(self.width);
            // In groups, or the compiler's loop would be too long for the shortest rows.
            let ((whole, rest), at) = (out.as_chunks_mut::<GROUP>(), self.width / GROUP * GROUP);
            for ((out, gates), ups) in
                whole.iter_mut().zip(gates.as_chunks::<GROUP>().0).zip(ups.as_chunks::<GROUP>().0)
            {
                let (gates, ups) = (*gates, *ups);
                for lane in 0..GROUP {
                    out[lane] = activate::<S>(gates[lane], coefficients) * ups[lane];
                }
            }
            for ((out, &x), &up) in rest.iter_mut().zip(&gates[at..]).zip(&ups[at..]) {
                *out = activate::<S>(x, coefficients) * up;
            }
        }
    }
}

pub fn gated_activation(cpu: &Cpu, gate_up: &Tensor, activation: ActFn) -> Result<Tensor> {
    let ((rows, both), gate_up) = (gate_up.dims2()?, &*Floats::of(gate_up)?);
    let [out] = cpu.by_rows(
        (rows, both / 2),
        #[inline(always)]
        |row, [out]| gate(cpu.isa, &gate_up[row * both..][..both], activation, both / 2, out),
    )?;
    Ok(out)
}

pub fn gate_heads(cpu: &Cpu, x: &Tensor, projected: &Tensor, head_dim: usize) -> Result<Tensor> {
    let (shape @ (rows, width), stride) = (x.dims2()?, projected.dim(1)?);
    if projected.dim(0)? != rows || stride < 2 * width || !width.is_multiple_of(head_dim) {
        bail!("gate_heads: {:?} has no gates for {shape:?}", projected.shape());
    }
    let (x, projected) = (&*Floats::of(x)?, &*Floats::of(projected)?);
    let [out] = cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [out]| {
            for (head, out) in out.chunks_exact_mut(head_dim).enumerate() {
                let gates = &projected[row * stride + (2 * head + 1) * head_dim..];
                for ((out, x), &gate) in out.iter_mut().zip(&x[row * width + head * head_dim..]).zip(gates) {
                    *out = x * math::sigmoid(gate);
                }
            }
        },
    )?;
    Ok(out)
}

pub fn pointwise(cpu: &Cpu, x: &Tensor, Pointwise { added, scale, min, max }: Pointwise) -> Result<Tensor> {
    let shape @ (_, width) = x.dims2()?;
    if added.is_some_and(|added| added.tensor().shape() != x.shape()) {
        bail!("pointwise: {added:?} does not fit {shape:?}");
    }
    let (x, added) = (&*Floats::of(x)?, added.map(|added| Floats::of(added.tensor())).transpose()?);
    let added = added.as_deref();
    let [out] = cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [out]| {
            out.copy_from_slice(&x[row * width..][..width]);
            if let Some(added) = added {
                out.iter_mut().zip(&added[row * width..]).for_each(|(out, added)| *out += added);
            }
            for out in out {
                // Unlike `max` and `min`, these keep a NaN.
                let scaled = *out * scale;
                *out = if scaled < min {
                    min
                } else if scaled > max {
                    max
                } else {
                    scaled
                };
            }
        },
    )?;
    Ok(out)
}

pub fn gate_per_layer_inputs(cpu: &Cpu, gates: &Activation, inputs: PerLayerInputs) -> Result<Tensor> {
    let (first, stride, shape @ (_, width)) =
        (inputs.first_column(gates)?, inputs.embedded.width(), gates.tensor().dims2()?);
    let (gates, weight) = (&*Floats::of(gates.tensor())?, &*Floats::of(inputs.norm.weight)?);
    let (embedded, projected) =
        (&*Floats::of(inputs.embedded.tensor())?, &*Floats::of(inputs.projected.tensor())?);
    let ((linear, cubic), eps) = (ActFn::GeluTanh.coefficients(), inputs.norm.eps);
    let [out] = cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [out]| {
            let own = row * stride + first..row * stride + first + width;
            math::rms_norm(&projected[own.clone()], weight, eps, out);
            for ((out, embedded), &x) in out.iter_mut().zip(&embedded[own]).zip(&gates[row * width..]) {
                *out = (*out + embedded)
                    * std::f32::consts::FRAC_1_SQRT_2
                    * x
                    * math::sigmoid(x * (linear + cubic * x * x));
            }
        },
    )?;
    Ok(out)
}

pub fn softcap(cpu: &Cpu, logits: &Tensor, cap: f32) -> Result<Tensor> {
    let (shape @ (_, width), logits) = (logits.dims2()?, &*Floats::of(logits)?);
    let [out] = cpu.by_rows(
        shape,
        #[inline(always)]
        |row, [out]| {
            for (out, logit) in out.iter_mut().zip(&logits[row * width..]) {
                *out = cap * (2.0 * math::sigmoid(logit * (2.0 / cap)) - 1.0);
            }
        },
    )?;
    Ok(out)
}

pub fn cos_sin(cpu: &Cpu, rope: &Rope, positions: &Tensor) -> Result<Tensor> {
    let (positions, half) = (positions.to_vec2::<u32>()?, rope.frequencies.len());
    let [out] = cpu.by_rows((positions.len(), 2 * half), |row, [out]| {
        for (index, frequency) in rope.frequencies.iter().enumerate() {
            let (sin, cos) = (positions[row][rope.axes[index] as usize] as f32 * frequency).sin_cos();
            (out[index], out[half + index]) = (cos * rope.magnitude, sin * rope.magnitude);
        }
    })?;
    Ok(out)
}
