//! The 8-bit and 4-bit floats. Neither has an infinity.

const E4M3_NAN: u8 = 0x7F;
const E4M3_LARGEST: f32 = 448.0;
/// Below this, E4M3 numbers are evenly spaced.
const E4M3_SMALLEST_NORMAL: f32 = 1.0 / 64.0;
const E4M3_SUBNORMAL_STEP: f32 = E4M3_SMALLEST_NORMAL / 8.0;
/// What a single-precision number's top twelve bits exceed the E4M3 code of the same number by.
const E4M3_REBIAS: u32 = (127 - 7) << 3;

#[inline]
pub fn from_e4m3(code: u8) -> f32 {
    let magnitude = match code & 0x7F {
        E4M3_NAN => f32::NAN,
        steps @ ..8 => f32::from(steps) * E4M3_SUBNORMAL_STEP,
        normal => f32::from_bits((u32::from(normal) + E4M3_REBIAS) << 20),
    };
    f32::from_bits(magnitude.to_bits() | u32::from(code >> 7) << 31)
}

/// Rounds to nearest even, and stops at the largest finite number.
#[inline]
pub fn to_e4m3(value: f32) -> u8 {
    if value.is_nan() {
        return E4M3_NAN;
    }
    let magnitude = value.abs().min(E4M3_LARGEST);
    let code = if magnitude < E4M3_SMALLEST_NORMAL {
        (magnitude / E4M3_SUBNORMAL_STEP).round_ties_even() as u32
    } else {
        let bits = magnitude.to_bits();
        ((bits + 0x7_FFFF + (bits >> 20 & 1)) >> 20) - E4M3_REBIAS
    };
    code as u8 | u8::from(value.is_sign_negative()) << 7
}

/// Reads the low four bits.
#[inline]
pub fn from_e2m1(code: u8) -> f32 {
    const VALUES: [f32; 16] =
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];
    VALUES[usize::from(code % 16)]
}
