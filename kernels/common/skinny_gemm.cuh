// x * W^T for up to 64 rows of x, at the speed of reading W once. W is 16-bit, or is dequantized in registers.
//
// W is cut into tiles of outputs, and each tile into steps of inputs. A block streams an equal share of all those steps
// through shared memory, and fills its stages before it waits for the kernel that makes x. Where several blocks share a
// tile (stream-K), the last to finish adds up their partial sums, always in the same order.
#pragma once
#include "fused_norm.cuh"
#include "quant.cuh"

constexpr int WARPS = 8, THREADS = WARPS * WARP;

template <class T> DEVICE void store_result(const GemmOut& target, u64 index, float value) {
    if (target.is_f32) {
        static_cast<float*>(target.first)[index] = value;
    } else {
        static_cast<u16*>(target.first)[index] = u16(T::pack(value, 0.0f));
    }
}

// A tile's outputs are shared out among TILE_WARPS, which each have STRIPS times 16. The other warps share out a step's
// CHUNKS of 16 bytes. crates/ops/src/plan/skinny.rs sizes the stages.
template <class T, Code CODE, int ROWS, int TILE_WARPS, int STRIPS, int CHUNKS> struct SkinnyGemm {
    static constexpr int BITS = BITS_OF<CODE>;
    static constexpr bool IS_INTEGER = CODE == INT4 || CODE == INT8;
    static constexpr int OUTPUTS = TILE_WARPS * STRIPS * 16, STEP_WARPS = WARPS / TILE_WARPS, OCTETS = ROWS / 8;
    // A tile has two halves: neighbours, or gates and what they gate.
    static constexpr int HALF = OUTPUTS / 2;
    static constexpr int OWN_CHUNKS = CHUNKS / STEP_WARPS;
    // How many chunks of x go with one of W.
    static constexpr int SPREAD = 16 / BITS, X_CHUNKS = CHUNKS * SPREAD;
    static constexpr int COPIES = OUTPUTS * CHUNKS / THREADS;
    // A stage has W, its scales and x, in units of 16 bytes.
    static constexpr int SCALES_AT = OUTPUTS * CHUNKS;
    static constexpr int ZERO_POINTS_AT = SCALES_AT + (CODE == WIDE ? 0 : CODE == FP8 ? 8 : SCALES_AT / 8);
    static constexpr int X_AT = ZERO_POINTS_AT + (IS_INTEGER ? SCALES_AT / 16 : 0);
    // After the sums a thread has one column of each half, in every ROW_STRIDE-th row.
    static constexpr int ROW_STRIDE = THREADS / HALF, TURNS = (ROWS + ROW_STRIDE - 1) / ROW_STRIDE;
    static_assert(OWN_CHUNKS == 4 || OWN_CHUNKS == 8, "a warp's inputs in a step have one FP8 block scale");

    const SkinnyGemmArgs& args;
    const GemmPart& part;
    // Among the part's blocks, and the part's first among all.
    const int block, first_block;
    uint4* const shared;
    float* const row_scales;

    const QuantWeight& weight = part.weight;
    const int rows = args.target.rows, steps = (weight.chunks + CHUNKS - 1) / CHUNKS;
    const bool gated = args.linear != 0;
    const int columns = gated ? weight.outputs / 2 : weight.outputs;
    const int stage_size = X_AT + rows * X_CHUNKS;
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;

    struct Cursor {
        int tile, step, stage;
    };

    DEVICE void advance(Cursor& cursor) const {
        if (++cursor.step == steps) cursor.step = 0, ++cursor.tile;
        if (++cursor.stage == part.stages) cursor.stage = 0;
    }

    // The row of W at this place in a tile. For FP4 a half takes neighbours from each quarter of 128 rows, because
    // those are the rows whose scales lie together.
    DEVICE int output(int tile, int index) const {
        const int first = gated ? tile * HALF + index / HALF * columns : tile * OUTPUTS + index / HALF * HALF;
        const int within = index % HALF;
        if (CODE != FP4) return first + within;
        return (first & -128) + (first & 127) / 4 + within / (HALF / 4) * 32 + within % (HALF / 4);
    }

    // Chunks change places by row, so that the 8 lanes that read together fall in different banks.
    static DEVICE int weight_place(int index, int chunk) {
        return index * CHUNKS + (CHUNKS < 8 ? chunk : chunk ^ index % 2 * 4);
    }

    static DEVICE int scale_place(int pair, int neighbour) {
        return SCALES_AT + pair * (OUTPUTS / 4) + (neighbour ^ (OUTPUTS == 32 ? pair % 2 * 4 : 0));
    }

    static DEVICE int x_place(int row, int chunk) {
        return X_AT + row * X_CHUNKS +
               (chunk ^ (SPREAD == 1 ? row % 2 * 4 : row % 2 | (SPREAD == 4 ? chunk >> 2 & 2 : 0)));
    }

    DEVICE u32 address(int stage, int place) const {
        return __cvta_generic_to_shared(shared + stage * stage_size + place);
    }

    // Past the last output any row will do, since its results are dropped. Past the last input there are zeros.
    DEVICE void fetch_weight(Cursor at) const {
        const int own = threadIdx.x % CHUNKS, chunk = at.step * CHUNKS + own;
        const bool real = chunk < weight.chunks;
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy) {
            const int index = threadIdx.x / CHUNKS + copy * (THREADS / CHUNKS);
            const u64 row = min(output(at.tile, index), weight.outputs - 1);
            cp_async(address(at.stage, weight_place(index, own)),
                     weight.qweight + row * weight.chunks + (real ? chunk : 0), real);
        }
        if (CODE == FP8 && weight.scale_stride && threadIdx.x < 2 * CHUNKS / 8) {
            const int band = min(output(at.tile, threadIdx.x % 2 * HALF), weight.outputs - 1) / 128;
            const int column = min(at.step * CHUNKS + threadIdx.x / 2 * 8, weight.chunks - 1) / 8;
            cp_async_4(address(at.stage, SCALES_AT) + 4 * threadIdx.x,
                       weight.scales + band * weight.scale_stride + column, true);
        }
        // Each band of 8 rows has room for as many groups as chunks.
        if (IS_INTEGER && threadIdx.x < SCALES_AT / 8 && own <= (CHUNKS - 1) >> weight.group_shift) {
            const int row = output(at.tile, threadIdx.x / CHUNKS * 8);
            const int group = (at.step * CHUNKS >> weight.group_shift) + own;
            const bool has = group < weight.groups && row < weight.outputs;
            const int index = has ? row / 8 * weight.groups + group : 0;
            cp_async(address(at.stage, SCALES_AT + threadIdx.x), weight.group_scales + index, has);
            if (weight.zero_points)
                cp_async_8(address(at.stage, ZERO_POINTS_AT) + 8 * threadIdx.x, weight.zero_points + index, has);
        }
        if (CODE == FP4 && threadIdx.x < SCALES_AT / 8) {
            // 16 bytes have the scales of two chunks, for one neighbour in each quarter.
            const int neighbour = threadIdx.x % (OUTPUTS / 4),
                      first = at.step * CHUNKS + threadIdx.x / (OUTPUTS / 4) * 2;
            const int row = output(at.tile, neighbour / (HALF / 4) * HALF + neighbour % (HALF / 4));
            const bool has = first < weight.chunks && row < weight.outputs;
            cp_async(address(at.stage, scale_place(threadIdx.x / (OUTPUTS / 4), neighbour)),
                     weight.group_scales + (has ? scale_tile_row(row, 2 * first, 2 * weight.chunks) : 0), has);
        }
    }

    DEVICE void fetch_x(Cursor at) const {
        const int own = threadIdx.x % X_CHUNKS, chunk = at.step * X_CHUNKS + own, width = weight.chunks * SPREAD;
        const bool real = chunk < width;
#pragma unroll
        for (int first = 0; first < ROWS; first += THREADS / X_CHUNKS) {
            const int row = first + threadIdx.x / X_CHUNKS;
            if (row < rows)
                cp_async(address(at.stage, x_place(row, own)), args.x + row * width + (real ? chunk : 0), real);
        }
    }

    DEVICE void prefetch(Cursor at, int count) const {
        for (; count > 0; count -= steps - at.step, at.step = 0, ++at.tile) {
            const int first = at.step * CHUNKS, chunks = min(count * CHUNKS, weight.chunks - first);
            const int row = output(at.tile, threadIdx.x);
            if (threadIdx.x < OUTPUTS && row < weight.outputs) {
                prefetch_to_l2(weight.qweight + u64(row) * weight.chunks + first, 16 * chunks);
            }
        }
    }

    // The number of groups that may be pending has to be a constant.
    template <int PENDING = SKINNY_GEMM_STAGES - 2> DEVICE void wait_for_stage() const {
        if constexpr (PENDING > 0) {
            if (part.stages - 2 < PENDING) return wait_for_stage<PENDING - 1>();
        }
        cp_async_wait<PENDING>();
    }

    using Sums = float[OCTETS][STRIPS][4];

    DEVICE void multiply(const uint4* stage, Sums& sums) const {
        const int first_index = warp % TILE_WARPS * STRIPS * 16, first_chunk = warp / TILE_WARPS * OWN_CHUNKS;
        Sums unscaled = {};
        Sums& totals = CODE == FP8 ? unscaled : sums;
#pragma unroll
        for (int load = 0; load < OWN_CHUNKS; load += 4) {
            const int chunk = first_chunk + load + t;
            uint4 qweight[2 * STRIPS];
            u32 scales[2 * STRIPS], zero_points[2 * STRIPS];
#pragma unroll
            for (int i = 0; i < 2 * STRIPS; ++i) {
                const int index = first_index + 8 * i + g, within = index % HALF;
                qweight[i] = stage[weight_place(index, chunk)];
                scales[i] = u16(FP8_UNIT<T>), zero_points[i] = 1 << (BITS - 1);
                if (IS_INTEGER) {
                    const int place = (index / 8 * CHUNKS + (chunk >> weight.group_shift)) * 8 + g;
                    scales[i] = reinterpret_cast<const u16*>(stage + SCALES_AT)[place];
                    if (weight.zero_points) zero_points[i] = reinterpret_cast<const u8*>(stage + ZERO_POINTS_AT)[place];
                }
                if (CODE == FP4) {
                    const int place = scale_place(chunk / 2, index / HALF * (HALF / 4) + within % (HALF / 4));
                    scales[i] = reinterpret_cast<const u16*>(stage + place)[within / (HALF / 4) * 2 + t % 2];
                }
            }
#pragma unroll
            for (int piece = 0; piece < SPREAD; ++piece) {
                uint4 wide[2 * STRIPS];
#pragma unroll
                for (int i = 0; i < 2 * STRIPS; ++i) {
                    wide[i] = dequantize_octet<T, CODE>(qweight[i], piece, scales[i], zero_points[i]);
                }
#pragma unroll
                for (int octet = 0; octet < OCTETS; ++octet) {
                    if (OCTETS > 4 && octet % 2 == 0 && octet > 0 && 8 * octet >= rows) break;
                    const uint4 x = stage[x_place(min(8 * octet + g, rows - 1), chunk * SPREAD + piece)];
#pragma unroll
                    for (int strip = 0; strip < STRIPS; ++strip) {
                        mma_octets<T>(totals[octet][strip], wide[2 * strip], wide[2 * strip + 1], x);
                    }
                }
            }
        }
#pragma unroll
        for (int i = 0; i < (CODE == FP8 ? 2 * STRIPS : 0); ++i) {
            const int place = first_chunk / 8 * 2 + (first_index + 8 * i) / HALF;
            const float scale = weight.scale_stride ? reinterpret_cast<const float*>(stage + SCALES_AT)[place] : 1.0f;
#pragma unroll
            for (int j = 0; j < 2 * OCTETS; ++j) {
                sums[j / 2][i / 2][i % 2 * 2 + j % 2] += scale * unscaled[j / 2][i / 2][i % 2 * 2 + j % 2];
            }
        }
    }

    // A thread's two columns, in each of its rows.
    using Results = float2[TURNS];

    // Hidden from the compiler, which would keep all the epilogue's addresses in registers throughout the main loop.
    static DEVICE u32 thread() {
        u32 index;
        asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
        return index;
    }

    DEVICE int own_row(int turn) const { return (TURNS > 2 ? thread() : threadIdx.x) / HALF + turn * ROW_STRIDE; }

    // Adds up the warps' sums, by way of the stage that they have just used.
    DEVICE void reduce(float* buffer, const Sums& sums, Results& results) const {
        constexpr int FITTING = 4 * SCALES_AT / (STEP_WARPS * OUTPUTS), BAND = FITTING < ROWS ? FITTING : ROWS;
        // Octets change places by pair of rows, to fall in different banks.
        const auto at = [&](int from, int row, int index) -> float& {
            return buffer[((from * BAND + row) * OUTPUTS + index) ^ row / 2 % 4 * 8 ^
                          (OUTPUTS == 32 ? row % 2 * 16 : 0)];
        };
#pragma unroll
        for (int first = 0; first < ROWS; first += BAND) {
            if (first >= rows) break;
            __syncthreads();
#pragma unroll
            for (int i = 0; i < BAND / 8 * STRIPS * 4; ++i) {
                const int octet = i / 4 / STRIPS, strip = i / 4 % STRIPS;
                const int index = (warp % TILE_WARPS * STRIPS + strip) * 16 + i % 4 / 2 * 8 + g;
                at(warp / TILE_WARPS, 8 * octet + 2 * t + i % 2, index) = sums[first / 8 + octet][strip][i % 4];
            }
            __syncthreads();
#pragma unroll
            for (int turn = first / ROW_STRIDE; turn * ROW_STRIDE < first + BAND; ++turn) {
                const u32 row = own_row(turn) - first, index = threadIdx.x % HALF;
#pragma unroll
                for (int from = 0; from < STEP_WARPS; ++from) {
                    if (row < BAND)
                        results[turn].x += at(from, row, index), results[turn].y += at(from, row, HALF + index);
                }
            }
        }
    }

    // For a tile that several blocks share. Returns whether this one now has the whole sums.
    DEVICE bool gather(int tile, Results& results) const {
        const int first = tile * steps / part.steps_per_block, last = ((tile + 1) * steps - 1) / part.steps_per_block;
        if (first == last) return true;
        // A block may end one tile, and begin another.
        const auto partial = [&](int of, int turn) {
            const int slot = 2 * (first_block + of) + (of == first);
            return args.partials + slot * (SKINNY_GEMM_TILE_SUMS / 2) + turn * THREADS + threadIdx.x;
        };
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (own_row(turn) < rows) __stcg(partial(block, turn), results[turn]);
            results[turn] = {};
        }
        if (!arrives_last(args.counters + first_block + first, last - first + 1)) return false;
        constexpr int TOGETHER = TURNS > 8 ? 2 : 4;
