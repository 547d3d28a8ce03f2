// x * W^T for an FP8 or FP4 weight and 16-bit activations, on any card.
//
// Up to 64 rows of x are multiplied at the speed of reading W, which is dequantized in registers. As in linear.cu, W is
// the 16x16 operand of `mma`, and a lane takes neighbouring inputs of both W and x. A warp has 32 outputs: 8
// neighbours from each quarter of 128, because those are the rows whose FP4 scales lie together.
#include "quant.cuh"
#include "target.cuh"

// A turn is two loads of each row by each of the four lanes that share it: for FP8, one block's inputs.
constexpr int LOADS = 2;
constexpr int TURN_CHUNKS = 4 * LOADS;

// OCTETS is how many times 8 rows of x there are room for.
template <class T, bool FP4, int OCTETS> struct Strip {
    // How many accesses to x go with one to W.
    static constexpr int SPREAD = FP4 ? 4 : 2;

    struct Turn {
        uint4 qweight[LOADS][4];
        uint4 group_scales[LOADS];
        float block_scale;
    };

    const QuantWeight& weight;
    const int strip, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    float sums[OCTETS][2][4] = {};

    DEVICE int output(int quarter, int neighbour) const {
        return strip / 4 * 128 + quarter * 32 + strip % 4 * 8 + neighbour;
    }

    // Past the ends any weights will do: x is zero there, or the result is dropped.
    DEVICE Turn fetch(int begin) const {
        Turn turn;
#pragma unroll
        for (int load = 0; load < LOADS; ++load) {
            const int chunk = min(begin + 4 * load + t, weight.chunks - 1);
#pragma unroll
            for (int quarter = 0; quarter < 4; ++quarter) {
                const u64 row = min(output(quarter, g), weight.outputs - 1);
                turn.qweight[load][quarter] = load_streaming(weight.qweight + row * weight.chunks + chunk);
            }
            if (FP4)
                turn.group_scales[load] =
                    __ldg(weight.group_scales + scale_tile_row(output(0, g), 2 * chunk, 2 * weight.chunks));
        }
        if (!FP4) turn.block_scale = block_scale_of(weight, output(0, 0), begin);
        return turn;
    }

    // `x_at(octet, load, part)` is this lane's 8 inputs of row 8 * octet + g.
    template <class Inputs> DEVICE void multiply(const Turn& turn, Inputs x_at) {
        const auto word = [](const uint4& four, int index) {
            return index == 0 ? four.x : index == 1 ? four.y : index == 2 ? four.z : four.w;
        };
        float unscaled[OCTETS][2][4] = {};
        auto& totals = FP4 ? sums : unscaled;
#pragma unroll
        for (int step = 0; step < LOADS * SPREAD; ++step) {
            const int load = step / SPREAD, part = step % SPREAD;
            uint4 wide[4];
#pragma unroll
            for (int quarter = 0; quarter < 4; ++quarter) {
                const uint4& qweight = turn.qweight[load][quarter];
                if (FP4) {
                    const u32 scales = word(turn.group_scales[load], quarter) >> t % 2 * 16;
                    wide[quarter] = fp4_eight<T>(word(qweight, part), fp4_factor<T>(scales, part / 2));
                } else {
                    wide[quarter] = fp8_eight<T>(word(qweight, 2 * part), word(qweight, 2 * part + 1));
                }
            }
#pragma unroll
            for (int octet = 0; octet < OCTETS; ++octet) {
                uint4 x = x_at(octet, load, part);
                if (FP4)
                    x = {permute(x.x, x.z, 0x5410), permute(x.x, x.z, 0x7632), permute(x.y, x.w, 0x5410),
                         permute(x.y, x.w, 0x7632)};
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const uint4 &upper = wide[2 * half], &lower = wide[2 * half + 1];
                    T::mma(totals[octet][half], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
                    T::mma(totals[octet][half], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < (FP4 ? 0 : 8 * OCTETS); ++i)
            sums[i / 8][i / 4 % 2][i % 4] += turn.block_scale * unscaled[i / 8][i / 4 % 2][i % 4];
    }

    // Visits this lane's sums, each with its row of x and its quarter.
    template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll
        for (int i = 0; i < 8 * OCTETS; ++i) {
            visit(i / 8 * 8 + 2 * t + i % 2, i % 8 / 2, sums[i / 8][i / 4 % 2][i % 4] * (FP4 ? FP4_SHORTFALL : 1.0f));
        }
    }
};

// For up to 16 rows. A block is one strip, its warps share out the inputs, and x comes through L1.
template <class T, bool FP4, int OCTETS> DEVICE void by_inputs(const QuantGemmArgs& args) {
    constexpr int WARPS = 8, STRIDE = WARPS * TURN_CHUNKS;
    __shared__ float warp_sums[WARPS][8 * OCTETS][WARP];
    Strip<T, FP4, OCTETS> own{args.weight, int(blockIdx.x)};
    const int warp = threadIdx.x / WARP, chunks = args.weight.chunks;

    int begin = warp * TURN_CHUNKS;
    auto next = own.fetch(min(begin, chunks - 1));
#pragma unroll 1
    for (; begin < chunks; begin += STRIDE) {
        const auto turn = next;
        if (begin + STRIDE < chunks) next = own.fetch(begin + STRIDE);
        own.multiply(turn, [&](int octet, int load, int part) {
            const int row = 8 * octet + own.g, chunk = begin + 4 * load + own.t;
            return row < args.target.rows && chunk < chunks ? __ldg(args.x + (row * chunks + chunk) * own.SPREAD + part)
                                                            : uint4{};
        });
    }
    // Quarters change places by pair of rows, to fall in different banks.
    const auto place = [](int row, int output) { return output ^ row / 2 % 4 * 8; };
    own.each([&](int row, int quarter, float sum) { warp_sums[warp][row][place(row, 8 * quarter + own.g)] = sum; });
    __syncthreads();

    const int lane = threadIdx.x % WARP, output = own.output(lane / 8, lane % 8);
    if (output >= args.weight.outputs) return;
    for (int row = warp; row < args.target.rows; row += WARPS) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < WARPS; ++i) sum += warp_sums[i][row][place(row, lane)];
        store_sum<T>(args.target, row, output, sum * row_scale_of(args.weight, output));
    }
}

