// The operations that only a vision tower has. blockIdx.x is the row, and `chunks` its width in 16-byte accesses.
#include "rowwise.cuh"

constexpr int THREADS = 256;

// A block has a thread for each chunk.
template <class T> DEVICE void add_layer_norm(const LayerNormArgs& args) {
    start_in_order();
    __shared__ float partials[2][WARP];
    const bool busy = threadIdx.x < args.chunks;
    const u64 at = u64(blockIdx.x) * args.chunks + threadIdx.x;
    Vec8 sum = Vec8::unpack<T>(busy ? args.x[at] : uint4{});
    const Vec8 residual = Vec8::unpack<T>(busy ? args.residual[at] : uint4{});
    float total = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) total += sum.at[i] += residual.at[i];
    if (busy) args.sum[at] = sum.pack<T>();

    const float mean = block_sum(total, partials[0]) / (8 * args.chunks);
#pragma unroll
    for (float& number : sum.at) number -= mean, squares += number * number;
    const float scale = rsqrtf(block_sum(busy ? squares : 0.0f, partials[1]) / (8 * args.chunks) + args.eps);
    if (!busy) return;
    const Vec8 weight = Vec8::load(args.weight, threadIdx.x), bias = Vec8::load(args.bias, threadIdx.x);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum.at[i] = sum.at[i] * scale * weight.at[i] + bias.at[i];
    args.normed[at] = sum.pack<T>();
}
IN_BOTH_TYPES(add_layer_norm, LayerNormArgs, 1024)

template <class T> DEVICE void gelu(const GeluArgs& args) {
    start_in_order();
    if (column() >= args.chunks) return;
    uint4& place = args.x[u64(blockIdx.x) * args.chunks + column()];
    Vec8 elements = Vec8::unpack<T>(place);
#pragma unroll
    for (float& x : elements.at) {
        x *= args.linear == 0 ? 0.5f + 0.5f * erff(x * 0.70710678f) : sigmoid(x * (args.linear + args.cubic * x * x));
    }
    place = elements.pack<T>();
}
IN_BOTH_TYPES(gelu, GeluArgs, THREADS)

template <class T> DEVICE void interpolate(const InterpolateArgs& args) {
    start_in_order();
    if (column() >= args.chunks) return;
    const float y = __fmul_rn(args.positions[3 * blockIdx.x + 1], args.step_down);
    const float x = __fmul_rn(args.positions[3 * blockIdx.x + 2], args.step_across);
    Vec8 sum = {};
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
        const float down = floorf(y) + corner / 2, across = floorf(x) + corner % 2, last = args.side - 1;
        const int row = int(fminf(down, last)) * args.side + int(fminf(across, last));
        const Vec8 elements = Vec8::load(args.table, row * args.chunks + column());
        const float share = (1 - fabsf(y - down)) * (1 - fabsf(x - across));
#pragma unroll
        for (int i = 0; i < 8; ++i) sum.at[i] += share * elements.at[i];
    }
    args.out[u64(blockIdx.x) * args.chunks + column()] = sum.pack<T>();
}
IN_BOTH_TYPES(interpolate, InterpolateArgs, THREADS)
