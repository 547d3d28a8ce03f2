// Operations on one token's row at a time. blockIdx.x is the row, and `chunks` its width in 16-byte accesses.
#include "common.cuh"

constexpr int THREADS = 256;

DEVICE int column() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct AddNormArgs {
    const uint4* x;
    const uint4* residual;  // May be null.
    const float4* weight;
    uint4* normed;
    uint4* sum;
    int chunks;
    float eps;
};

// A block holds the whole row in registers, so that it is read once.
template <class T> DEVICE void add_norm(const AddNormArgs& args) {
    constexpr int CHUNKS_PER_THREAD = 2;
    __shared__ float warp_squares[WARP];
    const u64 row = u64(blockIdx.x) * args.chunks;
    Eight weighted[CHUNKS_PER_THREAD];
    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < CHUNKS_PER_THREAD; ++turn) {
        const int chunk = turn * blockDim.x + threadIdx.x;
        if (chunk >= args.chunks) continue;
        weighted[turn] = Eight::load(args.weight, chunk);
        Eight sum = Eight::unpack<T>(args.x[row + chunk]);
        const Eight residual = Eight::unpack<T>(args.residual ? args.residual[row + chunk] : uint4{});
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            sum.at[i] += residual.at[i];
            squares += sum.at[i] * sum.at[i];
            weighted[turn].at[i] *= sum.at[i];
        }
        args.sum[row + chunk] = sum.pack<T>();
    }

    const int lane = threadIdx.x % WARP;
    squares = lanes_sum(squares);
    if (lane == 0) warp_squares[threadIdx.x / WARP] = squares;
    __syncthreads();
    squares = lanes_sum(lane < blockDim.x / WARP ? warp_squares[lane] : 0.0f);
    const float scale = rsqrtf(squares / (8 * args.chunks) + args.eps);
#pragma unroll
    for (int turn = 0; turn < CHUNKS_PER_THREAD; ++turn) {
        const int chunk = turn * blockDim.x + threadIdx.x;
        if (chunk >= args.chunks) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i) weighted[turn].at[i] *= scale;
        args.normed[row + chunk] = weighted[turn].pack<T>();
    }
}
IN_BOTH_TYPES(add_norm, AddNormArgs, 1024)

struct GateArgs {
    const uint4* gate_up;
    uint4* out;
    int chunks;
    // Both activations are x * sigmoid(linear * x + cubic * x^3).
    float linear;
    float cubic;
};

template <class T> DEVICE void gated_activation(const GateArgs& args) {
    if (column() >= args.chunks) return;
    const u64 row = u64(blockIdx.x) * args.chunks;
    const Eight gate = Eight::unpack<T>(args.gate_up[2 * row + column()]);
    Eight up = Eight::unpack<T>(args.gate_up[2 * row + args.chunks + column()]);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float x = gate.at[i], inner = x * (args.linear + args.cubic * x * x);
        up.at[i] *= x * sigmoid(inner);
    }
    args.out[row + column()] = up.pack<T>();
}
IN_BOTH_TYPES(gated_activation, GateArgs, THREADS)

struct HeadGateArgs {
    const uint4* x;
    const uint4* projected;  // Each head's gate follows its query.
    uint4* out;
    int chunks;
    int projected_chunks;
    int head_chunks;
};

template <class T> DEVICE void gate_heads(const HeadGateArgs& args) {
    if (column() >= args.chunks) return;
    const u64 row = blockIdx.x;
    const int gate_column = column() + (column() / args.head_chunks + 1) * args.head_chunks;
    const Eight gate = Eight::unpack<T>(args.projected[row * args.projected_chunks + gate_column]);
    Eight x = Eight::unpack<T>(args.x[row * args.chunks + column()]);
#pragma unroll
    for (int i = 0; i < 8; ++i) x.at[i] *= sigmoid(gate.at[i]);
    args.out[row * args.chunks + column()] = x.pack<T>();
}
IN_BOTH_TYPES(gate_heads, HeadGateArgs, THREADS)

struct BiasArgs {
    const float4* bias;
    uint4* out;
    int chunks;
};

// What a cuBLAS product is then added to.
template <class T> DEVICE void spread_bias(const BiasArgs& args) {
    if (column() >= args.chunks) return;
    args.out[u64(blockIdx.x) * args.chunks + column()] = Eight::load(args.bias, column()).pack<T>();
}
IN_BOTH_TYPES(spread_bias, BiasArgs, THREADS)

struct GatherArgs {
    const uint4* table;
    const u32* ids;
    uint4* out;
    int chunks;
    float scale;
};

template <class T> DEVICE void gather(const GatherArgs& args) {
    if (column() >= args.chunks) return;
    const u64 source = u64(args.ids[blockIdx.x]) * args.chunks, target = u64(blockIdx.x) * args.chunks;
    Eight numbers = Eight::unpack<T>(args.table[source + column()]);
#pragma unroll
    for (float& number : numbers.at) number *= args.scale;
    args.out[target + column()] = numbers.pack<T>();
}
IN_BOTH_TYPES(gather, GatherArgs, THREADS)

struct RotationArgs {
    const u32* positions;
    const float* frequencies;
    float* out;
    int count;
    float magnitude;
};

extern "C" __global__ __launch_bounds__(THREADS) void rotations(const RotationArgs args) {
    if (column() >= args.count) return;
    // Models are trained on the angle as F32 rounds it. Whole turns come off in F64, which keeps it exact at any
    // position without the stack that sincosf would need.
    const double turns = (float(args.positions[blockIdx.x]) * args.frequencies[column()]) * 0.15915494309189535;
    float sine, cosine;
    sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
    float* row = args.out + u64(blockIdx.x) * 2 * args.count;
    row[column()] = cosine * args.magnitude;
    row[args.count + column()] = sine * args.magnitude;
}

struct FeedArgs {
    int* tokens;
    const int* drawn;
    int count;
};

// A negative token is the complement of the index of a draw that the host has not seen yet.
extern "C" __global__ __launch_bounds__(THREADS) void feed_drawn(const FeedArgs args) {
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < args.count && args.tokens[row] < 0) args.tokens[row] = args.drawn[~args.tokens[row]];
}
