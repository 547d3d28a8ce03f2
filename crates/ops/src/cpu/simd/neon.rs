//! NEON, which every 64-bit Arm processor has. Each method is an instruction or two under the contract of
//! [`Simd`].
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::aarch64::*;

use half::{bf16, f16};

use super::Simd;

pub struct Neon;

impl Simd for Neon {
    type Vector = float32x4_t;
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
