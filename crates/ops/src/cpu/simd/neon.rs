//! NEON, which every 64-bit Arm processor has. Each method is an instruction or two under the contract of
//! [`Simd`].
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::pairs::Table;
use super::{PairOps, Simd};

pub struct Neon;

impl Simd for Neon {
    type Vector = float32x4_t;
    type Base = Self;
    const LANES: usize = 4;
    const ROWS: usize = 8;

    #[inline(always)]
    unsafe fn splat(value: f32) -> float32x4_t {
        vdupq_n_f32(value)
    }

    #[inline(always)]
    unsafe fn mul_add(a: float32x4_t, b: float32x4_t, sum: float32x4_t) -> float32x4_t {
        vfmaq_f32(sum, a, b)
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: float32x4_t) {
        vst1q_f32(to, vector);
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> float32x4_t {
        vld1q_f32(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> float32x4_t {
        vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast())))
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(from: *const bf16) -> [float32x4_t; 2] {
        let pairs = vreinterpretq_u32_u16(vld1q_u16(from.cast()));
        let odd = vandq_u32(pairs, vdupq_n_u32(0xffff_0000));
        [vreinterpretq_f32_u32(vshlq_n_u32::<16>(pairs)), vreinterpretq_f32_u32(odd)]
    }
}

impl PairOps for Neon {
    #[inline(always)]
    unsafe fn transpose(a: float32x4_t, b: float32x4_t) -> [float32x4_t; 2] {
        let (a, b) = (vreinterpretq_u16_f32(a), vreinterpretq_u16_f32(b));
        [vreinterpretq_f32_u16(vtrn1q_u16(a, b)), vreinterpretq_f32_u16(vtrn2q_u16(a, b))]
    }

    #[inline(always)]
    unsafe fn widen_fp8(from: *const u8) -> [float32x4_t; 2] {
        [widen_eight_fp8(from), widen_eight_fp8(from.add(8))]
    }

    #[inline(always)]
    unsafe fn widen_nibbles(
        from: *const u8,
        zero_points: [float32x4_t; 2],
        table: &Table,
    ) -> [float32x4_t; 2] {
        let zero_points =
            vuzp1q_u8(vreinterpretq_u8_f32(zero_points[0]), vreinterpretq_u8_f32(zero_points[1]));
        let nibbles = vcombine_u8(vand_u8(vld1_u8(from), vdup_n_u8(15)), vshr_n_u8::<4>(vld1_u8(from)));
        let places = vandq_u8(vsubq_u8(nibbles, zero_points), vdupq_n_u8(31));
        let (low, high) = (
            vqtbl2q_u8(vld1q_u8_x2(table[0].as_ptr()), places),
            vqtbl2q_u8(vld1q_u8_x2(table[1].as_ptr()), places),
        );
        [vreinterpretq_f32_u8(vzip1q_u8(low, high)), vreinterpretq_f32_u8(vzip2q_u8(low, high))]
    }
}

/// By way of F16, which has FP8's subnormal numbers in the same bits.
#[inline(always)]
unsafe fn widen_eight_fp8(from: *const u8) -> float32x4_t {
    let bits = vandq_u16(vreinterpretq_u16_s16(vshll_n_s8::<7>(vld1_s8(from.cast()))), vdupq_n_u16(0xbf80));
    let (first, second) = (
        vcvt_f32_f16(vreinterpret_f16_u16(vget_low_u16(bits))),
        vcvt_f32_f16(vreinterpret_f16_u16(vget_high_u16(bits))),
    );
    vreinterpretq_f32_u16(vuzp2q_u16(vreinterpretq_u16_f32(first), vreinterpretq_u16_f32(second)))
}
