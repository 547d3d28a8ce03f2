//! One vector interface over each instruction set, and the switch that picks a set at run time.
//!
//! A kernel is written once, as a [`Kernel`], and [`Isa::run`] compiles it for every set. All that a kernel
//! calls is `#[inline(always)]`, because a function that is not inlined is compiled without those features.

pub mod amx;
pub mod dot;
mod element;
#[cfg(target_arch = "aarch64")]
mod neon;
pub mod pairs;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use half::{bf16, f16};

pub use self::element::{E4m3, Element};
pub use self::pairs::PairOps;
use crate::FP4_VALUES;
use crate::quant::fp8_as_f16;

/// Numbers are stored in groups of 32, which load as two halves of 16 lanes.
pub const GROUP: usize = 32;
pub const HALF: usize = GROUP / 2;
/// The most that any set's [`Simd::ROWS`] may be.
pub const MAX_ROWS: usize = 12;

/// # Safety
/// For every method: the processor has the instruction set, and pointers are valid for `LANES` lanes.
pub trait Simd: Sized {
    type Vector: Copy;
    /// The set whose numbers are F32. That is this one, unless its numbers are pairs of BF16.
    type Base: PairOps<Vector = Self::Vector>;
    const PAIRS: bool = false;
    const LANES: usize;
    /// How many rows of two accumulators fit in the registers.
    const ROWS: usize;
    /// Whether a fused multiply-add is one instruction.
    const FUSES: bool = true;

    unsafe fn splat(value: f32) -> Self::Vector;
    /// `a · b + sum`
    unsafe fn mul_add(a: Self::Vector, b: Self::Vector, sum: Self::Vector) -> Self::Vector;
    unsafe fn store(to: *mut f32, vector: Self::Vector);
    unsafe fn load_f32(from: *const f32) -> Self::Vector;
    unsafe fn load_f16(from: *const f16) -> Self::Vector;
    /// The even and the odd ones of `2 · LANES` numbers.
    unsafe fn load_bf16_pairs(from: *const bf16) -> [Self::Vector; 2];

    /// The same of FP8 numbers, 256 times too small.
    #[inline(always)]
    unsafe fn load_fp8_pairs(from: *const u8) -> [Self::Vector; 2] {
        let mut wide = [[f16::ZERO; HALF]; 2];
        // SAFETY: by the caller's promise, and no set has more lanes than `wide`.
        unsafe {
            for (index, &code) in std::slice::from_raw_parts(from, 2 * Self::LANES).iter().enumerate() {
                wide[index % 2][index / 2] = fp8_as_f16(code);
            }
            [Self::load_f16(wide[0].as_ptr()), Self::load_f16(wide[1].as_ptr())]
        }
    }

    /// The FP4 numbers in the low nibbles, and those in the high ones.
    #[inline(always)]
    unsafe fn load_fp4_pairs(from: *const u8) -> [Self::Vector; 2] {
        // SAFETY: by the caller's promise.
        unsafe {
            [0, 4]
                .map(|shift| convert_bytes::<Self>(from, |byte| FP4_VALUES[usize::from(byte >> shift & 15)]))
        }
    }

    /// The same of unsigned integers.
    #[inline(always)]
    unsafe fn load_u4_pairs(from: *const u8) -> [Self::Vector; 2] {
        // SAFETY: by the caller's promise.
        unsafe { [0, 4].map(|shift| convert_bytes::<Self>(from, |byte| f32::from(byte >> shift & 15))) }
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self::Vector {
        // SAFETY: by the caller's promise.
        unsafe { convert_bytes::<Self>(from, f32::from) }
    }

    /// Runs a loop that needs every register as a function of its own. Within a large one, some would spill.
    #[inline(never)]
    unsafe fn apart<K: Kernel>(kernel: K) -> K::Output {
        // SAFETY: by the caller's promise.
        unsafe { kernel.run::<Self>() }
    }

    /// Asks for a cache line. The address need not be valid.
    #[inline(always)]
    unsafe fn prefetch(_address: *const u8) {}
}

/// # Safety
/// The processor has `S`, and `from` is valid for its lanes.
#[inline(always)]
unsafe fn convert_bytes<S: Simd>(from: *const u8, convert: impl Fn(u8) -> f32) -> S::Vector {
    let mut wide = [0.0; HALF];
    // SAFETY: by the caller's promise, and no set has more lanes than `wide`.
    unsafe {
        for (wide, &byte) in wide.iter_mut().zip(std::slice::from_raw_parts(from, S::LANES)) {
            *wide = convert(byte);
        }
        S::load_f32(wide.as_ptr())
    }
}

/// # Safety
/// The processor has `S`, and `to` is a lane of a group's first half.
#[inline(always)]
pub unsafe fn store_halves<S: Simd>(to: *mut f32, [low, high]: [S::Vector; 2]) {
    // SAFETY: by the caller's promise.
    unsafe {
        S::store(to, low);
        S::store(to.add(HALF), high);
    }
}

/// The step that every GEMM is made of: `sums[r] += x[r · stride] · columns` for each row `r`.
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
    lanes: usize,
}

impl Isa {
    fn new<S: Simd>(set: Set, name: &'static str) -> Self {
        Self { set, name, rows: S::ROWS, lanes: S::LANES }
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

    /// The most rows in one tile of a GEMM.
    pub(crate) fn rows(self) -> usize {
        self.rows
    }

    pub(crate) fn lanes(self) -> usize {
        self.lanes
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
