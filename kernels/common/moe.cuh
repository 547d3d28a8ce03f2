// What the kernels of a mixture of experts share: routing, an expert's weight, and the weighted sum.
//
// A weight is cut into bands of 8 rows, and a band into quads of 4 chunks from each row, the last of which may be
// narrower. So a warp reads a quad in one piece, as its operand of `mma`. Group scales have 16 bits, and lie as
// [bands][groups][8], or as [bands][groups] for FP8, whose blocks are higher than a band.
#pragma once
#include "quant.cuh"

// As the two weights of an expert.
struct Expert {
    const MoeArgs& args;
    const int index;
    const QuantWeight weight = args.weights[2 * index + args.is_down];
    // Of the result.
    const int width = args.is_down ? weight.outputs : weight.outputs / 2;
    const int quads = (weight.chunks + 3) / 4;

    // A strip is two bands: neighbours, or gates and what they gate. Past the end any will do.
    DEVICE int band(int strip, int half) const {
        return args.is_down ? min(2 * strip + half, width / 8 - 1) : min(strip, width / 8 - 1) + half * (width / 8);
    }

    DEVICE const uint4* quad(int band, int quad) const {
        return weight.qweight + (u64(band) * weight.chunks + 4 * quad) * 8;
    }

    // This lane's place in a quad, or -1.
    DEVICE int place(int quad) const {
        const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, chunks = min(4, weight.chunks - 4 * quad);
        return t < chunks ? g * chunks + t : -1;
    }

    struct Group {
        u32 scales, zero_point;
    };

    // That of this lane's chunk of a quad.
    template <class T, Code CODE> DEVICE Group group(int band, int quad) const {
        Group group = {u16(FP8_UNIT<T>), 1u << (BITS_OF<CODE> - 1)};
        if (CODE == WIDE || (CODE == FP8 && !weight.group_scales)) return group;
        const int own =
            band * weight.groups + (min(4 * quad + int(threadIdx.x % 4), weight.chunks - 1) >> weight.group_shift);
        const int place = CODE == FP8 ? own : 8 * own + threadIdx.x % WARP / 4;
        group.scales = __ldg(reinterpret_cast<const u16*>(weight.group_scales) + place);
        if ((CODE == INT4 || CODE == INT8) && weight.zero_points)
            group.zero_point = __ldg(reinterpret_cast<const u8*>(weight.zero_points) + place);
        return group;
    }

    // Of row g of each band of a strip.
    DEVICE float2 row_scales(int strip, int g) const {
        const float shortfall = weight.code == FP4 ? FP4_SHORTFALL : 1.0f;
        return {shortfall * row_scale_of(weight, 8 * band(strip, 0) + g),
                shortfall * row_scale_of(weight, 8 * band(strip, 1) + g)};
    }

    // Any column will do past the end.
    DEVICE float2 gate_up_bias(int column) const {
        const bool has = args.gate_up_bias && !args.is_down;
        return has ? __ldg(args.gate_up_bias + index * args.inner_stride + min(column, width - 1)) : float2{};
    }

    DEVICE float activate(float gate, float up, float2 bias) const {
        gate += bias.x, up += bias.y;
        if (args.limit > 0)
            gate = clamp(gate, minus_infinity(), args.limit), up = clamp(up, -args.limit, args.limit) + 1;
        return activate_and_multiply(gate, up, args.linear, args.cubic);
    }

    // The inputs of a choice.
    DEVICE const uint4* x(int choice) const {
        if (args.is_down) return reinterpret_cast<const uint4*>(args.inner + u64(choice) * args.inner_stride);
        if (args.is_permuted) return reinterpret_cast<const uint4*>(args.results + u64(choice) * args.hidden);
        return args.x + u64(choice / args.choices_per_row) * (args.hidden / 8);
    }

    DEVICE u16* results(int choice) const {
        return args.is_down ? args.results + u64(choice) * args.hidden : args.inner + u64(choice) * args.inner_stride;
    }

    // Calls `work` with the weight's code as a type.
    template <Code CODE> struct Known {
        static constexpr Code VALUE = CODE;
    };

