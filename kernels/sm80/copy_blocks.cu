// Copies blocks of the KV cache to or from pinned host memory. Their pages lie apart, so one launch does what would take
// the copy engines a call for each.
#include "common.cuh"

constexpr int THREADS = 256, IN_FLIGHT = 4;

extern "C" __global__ __launch_bounds__(THREADS) void copy_blocks(const BlockCopyArgs args) {
    for (u32 page = blockIdx.x; page < args.count * args.layers; page += gridDim.x) {
        const uint2 pair = args.pairs[(args.first + page / args.layers) % args.ring];
        const u32 layer = page % args.layers;
        uint4* device = args.device + layer * args.layer_chunks + u64(pair.x) * args.page_chunks;
        uint4* host = args.host + (u64(pair.y) * args.layers + layer) * args.page_chunks;
        const uint4* from = args.to_host ? device : host;
        uint4* to = args.to_host ? host : device;
        for (u32 first = threadIdx.x; first < args.page_chunks; first += IN_FLIGHT * THREADS) {
            uint4 chunks[IN_FLIGHT] = {};
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (first + i * THREADS < args.page_chunks) chunks[i] = __ldcs(from + first + i * THREADS);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (first + i * THREADS < args.page_chunks) __stcs(to + first + i * THREADS, chunks[i]);
        }
    }
}
