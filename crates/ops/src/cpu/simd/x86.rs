//! AVX-512 and AVX2. Each method is an instruction or two under the contract of [`Simd`].
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::pairs::{Table, table};
use super::{Kernel, PairOps, Simd};
use crate::FP4_VALUES;

/// Where an F16 has the sign, exponent and mantissa of an FP8 number.
const FP8_BITS: i16 = 0xbf80_u16 as i16;
/// The factors of a pair of bytes that drop the high one, and move the low one to those bits with its sign.
const LOW_BYTE_UP: i16 = 1 << 7;
const HIGH_HALF: i32 = 0xffff_0000_u32 as i32;
const NIBBLES: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

#[inline(never)]
#[target_feature(enable = "avx512f,avx2,fma,f16c")]
pub unsafe fn run_avx512<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx512>()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub unsafe fn run_avx2<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Avx2>()
}

#[inline(always)]
unsafe fn look_up_nibbles(from: *const u8, table: &[f32; 16]) -> [__m512; 2] {
    let (bytes, table) =
        (_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())), _mm512_loadu_ps(table.as_ptr()));
    [_mm512_permutexvar_ps(bytes, table), _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(bytes), table)]
}

pub struct Avx512;

impl Simd for Avx512 {
    type Vector = __m512;
    type Base = Self;
    const LANES: usize = 16;
    const ROWS: usize = 12;

    #[inline(always)]
    unsafe fn splat(value: f32) -> __m512 {
        _mm512_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m512, b: __m512, sum: __m512) -> __m512 {
        _mm512_fmadd_ps(a, b, sum)
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: __m512) {
        _mm512_storeu_ps(to, vector);
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(from: *const bf16) -> [__m512; 2] {
        let pairs = _mm512_loadu_si512(from.cast());
        let odd = _mm512_and_si512(pairs, _mm512_set1_epi32(HIGH_HALF));
        [_mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)), _mm512_castsi512_ps(odd)]
    }

    #[inline(always)]
    unsafe fn load_fp8_pairs(from: *const u8) -> [__m512; 2] {
        let (pairs, bits) = (_mm256_loadu_si256(from.cast()), _mm256_set1_epi16(FP8_BITS));
        let (even, odd) =
            (_mm256_maddubs_epi16(_mm256_set1_epi16(LOW_BYTE_UP), pairs), _mm256_srai_epi16::<1>(pairs));
        [_mm512_cvtph_ps(_mm256_and_si256(even, bits)), _mm512_cvtph_ps(_mm256_and_si256(odd, bits))]
    }

    #[inline(always)]
    unsafe fn load_fp4_pairs(from: *const u8) -> [__m512; 2] {
        look_up_nibbles(from, &FP4_VALUES)
    }

    #[inline(always)]
    unsafe fn load_u4_pairs(from: *const u8) -> [__m512; 2] {
        look_up_nibbles(from, &NIBBLES)
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> __m512 {
        _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())))
    }

    #[inline(always)]
    unsafe fn apart<K: Kernel>(kernel: K) -> K::Output {
        run_avx512(kernel)
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}

/// Of the codes without their sign, 256 times too small.
const FP8_TABLE: [[u8; 128]; 2] = {
    let (mut numbers, mut code) = ([0.0; 128], 0);
    while code < numbers.len() {
        numbers[code] = f16::from_bits((code as u16) << 7).to_f32_const();
        code += 1;
    }
    table(numbers)
};

impl PairOps for Avx512 {
    #[inline(always)]
    unsafe fn load_rounded(from: *const f32) -> __m512 {
        std::mem::transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(
            Self::load_f32(from.add(Self::LANES)),
            Self::load_f32(from),
        ))
    }

    #[inline(always)]
    unsafe fn round_together(first: __m512, second: __m512) -> __m512 {
        let half = _mm512_set1_epi32(0x8000);
        let (first, second) = (
            _mm512_add_epi32(_mm512_castps_si512(first), half),
            _mm512_add_epi32(_mm512_castps_si512(second), half),
        );
        Self::transpose(_mm512_castsi512_ps(first), _mm512_castsi512_ps(second))[1]
    }

    #[inline(always)]
    unsafe fn transpose(a: __m512, b: __m512) -> [__m512; 2] {
        const SECONDS: u32 = 0xaaaa_aaaa;
        let (a, b) = (_mm512_castps_si512(a), _mm512_castps_si512(b));
        [
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(SECONDS, a, _mm512_slli_epi32::<16>(b))),
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(SECONDS, _mm512_srli_epi32::<16>(a), b)),
        ]
    }

    #[inline(always)]
    unsafe fn widen_fp8(from: *const u8) -> [__m512; 2] {
        let ([low_a, low_b, high_a, high_b], codes) =
            (std::mem::transmute::<[[u8; 128]; 2], [__m512i; 4]>(FP8_TABLE), _mm512_loadu_si512(from.cast()));
        let (low, signs) = (
            _mm512_permutex2var_epi8(low_a, codes, low_b),
            _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN)),
        );
        let high = _mm512_or_si512(_mm512_permutex2var_epi8(high_a, codes, high_b), signs);
        [
            _mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high)),
            _mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high)),
        ]
    }

    #[inline(always)]
    unsafe fn decompress(low: *const u8, nibbles: *const u8, upper: bool, table: &[u8; 16]) -> [__m512; 2] {
        let (low, nibbles) = (_mm512_loadu_si512(low.cast()), _mm512_loadu_si512(nibbles.cast()));
        // With four copies of the table, the bits above a nibble do not matter.
        let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
        let high =
            _mm512_permutexvar_epi8(if upper { _mm512_srli_epi16::<4>(nibbles) } else { nibbles }, table);
        [
            _mm512_castsi512_ps(_mm512_unpacklo_epi8(low, high)),
            _mm512_castsi512_ps(_mm512_unpackhi_epi8(low, high)),
        ]
    }

    #[inline(always)]
    unsafe fn load_zero_points(from: *const u8) -> __m512 {
        let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
        _mm512_castsi512_ps(_mm512_or_si512(bytes, _mm512_slli_epi32::<16>(bytes)))
    }

    #[inline(always)]
    unsafe fn widen_nibbles(from: *const u8, zero_points: [__m512; 2], table: &Table) -> [__m512; 2] {
        let (low_bytes, high_bytes) = (words(table[0].as_ptr()), words(table[1].as_ptr()));
        let (table, bytes) = (_mm512_or_si512(low_bytes, _mm512_slli_epi16::<8>(high_bytes)), words(from));
        let low = _mm512_sub_epi16(
            _mm512_and_si512(bytes, _mm512_set1_epi16(15)),
            _mm512_castps_si512(zero_points[0]),
        );
        let high = _mm512_sub_epi16(_mm512_srli_epi16::<4>(bytes), _mm512_castps_si512(zero_points[1]));
        [
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(low, table)),
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(high, table)),
        ]
    }
}

