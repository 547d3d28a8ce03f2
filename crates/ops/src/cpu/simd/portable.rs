//! Arrays, for any other processor. Each method is a plain access under the contract of [`Simd`].
#![allow(unsafe_op_in_unsafe_fn)]

use std::array::from_fn;

use half::{bf16, f16};

use super::{PairOps, Simd};

pub struct Portable;

impl Simd for Portable {
    type Vector = [f32; 4];
    type Base = Self;
    const LANES: usize = 4;
    const ROWS: usize = 4;
    const FUSES: bool = false;

    #[inline(always)]
    unsafe fn splat(value: f32) -> [f32; 4] {
        [value; 4]
    }

    /// Rounds twice: without the instruction, a fused multiply-add is a slow library call.
    #[inline(always)]
    unsafe fn mul_add(a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        from_fn(|lane| a[lane] * b[lane] + sum[lane])
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: [f32; 4]) {
        to.cast::<[f32; 4]>().write(vector);
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> [f32; 4] {
        from.cast::<[f32; 4]>().read()
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> [f32; 4] {
        from.cast::<[f16; 4]>().read().map(f16::to_f32)
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(from: *const bf16) -> [[f32; 4]; 2] {
        let pairs = from.cast::<[[u16; 2]; 4]>().read();
        from_fn(|half| from_fn(|lane| f32::from_bits(u32::from(pairs[lane][half]) << 16)))
    }
}

impl PairOps for Portable {}