#pragma unroll 1
        for (int of = first; of <= last; of += TOGETHER) {
            float2 loaded[TOGETHER][TURNS] = {};
#pragma unroll
            for (int i = 0; i < TOGETHER * TURNS; ++i) {
                if (of + i / TURNS <= last && own_row(i % TURNS) < rows) {
                    loaded[i / TURNS][i % TURNS] = __ldcg(partial(of + i / TURNS, i % TURNS));
                }
            }
#pragma unroll
            for (int i = 0; i < TOGETHER * TURNS; ++i) {
                results[i % TURNS].x += loaded[i / TURNS][i % TURNS].x,
                    results[i % TURNS].y += loaded[i / TURNS][i % TURNS].y;
            }
        }
        return true;
    }

    // What the epilogue needs of one output.
    struct Column {
        int output;
        float scale, bias, norm_weight;
    };

    DEVICE Column column(int tile, int half) const {
        const int own = output(tile, half * HALF + threadIdx.x % HALF), inside = min(own, weight.outputs - 1);
        const int place = part.first_output + inside;
        if (threadIdx.x / HALF >= rows) return {own};
        return {own, CODE == WIDE ? 1.0f : row_scale_of(weight, inside),
                args.target.bias ? __ldg(args.target.bias + place) : 0.0f,
                args.norm.weight ? __fdividef(__ldg(args.norm.weight + place), args.norm.squares.max_weight) : 0.0f};
    }

    DEVICE u64 target_index(int row, Column column) const {
        return u64(row) * args.target.stride + part.first_output + column.output;
    }

    DEVICE u32 residual(int turn, const Column (&own)[2]) const {
        const auto one = [&](Column column) -> u32 {
            const bool has = args.norm.residual && own_row(turn) < rows && column.output < columns;
            return has ? args.norm.residual[target_index(own_row(turn), column)] : 0;
        };
        return one(own[0]) | one(own[1]) << 16;
    }

    DEVICE void finish(int tile, const Results& results, const Column (&own)[2], const u32 (&residuals)[TURNS]) const {
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            const int row = own_row(turn);
            const float scale =
                (CODE == FP4 ? FP4_SHORTFALL : 1.0f) * (args.x_squares.sums ? row_scales[row % ROWS] : 1.0f);
            float values[2] = {results[turn].x * scale * own[0].scale + own[0].bias,
                               results[turn].y * scale * own[1].scale + own[1].bias};
            if (gated) values[0] = activate_and_multiply(values[0], values[1], args.linear, args.cubic);
            const float2 added = T::unpack(residuals[turn]);
            float squares = 0;
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                if (row >= rows || own[half].output >= columns) continue;
                const u64 index = target_index(row, own[half]);
                if (args.norm.weight) {
                    const float sum = values[half] + (half ? added.y : added.x);
                    args.norm.sum[index] = u16(T::pack(sum, 0.0f));
                    squares += sum * sum, values[half] = sum * own[half].norm_weight;
                }
                store_result<T>(args.target, index, values[half]);
            }
            if (args.norm.weight) {
                constexpr int LANES = HALF < WARP ? HALF : WARP;
                squares = warp_sum<LANES>(squares);
                const int place = row * args.norm.squares.parts + (tile * HALF + threadIdx.x % HALF) / LANES;
                if (row < rows && threadIdx.x % LANES == 0) args.norm.squares.sums[place] = squares;
            }
        }
    }

    DEVICE void run() const {
        // Tiles of FP4 cover whole bands of 128 rows.
        const int covered = CODE == FP4 ? (weight.outputs + 127) & -128 : weight.outputs;
        const int begin = block * part.steps_per_block;
        const int count = min(part.steps_per_block, (covered + OUTPUTS - 1) / OUTPUTS * steps - begin);
        const int ahead = min(part.stages - 1, count);
        Cursor now = {begin / steps, begin % steps, 0}, next = now;
#pragma unroll 1
        for (int i = 0; i < ahead; ++i, advance(next)) fetch_weight(next);
        prefetch(next, min(args.prefetched_steps, count - ahead));
        // The epilogue's operands are loaded early, where there are registers to spare.
        constexpr bool EARLY = TURNS <= 2;
        Column own[2];
        const auto load_columns = [&](int tile) { own[0] = column(tile, 0), own[1] = column(tile, 1); };
        if (EARLY) load_columns(now.tile);

        wait_for_dependencies();
        next = now;
#pragma unroll 1
        for (int i = 0; i < part.stages - 1; ++i, advance(next)) {
            if (i < ahead) fetch_x(next);
            cp_async_commit();
        }
#pragma unroll 1
        for (int done = 0;;) {
            const int tile = now.tile, end = min(count, done + steps - now.step);
            u32 residuals[TURNS];
            const auto load_residuals = [&] {
#pragma unroll
                for (int turn = 0; turn < TURNS; ++turn) residuals[turn] = residual(turn, own);
            };
            if (EARLY) load_residuals();
            // The norm's divisor commutes with the GEMM, so it is applied to the results.
            if (done == 0 && args.x_squares.sums)
                find_row_scales<ROWS, THREADS>(args.x_squares, 0, rows, SPREAD * weight.chunks, row_scales);
            Sums sums = {};
            uint4* stage;
#pragma unroll 1
            do {
                // After the barrier this stage has arrived, and the one before it is free.
                wait_for_stage();
                __syncthreads();
                if (done + ahead < count) fetch_weight(next), fetch_x(next), advance(next);
                cp_async_commit();
                stage = shared + now.stage * stage_size;
                multiply(stage, sums);
                advance(now);
            } while (++done < end);
            Results results = {};
            reduce(reinterpret_cast<float*>(stage), sums, results);
            if (!EARLY) load_columns(tile), load_residuals();
            if (gather(tile, results)) finish(tile, results, own, residuals);
            if (done == count) return;
            if (EARLY) load_columns(now.tile);
        }
    }
};

