//! Floating-point arithmetic. It is worked in double precision and rounded, so `.approx` forms come out exact.

use half::{bf16, f16};

use super::{Decoded, Decoder};
use crate::error::fault;
use crate::ptx::Type;

#[inline]
pub fn single(register: u64) -> f32 {
    f32::from_bits(register as u32)
}

/// A GPU's arithmetic makes only one NaN, whatever its inputs were.
#[inline]
pub fn from_single(value: f32) -> u64 {
    if value.is_nan() { 0x7FFF_FFFF } else { value.to_bits().into() }
}

#[inline]
pub fn widen(ty: Type, register: u64) -> f64 {
    match (Type { paired: false, ..ty }) {
        Type::F32 => single(register).into(),
        Type::BF16 => single(register << 16).into(),
        Type::F16 => f16::from_bits(register as u16).to_f64(),
        _ => f64::from_bits(register),
    }
}

/// Rounds to nearest even.
#[inline]
pub fn narrow(ty: Type, value: f64) -> u64 {
    match (Type { paired: false, ..ty }) {
        Type::F32 => from_single(value as f32),
        Type::BF16 | Type::F16 => narrow_single(ty, single_rounded_to_odd(value)),
        _ => value.to_bits(),
    }
}

/// Rounds to the nearest even number of a 16-bit type.
#[inline]
pub fn narrow_single(ty: Type, value: f32) -> u64 {
    match (Type { paired: false, ..ty }) {
        _ if value.is_nan() => 0x7FFF,
        Type::BF16 => bf16::from_f32(value).to_bits().into(),
        _ => f16::from_f32(value).to_bits().into(),
    }
}

/// An inexact result takes its odd neighbour, so that rounding it again cannot mistake it for a tie.
#[inline]
fn single_rounded_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > value.abs());
    f32::from_bits(truncated | u32::from(f64::from(nearest) != value))
}

/// What `sum`, the rounded `a + b`, lacks of the exact one.
#[inline]
fn rounding_error(a: f64, b: f64, sum: f64) -> f64 {
    if a.abs() > b.abs() { b - (sum - a) } else { a - (sum - b) }
}

/// `a * b + c` of 16-bit numbers, whose product is exact, rounded to odd for the same reason.
#[inline]
fn fused_rounded_to_odd([a, b, c]: [f64; 3]) -> f64 {
    let (product, sum) = (a * b, a * b + c);
    let lost = rounding_error(product, c, sum);
    let inexact = lost.abs() > 0.0 && sum.is_finite();
    let truncated = sum.to_bits() - u64::from(inexact && (lost < 0.0) != (sum < 0.0));
    f64::from_bits(truncated | u64::from(inexact))
}

/// What `.ftz` does to a single-precision register.
#[inline]
pub fn flush(register: u64) -> u64 {
    if register & 0x7F80_0000 == 0 { register & 0x8000_0000 } else { register }
}

pub fn arithmetic(it: &mut Decoder) -> Decoded {
    let ty = it.next_type()?;
    if ty == Type::F32
        && let Some(direction) = it.any_of(&["rz", "rm", "rp"])
    {
        return directed(it, direction);
    }
    let precision = match it.name {
        "add" | "sub" | "mul" | "fma" => it.any_of(&["rn"]),
        "div" | "rcp" | "sqrt" => it.any_of(&["rn", "approx", "full"]),
        "rsqrt" | "ex2" | "lg2" | "tanh" | "sin" | "cos" => it.any_of(&["approx"]),
        _ => None,
    };
    match it.name {
        "add" => apply(it, ty, |[a, b]| a + b),
        "sub" => apply(it, ty, |[a, b]| a - b),
        "mul" => apply(it, ty, |[a, b]| a * b),
        "fma" if ty == Type::F32 && it.modifiers.is_empty() => {
            it.compute(|[a, b, c]| from_single(single(a).mul_add(single(b), single(c))))
        }
        "fma" if ty.bits == 16 => apply(it, ty, fused_rounded_to_odd),
        "fma" => apply(it, ty, |[a, b, c]| a.mul_add(b, c)),
        // This form multiplies by a reciprocal, which is zero where it would be subnormal.
        "div" if precision == Some("approx") => {
            apply(it, ty, |[a, b]| if b.abs() > 2_f64.powi(126) { a * 0_f64.copysign(b) } else { a / b })
        }
        "div" => apply(it, ty, |[a, b]| a / b),
        "rcp" => apply(it, ty, |[a]| 1.0 / a),
        "sqrt" => apply(it, ty, |[a]| a.sqrt()),
        "rsqrt" => apply(it, ty, |[a]| 1.0 / a.sqrt()),
        "ex2" => apply(it, ty, |[a]| a.exp2()),
        "lg2" => apply(it, ty, |[a]| a.log2()),
        "tanh" => apply(it, ty, |[a]| a.tanh()),
        "sin" => apply(it, ty, |[a]| a.sin()),
        "cos" => apply(it, ty, |[a]| a.cos()),
        "neg" => apply(it, ty, |[a]| -a),
        "abs" => apply(it, ty, |[a]| a.abs()),
        "copysign" => apply(it, ty, |[sign, a]| a.copysign(sign)),
        "min" => {
            apply(it, ty, |[a, b]| if a == b && a.is_sign_negative() || a < b || b.is_nan() { a } else { b })
        }
        "max" => {
            apply(it, ty, |[a, b]| if a == b && a.is_sign_positive() || a > b || b.is_nan() { a } else { b })
        }
        name => fault!("unknown instruction `{name}`"),
    }
}

fn apply<const N: usize>(
    it: &mut Decoder,
    ty: Type,
    function: impl Fn([f64; N]) -> f64 + Send + 'static,
) -> Decoded {
    let element = move |ty, inputs: [u64; N]| narrow(ty, function(inputs.map(|input| widen(ty, input))));
    match ty {
        Type::F32 if it.flag("ftz") => it.compute(move |inputs| flush(element(Type::F32, inputs.map(flush)))),
        Type::F32 => it.compute(move |inputs| element(Type::F32, inputs)),
        // Dequantizing kernels are full of BF16 pairs, so those have a closure of their own, which vectorises.
        _ if ty == (Type { paired: true, ..Type::BF16 }) => it.compute(move |inputs: [u64; N]| {
            element(Type::BF16, inputs) | element(Type::BF16, inputs.map(|input| input >> 16)) << 16
        }),
        _ => it.compute(move |inputs: [u64; N]| {
            element(ty, inputs)
                | if ty.paired { element(ty, inputs.map(|input| input >> 16)) << 16 } else { 0 }
        }),
    }
}

/// Single-precision sums and products that round in one direction, as inside `expf`.
fn directed(it: &mut Decoder, direction: &str) -> Decoded {
    let (down, up) = (direction == "rm", direction == "rp");
    let fused = move |a: f32, b: f32, c: f32| {
        let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
        let sum = if down { -(-product - c) } else { product + c };
        let lost = rounding_error(product, c, sum);
        let nearest = sum as f32;
        let excess = (f64::from(nearest) - sum) - lost;
        from_single(match (down || !up && sum > 0.0, excess) {
            (true, excess) if excess > 0.0 => nearest.next_down(),
            (false, excess) if excess < 0.0 => nearest.next_up(),
            _ => nearest,
        })
    };
    match it.name {
        "fma" => it.compute(move |[a, b, c]| fused(single(a), single(b), single(c))),
        "add" => it.compute(move |[a, b]| fused(single(a), 1.0, single(b))),
        name => fault!("unknown modifier `.{direction}` on `{name}`"),
    }
}
