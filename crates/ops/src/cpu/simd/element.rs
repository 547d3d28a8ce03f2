//! The formats that weights and the cache are stored in, and how a group of each is dequantized.

use half::{bf16, f16};

use super::{HALF, Simd};
use crate::{fp8_code, fp8_value};

pub trait Element: bytemuck::Pod + Send + Sync {
    const IS_BF16: bool = false;

    fn downcast(value: f32) -> Self;
    fn upcast(self) -> f32;

    /// Where number `index` of a group is kept.
    #[inline(always)]
    fn place(index: usize) -> usize {
        index
    }

    /// Numbers `lane..` and `HALF + lane..` of a group.
    ///
    /// # Safety
    /// The processor has `S`, `group` points at a whole group, and `lane + S::LANES <= HALF`.
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2];
}

impl Element for f32 {
    #[inline(always)]
    fn downcast(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn upcast(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both loads lie within the group, by the caller's promise.
        unsafe { [S::load_f32(group.add(lane)), S::load_f32(group.add(HALF + lane))] }
    }
}

impl Element for u8 {
    #[inline(always)]
    fn downcast(value: f32) -> Self {
        value as u8
    }

    #[inline(always)]
    fn upcast(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both loads lie within the group, by the caller's promise.
        unsafe { [S::load_u8(group.add(lane)), S::load_u8(group.add(HALF + lane))] }
    }
}

/// An FP8 number.
#[repr(transparent)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct E4m3(u8);

impl Element for E4m3 {
    #[inline(always)]
    fn downcast(value: f32) -> Self {
        Self(fp8_code(value))
    }

    #[inline(always)]
    fn upcast(self) -> f32 {
        fp8_value(self.0)
    }

    #[inline(always)]
    fn place(index: usize) -> usize {
        bf16::place(index)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the load lies within the group, by the caller's promise.
        unsafe {
            let [low, high] = S::load_fp8_pairs(group.add(2 * lane).cast());
            [
                S::mul_add(low, S::splat(256.0), S::splat(0.0)),
                S::mul_add(high, S::splat(256.0), S::splat(0.0)),
            ]
        }
    }
}

impl Element for f16 {
    /// Saturates: a masked key has weight 0, and 0 × infinity would spoil its neighbours' results.
    #[inline(always)]
    fn downcast(value: f32) -> Self {
        Self::from_f32(value.clamp(-65504.0, 65504.0))
    }

    #[inline(always)]
    fn upcast(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both loads lie within the group, by the caller's promise.
        unsafe { [S::load_f16(group.add(lane)), S::load_f16(group.add(HALF + lane))] }
    }
}

impl Element for bf16 {
    const IS_BF16: bool = true;

    #[inline(always)]
    fn downcast(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn upcast(self) -> f32 {
        self.to_f32()
    }

    /// The halves are interleaved, so that one load, a shift and a mask upcast both.
    #[inline(always)]
    fn place(index: usize) -> usize {
        index % HALF * 2 + index / HALF
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the load lies within the group, by the caller's promise.
        unsafe { S::load_bf16_pairs(group.add(2 * lane)) }
    }
}