    template <class Work> DEVICE void by_code(Work work) const {
        if (weight.code == WIDE)
            work(Known<WIDE>());
        else if (weight.code == FP8)
            work(Known<FP8>());
        else if (weight.code == FP4)
            work(Known<FP4>());
        else if (weight.code == INT4)
            work(Known<INT4>());
        else
            work(Known<INT8>());
    }
};

// What a row still has to be multiplied by. A warp calls it.
DEVICE float norm_scale(const MoeArgs& args, int row) {
    const Squares& squares = args.x_squares;
    if (!squares.sums) return 1.0f;
    float sum = 0;
#pragma unroll 4
    for (int part = threadIdx.x % WARP; part < squares.parts; part += WARP)
        sum += squares.sums[row * squares.parts + part];
    return squares.max_weight * rsqrtf(warp_sum(sum) / args.hidden + squares.eps);
}

struct Routed {
    // This lane's choice. Its expert is -1 if the row has fewer.
    MoeChoice choice;
    float row_scale;
};

// For up to EACH experts to a lane.
template <int EACH> DEVICE Routed route_among(const MoeArgs& args, int row) {
    const int lane = threadIdx.x % WARP;
    // Rows that only pad a graph take the first row's experts, so that no others are read for them.
    const float* logits = args.logits + u64(args.live_rows && row >= *args.live_rows ? 0 : row) * args.logit_stride;
    // Keys are in the order of their logits, and 0 once they are taken.
    const auto value = [](u32 key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); };
    u32 keys[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) keys[i] = __float_as_uint(logits[min(i * WARP + lane, args.experts - 1)]);
    const float shared_logit = logits[args.experts - 1 + args.choices_per_row - args.top_k];
    const float scale = norm_scale(args, row), logit_scale = args.router_bias ? 1.0f : scale;
    if (args.router_bias) {
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const float bias = __ldg(args.router_bias + min(i * WARP + lane, args.experts - 1));
            keys[i] = __float_as_uint(fmaf(__uint_as_float(keys[i]), scale, bias));
        }
    }
#pragma unroll
    for (int i = 0; i < EACH; ++i)
        keys[i] = i * WARP + lane < args.experts ? max(keys[i] >> 31 ? ~keys[i] : keys[i] | 1u << 31, 1u) : 0;

    int expert = -1;
    u32 own = 0;
#pragma unroll 1
    for (int rank = 0; rank < args.top_k; ++rank) {
        u32 best = 0, first = ~0u;
#pragma unroll
        for (u32 key : keys) best = max(best, key);
        best = __reduce_max_sync(ALL_LANES, best);
#pragma unroll
        for (int i = 0; i < EACH; ++i) first = min(first, keys[i] == best ? i * WARP + lane : ~0u);
        first = __reduce_min_sync(ALL_LANES, first);
#pragma unroll
        for (int i = 0; i < EACH; ++i) keys[i] = i * WARP + lane == first ? 0 : keys[i];
        if (lane == rank) expert = first, own = best;
    }

    const float top = value(__shfl_sync(ALL_LANES, own, 0));
    const auto mass = [&](u32 key) { return key ? fast_exp2((value(key) - top) * logit_scale * LOG2_E) : 0.0f; };
    float total = mass(own);
    if (!args.renormalize) {
#pragma unroll
        for (u32 key : keys) total += mass(key);
    }
    const float weight = __fdividef(mass(own), warp_sum(total));
    if (lane >= args.top_k && lane < args.choices_per_row)
        return {{args.experts, sigmoid(shared_logit * scale)}, scale};
    return {{expert, weight}, scale};
}

// A warp chooses a row's experts.
DEVICE Routed route(const MoeArgs& args, int row) {
    return args.experts <= 8 * WARP ? route_among<8>(args, row) : route_among<32>(args, row);
}

