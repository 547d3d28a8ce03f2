// The two 16-bit types, and the instructions that C++ has no words for. All of it exists from sm_80 on.
//
// Every kernel takes one struct by value. Those are declared in crates/ops/src/abi.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#include "abi.cuh"

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

#define MMA_16x8x16(type)                                                          \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
                 ".f32 "                                                           \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

// In `mma`, lane 4g + t holds rows g and g + 8 of `a` and of `sums`, and column g of `b`. Of the other index it
// holds 2t and 2t + 1, and in `a` and `b` also 2t + 8 and 2t + 9.
struct Bf16 {
    static constexpr int BIAS = 127, MANTISSA = 7;

    // Pair by pair. Adding minus zero changes nothing.
    static DEVICE u32 multiply(u32 a, u32 b) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
        return a;
    }

    static DEVICE u32 pack(float low, float high) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }

    static DEVICE float2 unpack(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }

    static DEVICE void mma(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) { MMA_16x8x16("bf16"); }
};

struct F16 {
    static constexpr int BIAS = 15, MANTISSA = 10;

    // Pair by pair. Adding minus zero changes nothing.
    static DEVICE u32 multiply(u32 a, u32 b) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
        return a;
    }

    static DEVICE u32 pack(float low, float high) {
        u32 pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }

    static DEVICE float2 unpack(u32 pair) {
        float2 wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide.x) : "h"(u16(pair)));
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide.y) : "h"(u16(pair >> 16)));
        return wide;
    }

    static DEVICE void mma(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) { MMA_16x8x16("f16"); }
};

// Exports the template `name` as name_bf16 and name_f16, with these launch bounds.
#define IN_BOTH_TYPES(name, Args, ...)                                                                           \
    extern "C" __global__ __launch_bounds__(__VA_ARGS__) void name##_bf16(const Args args) { name<Bf16>(args); } \
    extern "C" __global__ __launch_bounds__(__VA_ARGS__) void name##_f16(const Args args) { name<F16>(args); }

// The numbers of one 16-byte access to 16-bit data.
struct Vec8 {
    float at[8];

    template <class T> static DEVICE Vec8 unpack(uint4 packed) {
        const float2 a = T::unpack(packed.x), b = T::unpack(packed.y);
        const float2 c = T::unpack(packed.z), d = T::unpack(packed.w);
        return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
    }

    static DEVICE Vec8 load(const float4* wide, int index) {
        const float4 a = wide[2 * index], b = wide[2 * index + 1];
        return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }

    template <class T> DEVICE uint4 pack() const {
        return {T::pack(at[0], at[1]), T::pack(at[2], at[3]), T::pack(at[4], at[5]), T::pack(at[6], at[7])};
    }
};

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }

// Over each group of LANES neighbouring lanes, all of which get the result.
template <int LANES = WARP> DEVICE float warp_sum(float x) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

template <int LANES = WARP> DEVICE float lanes_max(float x) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// For data that is read once, and should not push anything else out of L1.
DEVICE uint4 load_streaming(const uint4* source) {
    uint4 data;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
                 : "l"(__cvta_generic_to_global(source)));
    return data;
}

// Starts copying 16 bytes to shared memory, or zeros if they are not `logits_indices`.
DEVICE void cp_async(u32 target, const void* source, bool logits_indices) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(__cvta_generic_to_global(source)), "r"(logits_indices ? 16 : 0)
                 : "memory");
}

// The same for 8 bytes.
DEVICE void copy_half_async(u32 target, const void* source, bool logits_indices) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(target),
                 "l"(__cvta_generic_to_global(source)), "r"(logits_indices ? 8 : 0)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

// Four 8x8 matrices from shared memory. Lane 8m + r names row r of matrix m.
DEVICE uint4 ldmatrix(u32 row) {
    uint4 data;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
                 : "r"(row)
                 : "memory");
    return data;
}

DEVICE uint4 load_matrices_transposed(u32 row) {
    uint4 data;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
                 : "r"(row)
                 : "memory");
    return data;
}
