// Quantizes rows of activations to FP8 or FP4, alone or straight after the norm or the activation that makes them.
// A block does one row, whose width is a multiple of 128. It needs sm_89.
#include "quant.cuh"
#include "rowwise.cuh"

constexpr int TURNS = 4;

// What one scale covers, in the order of `Format` in crates/ops/src/quant.rs.
enum Span { FP8_ROW, FP8_128, FP4_16 };

DEVICE u32 fp8_codes(float low, float high) {
    u16 values;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(values) : "f"(high), "f"(low));
    return values;
}

DEVICE float largest(const Vec8& x) {
    float most = 0;
#pragma unroll
    for (float number : x.at) most = fmaxf(most, fabsf(number));
    return most;
}

// Thread i has the chunks i, i + blockDim.x and so on, and zeros past the row's end.
template <class T, int COUNT> DEVICE void round_row(const ActQuantOut& to, const uint4 (&own)[COUNT]) {
    __shared__ float warp_most[WARP];
    const int row = blockIdx.x, lane = threadIdx.x % WARP;
    float row_most = 0;
    if (to.span == FP8_ROW) {
#pragma unroll
        for (uint4 packed : own) row_most = fmaxf(row_most, largest(Vec8::unpack<T>(packed)));
        row_most = warp_max(row_most);
        if (lane == 0) warp_most[threadIdx.x / WARP] = row_most;
        __syncthreads();
        row_most = warp_max(lane < blockDim.x / WARP ? warp_most[lane] : 0.0f);
    }
#pragma unroll
    for (int turn = 0; turn < COUNT; ++turn) {
        const int chunk = turn * blockDim.x + threadIdx.x;
        const u64 index = u64(row) * to.chunks + chunk;
        const Vec8 x = Vec8::unpack<T>(own[turn]);
        if (to.span == FP4_16) {
            const u32 scale_code = fp8_codes(to.global_scale * warp_max<2>(largest(x)) / FP4_MAX, 0);
            if (chunk >= to.chunks) continue;
            const float scale = fp8_value(scale_code);
            u32 values = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                values |= fp4_code(scale > 0 ? x.at[i] * to.global_scale / scale : 0.0f) << 4 * i;
            static_cast<u32*>(to.values)[index] = values;
            if (chunk % 2 == 0)
                static_cast<u8*>(to.scales)[scale_byte(row, chunk / 2, to.chunks / 2)] = scale_code;
        } else {
            const float scale = (to.span == FP8_ROW ? row_most : warp_max<16>(largest(x))) / FP8_MAX;
            if (chunk >= to.chunks) continue;
            const float divisor = scale > 0 ? scale : 1.0f;
            const auto two = [&](int i) { return fp8_codes(x.at[i] / divisor, x.at[i + 1] / divisor); };
            static_cast<uint2*>(to.values)[index] = {two(0) | two(2) << 16, two(4) | two(6) << 16};
            if (to.span == FP8_ROW ? chunk == 0 : chunk % 16 == 0) {
                static_cast<float*>(to.scales)[chunk / 16 * to.padded_rows + row] = scale;
            }
        }
    }
}

template <class T, class Make> DEVICE void quantize_made(const ActQuantOut& to, Make make) {
    uint4 own[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const int chunk = turn * blockDim.x + threadIdx.x;
        own[turn] = chunk < to.chunks ? make(chunk) : uint4{};
    }
    round_row<T>(to, own);
}

template <class T> DEVICE void quantize_rows(const QuantizeArgs& args) {
    start_in_order();
    quantize_made<T>(args.to, [&](int chunk) { return args.source[u64(blockIdx.x) * args.to.chunks + chunk]; });
}
IN_BOTH_TYPES(quantize_rows, QuantizeArgs, 1024)

template <class T> DEVICE void gated_activation_quant(const GateQuantArgs& args) {
    start_in_order();
    quantize_made<T>(args.to, [&](int chunk) { return gate_chunk<T>(args.source, chunk); });
}
IN_BOTH_TYPES(gated_activation_quant, GateQuantArgs, 1024)

template <class T> DEVICE void add_norm_quant(const AddNormQuantArgs& args) {
    uint4 normed[NORM_TURNS] = {};
    add_norm_row<T>(args.source, normed);
    round_row<T>(args.to, normed);
}
IN_BOTH_TYPES(add_norm_quant, AddNormQuantArgs, 1024)
