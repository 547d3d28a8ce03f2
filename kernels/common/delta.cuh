// The gated delta net between its two projections: causal convolution, delta rule and gated norm.
//
// A warp holds a strip of 16 values of one head's state in registers: transposed, in the layout of `mma`'s sums. Memory
// has it in that layout too, so it is read whole lines at a time. Each value head keeps its own copy of its key head's
// last inputs, so no two heads share any.
#pragma once
#include "states.cuh"

constexpr int THREADS = 256;
constexpr int DIM = DELTA_DIM;
constexpr int TAPS = 4;
constexpr int PARTS = 3;  // Queries, keys and values.
constexpr int STRIPS = DIM / 16;

// A layer's state has a cell for each strip, and then one for the histories of every three heads.
static_assert(CELL_BYTES == 16 * DIM * sizeof(float), "a strip fills a cell");
using History = uint2[PARTS][TAPS - 1][WARP];
static_assert(HISTORIES_PER_CELL == CELL_BYTES / sizeof(History));

// A lane's share of a head: 4 neighbouring channels.
template <class T> DEVICE float4 unpack(uint2 packed) {
    const float2 low = T::unpack(packed.x), high = T::unpack(packed.y);
    return {low.x, low.y, high.x, high.y};
}

template <class T> DEVICE uint2 pack(float4 x) { return {T::pack(x.x, x.y), T::pack(x.z, x.w)}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 silu(float4 x) { return x * float4{sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }
DEVICE float head_squares(float4 x) { return warp_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w); }

template <class T> struct Head {
    const DeltaArgs& args;
    const StateSpan run;
    const int head;
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int channels = (2 * args.key_heads + args.value_heads) * DIM;
    const int gates = channels + args.value_heads * DIM;

    DEVICE const u16* row(int index) const {
        return args.projected + u64(run.first_row + index) * ((gates + 2 * args.value_heads + 7) / 8 * 8);
    }

    DEVICE Stop stop(int index) const { return stop_of(args.states, run, index); }
    DEVICE char* cell(int table, u32 index) const { return cell_of(args.states, table, index); }

    DEVICE History& history(int table) const {
        char* start = cell(table, args.value_heads * STRIPS + head / HISTORIES_PER_CELL);
        return reinterpret_cast<History*>(start)[head % HISTORIES_PER_CELL];
    }

    DEVICE uint2 first_history(int part, int age) const {
        return run.source < 0 ? uint2{} : history(run.source)[part][age][lane];
    }

    // All that does not come from the projection. A prefetch is safe even where an earlier launch still writes the
    // state.
    DEVICE void prefetch(int strip) const {
        if (run.source >= 0 && lane == 0) prefetch_to_l2(cell(run.source, head * STRIPS + strip), CELL_BYTES);
        if (run.source >= 0 && threadIdx.x == 1) prefetch_to_l2(history(run.source), sizeof(History));
        for (int tap = 0; tap < TAPS && warp < PARTS; ++tap)
            prefetch_to_l1(args.conv_weight + (tap * channels + channel(warp)) / 4);
        if (warp == PARTS)
            prefetch_to_l1(args.norm_weight + lane), prefetch_to_l1((lane ? args.a_log : args.dt_bias) + head);
        if (warp == PARTS + 1) prefetch_to_l1(args.states.words + run.writes);
    }

    DEVICE void load(float (&state)[DIM / 8][4], int strip) const {
        if (run.source < 0) return;
        const float4* stored = reinterpret_cast<float4*>(cell(run.source, head * STRIPS + strip)) + lane;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) {
            const float4 four = stored[i * WARP];
            state[i][0] = four.x, state[i][1] = four.y, state[i][2] = four.z, state[i][3] = four.w;
        }
    }

    DEVICE void store(const float (&state)[DIM / 8][4], int strip, int table) const {
        float4* stored = reinterpret_cast<float4*>(cell(table, head * STRIPS + strip)) + lane;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) stored[i * WARP] = {state[i][0], state[i][1], state[i][2], state[i][3]};
    }

    // This lane's first channel.
    DEVICE int channel(int part) const {
        return (part * args.key_heads + (part == 2 ? head : head * args.key_heads / args.value_heads)) * DIM + 4 * lane;
    }

    DEVICE uint2 input(int index, int channel) const { return *reinterpret_cast<const uint2*>(row(index) + channel); }

    // Of the inputs that end with a token's own. Queries and keys come out with length 1.
    DEVICE float4 convolve(int part, const uint2* inputs) const {
        float4 sum = {};
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            sum = sum + __ldg(args.conv_weight + (tap * channels + channel(part)) / 4) * unpack<T>(inputs[tap]);
        }
        sum = silu(sum);
        return part == 2 ? sum : sum * rsqrtf(head_squares(sum) + 1e-6f);
    }

    DEVICE float scalar(int index, int which) const {
        return T::unpack(row(index)[gates + which * args.value_heads + head]).x;
    }

    DEVICE float beta(int index) const { return sigmoid(scalar(index, 0)); }

    DEVICE float log2_decay(int index) const {
        const float x = scalar(index, 1) + args.dt_bias[head];
        const float softplus = fmaxf(x, 0.0f) + log1pf(fast_exp2(-LOG2_E * fabsf(x)));
        return -LOG2_E * fast_exp2(LOG2_E * args.a_log[head]) * softplus;
    }

    DEVICE const uint2* gate(int index) const {
        return reinterpret_cast<const uint2*>(row(index) + channels + head * DIM) + lane;
    }

    DEVICE uint2* out(int index) const {
        return args.out + (u64(run.first_row + index) * args.value_heads + head) * WARP;
    }

    // The queries' factor comes only here, so that F16 never holds numbers that small.
    DEVICE void finish(int index, float4 read, uint2 gate) const {
        read = read * rsqrtf(DIM);
        const float4 normed = read * rsqrtf(head_squares(read) / DIM + args.eps) * __ldg(args.norm_weight + lane);
        out(index)[lane] = pack<T>(normed * silu(unpack<T>(gate)));
    }
};
