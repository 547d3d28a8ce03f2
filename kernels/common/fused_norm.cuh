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
template <class T, int ROWS, int THREADS, int TOGETHER>
DEVICE void post_norm_rows(const PostNormArgs& args, int first_row, int rows, float* row_scales) {
    constexpr int WARPS = THREADS / WARP;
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

// Every block of a GEMM calls this at its end, since a post-norm needs whole rows. The last few to arrive share out the
// rows, in jobs of about one trip to L2. Only the very last has to take part, so no block's wait has to succeed.
template <class T, int THREADS>
DEVICE void post_norm_when_done(const PostNormArgs& args, int rows, u32* counters, float* row_scales) {
    constexpr int JOB_ROWS = 8, TOGETHER = 4, MAX_POLLS = 32;
    __shared__ int job;
    const int job_rows = max(1, min(JOB_ROWS, TOGETHER * THREADS / WARP / args.next.squares.parts));
    const int jobs = (rows + job_rows - 1) / job_rows, blocks = gridDim.x, helpers = min(jobs, blocks);
    u32 *const arrived = counters, *const taken = counters + 1, *const left = counters + 2;
    // Job 0 is the last block's.
    const auto take_job = [&] { return jobs > 1 ? 1 + int(atomicAdd(taken, 1)) : jobs; };

    __syncthreads();
    bool is_helper = false;
    if (threadIdx.x == 0) {
        const int order = 1 + add_in_order(arrived, 1);
        int seen = order;
        is_helper = order > blocks - helpers;
#pragma unroll 1
        for (int poll = 0; is_helper && seen < blocks && poll < MAX_POLLS; ++poll) seen = add_in_order(arrived, 0);
        job = order == blocks ? 0 : seen == blocks ? take_job() : jobs;
    }
    __syncthreads();
#pragma unroll 1
    while (job < jobs) {
        const int first = job * job_rows, next = threadIdx.x == 0 ? take_job() : 0;
        post_norm_rows<T, JOB_ROWS, THREADS, TOGETHER>(args, first, min(job_rows, rows - first), row_scales);
        __syncthreads();
        if (threadIdx.x == 0) job = next;
        __syncthreads();
    }
    if (is_helper && (helpers == 1 || counts_last(left, helpers))) *arrived = *taken = 0;
}
