// x * W^T for up to 8 rows of x, at the speed of reading W once.
#include "target.cuh"

constexpr int WARPS = 8;
constexpr int OUTPUTS = 16;
constexpr int ROWS = 8;
// Loads that a lane starts for each of its two rows of W before it uses any.
constexpr int LOADS = 4;

// A block makes 16 outputs, and its warps share out the inputs. W is the 16x16 operand of `mma`, and goes from
// memory straight to registers: a sum does not mind the order of its terms, so a lane takes 8 neighbouring
// inputs, of both W and x, in place of the scattered ones that the instruction assigns to it.
template <class T> DEVICE void gemv(const GemvArgs& args) {
    __shared__ float warp_sums[WARPS][ROWS * OUTPUTS];
    // Octets change places by pair of rows, to fall in different banks.
    const auto place = [](int row, int output) { return (row * OUTPUTS + output) ^ row / 2 * 8; };
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const int first = blockIdx.x * OUTPUTS;
    const uint4* upper_row = args.weight + u64(min(first + g, args.outputs - 1)) * args.chunks;
    const uint4* lower_row = args.weight + u64(min(first + g + 8, args.outputs - 1)) * args.chunks;
    const uint4* x_row = args.x + g * args.chunks;

    float sums[4] = {};
#pragma unroll 1
    for (int begin = warp * 4 * LOADS; begin < args.chunks; begin += WARPS * 4 * LOADS) {
        uint4 upper[LOADS] = {}, lower[LOADS] = {}, x[LOADS] = {};
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            // Past the end, x is zero, so any weight of the row will do.
            const int chunk = begin + 4 * i + t, inside = min(chunk, args.chunks - 1);
            upper[i] = load_streaming(upper_row + inside);
            lower[i] = load_streaming(lower_row + inside);
            if (g < args.target.rows && chunk == inside) x[i] = __ldg(x_row + chunk);
        }
#pragma unroll
        for (int i = 0; i < LOADS; ++i) {
            T::mma(sums, {upper[i].x, lower[i].x, upper[i].y, lower[i].y}, x[i].x, x[i].y);
            T::mma(sums, {upper[i].z, lower[i].z, upper[i].w, lower[i].w}, x[i].z, x[i].w);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) warp_sums[warp][place(2 * t + i % 2, g + i / 2 * 8)] = sums[i];
    __syncthreads();

    const int row = threadIdx.x / OUTPUTS, output = first + threadIdx.x % OUTPUTS;
    if (row >= args.target.rows || output >= args.outputs) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) sum += warp_sums[i][place(row, output - first)];
    store_sum<T>(args.target, row, output, sum);
}
// Left to aim for full occupancy, ptxas saves registers by putting each load just before its use.
IN_BOTH_TYPES(gemv, GemvArgs, WARPS* WARP, 3)
