//! Intel's AMX: eight tile registers of up to 16 rows by 64 bytes, and a product of tiles of BF16 pairs.
//!
//! [`Accumulator`] gives the registers their roles. [`Emulated`] stands in for the instructions on any processor, and panics
//! where they would fault.
#![allow(unsafe_op_in_unsafe_fn)]

use super::pairs::unpack;
use super::{HALF, Simd};

/// Of a tile register. A row has as many F32 numbers, or pairs.
const SIDE: usize = HALF;
/// Two tiles' worth.
pub const AMX_ROWS: usize = 2 * SIDE;

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Config {
    palette: u8,
    reserved: [u8; 15],
    /// For each register. One that is not used has zeros.
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

const _: () = assert!(size_of::<Config>() == 64);

/// Rows of [`SIDE`] numbers in memory: the first one's place, and how many numbers on each next one is.
pub type Rows = (*const f32, usize);

/// # Safety
/// For every method: the processor and the system allow the instruction, the registers are configured, and memory has as many
/// rows as its register.
pub trait Instructions {
    fn new() -> Self;
    /// It also clears all registers.
    unsafe fn configure(&mut self, config: &Config);
    unsafe fn zero<const TILE: usize>(&mut self);
    unsafe fn load<const TILE: usize>(&mut self, from: Rows);
    unsafe fn store<const TILE: usize>(&mut self, to: *mut f32, stride: usize);
    /// `SUMS += X · COLUMNS`, where row `k` of `COLUMNS` has each column's pair `k`.
    unsafe fn dot<const SUMS: usize, const X: usize, const COLUMNS: usize>(&mut self);
}

#[cfg(target_arch = "x86_64")]
pub use self::native::{Native, is_available};

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::asm;
    use std::arch::x86_64::__cpuid_count;

    use super::{Config, Instructions, Rows};

    /// Rust has no stable intrinsics for AMX. The compiler never uses the tile registers, so they keep their contents from
    /// one `asm!` to the next.
    pub struct Native {
        is_configured: bool,
    }

    /// Also asks Linux for the registers, which a process has to do before it uses them. The processor has AVX-512.
    pub fn is_available() -> bool {
        const BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
        const ARCH_PRCTL: i64 = 158;
        const ARCH_REQ_XCOMP_PERM: u64 = 0x1023;
        const XFEATURE_XTILEDATA: u64 = 18;

        if !cfg!(target_os = "linux") || __cpuid_count(7, 0).edx & BF16_AND_TILE != BF16_AND_TILE {
            return false;
        }
        let mut result = ARCH_PRCTL;
        // SAFETY: this call touches no memory, and changes only what the process may execute.
        unsafe {
            asm!(
                "syscall", inout("rax") result, in("rdi") ARCH_REQ_XCOMP_PERM, in("rsi") XFEATURE_XTILEDATA,
                out("rcx") _, out("r11") _, options(nostack),
            );
        }
        result == 0
    }

    impl Instructions for Native {
        #[inline(always)]
        fn new() -> Self {
            Self { is_configured: false }
        }

        #[inline(always)]
        unsafe fn configure(&mut self, config: &Config) {
            asm!("ldtilecfg [{}]", in(reg) config, options(nostack, readonly, preserves_flags));
            self.is_configured = true;
        }

        #[inline(always)]
        unsafe fn zero<const TILE: usize>(&mut self) {
            asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags));
        }

        #[inline(always)]
        unsafe fn load<const TILE: usize>(&mut self, (from, stride): Rows) {
            asm!(
                "tileloadd tmm{}, [{} + 4 * {}]", const TILE, in(reg) from, in(reg) stride,
                options(nostack, readonly, preserves_flags),
            );
        }

        #[inline(always)]
        unsafe fn store<const TILE: usize>(&mut self, to: *mut f32, stride: usize) {
            asm!(
                "tilestored [{} + 4 * {}], tmm{}", in(reg) to, in(reg) stride, const TILE,
                options(nostack, preserves_flags),
            );
        }

        #[inline(always)]
        unsafe fn dot<const SUMS: usize, const X: usize, const COLUMNS: usize>(&mut self) {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const X, const COLUMNS,
                options(nostack, nomem, preserves_flags),
            );
        }
    }

    /// Or each switch of threads would save 8 KiB of registers.
    impl Drop for Native {
        #[inline(always)]
        fn drop(&mut self) {
            if self.is_configured {
                // SAFETY: an AMX instruction has already run.
                unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
            }
        }
    }
}

/// The instructions as Intel's manual defines them, but that it keeps subnormal numbers.
pub struct Emulated([Vec<[f32; SIDE]>; 8]);

impl Emulated {
    fn tile(&mut self, tile: usize) -> &mut [[f32; SIDE]] {
        assert!(!self.0[tile].is_empty(), "tmm{tile} is not configured");
        &mut self.0[tile]
    }
}

impl Instructions for Emulated {
    fn new() -> Self {
        Self(Default::default())
    }

    unsafe fn configure(&mut self, config: &Config) {
        assert!(config.palette == 1 && config.reserved == [0; 15]);
        for (tile, (rows, row_bytes)) in config.rows.into_iter().zip(config.row_bytes).enumerate() {
            assert!((rows, row_bytes) == (0, 0) || (tile < 8 && (1..=16).contains(&rows) && row_bytes == 64));
        }
        self.0 = std::array::from_fn(|tile| vec![[0.0; SIDE]; config.rows[tile].into()]);
    }

