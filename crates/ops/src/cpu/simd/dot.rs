//! Dot products of BF16 pairs, which do two multiply-adds in each lane.
//!
//! A pair has the size of an F32, so [`Pairs`] poses as a [`Simd`] whose numbers are pairs. Only the sums are really F32.
#![allow(unsafe_op_in_unsafe_fn)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::marker::PhantomData;

use half::{bf16, f16};

#[cfg(target_arch = "x86_64")]
use super::amx;
use super::amx::{AmxKernel, Emulated, Instructions};
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
use super::pairs::unpack;
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::x86::Avx512;
use super::{Kernel, PairOps, Simd};

/// # Safety
/// For every method: the processor has the instruction.
trait Dot: PairOps {
    unsafe fn dot(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    /// Into the first-level cache, which is faster with dot products than the second.
    #[inline(always)]
    unsafe fn prefetch_near(_address: *const u8) {}
    /// In a function of its own, which is compiled for that instruction.
    unsafe fn run<K: Kernel>(kernel: K) -> K::Output;
}

#[cfg(target_arch = "x86_64")]
impl Dot for Avx512 {
    #[inline(always)]
    unsafe fn dot(a: __m512, b: __m512, sum: __m512) -> __m512 {
        use std::mem::transmute;

        _mm512_dpbf16_ps(sum, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
    }

    #[inline(always)]
    unsafe fn prefetch_near(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }

    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw,avx512vbmi,avx512bf16,avx2,fma,f16c")]
    unsafe fn run<K: Kernel>(kernel: K) -> K::Output {
        kernel.run::<Pairs<Self>>()
    }
}

#[cfg(target_arch = "aarch64")]
impl Dot for Neon {
    #[inline(always)]
    unsafe fn dot(a: Self::Vector, b: Self::Vector, mut sum: Self::Vector) -> Self::Vector {
        // Rust has no stable intrinsic for it.
        std::arch::asm!(
            ".arch_extension bf16", "bfdot {sum:v}.4s, {a:v}.8h, {b:v}.8h",
            sum = inout(vreg) sum, a = in(vreg) a, b = in(vreg) b, options(pure, nomem, nostack, preserves_flags),
        );
        sum
    }

    #[inline(never)]
    #[target_feature(enable = "bf16")]
    unsafe fn run<K: Kernel>(kernel: K) -> K::Output {
        kernel.run::<Pairs<Self>>()
    }
}

impl Dot for Portable {
    /// In the order of x86's instruction. A product of two BF16 numbers is exact.
    #[inline(always)]
    unsafe fn dot(a: [f32; 4], b: [f32; 4], sum: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|lane| {
            let (a, b) = (unpack(a[lane]), unpack(b[lane]));
            sum[lane] + a[1] * b[1] + a[0] * b[0]
        })
    }

    #[inline(never)]
    unsafe fn run<K: Kernel>(kernel: K) -> K::Output {
        kernel.run::<Pairs<Self>>()
    }
}

struct Pairs<S>(PhantomData<S>);

impl<S: Dot> Simd for Pairs<S> {
    type Vector = S::Vector;
    type Base = S;
    const PAIRS: bool = true;
    const FUSES: bool = S::FUSES;
    const LANES: usize = S::LANES;
    const ROWS: usize = S::ROWS;

    #[inline(always)]
    unsafe fn splat(value: f32) -> S::Vector {
        S::splat(value)
    }

    #[inline(always)]
    unsafe fn mul_add(a: S::Vector, b: S::Vector, sum: S::Vector) -> S::Vector {
        S::dot(a, b, sum)
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: S::Vector) {
        S::store(to, vector);
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> S::Vector {
        S::load_f32(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> S::Vector {
        S::load_f16(from)
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(from: *const bf16) -> [S::Vector; 2] {
        S::load_bf16_pairs(from)
    }

    #[inline(always)]
    unsafe fn apart<K: Kernel>(kernel: K) -> K::Output {
        S::run(kernel)
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        S::prefetch_near(address);
    }
}

#[derive(Clone, Copy, Debug)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

struct OnTiles<K, I>(K, PhantomData<I>);

impl<K: AmxKernel, I: Instructions> Kernel for OnTiles<K, I> {
    type Output = K::Output;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) -> K::Output {
        self.0.run::<S, I>()
    }
}

/// A matrix unit that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Amx {
    #[cfg(target_arch = "x86_64")]
    Native(Permitted),
    Emulated,
}

/// Only [`Bf16Dot::available`] makes one, once the processor and the system have allowed AMX.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy, Debug)]
pub(crate) struct Permitted(());

impl Amx {
    pub(crate) fn run<K: AmxKernel>(self, kernel: K) -> K::Output {
        // SAFETY: the instructions are permitted only where AVX512-BF16 is there too, and emulated ones run anywhere.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Native(_) => Avx512::run(OnTiles(kernel, PhantomData::<amx::Native>)),
                Self::Emulated => Portable::run(OnTiles(kernel, PhantomData::<Emulated>)),
            }
        }
    }
}

/// A dot product that this processor has, of vectors and perhaps of tiles.
#[derive(Clone, Copy, Debug)]
pub struct Bf16Dot(Set, Option<Amx>);

impl Bf16Dot {
    /// The same arithmetic in plain code, for tests on any processor.
    pub const PORTABLE: Self = Self(Set::Portable, None);
    /// The same for AMX.
    pub const EMULATED_AMX: Self = Self(Set::Portable, Some(Amx::Emulated));

    /// Fastest first, and without those two.
    pub fn available() -> Vec<Self> {
        let mut dots = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512bf16")
        {
            dots.extend(amx::is_available().then_some(Self(Set::Avx512, Some(Amx::Native(Permitted(()))))));
            dots.push(Self(Set::Avx512, None));
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("bf16") {
            dots.push(Self(Set::Neon, None));
        }
        dots
    }

    pub fn name(self) -> &'static str {
        if self.1.is_some() { "amx" } else { self.isa_name() }
    }

    pub(crate) fn amx(self) -> Option<Amx> {
        self.1
    }

    /// Whether its GEMMs round a quantized weight to BF16 after scaling it, as a GPU's do. Otherwise they scale their sums.
    pub fn rounds_dequantized_weights(self) -> bool {
        self.1.is_some()
    }

    /// That of the instruction set that it extends.
    pub fn isa_name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Set::Neon => "neon",
            Set::Portable => "portable",
        }
    }

    /// Than two multiply-adds in F32. That is measured only on AMD's processors, and is assumed of Arm's and of AMX.
    pub fn is_faster(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => self.1.is_some() || __cpuid(0).ebx.to_le_bytes() == *b"Auth",
            #[cfg(target_arch = "aarch64")]
            Set::Neon => true,
            Set::Portable => false,
        }
    }

    /// Whether its GEMMs are faster with compressed weights. That is measured only for AVX512-BF16, whose twin follows it.
    pub fn gains_by_compression(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "aarch64")]
            Set::Neon => false,
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => self.1.is_none(),
            Set::Portable => self.1.is_none(),
        }
    }

    /// The most rows whose sums fit the vector registers.
    pub(crate) fn rows(self) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Set::Avx512 => Avx512::ROWS,
            #[cfg(target_arch = "aarch64")]
            Set::Neon => Neon::ROWS,
            Set::Portable => Portable::ROWS,
        }
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: only `available` names an instruction, after finding it on this processor.
        unsafe {
            match self.0 {
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 => Avx512::run(kernel),
                #[cfg(target_arch = "aarch64")]
                Set::Neon => Neon::run(kernel),
                Set::Portable => Portable::run(kernel),
            }
        }
    }
}