#[inline(always)]
unsafe fn words(bytes: *const u8) -> __m512i {
    _mm512_cvtepu8_epi16(_mm256_loadu_si256(bytes.cast()))
}

pub struct Avx2;

impl Simd for Avx2 {
    type Vector = __m256;
    type Base = Self;
    const LANES: usize = 8;
    const ROWS: usize = 6;

    #[inline(always)]
    unsafe fn splat(value: f32) -> __m256 {
        _mm256_set1_ps(value)
    }

    #[inline(always)]
    unsafe fn mul_add(a: __m256, b: __m256, sum: __m256) -> __m256 {
        _mm256_fmadd_ps(a, b, sum)
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, vector: __m256) {
        _mm256_storeu_ps(to, vector);
    }

    #[inline(always)]
    unsafe fn load_f32(from: *const f32) -> __m256 {
        _mm256_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> __m256 {
        _mm256_cvtph_ps(_mm_loadu_si128(from.cast()))
    }

    #[inline(always)]
    unsafe fn load_bf16_pairs(from: *const bf16) -> [__m256; 2] {
        let pairs = _mm256_loadu_si256(from.cast());
        let odd = _mm256_and_si256(pairs, _mm256_set1_epi32(HIGH_HALF));
        [_mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)), _mm256_castsi256_ps(odd)]
    }

    #[inline(always)]
    unsafe fn load_fp8_pairs(from: *const u8) -> [__m256; 2] {
        let (pairs, bits) = (_mm_loadu_si128(from.cast()), _mm_set1_epi16(FP8_BITS));
        let (even, odd) = (_mm_maddubs_epi16(_mm_set1_epi16(LOW_BYTE_UP), pairs), _mm_srai_epi16::<1>(pairs));
        [_mm256_cvtph_ps(_mm_and_si128(even, bits)), _mm256_cvtph_ps(_mm_and_si128(odd, bits))]
    }

    /// The table has room only for the sizes. Each comes with its code in its top bits, so that one exclusive or with
    /// the nibble takes that out again and puts the sign in.
    #[inline(always)]
    unsafe fn load_fp4_pairs(from: *const u8) -> [__m256; 2] {
        let marks = _mm256_slli_epi32::<28>(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        let table = _mm256_xor_si256(_mm256_loadu_si256(FP4_VALUES.as_ptr().cast()), marks);
        let low = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
        let high = _mm256_srli_epi32::<4>(low);
        [
            _mm256_castsi256_ps(_mm256_xor_si256(
                _mm256_permutevar8x32_epi32(table, low),
                _mm256_slli_epi32::<28>(low),
            )),
            _mm256_castsi256_ps(_mm256_xor_si256(
                _mm256_permutevar8x32_epi32(table, high),
                _mm256_slli_epi32::<28>(high),
            )),
        ]
    }

    #[inline(always)]
    unsafe fn load_u4_pairs(from: *const u8) -> [__m256; 2] {
        let bytes = _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()));
        let (low, high) = (_mm256_and_si256(bytes, _mm256_set1_epi32(15)), _mm256_srli_epi32::<4>(bytes));
        [_mm256_cvtepi32_ps(low), _mm256_cvtepi32_ps(high)]
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> __m256 {
        _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())))
    }

    #[inline(always)]
    unsafe fn apart<K: Kernel>(kernel: K) -> K::Output {
        run_avx2(kernel)
    }

    #[inline(always)]
    unsafe fn prefetch(address: *const u8) {
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}

impl PairOps for Avx2 {}