    unsafe fn zero<const TILE: usize>(&mut self) {
        self.tile(TILE).fill([0.0; SIDE]);
    }

    unsafe fn load<const TILE: usize>(&mut self, (from, stride): Rows) {
        for (index, row) in self.tile(TILE).iter_mut().enumerate() {
            *row = from.add(index * stride).cast::<[f32; SIDE]>().read();
        }
    }

    unsafe fn store<const TILE: usize>(&mut self, to: *mut f32, stride: usize) {
        for (index, row) in self.tile(TILE).iter().enumerate() {
            to.add(index * stride).cast::<[f32; SIDE]>().write(*row);
        }
    }

    unsafe fn dot<const SUMS: usize, const X: usize, const COLUMNS: usize>(&mut self) {
        let [sums, x, columns] = self.0.get_disjoint_mut([SUMS, X, COLUMNS]).expect("the three tiles differ");
        assert!(!sums.is_empty() && sums.len() == x.len() && columns.len() == SIDE, "the tiles do not fit");
        for (sums, x) in sums.iter_mut().zip(x) {
            // The first numbers of the pairs are summed apart from the second ones.
            let mut parts = [[0.0; 2]; SIDE];
            for (x, pairs) in x.map(unpack).into_iter().zip(&*columns) {
                for (part, pair) in parts.iter_mut().zip(pairs.map(unpack)) {
                    *part = [part[0] + x[0] * pair[0], part[1] + x[1] * pair[1]];
                }
            }
            sums.iter_mut().zip(parts).for_each(|(sum, [first, second])| *sum += first + second);
        }
    }
}

/// The sums of up to [`AMX_ROWS`] rows by 32 columns. No row's sums depend on another row.
///
/// Registers 0 and 1 have those of the upper 16 rows, and 2 and 3 those of the lower ones. 4 and 5 have those rows' inputs,
/// and 6 and 7 the columns'.
pub struct Accumulator<I> {
    unit: I,
    rows: usize,
}

impl<I: Instructions> Accumulator<I> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { unit: I::new(), rows: 0 }
    }

    /// Starts the sums of these many rows, from `earlier` ones or from zeros.
    ///
    /// # Safety
    /// The processor and the system allow `I`, and `earlier` has those rows of 32 numbers.
    #[inline(always)]
    pub unsafe fn begin(&mut self, rows: usize, earlier: Option<Rows>) {
        assert!((1..=AMX_ROWS).contains(&rows));
        let unit = &mut self.unit;
        if std::mem::replace(&mut self.rows, rows) != rows {
            let (upper, lower) = (rows.min(SIDE), rows.saturating_sub(SIDE));
            let mut config = Config { palette: 1, ..Config::default() };
            for (tile, rows) in [upper, upper, lower, lower, upper, lower, SIDE, SIDE].into_iter().enumerate()
            {
                (config.rows[tile], config.row_bytes[tile]) = (rows as u8, if rows > 0 { 64 } else { 0 });
            }
            unit.configure(&config);
        }
        if let Some((from, stride)) = earlier {
            unit.load::<0>((from, stride));
            unit.load::<1>((from.add(SIDE), stride));
            if rows > SIDE {
                unit.load::<2>((from.add(SIDE * stride), stride));
                unit.load::<3>((from.add(SIDE * stride + SIDE), stride));
            }
        } else {
            unit.zero::<0>();
            unit.zero::<1>();
            if rows > SIDE {
                unit.zero::<2>();
                unit.zero::<3>();
            }
        }
    }

    /// Adds the products of 16 pairs of each row of `x` with 16 pairs of each column. The columns come in two halves.
    ///
    /// # Safety
    /// The sums have been begun, `x` has their rows, and each half has 16 rows.
    #[inline(always)]
    pub unsafe fn add(&mut self, (x, stride): Rows, [left, right]: [Rows; 2]) {
        let unit = &mut self.unit;
        unit.load::<4>((x, stride));
        unit.load::<6>(left);
        unit.dot::<0, 4, 6>();
        unit.load::<7>(right);
        unit.dot::<1, 4, 7>();
        if self.rows > SIDE {
            unit.load::<5>((x.add(SIDE * stride), stride));
            unit.dot::<2, 5, 6>();
            unit.dot::<3, 5, 7>();
        }
    }

    /// # Safety
    /// The sums have been begun, and `to` has room for their rows of 32 numbers.
    #[inline(always)]
    pub unsafe fn store(&mut self, to: *mut f32, stride: usize) {
        self.unit.store::<0>(to, stride);
        self.unit.store::<1>(to.add(SIDE), stride);
        if self.rows > SIDE {
            self.unit.store::<2>(to.add(SIDE * stride), stride);
            self.unit.store::<3>(to.add(SIDE * stride + SIDE), stride);
        }
    }
}

/// 16 groups of pairs, one after another, as [`Accumulator::add`] takes its columns.
#[inline(always)]
pub fn halves(groups: *const f32) -> [Rows; 2] {
    [(groups, 2 * SIDE), (groups.wrapping_add(SIDE), 2 * SIDE)]
}

/// Like a [`super::Kernel`], for work that has both tiles and vectors of pairs.
pub trait AmxKernel {
    type Output;

    /// # Safety
    /// The processor has `S`, and it and the system allow `I`.
    unsafe fn run<S: Simd, I: Instructions>(self) -> Self::Output;
}
