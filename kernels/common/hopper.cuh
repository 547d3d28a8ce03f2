// The instructions of sm_90a that C++ has no words for: `mbarrier` and `wgmma`.
#pragma once
#include "common.cuh"

constexpr int WARPGROUP = 4 * WARP;

// By its address in shared memory.
struct Mbarrier {
    u32 address;

    DEVICE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    // For a warp that has just run an instruction in step.
    DEVICE void arrive_as_warp() const {
        if (threadIdx.x % WARP == 0) arrive();
    }

    // Arrives once this thread's earlier `cp_async` have landed.
    DEVICE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }

    // For the end of the phase with this parity. A new barrier has just ended an odd one. Unless `max_polls` is 0 it
    // then gives up, so that a self-test fails and does not hang.
    DEVICE void wait(u32 parity, u32 max_polls) const {
        u32 done, polls = 0;
        do {
            asm volatile(
                "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
                : "=r"(done)
                : "r"(address), "r"(parity)
                : "memory");
        } while (!done && (polls += max_polls != 0) <= max_polls);
    }
};

// Between ordinary writes to shared memory and a `wgmma` that reads them.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int REGISTERS> DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Between other uses of registers and a `wgmma` that takes them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int OCTETS> DEVICE void pin(float (&sums)[OCTETS][4]) {
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int COUNT> DEVICE void pin(uint4 (&operands)[COUNT]) {
#pragma unroll
    for (uint4& a : operands) asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// A matrix in shared memory is cut into panels of 64 columns, each aligned to 1,024 bytes, with the 128-byte swizzle.
DEVICE u32 panel_place(int rows, int row, int chunk) {
    return (chunk / 8 * rows + row) * 128 + (chunk % 8 ^ row % 8) * 16;
}

DEVICE u64 panel_descriptor(u32 address, int rows) {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(1024 / 16) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | u32(rows * 128 / 16 << 16 | (address & 0x3ffff) / 16);
}

#define SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define SUMS_64 SUMS_4(0), SUMS_4(4)
#define SUMS_80 SUMS_64, SUMS_1(8), SUMS_1(9)
#define SUMS_128 SUMS_64, SUMS_4(8), SUMS_4(12)
#define NAMES_64                                                                                               \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22," \
    "%23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_128                                                                                      \
    NAMES_80                                                                                           \
    ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58," \
    "%59, %60, %61, %62, %63"
#define WGMMA_IN(type, n, operands, ...)                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##n "}, " operands \
                 : SUMS_##n                                                                                    \
                 : __VA_ARGS__)
#define WGMMA(n, ...)                                                           \
    if constexpr (N == n && T::MANTISSA == 7) WGMMA_IN("bf16", n, __VA_ARGS__); \
    if constexpr (N == n && T::MANTISSA != 7) WGMMA_IN("f16", n, __VA_ARGS__)

// A warpgroup starts on 64 rows by N columns of a * b^T, 16 deep, and ADDS that to the sums or else replaces them. Each
// of its warps has 16 rows, laid out as in `mma`.
template <class T, int N, int ADDS> DEVICE void wgmma(float (*sums)[4], u64 a, u64 b) {
    WGMMA(64, "%32, %33, %34, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(ADDS));
    WGMMA(80, "%40, %41, %42, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(ADDS));
    WGMMA(128, "%64, %65, %66, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(ADDS));
}

// The same adds a * b, with `a` in registers.
template <class T, int N> DEVICE void wgmma(float (*sums)[4], uint4 a, u64 b) {
    WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
    WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}
