// The experts of a few rows, at the speed of reading each chosen one once. One launch routes and takes the gate and up
// projections, and a second the down projections.
//
// blockIdx.y is a choice. The first row's choice of an expert serves all rows that have it, and the others' blocks end.
// Every block routes for itself, which takes less time than a launch of its own would.
#include "moe.cuh"

constexpr int WARPS = MOE_DECODE_WARPS, THREADS = WARPS * WARP;
// The quads of each band that a warp has on their way.
constexpr int BATCH = 4;

template <class T, Code CODE>
DEVICE void multiply(const Expert& expert, int strip, int begin, int end, const uint4* x, float (&sums)[4]) {
    constexpr int SPREAD = 16 / BITS_OF<CODE>;
    const int bands[2] = {expert.band(strip, 0), expert.band(strip, 1)}, t = threadIdx.x % 4;
    for (int chunk = 4 * SPREAD * begin + 8 * t; chunk < SPREAD * min(4 * end, expert.weight.chunks); chunk += 32)
        prefetch_to_l1(x + chunk);
#pragma unroll 1
    for (int first = begin; first < end; first += BATCH) {
        uint4 qweight[BATCH][2] = {};
        Expert::Group groups[BATCH][2];
        bool real[BATCH];
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i) {
            const int quad = first + i / 2, place = expert.place(quad);
            real[i / 2] = quad < end && place >= 0;
            if (real[i / 2]) qweight[i / 2][i % 2] = __ldcs(expert.quad(bands[i % 2], quad) + place);
            groups[i / 2][i % 2] = expert.group<T, CODE>(bands[i % 2], quad);
        }
#pragma unroll
        for (int i = 0; i < BATCH * SPREAD; ++i) {
            const int at = i / SPREAD, octet = i % SPREAD;
            const auto wide = [&](int half) {
                return dequantize_octet<T, CODE>(qweight[at][half], octet, groups[at][half].scales,
                                                 groups[at][half].zero_point);
            };
            mma_octets<T>(sums, wide(0), wide(1), real[at] ? x[(4 * (first + at) + t) * SPREAD + octet] : uint4{});
        }
    }
}

// This block's share of the expert's down projection.
DEVICE void prefetch_down(const Expert& expert) {
    const QuantWeight& down = expert.args.weights[2 * expert.index + 1];
    const int bands = down.outputs / 8, each = (bands + gridDim.x - 1) / gridDim.x;
    for (int band = blockIdx.x * each + threadIdx.x; band < min(bands, (blockIdx.x + 1) * each); band += THREADS) {
        prefetch_to_l2(down.qweight + u64(band) * down.chunks * 8, 128 * down.chunks);
    }
}

template <class T> DEVICE void moe_decode(const MoeArgs& args) {
    __shared__ int chosen, choices[WARPS];
    __shared__ float row_scales[WARPS];
    // For each warp, by part and strip: 8 sums of each row. The strides spread them over the banks.
    constexpr int ROW_STRIDE = 10;
    __shared__ float2 partials[WARPS][WARPS * ROW_STRIDE + 8];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, g = lane / 4, t = lane % 4;
    const int own_row = blockIdx.y / args.choices_per_row;
    const bool is_first = blockIdx.x + blockIdx.y == 0;
    launch_dependents();
    if (is_first && threadIdx.x == 0 && !args.is_down) {
        prefetch_to_l2(args.weights, 2 * sizeof(QuantWeight) * (args.experts + args.choices_per_row - args.top_k));
    }
    wait_for_dependencies();

    Routed routed = {{-1}, 1.0f};
    if (warp < args.rows && !args.is_down) {
        routed = route(args, warp);
        if (is_first) keep_route(args, warp, routed.choice);
    } else if (warp < args.rows && lane < args.choices_per_row) {
        routed.choice = args.choices[warp * args.choices_per_row + lane];
    }
    if (warp == own_row && lane == blockIdx.y % args.choices_per_row) chosen = routed.choice.expert;
    __syncthreads();
    const Expert expert{args, chosen};
    const u32 lanes = __ballot_sync(ALL_LANES, routed.choice.expert == expert.index);
    if (lane == 0)
        choices[warp] = lanes ? warp * args.choices_per_row + __ffs(lanes) - 1 : -1,
        row_scales[warp] = routed.row_scale;
    __syncthreads();
    const int strips = WARPS / args.strip_warps, columns = strips * (args.is_down ? 16 : 8);
    if (__any_sync(ALL_LANES, g < own_row && choices[g] >= 0) || blockIdx.x * columns >= expert.width) return;

    const int strip = blockIdx.x * strips + warp / args.strip_warps;
    const int share = (expert.quads + args.strip_warps - 1) / args.strip_warps;
    const int begin = warp % args.strip_warps * share, end = min(begin + share, expert.quads);
    if (lane < 2 && begin + BATCH < end) {
        const int chunks = min(4 * min(end, begin + 4 * BATCH), expert.weight.chunks) - 4 * (begin + BATCH);
        prefetch_to_l2(expert.quad(expert.band(strip, lane), begin + BATCH), 128 * chunks);
    }
    const float2 scales = expert.row_scales(strip, g);
    const uint4* x = expert.x(choices[g] >= 0 ? choices[g] : blockIdx.y);
    float sums[4] = {};
    expert.by_code([&](auto code) { multiply<T, code.VALUE>(expert, strip, begin, end, x, sums); });
    if (args.prefetches && !args.is_down) prefetch_down(expert);
    float2* own = partials[warp % args.strip_warps * strips + warp / args.strip_warps] + 2 * t * ROW_STRIDE + g;
    own[0] = {sums[0] * scales.x, sums[2] * scales.y};
    own[ROW_STRIDE] = {sums[1] * scales.x, sums[3] * scales.y};
    __syncthreads();

    // A warp now has a row.
    for (int i = lane; i < 8 * strips && choices[warp] >= 0; i += WARP) {
        float2 sum = {};
        for (int part = 0; part < args.strip_warps; ++part) {
            const float2 partial = partials[part * strips + i / 8][warp * ROW_STRIDE + i % 8];
            sum.x += partial.x * row_scales[warp], sum.y += partial.y * row_scales[warp];
        }
        u16* results = expert.results(choices[warp]);
        const int column = blockIdx.x * columns + (args.is_down ? i / 8 * 16 + i % 8 : i);
        if (!args.is_down) sum.x = expert.activate(sum.x, sum.y, expert.gate_up_bias(column));
        const u32 pair = T::pack(sum.x, sum.y);
        if (column < expert.width) results[column] = u16(pair);
        if (args.is_down && column + 8 < expert.width) results[column + 8] = u16(pair >> 16);
    }
    if (args.is_down) finish_rows<T>(args, choices, WARPS, columns);
}
IN_BOTH_TYPES(moe_decode, MoeArgs, THREADS, 2)