// For more rows, x would take longer to read than W. So a block is 4 strips that share x in shared memory, and where
// that makes too few blocks, several share out the inputs and leave partial sums.
template <class T, bool FP4, int OCTETS> DEVICE void by_outputs(const QuantGemmArgs& args) {
    Strip<T, FP4, OCTETS> own{args.weight, int(4 * blockIdx.x + threadIdx.x / WARP)};
    constexpr int THREADS = 4 * WARP, SPREAD = own.SPREAD, ROWS = 8 * OCTETS, PER_ROW = TURN_CHUNKS * SPREAD;
    // The launch sizes it, in crates/ops/src/cuda/linear/gemm/quant_gemv.rs.
    extern __shared__ __align__(128) uint4 shared[];
    const auto tiles = reinterpret_cast<uint4(*)[LOADS][SPREAD][ROWS][4]>(shared);
    const int chunks = args.weight.chunks, turns = (chunks + TURN_CHUNKS - 1) / TURN_CHUNKS;
    const int first = turns * blockIdx.y / args.splits, end = turns * (blockIdx.y + 1) / args.splits;

    // Neighbouring lanes copy different parts, which change places to fall in different banks.
    const auto place = [&](int turn, int load, int part, int even_row, int row, int t) {
        return &tiles[turn % 2][load][part][even_row + (row ^ (part & 1))][t ^ (part & 2)];
    };
    const auto fetch_x = [&](int turn) {
        const int within = threadIdx.x % PER_ROW, column = turn * PER_ROW + within;
#pragma unroll
        for (int pass = 0; pass < ROWS; pass += THREADS / PER_ROW) {
            const int row = pass + threadIdx.x / PER_ROW;
            const bool real = row < args.target.rows && column < chunks * SPREAD;
            const uint4* target =
                place(turn, within / SPREAD / 4, within % SPREAD, pass, threadIdx.x / PER_ROW, within / SPREAD % 4);
            cp_async(__cvta_generic_to_shared(target), args.x + (real ? row * chunks * SPREAD + column : 0), real);
        }
        commit_copies();
    };
    fetch_x(first);
    auto next = own.fetch(first * TURN_CHUNKS);
#pragma unroll 1
    for (int index = first; index < end; ++index) {
        const auto turn = next;
        await_copies<0>();
        __syncthreads();
        if (index + 1 < end) fetch_x(index + 1), next = own.fetch((index + 1) * TURN_CHUNKS);
        own.multiply(turn,
                     [&](int octet, int load, int part) { return *place(index, load, part, 8 * octet, own.g, own.t); });
    }

    own.each([&](int row, int quarter, float sum) {
        const int output = own.output(quarter, own.g);
        if (row >= args.target.rows || output >= args.weight.outputs) return;
        sum *= row_scale_of(args.weight, output);
        if (args.splits == 1) return store_sum<T>(args.target, row, output, sum);
        args.partials[(blockIdx.y * args.target.rows + row) * args.weight.outputs + output] = sum;
    });
}

