// FP8, FP4 and integer weights, with only the instructions of sm_80.
//
// FP8 is E4M3 without infinity, and FP4 is E2M1. Either becomes a wider float by moving its bits to that float's
// places, which makes it too small by a power of two, subnormal numbers included.
#pragma once
#include "common.cuh"

// As in crates/ops/src/plan/skinny.rs.
enum Code { WIDE, FP8, FP4, INT4, INT8 };
template <Code CODE> constexpr int BITS_OF = CODE == WIDE ? 16 : CODE == FP8 || CODE == INT8 ? 8 : 4;

constexpr float FP8_MAX = 448;
constexpr float FP4_MAX = 6;

DEVICE float fp8_value(u32 code) { return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f; }
DEVICE float fp4_value(u32 code) { return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p126f; }

// The nearest, or the even one of two, up to the largest.
DEVICE u32 fp8_code(float x) {
    const float size = fminf(fabsf(x), FP8_MAX);
    const u32 bits = __float_as_uint(size);
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (__float_as_uint(x) >> 24 & 0x80) | (size < 0x1p-6f ? __float2uint_rn(size * 0x1p9f) : normal);
}

DEVICE u32 fp4_code(float x) {
    const float size = fabsf(x);
    return (__float_as_uint(x) >> 28 & 8) | ((size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                                             (size > 2.5f) + (size >= 3.5f) + (size > 5.0f));
}

DEVICE u32 permute(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// 2^exponent, twice.
template <class T> DEVICE constexpr u32 powers_of_two(int exponent) {
    return (T::BIAS + exponent) * 0x10001u << T::MANTISSA;
}

// The factor that makes up for moving an FP8 number's bits.
template <class T> constexpr u32 FP8_UNIT = (2 * T::BIAS - 7) * 0x10001u << T::MANTISSA;

// Two of the four FP8 numbers in `qweight`. Filling the byte above each with its sign lets one shift place both.
template <class T> DEVICE u32 fp8_pair(u32 qweight, int low, int high, u32 factor = FP8_UNIT<T>) {
    constexpr int SHIFT = T::MANTISSA - 3;
    const u32 spread = permute(qweight, 0, (low * 0x11 + 0x80) | (high * 0x11 + 0x80) << 8);
    return T::multiply(spread << SHIFT & (0x8000 | 0x7f << SHIFT) * 0x10001u, factor);
}

template <class T> DEVICE uint4 fp8_eight(u32 low, u32 high, u32 factor = FP8_UNIT<T>) {
    return {fp8_pair<T>(low, 0, 1, factor), fp8_pair<T>(low, 2, 3, factor), fp8_pair<T>(high, 0, 1, factor),
            fp8_pair<T>(high, 2, 3, factor)};
}

// The scale's own factor is as large as the type allows, which leaves `fp4_eight` this much too small.
constexpr float FP4_SHORTFALL = 256;

template <class T> DEVICE u32 fp4_factor(u32 scales, int index) {
    return T::multiply(fp8_pair<T>(scales, index, index), powers_of_two<T>(T::BIAS - 9));
}

// Eight FP4 elements times their scale, which is exact.
template <class T> DEVICE uint4 fp4_eight(u32 qweight, u32 factor) {
    constexpr int SHIFT = T::MANTISSA - 1;
    constexpr u32 SIGNS = 0x80008000u, SIZES = 0x00070007u << SHIFT;
    const u32 even = qweight & 0x0f0f0f0f, odd = qweight >> 4 & 0x0f0f0f0f;
    const auto pair = [&](int i) {
        // Selector 8 fills a byte with a sign, which is 0 here.
        const u32 spread = permute(even, odd, 0x8480 + i * 0x101);
        // Where its two copies do not overlap, a multiplication shifts both, and spares the integer unit.
        return T::multiply(SHIFT + 4 <= 12 ? spread * (1 << 12 | 1 << SHIFT) & (SIGNS | SIZES)
                                           : (spread << 12 & SIGNS) | (spread << SHIFT & SIZES),
                           factor);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

// The lowest nibble of each half, plus the power of two whose last bit is worth 1.
template <class T> DEVICE u32 biased_nibbles(u32 qweight) {
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(qweight) : "r"(powers_of_two<T>(T::MANTISSA)));
    return qweight;
}

// Two integers, less their zero point, which is exact, times their scale. A word has its even inputs in its low half,
// and its odd ones in the other.
template <class T, int BITS> DEVICE u32 integer_pair(u32 qweight, int pair, u32 factor, u32 zero_point) {
    constexpr u32 ONE = powers_of_two<T>(0), MINUS_BIAS = powers_of_two<T>(T::MANTISSA) | 0x80008000u;
    const u32 low = biased_nibbles<T>(qweight >> BITS * pair);
    if (BITS == 4) return T::multiply(T::multiply(low, ONE, MINUS_BIAS + zero_point * 0x10001u), factor);
    // BF16 has no room for a bias beside eight bits. Those of the two nibbles come to 17 times one.
    constexpr u32 MINUS_BOTH = powers_of_two<T>(T::MANTISSA + 4) | 0x10001u << (T::MANTISSA - 4) | 0x80008000u;
    const u32 high = T::multiply(biased_nibbles<T>(qweight >> (8 * pair + 4)), powers_of_two<T>(4), MINUS_BOTH);
    const float shift = -float(zero_point);
    return T::multiply(T::multiply(T::multiply(high, ONE, low), ONE, T::pack(shift, shift)), factor);
}

// One of the octets of inputs in 16 bytes of a weight. `scales` has 16 bits: two FP8 numbers for FP4, and otherwise a
// factor.
template <class T, Code CODE>
DEVICE uint4 dequantize_octet(const uint4& qweight, int octet, u32 scales, u32 zero_point) {
    const auto word = [&](int index) {
        return index == 0 ? qweight.x : index == 1 ? qweight.y : index == 2 ? qweight.z : qweight.w;
    };
    const u32 factor = scales * 0x10001u;
    const auto pair = [&](int i) {
        return CODE == INT4 ? integer_pair<T, 4>(word(octet), i, factor, zero_point)
                            : integer_pair<T, 8>(word(2 * octet + i / 2), i % 2, factor, zero_point);
    };
    return CODE == WIDE  ? qweight
           : CODE == FP8 ? fp8_eight<T>(word(2 * octet), word(2 * octet + 1), factor)
           : CODE == FP4 ? fp4_eight<T>(word(octet), fp4_factor<T>(scales, octet / 2))
                         : uint4{pair(0), pair(1), pair(2), pair(3)};
}

// A sum does not mind the order of its terms, so a lane gives `mma` neighbouring inputs of two rows of a weight and one
// of x, in place of the scattered ones that the instruction assigns to it.
template <class T> DEVICE void mma_octets(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& x) {
    T::mma(sums, {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
    T::mma(sums, {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
}

// Where the scales of FP4 groups lie, for cuBLASLt's sake: in tiles of 128 rows by 4 groups. The 16 bytes at this
// index have those 4 groups of the rows r, r + 32, r + 64 and r + 96 of a tile.
DEVICE u64 scale_tile_row(int row, int group, int groups) {
    return (u64(row / 128) * ((groups + 3) / 4) + group / 4) * 32 + row % 32;
}

DEVICE u64 scale_byte(int row, int group, int groups) {
    return scale_tile_row(row, group, groups) * 16 + row % 128 / 32 * 4 + group % 4;
}

DEVICE float row_scale_of(const QuantWeight& weight, int row) {
    return weight.scale_stride || !weight.scales ? 1.0f : __ldg(weight.scales + row);
}

// For an FP8 matrix.
DEVICE float block_scale_of(const QuantWeight& weight, int row, int chunk) {
    return weight.scale_stride ? __ldg(weight.scales + row / 128 * weight.scale_stride + chunk / 8) : 1.0f;
}
