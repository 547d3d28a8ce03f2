//! How a run of a panel is stored, and how it is dequantized.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use half::f16;

use super::compress::HighBytes;
use super::simd::pairs::{Table, table};
use super::simd::{E4m3, Element, GROUP, HALF, PairOps, Simd};
use crate::FP4_VALUES;
use crate::quant::fp8_as_f16;

/// A panel is padded with zeros to a whole number of runs of this many inputs.
pub const RUN: usize = 16;

/// What the loads of a run need beside it.
#[repr(C, align(64))]
pub struct Staging {
    /// The run, half way to F32.
    halves: MaybeUninit<[[f16; GROUP]; RUN]>,
    /// The table of a compressed run.
    pub high_bytes: HighBytes,
}

impl Staging {
    pub const EMPTY: Self = Self { halves: MaybeUninit::uninit(), high_bytes: [0; _] };
}

pub trait Code: Clone + Send + Sync {
    type Unit: bytemuck::Pod + Send + Sync;
    const RUN_LEN: usize;
    const RUN_BYTES: usize = Self::RUN_LEN * size_of::<Self::Unit>();
    /// What the scales of a panel have to make up for, or `None` if it has no scales.
    const SHORTFALL: Option<f32> = None;
    /// The zero point of integer codes, unless the panel has its own.
    const MIDPOINT: Option<u8> = None;
    /// Whether each run has a [`Codebook`](super::compress::Codebook).
    const HAS_CODEBOOKS: bool = false;

    /// Comes before the loads of a run.
    ///
    /// # Safety
    /// `run` points at a whole run.
    #[inline(always)]
    unsafe fn stage<S: Simd>(_run: *const Self::Unit, _room: &mut Staging) {}

    /// One input's weights for the channels `lane..` and `HALF + lane..`.
    ///
    /// # Safety
    /// The processor has `S`, `run` points at a whole run that is `staged`, `input < RUN` and `lane + S::LANES <= HALF`.
    unsafe fn load<S: Simd>(
        run: *const Self::Unit,
        staged: &Staging,
        input: usize,
        lane: usize,
    ) -> [S::Vector; 2];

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

    /// Reorders a run that has been filled, for [`PairedCode::pairs`].
    fn arrange_pairs(_run: &mut [Self::Unit]) {}

    /// An unscaled weight, for an embedding.
    fn number(_run: &[Self::Unit], _staged: &Staging, _input: usize, _channel: usize) -> Option<f32> {
        None
    }
}

/// `a · b + offsets`
///
/// # Safety
/// The processor has `S`.
#[inline(always)]
pub unsafe fn affine<S: Simd>(a: [S::Vector; 2], [b, offsets]: [[S::Vector; 2]; 2]) -> [S::Vector; 2] {
    // SAFETY: by the caller's promise.
    unsafe { [S::mul_add(a[0], b[0], offsets[0]), S::mul_add(a[1], b[1], offsets[1])] }
}

#[derive(Clone)]
pub struct Plain<E>(PhantomData<E>);

impl<E: Element> Code for Plain<E> {
    type Unit = E;
    const RUN_LEN: usize = RUN * GROUP;

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const E, _: &Staging, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has a group for each input.
        unsafe { E::load::<S>(run.add(input * GROUP), lane) }
    }

    fn number(run: &[E], _: &Staging, input: usize, channel: usize) -> Option<f32> {
        Some(run[input * GROUP + E::place(channel)].upcast())
    }
}

#[derive(Clone)]
pub struct Fp8;

impl Code for Fp8 {
    type Unit = E4m3;
    const RUN_LEN: usize = RUN * GROUP;
    const SHORTFALL: Option<f32> = Some(256.0);

    #[inline(always)]
    fn arrange_pairs(run: &mut [E4m3]) {
        // Two inputs of 16 lanes of two halves, to four lanes at a time of two halves of two inputs.
        for step in run.as_chunks_mut::<{ 2 * GROUP }>().0 {
            let old = *step;
            *step =
                std::array::from_fn(|at| old[at % 2 * GROUP + (at / 16 * 4 + at % 8 / 2) * 2 + at / 8 % 2]);
        }
    }

