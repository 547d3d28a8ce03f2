// The second half of an RMS norm whose first half was in a GEMM's epilogue. That has multiplied the rows by the norm's
// weight, and left partial sums of their squares.
#pragma once
#include "common.cuh"

// What each of up to ROWS rows is still to be multiplied by. `chunks` is their width in 16-byte accesses.
template <int ROWS, int THREADS>
DEVICE void find_row_scales(const Squares& squares, int first_row, int rows, int chunks, float* row_scales) {
    constexpr int LANES = THREADS / ROWS, LOADS = 8;
    const int row = threadIdx.x / LANES, parts = squares.parts;
    float total = 0;
#pragma unroll 1
    for (int first = threadIdx.x % LANES; first < parts && row < rows; first += LOADS * LANES) {
        float loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            loaded[i] = first + i * LANES < parts ? squares.sums[(first_row + row) * parts + first + i * LANES] : 0.0f;
        }
#pragma unroll
        for (float each : loaded) total += each;
    }
    total = warp_sum<LANES>(total);
    if (threadIdx.x % LANES == 0) row_scales[row] = squares.max_weight * rsqrtf(total / (8 * chunks) + squares.eps);
}

// One block does up to ROWS rows. A warp takes 32 chunks of a row at a time, which make one partial sum.
template <class T, int ROWS, int THREADS>
DEVICE void post_norm_rows(const PostNormArgs& args, int first_row, int rows, float* row_scales) {
    constexpr int WARPS = THREADS / WARP, TOGETHER = 4;
    find_row_scales<ROWS, THREADS>(args.x_squares, first_row, rows, args.chunks, row_scales);
    __syncthreads();
    const NormEpilogue& next = args.next;
    const int parts = next.squares.parts;
    const auto chunk = [&](int part) { return part % parts * WARP + int(threadIdx.x % WARP); };
    const auto is_real = [&](int part) { return part < rows * parts && chunk(part) < args.chunks; };
    const auto at = [&](int part) { return (first_row + part / parts) * args.chunks + chunk(part); };
#pragma unroll 1
    for (int first = threadIdx.x / WARP; first < rows * parts; first += TOGETHER * WARPS) {
        uint4 xs[TOGETHER] = {}, residuals[TOGETHER] = {};
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) {
            const int part = first + i * WARPS;
            if (is_real(part)) xs[i] = __ldcg(args.x + at(part));
            if (is_real(part) && next.residual) residuals[i] = reinterpret_cast<const uint4*>(next.residual)[at(part)];
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) {
            const int part = first + i * WARPS;
            float squares = 0;
            if (is_real(part)) {
                Vec8 x = Vec8::unpack<T>(xs[i]), sum = Vec8::unpack<T>(residuals[i]);
                const Vec8 weight = Vec8::load(reinterpret_cast<const float4*>(next.weight), chunk(part));
#pragma unroll
                for (int e = 0; e < 8; ++e) {
                    sum.at[e] = fmaf(x.at[e], row_scales[part / parts], sum.at[e]) * args.scale;
                    squares += sum.at[e] * sum.at[e];
                    x.at[e] = sum.at[e] * __fdividef(weight.at[e], next.squares.max_weight);
                }
                reinterpret_cast<uint4*>(next.sum)[at(part)] = sum.pack<T>();
                args.x[at(part)] = x.pack<T>();
            }
            squares = warp_sum(squares);
            if (part < rows * parts && threadIdx.x % WARP == 0) next.squares.sums[first_row * parts + part] = squares;
        }
    }
}
