// The experts of many rows. `moe_route` sorts the rows' choices by expert and cuts them into tiles. `moe_tiles` then
// multiplies each tile by its expert's gate and up projections, and in a second launch by its down projection.
#include "moe.cuh"

constexpr int ROUTE_THREADS = 256, WARPS = 4, THREADS = WARPS * WARP;
// Of a warp, and of a tile's rows.
constexpr int STRIPS = MOE_TILE_OUTPUTS / 16 / WARPS, OCTETS = MOE_TILE_ROWS / 8;

// Also clears the experts' counters.
DEVICE void cut_tiles(const MoeArgs& args) {
    __shared__ int warp_tiles[ROUTE_THREADS / WARP];
    const int experts = args.experts + args.choices_per_row - args.top_k, lane = threadIdx.x % WARP;
    int total = 0;
    for (int begin = 0; begin < experts; begin += ROUTE_THREADS) {
        const int expert = begin + threadIdx.x, count = expert < experts ? __ldcg(args.counters + 1 + expert) : 0;
        if (count > 0) args.counters[1 + expert] = 0;
        const int own = (count + MOE_TILE_ROWS - 1) / MOE_TILE_ROWS;
        int end = own;
#pragma unroll
        for (int step = 1; step < WARP; step *= 2) {
            const int earlier = __shfl_up_sync(ALL_LANES, end, step);
            end += lane >= step ? earlier : 0;
        }
        __syncthreads();
        if (lane == WARP - 1) warp_tiles[threadIdx.x / WARP] = end;
        __syncthreads();
        end += total;
        for (int warp = 0; warp < ROUTE_THREADS / WARP; ++warp) {
            total += warp_tiles[warp], end += warp < threadIdx.x / WARP ? warp_tiles[warp] : 0;
        }
        for (int i = 0; i < own; ++i) {
            args.tiles[end - own + i] = {expert, expert * args.rows + i * MOE_TILE_ROWS,
                                         min(MOE_TILE_ROWS, count - i * MOE_TILE_ROWS)};
        }
    }
    for (int tile = total + threadIdx.x; tile < args.max_tiles; tile += ROUTE_THREADS) args.tiles[tile] = {};
}

// A warp has a row. Its place among an expert's rows is left to chance, and changes none of its results.
extern "C" __global__ __launch_bounds__(ROUTE_THREADS) void moe_route(const __grid_constant__ MoeArgs args) {
    start_in_order();
    const int row = (blockIdx.x * ROUTE_THREADS + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
    if (row < args.rows) {
        const Routed routed = route(args, row);
        keep_route(args, row, routed.choice);
        if (lane == 0) args.row_scales[row] = routed.row_scale;
        if (const int expert = routed.choice.expert; expert >= 0) {
            args.sorted[expert * args.rows + atomicAdd(args.counters + 1 + expert, 1)] =
                row * args.choices_per_row + lane;
        }
    }
    if (arrives_last(args.counters, gridDim.x)) cut_tiles(args);
}

// Copies each choice's x in the order of its expert's columns.
extern "C" __global__ __launch_bounds__(ROUTE_THREADS) void moe_permute(const __grid_constant__ MoeArgs args) {
    start_in_order();
    const u32* order = args.weights[2 * args.choices[blockIdx.x].expert].input_order;
    const u16* x = reinterpret_cast<const u16*>(args.x) + u64(blockIdx.x / args.choices_per_row) * args.hidden;
    for (int i = threadIdx.x; i < args.hidden; i += ROUTE_THREADS)
        args.results[u64(blockIdx.x) * args.hidden + i] = x[order ? order[i] : i];
}

using Sums = float[OCTETS][STRIPS][4];

// A stage has a quad of each band and the inputs that go with it, both in the order in which lanes read them. Only
// `octets` of the rows are multiplied, which is a power of two.
template <class T, Code CODE>
DEVICE void multiply(const Expert& expert, const int* choices, int octets, uint4* shared, Sums& sums) {
    constexpr int SPREAD = 16 / BITS_OF<CODE>, BANDS = 2 * STRIPS, X_AT = BANDS * THREADS;
    constexpr int STAGE = X_AT + OCTETS * SPREAD * WARP, STAGES = MOE_TILE_SHARED_BYTES / 16 / STAGE;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const auto band = [&](int i) { return expert.band((blockIdx.x * WARPS + warp) * STRIPS + i / 2, i % 2); };
    // Chunks change places by piece, so that those which are copied together fall in different banks.
    const auto x_place = [&](int octet, int piece, int chunk) {
        return X_AT + (octet * SPREAD + piece) * WARP + 4 * g + (chunk ^ piece * (4 / SPREAD));
    };
    const uint4* rows[OCTETS / WARPS];
#pragma unroll
    for (int i = 0; i < OCTETS / WARPS; ++i) rows[i] = expert.x(choices[8 * (warp + i * WARPS) + g]);
    const auto fetch = [&](int quad) {
        const u32 stage = __cvta_generic_to_shared(shared + u32(quad) % STAGES * STAGE);
        if (quad < expert.quads) {
            const int place = expert.place(quad);
#pragma unroll
            for (int i = 0; i < BANDS; ++i)
                cp_async(stage + 16 * (i * THREADS + threadIdx.x), expert.quad(band(i), quad) + max(place, 0),
                         place >= 0);
#pragma unroll
            for (int i = 0; i < OCTETS / WARPS * SPREAD; ++i) {
                const int octet = warp + i / SPREAD * WARPS, own = i % SPREAD * 4 + t, chunk = 4 * SPREAD * quad + own;
                const bool real = chunk < SPREAD * expert.weight.chunks;
                if (octet < octets)
                    cp_async(stage + 16 * x_place(octet, own % SPREAD, own / SPREAD),
                             rows[i / SPREAD] + (real ? chunk : 0), real);
            }
        }
        cp_async_commit();
    };
    Expert::Group next[BANDS];
    const auto fetch_groups = [&](int quad) {
#pragma unroll
        for (int i = 0; i < BANDS; ++i) next[i] = expert.group<T, CODE>(band(i), quad);
    };
#pragma unroll
    for (int quad = 0; quad < STAGES - 1; ++quad) fetch(quad);
    fetch_groups(0);
#pragma unroll 1
    for (int quad = 0; quad < expert.quads; ++quad) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        fetch(quad + STAGES - 1);
        const uint4* stage = shared + u32(quad) % STAGES * STAGE;
        uint4 qweight[BANDS];
        Expert::Group groups[BANDS];
#pragma unroll
        for (int i = 0; i < BANDS; ++i) qweight[i] = stage[i * THREADS + threadIdx.x], groups[i] = next[i];
        fetch_groups(quad + 1);
#pragma unroll
        for (int piece = 0; piece < SPREAD; ++piece) {
            uint4 wide[BANDS];
#pragma unroll
            for (int i = 0; i < BANDS; ++i)
                wide[i] = dequantize_octet<T, CODE>(qweight[i], piece, groups[i].scales, groups[i].zero_point);
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                if (octet > 0 && (octet & (octet - 1)) == 0 && octet >= octets) break;
                const uint4 x = stage[x_place(octet, piece, t)];
#pragma unroll
                for (int strip = 0; strip < STRIPS; ++strip)
                    mma_octets<T>(sums[octet][strip], wide[2 * strip], wide[2 * strip + 1], x);
            }
        }
    }
}