    /// Narrow vectors would move the bits of half a vector at a time. Here they move whole ones.
    #[inline(always)]
    unsafe fn stage<S: Simd>(run: *const E4m3, room: &mut Staging) {
        if S::LANES < HALF {
            let halves = room.halves.as_mut_ptr().cast::<[f16; HALF]>();
            for input in 0..RUN {
                // SAFETY: the run and the room have a group for each input.
                unsafe {
                    let pairs = run.add(input * GROUP).cast::<[u16; HALF]>().read_unaligned();
                    let mut wide = [[f16::ZERO; HALF]; 2];
                    for lane in 0..HALF {
                        let [even, odd] = pairs[lane].to_ne_bytes();
                        (wide[0][lane], wide[1][lane]) = (fp8_as_f16(even), fp8_as_f16(odd));
                    }
                    halves.add(2 * input).write(wide[0]);
                    halves.add(2 * input + 1).write(wide[1]);
                }
            }
            // Or the compiler would keep them in registers, and cut those in halves again.
            std::hint::black_box(room);
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const E4m3, staged: &Staging, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both have a group for each input.
        unsafe {
            match S::LANES < HALF {
                true => f16::load::<S>(staged.halves.as_ptr().cast::<f16>().add(input * GROUP), lane),
                false => S::load_fp8_pairs(run.add(input * GROUP + 2 * lane).cast()),
            }
        }
    }
}

/// A run is one scale group. A byte has a channel of each half, and the FP8 scales follow the last input.
#[derive(Clone)]
pub struct Fp4;

impl Code for Fp4 {
    type Unit = u8;
    const RUN_LEN: usize = RUN * HALF + GROUP;
    const SHORTFALL: Option<f32> = Some(256.0);

    #[inline(always)]
    fn arrange_pairs(run: &mut [u8]) {
        interleave_inputs(run);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const u8, _: &Staging, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has half a group of bytes for each input.
        unsafe { S::load_fp4_pairs(run.add(input * HALF + lane)) }
    }

    #[inline(always)]
    unsafe fn refine<S: Simd>(run: *const u8, lane: usize, scales: [S::Vector; 2]) -> [S::Vector; 2] {
        // SAFETY: the run ends with a group of scales.
        unsafe {
            affine::<S>(S::load_fp8_pairs(run.add(RUN * HALF + 2 * lane)), [scales, [S::splat(0.0); 2]])
        }
    }
}

/// A byte has a channel of each half.
#[derive(Clone)]
pub struct Int4;

impl Code for Int4 {
    type Unit = u8;
    const RUN_LEN: usize = RUN * HALF;
    const SHORTFALL: Option<f32> = Some(1.0);
    const MIDPOINT: Option<u8> = Some(8);

    #[inline(always)]
    fn arrange_pairs(run: &mut [u8]) {
        interleave_inputs(run);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const u8, _: &Staging, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has half a group of bytes for each input.
        unsafe { S::load_u4_pairs(run.add(input * HALF + lane)) }
    }
}

#[derive(Clone)]
pub struct Int8;

impl Code for Int8 {
    type Unit = u8;
    const RUN_LEN: usize = RUN * GROUP;
    const SHORTFALL: Option<f32> = Some(1.0);
    const MIDPOINT: Option<u8> = Some(128);

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const u8, _: &Staging, input: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has a group for each input.
        unsafe { u8::load::<S>(run.add(input * GROUP), lane) }
    }
}

/// Puts the bytes of each two inputs side by side, in a run of nibbles.
#[inline(always)]
fn interleave_inputs(run: &mut [u8]) {
    for step in run[..RUN * HALF].as_chunks_mut::<GROUP>().0 {
        let old = *step;
        *step = std::array::from_fn(|at| old[at % 2 * HALF + at / 2]);
    }
}

