//! Fetches a packed weight ahead of the passes over it, so that memory is busy while they compute.
//!
//! A pass asks for a little of each plane in turn. Asking for one whole run after another would leave three of the four
//! streams idle at any time.

use super::gemm::RUNS_AHEAD;
use super::memory::CACHE_LINE;
use super::pack::{PLANES, plane_of};
use super::simd::{Kernel, Simd};

/// That of one pass over some runs.
#[derive(Clone, Copy)]
pub struct Prefetch {
    /// In the first plane.
    pub(super) start: *const u8,
    pub(super) plane_bytes: usize,
    /// Of each plane, with each run.
    pub(super) bytes: usize,
}

impl Prefetch {
    /// For one of so many `passes` that share the work.
    #[inline(always)]
    pub fn shared(self, passes: usize) -> Self {
        Self { bytes: self.bytes.div_ceil(passes), ..self }
    }

    /// Returns that of a pass over these many runs, and becomes that of the next pass.
    #[inline(always)]
    pub fn take(&mut self, runs: usize) -> Self {
        std::mem::replace(self, Self { start: self.start.wrapping_add(runs * self.bytes), ..*self })
    }

    /// # Safety
    /// The processor has `S`.
    #[inline(always)]
    pub unsafe fn ask<S: Simd>(self, run: usize, turn: usize) {
        // The compiler would unroll a counted loop, for counts that never come.
        let (mut line, end) = (self.address(run, turn), self.address(run + 1, turn));
        while line < end {
            // SAFETY: by the caller's promise.
            unsafe { S::prefetch(line) };
            line = line.wrapping_add(CACHE_LINE);
        }
    }

    /// One run's share of every plane.
    ///
    /// # Safety
    /// The processor has `S`.
    #[inline(always)]
    pub unsafe fn ask_all<S: Simd>(self, run: usize) {
        for turn in 0..PLANES {
            // SAFETY: by the caller's promise.
            unsafe { self.ask::<S>(run, turn) };
        }
    }

    /// [`Self::ask`] without a loop, for at most two lines.
    ///
    /// # Safety
    /// The processor has `S`.
    #[inline(always)]
    pub unsafe fn ask_ends<S: Simd>(self, run: usize, turn: usize) {
        // SAFETY: by the caller's promise.
        unsafe {
            S::prefetch(self.address(run, turn));
            S::prefetch(self.address(run, turn).wrapping_add(self.bytes - 1));
        }
    }

    #[inline(always)]
    fn address(self, run: usize, turn: usize) -> *const u8 {
        self.start.wrapping_add(plane_of(turn) * self.plane_bytes + run * self.bytes)
    }
}

/// Asks to own so many numbers, which another core may have read last. The address need not be valid.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch_for_writing<T>(start: *const T, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..(len * size_of::<T>()).div_ceil(CACHE_LINE) {
        let address = start.wrapping_byte_add(line * CACHE_LINE).addr();
        // SAFETY: it changes no memory and cannot fault. A 64-bit processor without it takes it for a no-op.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Asks for activations that another core may have written. Its own prefetcher would fetch a few lines at a time.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch_for_reading(numbers: &[f32]) {
    #[cfg(target_arch = "x86_64")]
    for line in numbers.chunks(CACHE_LINE / size_of::<f32>()) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every 64-bit processor has it.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast()) };
    }
}

/// Asks for what no earlier pass has: the runs with which a thread's first panel begins.
pub struct Head(pub Prefetch);

impl Kernel for Head {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        for run in 0..RUNS_AHEAD {
            // SAFETY: the caller vouches for `S`.
            unsafe { self.0.ask_all::<S>(run) };
        }
    }
}
