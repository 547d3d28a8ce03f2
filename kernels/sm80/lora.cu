// LoRA adapters, for a batch whose rows have several. blockIdx.x is a tile of rows, and blockIdx.z a slot. A block
// takes only the rows that have its slot, so the launches do not depend on the batch.
#include "common.cuh"

constexpr int WARPS = LORA_THREADS / WARP;

// A bit for each row of the tile that has this block's slot.
DEVICE u32 own_rows(const LoraArgs& args) {
    const int lane = threadIdx.x % WARP, row = LORA_ROWS * blockIdx.x + lane;
    return __ballot_sync(ALL_LANES, lane < LORA_ROWS && row < args.rows && args.adapters[row] == blockIdx.z + 1);
}

// x times A, for 16 of one part's ranks. The warps share out the inputs.
template <class T> DEVICE void lora_shrink(const LoraArgs& args) {
    start_in_order();
    __shared__ float partials[WARPS][8][WARP];
    const int part = 16 * blockIdx.y / args.max_rank, first_rank = 16 * blockIdx.y % args.max_rank;
    const int rank = int(args.ranks[LORA_PARTS * blockIdx.z + part]);
    const u32 own = own_rows(args);
    if (own == 0 || first_rank >= rank) return;

    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, g = lane / 4, t = lane % 4;
    const u64 row = LORA_ROWS * blockIdx.x + g;
    const uint4* a = args.a + (u64(blockIdx.z * args.parts + part) * args.max_rank + first_rank + g) * args.chunks;
    float sums[2][4] = {};
    // Both operands take their inputs in the order in which a lane loads them, which changes no product.
#pragma unroll 4
    for (int first = 4 * warp; first < args.chunks; first += 4 * WARPS) {
        const int chunk = first + t;
        const bool inside = chunk < args.chunks;
        const uint4 upper = inside && (own >> g & 1) ? args.x[row * args.chunks + chunk] : uint4{};
        const uint4 lower = inside && (own >> (g + 8) & 1) ? args.x[(row + 8) * args.chunks + chunk] : uint4{};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint4 weights =
                inside && first_rank + 8 * half + g < rank ? a[8 * half * args.chunks + chunk] : uint4{};
            T::mma(sums[half], {upper.x, lower.x, upper.y, lower.y}, weights.x, weights.y);
            T::mma(sums[half], {upper.z, lower.z, upper.w, lower.w}, weights.z, weights.w);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) partials[warp][i][lane] = sums[i / 4][i % 4];
    __syncthreads();

    // Each of four warps adds up one pair of each lane's sums.
    const int half = warp / 2, below = 8 * (warp % 2);
    if (warp >= 4 || !(own >> (g + below) & 1)) return;
    float low = 0, high = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other)
        low += partials[other][2 * warp][lane], high += partials[other][2 * warp + 1][lane];
    u32* pairs = reinterpret_cast<u32*>(args.shrunk);
    pairs[((row + below) * args.parts * args.max_rank + 16 * blockIdx.y) / 2 + 4 * half + t] = T::pack(low, high);
}
IN_BOTH_TYPES(lora_shrink, LoraArgs, LORA_THREADS)

// Adds those results times B to y. A thread has one output.
template <class T> DEVICE void lora_expand(const LoraArgs& args) {
    start_in_order();
    const int column = LORA_THREADS * blockIdx.y + threadIdx.x, outputs = args.outputs;
    const u32 own = own_rows(args);
    if (own == 0 || column >= outputs) return;
    int part = 0, start = 0, end = args.ends[0];
    while (column >= end) start = end, end = args.ends[++part];
    const int rank = int(args.ranks[LORA_PARTS * blockIdx.z + part]);
    if (rank == 0) return;

    const u16* b = args.b + (u64(blockIdx.z) * outputs + start) * args.max_rank + (column - start);
    const u64 first_row = LORA_ROWS * blockIdx.x;
    float sums[LORA_ROWS] = {};
    for (int first = 0; first < rank; first += 8) {
        Vec8 weights;
#pragma unroll
        for (int i = 0; i < 8; ++i)
            weights.at[i] = first + i < rank ? T::unpack(b[(first + i) * (end - start)]).x : 0.0f;
#pragma unroll
        for (int row = 0; row < LORA_ROWS; ++row) {
            if (!(own >> row & 1)) continue;
            const Vec8 factors =
                Vec8::unpack<T>(args.shrunk[(((first_row + row) * args.parts + part) * args.max_rank + first) / 8]);
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[row] += factors.at[i] * weights.at[i];
        }
    }
#pragma unroll
    for (int row = 0; row < LORA_ROWS; ++row) {
        if (!(own >> row & 1)) continue;
        u16& place = args.y[(first_row + row) * args.width + column];
        place = u16(T::pack(T::unpack(place).x + sums[row], 0.0f));
    }
}
IN_BOTH_TYPES(lora_expand, LoraArgs, LORA_THREADS)
