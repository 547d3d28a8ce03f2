// Operations on one token's row at a time. blockIdx.x is the row, and `chunks` its width in 16-byte accesses.
#include "rowwise.cuh"

constexpr int THREADS = 256;

template <class T> DEVICE void add_norm(const AddNormArgs& args) {
    uint4 normed[NORM_TURNS];
    add_norm_row<T>(args, normed);
}
IN_BOTH_TYPES(add_norm, AddNormArgs, 1024)

template <class T> DEVICE void gated_activation(const GateArgs& args) {
    start_in_order();
    if (column() < args.chunks) gate_chunk<T>(args, column());
}
IN_BOTH_TYPES(gated_activation, GateArgs, THREADS)

template <class T> DEVICE void gate_heads(const HeadGateArgs& args) {
    start_in_order();
    if (column() >= args.chunks) return;
    const u64 row = blockIdx.x;
    const int gate_column = column() + (column() / args.head_chunks + 1) * args.head_chunks;
    const Vec8 gate = Vec8::unpack<T>(args.projected[row * args.projected_chunks + gate_column]);
    Vec8 x = Vec8::unpack<T>(args.x[row * args.chunks + column()]);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= sigmoid(gate.at[i]);
    args.out[row * args.chunks + column()] = x.pack<T>();
}
IN_BOTH_TYPES(gate_heads, HeadGateArgs, THREADS)

extern "C" __global__ __launch_bounds__(THREADS) void concat(const ConcatArgs args) {
    start_in_order();
    const int chunks = args.left_chunks + args.right_chunks, past_left = column() - args.left_chunks;
    if (column() >= chunks) return;
    const u64 row = blockIdx.x;
    args.out[row * chunks + column()] =
        past_left < 0 ? args.left[row * args.left_chunks + column()] : args.right[row * args.right_chunks + past_left];
}

template <class T> DEVICE void pointwise(const PointwiseArgs& args) {
    start_in_order();
    if (column() >= args.chunks) return;
    const u64 at = u64(blockIdx.x) * args.chunks + column();
    Vec8 x = Vec8::unpack<T>(args.x[at]);
    const Vec8 added = Vec8::unpack<T>(args.added ? args.added[at] : uint4{});
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] = clamp((x.at[i] + added.at[i]) * args.scale, args.min, args.max);
    args.out[at] = x.pack<T>();
}
IN_BOTH_TYPES(pointwise, PointwiseArgs, THREADS)

// A block is one warp.
template <class T> DEVICE void gate_per_layer_inputs(const PerLayerArgs& args) {
    start_in_order();
    const u64 row = u64(blockIdx.x) * args.chunks, input_row = u64(blockIdx.x) * args.input_chunks;
    float squares = 0;
    for (int chunk = threadIdx.x; chunk < args.chunks; chunk += WARP) {
        const Vec8 projected = Vec8::unpack<T>(args.projected[input_row + chunk]);
#pragma unroll
        for (float element : projected.at) squares = fmaf(element, element, squares);
    }
    const float scale = rsqrtf(warp_sum(squares) / (8 * args.chunks) + args.eps);
    for (int chunk = threadIdx.x; chunk < args.chunks; chunk += WARP) {
        const Vec8 projected = Vec8::unpack<T>(args.projected[input_row + chunk]),
                   weight = Vec8::load(args.weight, chunk);
        const Vec8 embedded = Vec8::unpack<T>(args.embedded[input_row + chunk]);
        Vec8 x = Vec8::unpack<T>(args.gates[row + chunk]);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const float input = (embedded.at[i] + projected.at[i] * scale * weight.at[i]) * 0.70710678f;
            x.at[i] = activate_and_multiply(x.at[i], input, args.linear, args.cubic);
        }
        args.out[row + chunk] = x.pack<T>();
    }
}
IN_BOTH_TYPES(gate_per_layer_inputs, PerLayerArgs, WARP)

// A thread has four logits.
extern "C" __global__ __launch_bounds__(THREADS) void softcap(const SoftcapArgs args) {
    start_in_order();
    float* row = args.logits + u64(blockIdx.x) * args.width;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int token = (4 * blockIdx.y + i) * THREADS + threadIdx.x;
        if (token < args.width) row[token] = args.cap * (2 * sigmoid(row[token] * (2 / args.cap)) - 1);
    }
}

// Puts a row's inputs in the order of a weight's columns.
extern "C" __global__ __launch_bounds__(THREADS) void permute_inputs(const PermuteArgs args) {
    start_in_order();
    const u64 row = u64(blockIdx.x) * args.width;
    if (column() < args.width) args.out[row + column()] = args.x[row + args.order[column()]];
}

// What a cuBLAS GEMM is then added to.
template <class T> DEVICE void spread_bias(const BiasArgs& args) {
    start_in_order();
    if (column() >= args.chunks) return;
    args.out[u64(blockIdx.x) * args.chunks + column()] = Vec8::load(args.bias, column()).pack<T>();
}
IN_BOTH_TYPES(spread_bias, BiasArgs, THREADS)

template <class T> DEVICE void embedding(const EmbeddingArgs& args) {
    start_in_order();
    const u32 id = args.ids[blockIdx.x] - args.first_id;
    if (column() >= args.chunks || (id >= args.id_count && !args.clears)) return;
    const u64 source = u64(id) * args.chunks, target = u64(blockIdx.x) * args.chunks;
    Vec8 elements = Vec8::unpack<T>(id < args.id_count ? args.table[source + column()] : uint4{});
#pragma unroll
    for (float& number : elements.at) number *= args.scale;
    args.out[target + column()] = elements.pack<T>();
}
IN_BOTH_TYPES(embedding, EmbeddingArgs, THREADS)

extern "C" __global__ __launch_bounds__(THREADS) void cos_sin(const CosSinArgs args) {
    start_in_order();
    if (column() >= args.count) return;
    // Models are trained on the angle as F32 rounds it. Whole turns come off in F64, which keeps it exact at any
    // position without the stack that sincosf would need.
    const float position = args.positions[3 * blockIdx.x + args.axes[column()]];
    const double turns = (position * args.frequencies[column()]) * 0.15915494309189535;
    float sine, cosine;
    sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
    float* row = args.out + u64(blockIdx.x) * 2 * args.count;
    row[column()] = cosine * args.magnitude;
    row[args.count + column()] = sine * args.magnitude;
}
