// What the kernels of one row share, blockIdx.x. The results of its two operations may also be quantized on their way
// to a GEMM.
#pragma once
#include "common.cuh"

DEVICE int column() { return blockIdx.y * blockDim.x + threadIdx.x; }

// `partials` has a place for each warp, and serves for one sum only.
DEVICE float block_sum(float x, float* partials) {
    const int lane = threadIdx.x % WARP;
    x = warp_sum(x);
    if (lane == 0) partials[threadIdx.x / WARP] = x;
    __syncthreads();
    return warp_sum(lane < blockDim.x / WARP ? partials[lane] : 0.0f);
}

constexpr int NORM_TURNS = 2;

// A block holds the whole row in registers, so that it is read once. `normed` gets what this thread has stored.
template <class T> DEVICE void add_norm_row(const AddNormArgs& args, uint4 (&normed)[NORM_TURNS]) {
    __shared__ float warp_squares[WARP];
    const u64 row = u64(blockIdx.x) * args.chunks;
    launch_dependents();
    Vec8 weighted[NORM_TURNS];
#pragma unroll
    for (int turn = 0; turn < NORM_TURNS; ++turn) {
        weighted[turn] = Vec8::load(args.weight, min(turn * blockDim.x + threadIdx.x, args.chunks - 1));
    }
    wait_for_dependencies();
    float squares = 0;
#pragma unroll
    for (int turn = 0; turn < NORM_TURNS; ++turn) {
        const int chunk = turn * blockDim.x + threadIdx.x;
        if (chunk >= args.chunks) continue;
        Vec8 sum = Vec8::unpack<T>(args.x[row + chunk]);
        const Vec8 residual = Vec8::unpack<T>(args.residual ? args.residual[row + chunk] : uint4{});
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            sum.at[i] += residual.at[i];
            squares += sum.at[i] * sum.at[i];
            weighted[turn].at[i] *= sum.at[i];
        }
        args.sum[row + chunk] = sum.pack<T>();
    }

    squares = block_sum(squares, warp_squares);
    const float scale = rsqrtf(squares / (8 * args.chunks) + args.eps);
#pragma unroll
    for (int turn = 0; turn < NORM_TURNS; ++turn) {
        const int chunk = turn * blockDim.x + threadIdx.x;
        if (chunk >= args.chunks) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i) weighted[turn].at[i] *= scale;
        args.normed[row + chunk] = normed[turn] = weighted[turn].pack<T>();
    }
}

// Returns what it has stored.
template <class T> DEVICE uint4 gate_chunk(const GateArgs& args, int chunk) {
    const u64 row = u64(blockIdx.x) * args.chunks;
    const Vec8 gate = Vec8::unpack<T>(args.gate_up[2 * row + chunk]);
    Vec8 up = Vec8::unpack<T>(args.gate_up[2 * row + args.chunks + chunk]);
#pragma unroll
    for (int i = 0; i < 8; ++i) up.at[i] = activate_and_multiply(gate.at[i], up.at[i], args.linear, args.cubic);
    return args.out[row + chunk] = up.pack<T>();
}