// Keeps what the down projection's launch needs of it.
DEVICE void keep_route(const MoeArgs& args, int row, MoeChoice choice) {
    const int lane = threadIdx.x % WARP;
    if (choice.expert >= 0 && args.expert_scales) choice.weight *= __ldg(args.expert_scales + choice.expert);
    if (choice.expert >= 0) args.choices[row * args.choices_per_row + lane] = choice;
    for (int block = lane; block < args.arrival_stride; block += WARP)
        args.arrivals[u64(row) * args.arrival_stride + block] = 0;
}

// A warp adds up the weighted results of a row in this block's columns, of which there are at most 128.
template <class T> DEVICE void weighted_sum(const MoeArgs& args, int row, int columns) {
    constexpr int TOGETHER = 9;
    const int lane = threadIdx.x % WARP, column = blockIdx.x * columns + 4 * lane, first = row * args.choices_per_row;
    const bool has = 4 * lane < columns && column < args.hidden;
    const u64 index = (u64(row) * args.hidden + column) / 4;
    const NormEpilogue& norm = args.norm;
    const MoeChoice own = lane < args.choices_per_row ? args.choices[first + lane] : MoeChoice{};
    const uint2 residual = has && norm.residual ? reinterpret_cast<const uint2*>(norm.residual)[index] : uint2{};
    const float4 factors = has && norm.weight ? __ldg(reinterpret_cast<const float4*>(norm.weight + column)) : float4{};
    float4 sum = {};
    const auto add = [&](uint2 four, float by) {
        const float2 low = T::unpack(four.x), high = T::unpack(four.y);
        sum = {sum.x + by * low.x, sum.y + by * low.y, sum.z + by * high.x, sum.w + by * high.y};
    };
#pragma unroll 1
    for (int begin = 0; begin < args.choices_per_row; begin += TOGETHER) {
        uint2 results[TOGETHER] = {};
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) {
            if (has && begin + i < args.choices_per_row)
                results[i] = __ldcg(
                    reinterpret_cast<const uint2*>(args.results + u64(first + begin + i) * args.hidden + column));
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) add(results[i], __shfl_sync(ALL_LANES, own.weight, (begin + i) % WARP));
    }
#pragma unroll 4
    for (int i = 0; i < (args.down_bias ? args.choices_per_row : 0); ++i) {
        const float* bias = args.down_bias + __shfl_sync(ALL_LANES, own.expert, i) * args.hidden + column;
        const float4 four = has ? __ldg(reinterpret_cast<const float4*>(bias)) : float4{};
        const float by = __shfl_sync(ALL_LANES, own.weight, i);
        sum = {sum.x + by * four.x, sum.y + by * four.y, sum.z + by * four.z, sum.w + by * four.w};
    }
    const auto store = [&](u16* target) {
        if (has) reinterpret_cast<uint2*>(target)[index] = {T::pack(sum.x, sum.y), T::pack(sum.z, sum.w)};
    };
    if (norm.weight) {
        add(residual, 1.0f);
        store(norm.sum);
        const float squares = warp_sum(sum.x * sum.x + sum.y * sum.y + sum.z * sum.z + sum.w * sum.w);
        if (lane == 0) norm.squares.sums[row * norm.squares.parts + blockIdx.x] = squares;
        const float by = __fdividef(1.0f, norm.squares.max_weight);
        sum = {sum.x * (factors.x * by), sum.y * (factors.y * by), sum.z * (factors.z * by), sum.w * (factors.w * by)};
    }
    store(args.out);
}

// After a block has stored its columns of these choices, -1 for none. Whichever of a row's blocks comes last adds them
// up, always in the same order.
template <class T> DEVICE void finish_rows(const MoeArgs& args, int* choices, int count, int columns) {
    __syncthreads();
    if (threadIdx.x < count && choices[threadIdx.x] >= 0) {
        const int row = choices[threadIdx.x] / args.choices_per_row;
        const bool is_last =
            counts_last(args.arrivals + u64(row) * args.arrival_stride + blockIdx.x, args.choices_per_row);
        choices[threadIdx.x] = is_last ? row : -1;
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x / WARP; i < count; i += blockDim.x / WARP) {
        if (choices[i] >= 0) weighted_sum<T>(args, choices[i], columns);
    }
}
