//! How a run of a panel is stored, and how it is widened.

use std::marker::PhantomData;

use super::pack::RUN;
use super::simd::{Element, GROUP, HALF, Simd};

pub trait Code: Send + Sync {
    type Unit: bytemuck::Pod + Send + Sync;
    const RUN_LEN: usize;
    /// What the scales of a panel have to make up for, or `None` if it has no scales.
    const SHORTFALL: Option<f32> = None;

    /// One input's weights for the channels `lane..` and `HALF + lane..`.
    ///
    /// # Safety
    /// The processor has `S`, `run` points at a whole run, `input < RUN` and `lane + S::LANES <= HALF`.
    unsafe fn load<S: Simd>(run: *const Self::Unit, input: usize, lane: usize) -> [S::Vector; 2];

    /// Those channels' `scales` from the panel, times any that the run has itself.
    ///
    /// # Safety
    /// As for [`Self::load`].
    #[inline(always)]
    unsafe fn refine<S: Simd>(
        _run: *const Self::Unit,
        _lane: usize,
        scales: [S::Vector; 2],
    ) -> [S::Vector; 2] {
        scales
    }

    /// An unscaled weight, for an embedding.
    fn number(_run: &[Self::Unit], _input: usize, _channel: usize) -> Option<f32> {
        None
    }
}

/// # Safety
/// The processor has `S`.
#[inline(always)]
pub unsafe fn times<S: Simd>(a: [S::Vector; 2], b: [S::Vector; 2]) -> [S::Vector; 2] {
    // SAFETY: by the caller's promise.
    unsafe { [S::mul_add(a[0], b[0], S::splat(0.0)), S::mul_add(a[1], b[1], S::splat(0.0))] }
}

pub struct Plain<E>(PhantomData<E>);

impl<E: Element> Code for Plain<E> {
    type Unit = E;
    const RUN_LEN: usize = RUN * GROUP;

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const E, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has a group for each input.
        unsafe { E::load::<S>(run.add(input * GROUP), lane) }
    }

    fn number(run: &[E], input: usize, channel: usize) -> Option<f32> {
        Some(run[input * GROUP + E::place(channel)].widen())
    }
}

pub struct Fp8;

impl Code for Fp8 {
    type Unit = u8;
    const RUN_LEN: usize = RUN * GROUP;
    const SHORTFALL: Option<f32> = Some(256.0);

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const u8, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has a group for each input.
        unsafe {
            [S::load_fp8(run.add(input * GROUP + lane)), S::load_fp8(run.add(input * GROUP + HALF + lane))]
        }
    }
}

/// A run is one scale group. A byte has a channel of each half, and the FP8 scales follow the last input.
pub struct Fp4;

impl Code for Fp4 {
    type Unit = u8;
    const RUN_LEN: usize = RUN * HALF + GROUP;
    const SHORTFALL: Option<f32> = Some(256.0);

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const u8, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has half a group of bytes for each input.
        unsafe { S::load_fp4_pairs(run.add(input * HALF + lane)) }
    }

    #[inline(always)]
    unsafe fn refine<S: Simd>(run: *const u8, lane: usize, scales: [S::Vector; 2]) -> [S::Vector; 2] {
        // SAFETY: the run ends with a group of scales.
        unsafe { times::<S>(Fp8::load::<S>(run.add(RUN * HALF), 0, lane), scales) }
    }
}
