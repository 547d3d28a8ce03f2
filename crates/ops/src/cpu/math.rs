//! Arithmetic on slices, written so that the compiler vectorises it without reordering any sum.

const LANES: usize = 16;
/// Adding this rounds to an integer, which then stands in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// `eˣ` to about one unit in the last place. It is exactly 0 below -80, which keeps subnormal numbers, and
/// their slowness, out of later GEMMs.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    exp_by(x, false)
}

/// `fused` nearly halves the work where the processor has that instruction, and is a slow call where it has not.
#[inline(always)]
pub fn exp_by(x: f32, fused: bool) -> f32 {
    const LN2_HIGH: f32 = 355.0 / 512.0;
    const LN2_LOW: f32 = -2.121_944_4e-4;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let mul_add = |a: f32, b: f32, sum: f32| if fused { a.mul_add(b, sum) } else { a * b + sum };
    let rounded = mul_add(bounded, std::f32::consts::LOG2_E, ROUNDER);
    let twos = rounded - ROUNDER;
    let r = mul_add(twos, -LN2_LOW, mul_add(twos, -LN2_HIGH, bounded));
    let mut series = 1.0 / 5040.0;
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = mul_add(r, series, 1.0 / factorial);
    }
    if x < -80.0 { 0.0 } else { series * power_of_two(rounded) }
}

/// `eˣ` for `x ≤ 0`, in half the work of [`exp_by`], for a result that is rounded to BF16. That rounding is 60 times its error.
#[inline(always)]
pub fn exp_for_bf16(x: f32, fused: bool) -> f32 {
    let mul_add = |a: f32, b: f32, sum: f32| if fused { a.mul_add(b, sum) } else { a * b + sum };
    let rounded = mul_add(x, std::f32::consts::LOG2_E, ROUNDER);
    let r = mul_add(rounded - ROUNDER, -std::f32::consts::LN_2, x);
    let mut series = 1.0 / 24.0;
    for factorial in [6.0, 2.0, 1.0, 1.0] {
        series = mul_add(r, series, 1.0 / factorial);
    }
    if x < -80.0 { 0.0 } else { series * power_of_two(rounded) }
}

/// Its exponent is in the low bits of `rounded`.
#[inline(always)]
fn power_of_two(rounded: f32) -> f32 {
    f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()))
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The standard normal distribution below `x`, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2 * x.abs());
    let mut series = 1.061_405_4;
    for coefficient in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series * t + coefficient;
    }
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Folds value `i` into lane `i % 16`, and then the lanes into each other.
#[inline(always)]
fn reduce(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let (chunks, rest) = values.as_chunks::<LANES>();
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], chunk[lane]);
        }
    }
    // Seeing what follows, the compiler would cut the loop above into pairs of lanes.
    std::hint::black_box(&mut lanes);
    for (lane, &value) in lanes.iter_mut().zip(rest) {
        *lane = fold(*lane, value);
    }
    let eight: [f32; 8] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 8]));
    let four: [f32; 4] = std::array::from_fn(|lane| join(eight[lane], eight[lane + 4]));
    join(join(four[0], four[2]), join(four[1], four[3]))
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, 0.0, |sum, value| sum + value, |a, b| a + b)
}

#[inline(always)]
pub fn squares(values: &[f32]) -> f32 {
    reduce(values, 0.0, |sum, value| sum + value * value, |a, b| a + b)
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    reduce(values, f32::NEG_INFINITY, larger, larger)
}

#[inline(always)]
pub fn all_finite(values: &[f32]) -> bool {
    values.iter().fold(true, |finite, value| finite & value.is_finite())
}

/// Replaces each value by `exp(value - shift)`.
#[inline(always)]
pub fn exp_shifted(values: &mut [f32], shift: f32) {
    for value in values {
        *value = exp(*value - shift);
    }
}

#[inline(always)]
pub fn rms_norm(x: &[f32], weight: &[f32], eps: f32, out: &mut [f32]) {
    let scale = 1.0 / (squares(x) / x.len() as f32 + eps).sqrt();
    for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
        *out = x * scale * weight;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normal_cdf_is_accurate_and_exact_at_the_ends() {
        for step in -10_000..10_000 {
            let x = step as f32 / 1000.0;
            let exact = 0.5 + 0.5 * candle_core::cpu::erf::erf_f64(f64::from(x) / 2f64.sqrt());
            assert!((f64::from(normal_cdf(x)) - exact).abs() < 4e-7, "normal_cdf({x})");
        }
        assert_eq!([f32::MIN, -20.0, 20.0, f32::MAX].map(normal_cdf), [0.0, 0.0, 1.0, 1.0]);
    }

    #[test]
    fn the_short_exp_is_well_within_a_rounding_to_bf16() {
        for fused in [false, true] {
            let exp = |x| exp_for_bf16(x, fused);
            for step in -80_000..0 {
                let x = step as f32 / 1000.0;
                assert!(
                    (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 1.0 / 256.0 / 60.0,
                    "exp({x})"
                );
            }
            assert_eq!([exp(0.0), exp(-81.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan());
        }
    }

    #[test]
    fn exp_is_accurate_over_its_range_and_exact_at_the_ends() {
        for fused in [false, true] {
            let exp = |x| exp_by(x, fused);
            for step in -80_000..88_000 {
                let x = step as f32 / 1000.0;
                assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2e-7, "exp({x})");
            }
            assert_eq!([exp(0.0), exp(-81.0), exp(f32::NEG_INFINITY)], [1.0, 0.0, 0.0]);
            assert!(exp(f32::NAN).is_nan());
        }
    }
}