// The tail's blocks come first, since a small weight has little to stream before its latencies.
template <class T, int ROWS, class Main, class Tail> DEVICE void skinny_gemm(const SkinnyGemmArgs& args) {
    extern __shared__ __align__(128) uint4 shared[];
    __shared__ float row_scales[64];
    launch_dependents();
    const int block = blockIdx.x, tails = args.tail.blocks;
    if constexpr (Main::SPREAD > 1) {
        if (block < tails) return Tail{args, args.tail, block, 0, shared, row_scales}.run();
    }
    Main{args, args.main, block - tails, tails, shared, row_scales}.run();
    // A GEMM with a post-norm has no tail.
    if (args.post_norm.x)
        post_norm_when_done<T, THREADS>(args.post_norm, args.target.rows, args.counters + gridDim.x, row_scales);
}

// The shapes for a 16-bit weight, which a quantized one's tail has too.
template <class T, int ROWS>
using DenseGemm = SkinnyGemm<T, WIDE, ROWS, ROWS <= 16 ? 1 : 2, ROWS <= 16 ? 1 : 2, ROWS <= 16 ? 64 : 16>;

// BLOCKS is how many a multiprocessor's registers have to hold, on sm_90 and sm_100.
#define SHAPE(name, ROWS, BLOCKS, ...)                                         \
    template <class T> DEVICE void name##_##ROWS(const SkinnyGemmArgs& args) { \
        skinny_gemm<T, ROWS, __VA_ARGS__, DenseGemm<T, ROWS>>(args);           \
    }                                                                          \
    IN_BOTH_TYPES(name##_##ROWS, SkinnyGemmArgs, THREADS, BLOCKS)
