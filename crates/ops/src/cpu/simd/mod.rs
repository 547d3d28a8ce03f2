//! One vector interface over each instruction set, and the switch that picks a set at run time.
//!
//! A kernel is written once, as a [`Kernel`], and [`Isa::run`] compiles it for every set. All that a kernel
//! calls is `#[inline(always)]`, because a function that is not inlined is compiled without those features.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use half::{bf16, f16};

use crate::narrow::fp8_as_f16;
use crate::{FP4_VALUES, fp8_code, fp8_value};

/// Numbers are stored in groups of 32, which load as two halves of 16 lanes.
pub const GROUP: usize = 32;
pub const HALF: usize = GROUP / 2;
/// The most that any set's [`Simd::ROWS`] may be.
pub const MAX_ROWS: usize = 12;

/// # Safety
/// For every method: the processor has the instruction set, and pointers are valid for `LANES` lanes.
pub trait Simd {
    type Vector: Copy;
    const LANES: usize;
    /// How many rows of two accumulators fit in the registers.
    const ROWS: usize;

    unsafe fn splat(value: f32) -> Self::Vector;
    /// `a · b + sum`
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    unsafe fn store(to: *mut f32, vector: Self::Vector);
    unsafe fn load_f32(from: *const f32) -> Self::Vector;
    unsafe fn load_f16(from: *const f16) -> Self::Vector;
    /// The even and the odd ones of `2 · LANES` numbers.
    unsafe fn load_bf16_pairs(from: *const bf16) -> [Self::Vector; 2];

    /// FP8 numbers, 256 times too small.
    #[inline(always)]
    unsafe fn load_fp8(from: *const u8) -> Self::Vector {
        let mut wide = [f16::ZERO; HALF];
        // SAFETY: by the caller's promise, and no set has more lanes than `wide`.
        unsafe {
            for (lane, wide) in wide[..Self::LANES].iter_mut().enumerate() {
                *wide = fp8_as_f16(*from.add(lane));
            }
            Self::load_f16(wide.as_ptr())
        }
    }

    /// The FP4 numbers in the low nibbles, and those in the high ones.
    #[inline(always)]
    unsafe fn load_fp4_pairs(from: *const u8) -> [Self::Vector; 2] {
        let mut wide = [[0.0; HALF]; 2];
        // SAFETY: as above.
        unsafe {
            for (lane, &codes) in std::slice::from_raw_parts(from, Self::LANES).iter().enumerate() {
                let codes = usize::from(codes);
                (wide[0][lane], wide[1][lane]) = (FP4_VALUES[codes & 15], FP4_VALUES[codes >> 4]);
            }
            [Self::load_f32(wide[0].as_ptr()), Self::load_f32(wide[1].as_ptr())]
        }
    }

    /// Asks for a cache line. The address need not be valid.
    #[inline(always)]
    unsafe fn prefetch(_address: *const u8) {}
}

/// A stored number format.
pub trait Element: bytemuck::Pod + Send + Sync {
    fn narrow(value: f32) -> Self;
    fn widen(self) -> f32;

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
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both loads lie within the group, by the caller's promise.
        unsafe { [S::load_f32(group.add(lane)), S::load_f32(group.add(HALF + lane))] }
    }
}

/// An FP8 number.
#[repr(transparent)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct E4m3(u8);

impl Element for E4m3 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self(fp8_code(value))
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        fp8_value(self.0)
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both loads lie within the group, by the caller's promise.
        unsafe {
            let (low, high) =
                (S::load_fp8(group.add(lane).cast()), S::load_fp8(group.add(HALF + lane).cast()));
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
    fn narrow(value: f32) -> Self {
        Self::from_f32(value.clamp(-65504.0, 65504.0))
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(group: *const Self, lane: usize) -> [S::Vector; 2] {
        // SAFETY: both loads lie within the group, by the caller's promise.
        unsafe { [S::load_f16(group.add(lane)), S::load_f16(group.add(HALF + lane))] }
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }

    /// The halves are interleaved, so that one load, a shift and a mask widen both.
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

/// The step that every product is made of: `sums[r] += x[r · stride] · columns` for each row `r`.
///
/// # Safety
/// The processor has `S`, and `x` is valid at each of those offsets.
#[inline(always)]
pub unsafe fn accumulate<S: Simd, const ROWS: usize>(
    sums: &mut [[S::Vector; 2]; ROWS],
    x: *const f32,
    stride: usize,
    columns: [S::Vector; 2],
) {
    for (row, sum) in sums.iter_mut().enumerate() {
        // SAFETY: by the caller's promise.
        unsafe {
            let factor = S::splat(*x.add(row * stride));
            *sum = [S::mul_add(factor, columns[0], sum[0]), S::mul_add(factor, columns[1], sum[1])];
        }
    }
}

/// Evaluates `$body` with the run-time count `$rows`, in `1..=$simd::ROWS`, as the constant `$name`.
macro_rules! with_rows {
    ($simd:ident, $rows:expr, $name:ident => $body:expr) => {
        with_rows!($simd, $rows, $name => $body; 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    ($simd:ident, $rows:expr, $name:ident => $body:expr; $($count:literal)*) => {
        match $rows {
            $($count if const { $count <= $simd::ROWS } => {
                const $name: usize = $count;
                $body
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
pub(crate) use with_rows;

pub trait Kernel {
    type Output;

    /// # Safety
    /// The processor has `S`.
    unsafe fn run<S: Simd>(self) -> Self::Output;
}

/// Plain code for the compiler to vectorise. The closure must be marked `#[inline(always)]`; it is `Fn`
/// because the shim that calls such a closure as `FnOnce` is not inlined.
impl<T, F: Fn() -> T> Kernel for F {
    type Output = T;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) -> T {
        self()
    }
}

#[derive(Clone, Copy, Debug)]
enum Set {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa {
    set: Set,
    name: &'static str,
    rows: usize,
}

impl Isa {
    fn new<S: Simd>(set: Set, name: &'static str) -> Self {
        Self { set, name, rows: S::ROWS }
    }

    /// Fastest first. Never empty.
    pub fn available() -> Vec<Self> {
        let mut sets = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            if is_x86_feature_detected!("avx512f") {
                sets.push(Self::new::<x86::Avx512>(Set::Avx512, "avx512"));
            }
            sets.push(Self::new::<x86::Avx2>(Set::Avx2, "avx2"));
        }
        #[cfg(target_arch = "aarch64")]
        sets.push(Self::new::<neon::Neon>(Set::Neon, "neon"));
        sets.push(Self::new::<portable::Portable>(Set::Portable, "portable"));
        sets
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    /// The most rows in one tile of a product.
    pub(crate) fn rows(self) -> usize {
        self.rows
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        // SAFETY: only `available` makes an `Isa`, after finding the set on this processor.
        unsafe {
            match self.set {
                #[cfg(target_arch = "x86_64")]
                Set::Avx512 => x86::run_avx512(kernel),
                #[cfg(target_arch = "x86_64")]
                Set::Avx2 => x86::run_avx2(kernel),
                #[cfg(target_arch = "aarch64")]
                Set::Neon => kernel.run::<neon::Neon>(),
                Set::Portable => kernel.run::<portable::Portable>(),
            }
        }
    }
}