/// Codes as a dot product of BF16 pairs takes them. BF16 holds each of them exactly, so their scales come afterwards.
///
/// # Safety
/// For both methods: the processor has the dot product of `S`, and `lane + S::LANES <= HALF`.
pub trait PairedCode: Code {
    /// Whether each run has scales of its own.
    const HAS_RUN_SCALES: bool = false;

    /// Those of the channels `lane..` and `HALF + lane..`, as [`Self::pairs`] wants them.
    #[inline(always)]
    unsafe fn zero_points<S: PairOps>(group: &[u8; GROUP], lane: usize) -> [S::Vector; 2] {
        // SAFETY: by the caller's promise.
        unsafe {
            [
                S::load_zero_points(group.as_ptr().add(lane)),
                S::load_zero_points(group.as_ptr().add(HALF + lane)),
            ]
        }
    }

    /// Of those channels, for the inputs `2 · step` and the next. `run` points at a whole run that has been arranged.
    unsafe fn pairs<S: PairOps>(
        run: *const Self::Unit,
        step: usize,
        lane: usize,
        zero_points: [S::Vector; 2],
    ) -> [S::Vector; 2];
}

impl PairedCode for Fp8 {
    #[inline(always)]
    unsafe fn pairs<S: PairOps>(
        run: *const E4m3,
        step: usize,
        lane: usize,
        _: [S::Vector; 2],
    ) -> [S::Vector; 2] {
        // SAFETY: the run has four bytes for each lane of each step.
        unsafe { S::widen_fp8(run.add(4 * (step * HALF + lane)).cast()) }
    }
}

impl PairedCode for Fp4 {
    const HAS_RUN_SCALES: bool = true;

    #[inline(always)]
    unsafe fn pairs<S: PairOps>(
        run: *const u8,
        step: usize,
        lane: usize,
        _: [S::Vector; 2],
    ) -> [S::Vector; 2] {
        const TABLE: Table = {
            let mut numbers = [0.0; 32];
            numbers.split_at_mut(16).0.copy_from_slice(&FP4_VALUES);
            table(numbers)
        };
        // SAFETY: the run has two bytes for each lane of each step.
        unsafe { S::widen_nibbles(run.add(2 * (step * HALF + lane)), [S::splat(0.0); 2], &TABLE) }
    }
}

impl PairedCode for Int4 {
    #[inline(always)]
    unsafe fn pairs<S: PairOps>(
        run: *const u8,
        step: usize,
        lane: usize,
        zero_points: [S::Vector; 2],
    ) -> [S::Vector; 2] {
        #[rustfmt::skip]
        const TABLE: Table = table([
            0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
            -16., -15., -14., -13., -12., -11., -10., -9., -8., -7., -6., -5., -4., -3., -2., -1.,
        ]);
        // SAFETY: the run has two bytes for each lane of each step.
        unsafe { S::widen_nibbles(run.add(2 * (step * HALF + lane)), zero_points, &TABLE) }
    }
}

impl PairedCode for Int8 {
    #[inline(always)]
    unsafe fn zero_points<S: PairOps>(group: &[u8; GROUP], lane: usize) -> [S::Vector; 2] {
        // SAFETY: by the caller's promise.
        unsafe { u8::load::<S>(group.as_ptr(), lane) }
    }

    #[inline(always)]
    unsafe fn pairs<S: PairOps>(
        run: *const u8,
        step: usize,
        lane: usize,
        zero_points: [S::Vector; 2],
    ) -> [S::Vector; 2] {
        // SAFETY: the run has a group for each input.
        unsafe {
            let minus_one = [S::splat(-1.0); 2];
            let even = affine::<S>(zero_points, [minus_one, u8::load::<S>(run.add(2 * step * GROUP), lane)]);
            let odd =
                affine::<S>(zero_points, [minus_one, u8::load::<S>(run.add((2 * step + 1) * GROUP), lane)]);
            // The high half of such an F32 is all of it.
            [S::transpose(even[0], odd[0])[1], S::transpose(even[1], odd[1])[1]]
        }
    }
}