#define SHAPE(name, form, FP4, OCTETS, ...)                                                     \
    template <class T> DEVICE void name(const QuantGemmArgs& args) { form<T, FP4, OCTETS>(args); } \
    IN_BOTH_TYPES(name, QuantGemmArgs, __VA_ARGS__)
SHAPE(fp8_gemv_8, by_inputs, false, 1, 256, 2)
SHAPE(fp8_gemv_16, by_inputs, false, 2, 256, 1)
SHAPE(fp8_gemv_32, by_outputs, false, 4, 128, 2)
SHAPE(fp8_gemv_64, by_outputs, false, 8, 128, 2)
SHAPE(fp4_gemv_8, by_inputs, true, 1, 256, 2)
SHAPE(fp4_gemv_16, by_inputs, true, 2, 256, 1)
SHAPE(fp4_gemv_32, by_outputs, true, 4, 128, 2)
SHAPE(fp4_gemv_64, by_outputs, true, 8, 128, 2)

template <class T> DEVICE void add_partials(const QuantGemmArgs& args) {
    const int output = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y;
    if (output >= args.weight.outputs) return;
    float sum = 0;
#pragma unroll 4
    for (int split = 0; split < args.splits; ++split) {
        sum += __ldg(args.partials + (split * args.target.rows + row) * args.weight.outputs + output);
    }
    store_sum<T>(args.target, row, output, sum);
}
IN_BOTH_TYPES(add_partials, QuantGemmArgs, 256)

// Writes rows of a weight in 16 bits, for cuBLAS to multiply many rows of x by. FP4 leaves its global scale
// to that GEMM, and so stays exact.
template <class T> DEVICE void dequantize(const DequantizeArgs& args) {
    const QuantWeight& weight = args.weight;
    const int row = args.first_row + blockIdx.x, octet = blockIdx.y * blockDim.x + threadIdx.x;
    if (octet >= args.octets) return;
    const u64 index = u64(row) * args.octets + octet;
    Vec8 wide;
    if (weight.group_scales) {
        const u32 qweight = reinterpret_cast<const u32*>(weight.qweight)[index];
        const float scale = fp8_value(
            reinterpret_cast<const unsigned char*>(weight.group_scales)[scale_byte(row, octet / 2, args.octets / 2)]);
#pragma unroll
        for (int i = 0; i < 8; ++i) wide.at[i] = fp4_value(qweight >> 4 * i) * scale;
    } else {
        const uint2 qweight = reinterpret_cast<const uint2*>(weight.qweight)[index];
        const float scale = row_scale_of(weight, row) * block_scale_of(weight, row, octet / 2);
#pragma unroll
        for (int i = 0; i < 8; ++i) wide.at[i] = fp8_value((i < 4 ? qweight.x : qweight.y) >> 8 * (i % 4)) * scale;
    }
    args.out[u64(blockIdx.x) * args.octets + octet] = wide.pack<T>();
}
IN_BOTH_TYPES(dequantize, DequantizeArgs, 256)