// blockIdx.y is a tile.
template <class T> DEVICE void moe_tiles(const MoeArgs& args) {
    extern __shared__ __align__(128) uint4 shared[];
    __shared__ int choices[MOE_TILE_ROWS];
    __shared__ float row_scales[MOE_TILE_ROWS];
    start_in_order();
    const MoeTile tile = args.tiles[blockIdx.y];
    if (tile.count == 0) return;
    const Expert expert{args, tile.expert};
    const int columns = args.is_down ? MOE_TILE_OUTPUTS : MOE_TILE_OUTPUTS / 2;
    if (blockIdx.x * columns >= expert.width) return;
    if (threadIdx.x < MOE_TILE_ROWS) {
        const int choice = choices[threadIdx.x] = args.sorted[tile.first + min(threadIdx.x, tile.count - 1)];
        row_scales[threadIdx.x] = args.is_down ? 1.0f : args.row_scales[choice / args.choices_per_row];
    }
    __syncthreads();
    Sums sums = {};
    const int octets = 1 << (32 - __clz((tile.count - 1) / 8));
    expert.by_code([&](auto code) { multiply<T, code.VALUE>(expert, choices, octets, shared, sums); });

    // The results go out in whole chunks, by way of rows in shared memory that begin in different banks.
    constexpr int STRIDE = MOE_TILE_OUTPUTS + 8;
    u16* staged = reinterpret_cast<u16*>(shared);
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    __syncthreads();
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
        const int own = threadIdx.x / WARP * STRIPS + strip;
        const float2 scales = expert.row_scales(blockIdx.x * WARPS * STRIPS + own, g);
        const float2 bias = expert.gate_up_bias(blockIdx.x * columns + 8 * own + g);
#pragma unroll
        for (int i = 0; i < 2 * OCTETS; ++i) {
            if (i / 2 >= octets) break;
            const int row = i / 2 * 8 + 2 * t + i % 2;
            const float upper = sums[i / 2][strip][i % 2] * scales.x * row_scales[row];
            const float lower = sums[i / 2][strip][2 + i % 2] * scales.y * row_scales[row];
            if (args.is_down) {
                const u32 pair = T::pack(upper, lower);
                staged[row * STRIDE + 16 * own + g] = u16(pair);
                staged[row * STRIDE + 16 * own + 8 + g] = u16(pair >> 16);
            } else {
                staged[row * STRIDE + 8 * own + g] = u16(T::pack(expert.activate(upper, lower, bias), 0.0f));
            }
        }
    }
    __syncthreads();
    // A down projection's order is kept inverted, as the column of each input.
    const u32* places = args.is_down ? nullptr : args.weights[2 * expert.index + 1].input_order;
    const int chunk_bits = args.is_down ? 4 : 3;
    for (int i = threadIdx.x; i < tile.count << chunk_bits; i += THREADS) {
        const int row = i >> chunk_bits, within = 8 * (i - (row << chunk_bits)), column = blockIdx.x * columns + within;
        if (column >= expert.width) continue;
        const uint4 chunk = *reinterpret_cast<const uint4*>(staged + row * STRIDE + within);
        u16* results = expert.results(choices[row]);
        if (places) {
            const u32 pairs[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
            for (int j = 0; j < 8; ++j) results[places[column + j]] = u16(pairs[j / 2] >> 16 * (j % 2));
        } else {
            *reinterpret_cast<uint4*>(results + column) = chunk;
        }
    }
    if (args.is_down) finish_rows<T>(args, choices, tile.count, columns);
}
IN_BOTH_TYPES(moe_tiles, MoeArgs, THREADS, 3)
