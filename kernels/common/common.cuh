// The two 16-bit types, and the instructions that C++ has no words for. All of it exists from sm_80 on.
//
// Every kernel takes one struct by value. Those are declared in crates/ops/src/abi.
#pragma once

using u8 = unsigned char;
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
    static DEVICE u32 multiply(u32 a, u32 b, u32 added = 0x80008000u) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(added));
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
    static DEVICE u32 multiply(u32 a, u32 b, u32 added = 0x80008000u) {
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(added));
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
#define IN_BOTH_TYPES(name, Args, ...)                                                                         \
    extern "C" __global__ __launch_bounds__(__VA_ARGS__) void name##_bf16(const __grid_constant__ Args args) { \
        name<Bf16>(args);                                                                                      \
    }                                                                                                          \
    extern "C" __global__ __launch_bounds__(__VA_ARGS__) void name##_f16(const __grid_constant__ Args args) {  \
        name<F16>(args);                                                                                       \
    }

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

    DEVICE void store(float4* wide, int index) const {
        wide[2 * index] = {at[0], at[1], at[2], at[3]}, wide[2 * index + 1] = {at[4], at[5], at[6], at[7]};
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

// Unlike fminf and fmaxf, it keeps a NaN.
DEVICE float clamp(float x, float least, float most) { return x < least ? least : x > most ? most : x; }

// SiLU and GELU with tanh both have this form.
DEVICE float activate_and_multiply(float gate, float up, float linear, float cubic) {
    return up * (gate * sigmoid(gate * (linear + cubic * gate * gate)));
}

// Over each group of LANES neighbouring lanes, all of which get the result.
template <int LANES = WARP> DEVICE float warp_sum(float x) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

template <int LANES = WARP> DEVICE float warp_max(float x) {
#pragma unroll
    for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Programmatic dependent launch. From sm_90 on a kernel may start while those before it still run, so until it has
// waited for them it may only read what no kernel of the step writes. At least one block has to wait, or the next
// kernel's wait would not cover the earlier ones. What they have written must not be read with `__ldg`, which the
// compiler may move above the wait.
DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_dependencies() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel with nothing to load ahead.
DEVICE void start_in_order() { launch_dependents(), wait_for_dependencies(); }

DEVICE void prefetch_to_l1(const void* source) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(source)));
}

// Of a multiple of 16 bytes.
DEVICE void prefetch_to_l2(const void* source, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(source)), "r"(bytes));
#endif
}

// An atomic add, after which this thread sees all that was written before the earlier ones. Returns the old value.
DEVICE u32 add_in_order(u32* counter, u32 addend) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(counter)), "r"(addend)
                 : "memory");
    return earlier;
}

// Whether this is the last of `count` calls, and so sees all that was written before the others. The counter starts at
// zero, and ends there.
DEVICE bool counts_last(u32* counter, u32 count) {
    u32 earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(__cvta_generic_to_global(counter)), "r"(count - 1)
                 : "memory");
    return earlier == count - 1;
}

// The same of blocks. All threads of each call it.
DEVICE bool arrives_last(u32* counter, u32 count) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) is_last = counts_last(counter, count);
    __syncthreads();
    return is_last;
}

// Starts copying 16 bytes to shared memory, or zeros if they are not `wanted`.
DEVICE void cp_async(u32 target, const void* source, bool wanted) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(__cvta_generic_to_global(source)), "r"(wanted ? 16 : 0)
                 : "memory");
}

// The same for fewer bytes.
DEVICE void cp_async_8(u32 target, const void* source, bool wanted) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(target),
                 "l"(__cvta_generic_to_global(source)), "r"(wanted ? 8 : 0)
                 : "memory");
}

DEVICE void cp_async_4(u32 target, const void* source, bool wanted) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(__cvta_generic_to_global(source)),
                 "r"(wanted ? 4 : 0)
                 : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

DEVICE void store_shared(u32 target, uint4 data) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(target), "r"(data.x), "r"(data.y), "r"(data.z),
                 "r"(data.w)
                 : "memory");
}

// 16x16 sums as the first operand of a further GEMM.
template <class T> DEVICE uint4 mma_operand(const float (&left)[4], const float (&right)[4]) {
    return {T::pack(left[0], left[1]), T::pack(left[2], left[3]), T::pack(right[0], right[1]),
            T::pack(right[2], right[3])};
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

DEVICE uint4 ldmatrix_trans(u32 row) {
    uint4 data;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
                 : "r"(row)
                 : "memory");
    return data;
}
