// What comes before and after an all-gather.
#include "common.cuh"

constexpr int THREADS = 256, BEST_THREADS = 1024;

// Puts the ranks' columns side by side. blockIdx.x is the row.
extern "C" __global__ __launch_bounds__(THREADS) void join_columns(const JoinArgs args) {
    start_in_order();
    for (int word = blockIdx.y * THREADS + threadIdx.x; word < args.words; word += gridDim.y * THREADS) {
        const u64 source_row = u64(word / args.own_words) * gridDim.x + blockIdx.x;
        args.out[u64(blockIdx.x) * args.words + word] = args.gathered[source_row * args.own_words + word % args.own_words];
    }
}

// A logit as a key in the same order, with any that is not finite on top so that the sampler sees it, and the column that has it.
struct Best {
    u32 key, column;

    DEVICE Best of_warp() const {
        const u32 top = __reduce_max_sync(ALL_LANES, key);
        return {top, __reduce_min_sync(ALL_LANES, key == top ? column : ~0u)};
    }
};

// A block has a row. The first of equals wins.
extern "C" __global__ __launch_bounds__(BEST_THREADS) void best_logit(const BestLogitArgs args) {
    __shared__ u32 keys[BEST_THREADS / WARP], columns[BEST_THREADS / WARP];
    start_in_order();
    const float* row = args.logits + u64(blockIdx.x) * args.stride;
    Best best = {0, ~0u};
#pragma unroll 8
    for (int column = threadIdx.x; column < args.count; column += BEST_THREADS) {
        const float logit = row[column];
        const u32 bits = logit == 0 ? 0 : __float_as_uint(logit);
        const u32 key = bits << 1 >> 24 == 0xff ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
        if (key > best.key) best = {key, u32(column)};
    }
    best = best.of_warp();
    if (threadIdx.x % WARP == 0) {
        keys[threadIdx.x / WARP] = best.key;
        columns[threadIdx.x / WARP] = best.column;
    }
    __syncthreads();
    if (threadIdx.x >= WARP) return;
    const u32 column = Best{keys[threadIdx.x], columns[threadIdx.x]}.of_warp().column;
    if (threadIdx.x == 0)
        args.out[blockIdx.x] = {row[column], float(args.ids ? args.ids[column] : args.first_id + column), 0, 0};
}

// blockIdx.x is the row.
extern "C" __global__ __launch_bounds__(THREADS) void spread_logits(const SpreadArgs args) {
    start_in_order();
    const float4* best = args.best + blockIdx.x * args.candidates;
    for (int id = blockIdx.y * THREADS + threadIdx.x; id < args.vocabulary; id += gridDim.y * THREADS) {
        float logit = -1e30f;
        for (int i = 0; i < args.candidates; ++i) {
            const float4 candidate = best[i];
            logit = candidate.y == float(id) ? candidate.x : logit;
        }
        args.out[u64(blockIdx.x) * args.vocabulary + id] = logit;
    }
}
