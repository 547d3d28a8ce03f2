// x * W^T for many rows in FP8 arithmetic, for the cards on which cuBLASLt has no scales for rows or blocks. It
// needs sm_89.
//
// A block makes 128 rows by 128 outputs, 128 inputs at a time. Each such step is summed by itself and then scaled
// into F32 totals, which also spares long sums the tensor cores' shorter accumulators.
#include "quant.cuh"

constexpr int THREADS = 256;
constexpr int TILE = 128;
constexpr int CHUNKS = TILE / 16;
// Of 32 KiB each.
constexpr int STAGES = 3;
static_assert((STAGES * 32 << 10) == FP8_GEMM_SHARED_BYTES);

DEVICE void mma_fp8(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

template <class T> DEVICE void fp8_gemm(const Fp8Args& args) {
    start_in_order();
    extern __shared__ __align__(128) uint4 shared[];
    const QuantWeight& weight = args.weight;
    // Blocks that run at the same time cover a band of a few tiles of x, which then stays in L2.
    const int first_row = (blockIdx.z * gridDim.x + blockIdx.x) * TILE, first_output = blockIdx.y * TILE;
    if (first_row >= args.target.rows) return;
    const int lane = threadIdx.x % WARP, g = lane / 4, steps = weight.chunks / CHUNKS;
    // A warp has 64 rows by 32 outputs.
    const int own_rows = threadIdx.x / WARP / 4 * 64, own_outputs = threadIdx.x / WARP % 4 * 32;

    // A stage has the rows of x and then those of W. Chunks change places by row, to fall in different banks.
    const u32 start = __cvta_generic_to_shared(shared);
    const auto place = [&](u32 step, int row, int chunk) {
        return start + ((step % STAGES * 2 * TILE + row) * CHUNKS + (chunk ^ (row & 7))) * 16;
    };
    // Past the ends any row will do, since its results are dropped.
    const auto fetch = [&](int step) {
        const int chunk = threadIdx.x % CHUNKS, column = step * CHUNKS + chunk;
#pragma unroll
        for (int pass = 0; pass < TILE; pass += THREADS / CHUNKS) {
            if (step >= steps) break;
            const int row = pass + threadIdx.x / CHUNKS;
            const u64 x_row = min(first_row + row, args.target.rows - 1),
                      output = min(first_output + row, weight.outputs - 1);
            cp_async(place(step, row, chunk), args.x + x_row * weight.chunks + column, true);
            cp_async(place(step, TILE + row, chunk), weight.qweight + output * weight.chunks + column, true);
        }
        cp_async_commit();
    };
    for (int step = 0; step < STAGES - 1; ++step) fetch(step);

    float totals[4][4][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        float scales[8], sums[4][4][4] = {};
        const float block_scale = block_scale_of(weight, first_output, step * CHUNKS);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int row = min(first_row + own_rows + 8 * i + g, args.target.rows - 1);
            scales[i] = args.x_scales[step * args.x_scale_stride + row];
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            uint4 weights[2];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int output = own_outputs + 16 * half + lane / 16 * 8 + lane % 8;
                weights[half] = ldmatrix(place(step, TILE + output, chunk + lane / 8 % 2));
            }
#pragma unroll
            for (int strip = 0; strip < 4; ++strip) {
                const uint4 x = ldmatrix(place(step, own_rows + 16 * strip + lane % 16, chunk + lane / 16));
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    mma_fp8(sums[strip][2 * half], x, weights[half].x, weights[half].y);
                    mma_fp8(sums[strip][2 * half + 1], x, weights[half].z, weights[half].w);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < 64; ++i) {
            totals[i / 16][i / 4 % 4][i % 4] +=
                scales[i / 16 * 2 + i % 4 / 2] * block_scale * sums[i / 16][i / 4 % 4][i % 4];
        }
    }

    // The result is 16-bit, with an even number of outputs.
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
        const int output = first_output + own_outputs + 8 * octet + lane % 4 * 2;
        if (output >= weight.outputs) return;
        const float2 scale = {row_scale_of(weight, output), row_scale_of(weight, output + 1)};
        const float2 bias =
            args.target.bias ? __ldg(reinterpret_cast<const float2*>(args.target.bias + output)) : float2{};
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int row = first_row + own_rows + 8 * i + g;
            const float* two = totals[i / 2][octet] + i % 2 * 2;
            const u32 pair = T::pack(two[0] * scale.x + bias.x, two[1] * scale.y + bias.y);
            if (row < args.target.rows)
                static_cast<u32*>(args.target.first)[(u64(row) * args.target.stride + output) / 2] = pair;
        }
    }
}
IN_BOTH_TYPES(fp8_gemm, Fp8Args, THREADS, 1)
