// The gated delta net for longer runs, on tensor cores.
//
// With G the running sum of log decays in a chunk, and D_ij = exp(G_i - G_j) for j <= i, its tokens write
// Delta = (I + strictly_lower(beta K K^T * D))^-1 beta (V - exp(G) K S), and read exp(G) Q S + (Q K^T * D) Delta.
// A chunk of 16 tokens is one `mma` deep, and its inverse fits in a warp.
//
// Only the terms with the state S have to go chunk by chunk, in `delta_scan`. `delta_prepare` before it and
// `delta_finish` after it work on all chunks at once. Between them `out` has the values, and then what the tokens read.
#include "delta.cuh"

constexpr int CHUNK = 16;
constexpr int CHUNKS = DELTA_TILE_ROWS / CHUNK;
constexpr int ROWS_PER_WARP = DELTA_TILE_ROWS * WARP / THREADS;
constexpr int SCAN_WARPS = STRIPS / DELTA_SCAN_BLOCKS, SCAN_THREADS = SCAN_WARPS * WARP, STAGES = 4;

// Rows of 16-bit numbers in shared memory.
template <int ROWS, int WIDTH> struct Matrix {
    u16 elements[ROWS * WIDTH];

    // Runs of 8 numbers change places by row, so that the 8 rows of a matrix fall in different banks.
    DEVICE u16* at(int row, int column) { return &elements[row * WIDTH + (column ^ (row & 7) * 8)]; }
    DEVICE u32 address(int row, int column) { return __cvta_generic_to_shared(at(row, column)); }

    // The 16x16 numbers from here, with the second 8x8 matrix below the first, or else beside it.
    DEVICE u32 square(int row, int column, bool downwards) {
        const int lane = threadIdx.x % WARP, inner = lane / 8 % 2 * 8, outer = lane / 16 * 8;
        return address(row + lane % 8 + (downwards ? inner : outer), column + (downwards ? outer : inner));
    }
};

// A token's row of `prepared`: all queries, all keys, and for each value head its factors and then its decays.
template <class T> struct Prepared {
    const Head<T>& own;
    const int index;
    uint4* const row = own.args.prepared + u64(own.run.first_row + index) * own.args.prepared_chunks;

    DEVICE uint4* vector(int part) const { return row + own.channel(part) / DIM * (DIM / 8); }
    // Its row of the inverse times beta, and of Q K^T * D. Each quarter has what one lane gives `mma` of both.
    DEVICE uint4* factors(int head) const { return row + 2 * own.args.key_heads * (DIM / 8) + 4 * head; }
    // What is left of the state at the token, and of what the token writes at the chunk's end.
    DEVICE float2* decays() const { return reinterpret_cast<float2*>(factors(own.args.value_heads)) + own.head; }
};

// Of a warp's rows of the tile. Those past its end repeat the last.
template <class T, class Store>
DEVICE void convolve_rows(const Head<T>& own, const DeltaTile& tile, int part, Store store) {
    const int first = own.warp * ROWS_PER_WARP;
    uint2 inputs[TAPS - 1 + ROWS_PER_WARP];
#pragma unroll
    for (int i = 0; i < TAPS - 1 + ROWS_PER_WARP; ++i) {
        const int index = tile.begin + min(first + i - (TAPS - 1), tile.rows - 1);
        inputs[i] =
            i < TAPS - 1 && index < 0 ? own.first_history(part, TAPS - 1 + index) : own.input(index, own.channel(part));
    }
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) store(first + i, pack<T>(own.convolve(part, inputs + i)));
}

// Visits a lane's share of 16x16 sums, each with its row and its column.
template <class Visit> DEVICE void each_sum(float (&sums)[2][4], Visit visit) {
    const int lane = threadIdx.x % WARP;
#pragma unroll
    for (int e = 0; e < 8; ++e) visit(sums[e / 4][e % 4], lane / 4 + e % 4 / 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2);
}

// Padded, so that its rows fall in different banks.
using Triangle = float[CHUNK][CHUNK + 8];

// Replaces `sums` with (I + strictly_lower(beta sums))^-1 beta, by forward substitution with a column in each lane.
DEVICE void invert(float (&sums)[2][4], float beta, Triangle& triangle) {
    const int lane = threadIdx.x % WARP;
    __syncwarp();
    each_sum(sums, [&](float sum, int i, int j) { triangle[i][j] = __shfl_sync(ALL_LANES, beta, i) * sum; });
    __syncwarp();
    float column[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
        column[i] = i == lane ? beta : 0.0f;
#pragma unroll
        for (int j = 0; j < i; ++j) column[i] -= triangle[i][j] * column[j];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
        if (lane < CHUNK) triangle[i][lane] = column[i];
    }
    __syncwarp();
    each_sum(sums, [&](float& sum, int i, int j) { sum = triangle[i][j]; });
}

// A block does one tile for one key head. Each of its warps makes one of the two factors of one chunk.
template <class T> DEVICE void delta_prepare(const DeltaArgs& args) {
    __shared__ __align__(128) Matrix<DELTA_TILE_ROWS, DIM> vectors[2];
    __shared__ __align__(16) Triangle triangles[CHUNKS];
    start_in_order();
    const DeltaTile tile = args.tiles[blockIdx.x];
    if (tile.rows == 0) return;
    const int group = args.value_heads / args.key_heads;
    const Head<T> lead{args, args.states.runs[tile.run], int(blockIdx.y) * group};
    const int lane = lead.lane;
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
        convolve_rows(lead, tile, part, [&](int row, uint2 mixed) {
            *reinterpret_cast<uint2*>(vectors[part].at(row, 4 * lane)) = mixed;
            if (row < tile.rows)
                reinterpret_cast<uint2*>(Prepared<T>{lead, tile.begin + row}.vector(part))[lane] = mixed;
        });
    }
#pragma unroll 1
    for (int member = 0; member < group; ++member) {
        const Head<T> own{args, lead.run, lead.head + member};
        convolve_rows(own, tile, 2, [&](int row, uint2 mixed) {
            if (row < tile.rows) own.out(tile.begin + row)[lane] = mixed;
        });
    }
    __syncthreads();

    const int chunk = lead.warp % CHUNKS, first = chunk * CHUNK, count = tile.rows - first;
    const bool inverts = lead.warp < CHUNKS;
    if (count <= 0) return;
    float products[2][4] = {};
#pragma unroll
    for (int column = 0; column < DIM; column += 16) {
        const uint4 rows = ldmatrix(vectors[inverts].square(first, column, true));
        const uint4 keys = ldmatrix(vectors[1].square(first, column, false));
        T::mma(products[0], rows, keys.x, keys.y), T::mma(products[1], rows, keys.z, keys.w);
    }
#pragma unroll 1
    for (int member = 0; member < group; ++member) {
        const Head<T> own{args, lead.run, lead.head + member};
        // Tokens past the end neither write nor decay.
        const bool is_token = lane < min(count, CHUNK);
        const float beta = is_token ? own.beta(tile.begin + first + lane) : 0.0f;
        // Beyond this nothing is left of a state anyway, and a larger sum would swallow the small ones after it.
        float log = is_token ? fmaxf(own.log2_decay(tile.begin + first + lane), -64.0f) : 0.0f;
#pragma unroll
        for (int step = 1; step < CHUNK; step *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, log, step);
            if (lane >= step) log += earlier;
        }
        const auto log_of = [&](int token) { return __shfl_sync(ALL_LANES, log, token); };
        const float2 decays = {fast_exp2(log), fast_exp2(log_of(CHUNK - 1) - log)};
        if (is_token && !inverts) *Prepared<T>{own, tile.begin + first + lane}.decays() = decays;

        float sums[2][4];
#pragma unroll
        for (int e = 0; e < 8; ++e) sums[e / 4][e % 4] = products[e / 4][e % 4];
        each_sum(sums, [&](float& sum, int i, int j) {
            const float decay = fast_exp2(log_of(i) - log_of(j));
            sum = j <= i ? sum * decay : 0.0f;
        });
        if (inverts) invert(sums, beta, triangles[chunk]);
        const uint4 packed = mma_operand<T>(sums[0], sums[1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = lane / 4 + 8 * half;
            uint2* target =
                reinterpret_cast<uint2*>(Prepared<T>{own, tile.begin + first + row}.factors(own.head) + lane % 4);
            if (row < count) target[!inverts] = half ? uint2{packed.y, packed.w} : uint2{packed.x, packed.z};
        }
    }
}
IN_BOTH_TYPES(delta_prepare, DeltaArgs, THREADS, 2)

// One chunk, with a block's share of the values. What the tokens read takes the place of those.
struct Stage {
    Matrix<CHUNK, DIM> vectors[2];
    Matrix<CHUNK, 16 * SCAN_WARPS> values;
    uint4 factors[CHUNK][4];
    float2 decays[CHUNK];

    // Rows past `count` become zeros.
    template <class T> DEVICE void fetch(const Head<T>& own, int begin, int count) {
        const int row = threadIdx.x / 8, eighth = threadIdx.x % 8;
        const bool real = row < count;
        const Prepared<T> source{own, begin + (real ? row : 0)};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            cp_async(vectors[i / 2].address(row, i % 2 * 64 + 8 * eighth), source.vector(i / 2) + i % 2 * 8 + eighth,
                     real);
        }
        cp_async(values.address(row, 8 * eighth), own.out(source.index) + blockIdx.z * 16 + 2 * eighth, real);
        if (eighth < 4)
            cp_async(__cvta_generic_to_shared(factors[row] + eighth), source.factors(own.head) + eighth, real);
        if (eighth == 4) cp_async_8(__cvta_generic_to_shared(decays + row), source.decays(), real);
    }

    // Takes a warp's strip of the state through the chunk. All is transposed: rows are values, and columns tokens.
    template <class T> DEVICE void advance(float (&state)[DIM / 8][4], int count) {
        const int lane = threadIdx.x % WARP, strip = threadIdx.x / WARP * 16;
        const auto multiply = [](float (&sums)[2][4], uint4 a, uint4 b) {
            T::mma(sums[0], a, b.x, b.y), T::mma(sums[1], a, b.z, b.w);
        };
        // Two chains of sums, since the next chunk waits for them.
        float known[2][2][4] = {}, read[2][4] = {}, correction[2][4] = {}, change[2][4] = {};
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 2) {
            const uint4 part = mma_operand<T>(state[i], state[i + 1]);
            multiply(known[i / 2 % 2], part, ldmatrix(vectors[1].square(0, 8 * i, false)));
            // A query is often nearly orthogonal to the state, and the norm would magnify the state's rounding. So what
            // that has lost is multiplied too.
            const Vec8 rounded = Vec8::unpack<T>(part);
            float lost[2][4];
#pragma unroll
            for (int e = 0; e < 8; ++e) lost[e / 4][e % 4] = state[i + e / 4][e % 4] - rounded.at[e];
            const uint4 queries = ldmatrix(vectors[0].square(0, 8 * i, false));
            multiply(read, part, queries), multiply(correction, mma_operand<T>(lost[0], lost[1]), queries);
        }
        const Vec8 targets = Vec8::unpack<T>(ldmatrix_trans(values.square(0, strip, false)));
        const auto decay = [&](int e) { return decays[e / 4 * 8 + lane % 4 * 2 + e % 2]; };
#pragma unroll
        for (int e = 0; e < 8; ++e) {
            float& sum = known[0][e / 4][e % 4];
            sum = targets.at[e] - decay(e).x * (sum + known[1][e / 4][e % 4]);
            read[e / 4][e % 4] = (read[e / 4][e % 4] + correction[e / 4][e % 4]) * decay(e).x;
        }
        const uint4 upper = factors[lane / 4][lane % 4], lower = factors[8 + lane / 4][lane % 4];
        multiply(change, mma_operand<T>(known[0][0], known[0][1]), {upper.x, upper.y, lower.x, lower.y});
        multiply(read, mma_operand<T>(change[0], change[1]), {upper.z, upper.w, lower.z, lower.w});

#pragma unroll
        for (int e = 0; e < 8; ++e) change[e / 4][e % 4] *= decay(e).y;
        const uint4 lasting = mma_operand<T>(change[0], change[1]);
        const float left = decays[count - 1].x;
#pragma unroll
        for (int i = 0; i < DIM / 8; i += 2) {
#pragma unroll
            for (int e = 0; e < 8; ++e) state[i + e / 4][e % 4] *= left;
            const uint4 keys = ldmatrix_trans(vectors[1].square(0, 8 * i, true));
            T::mma(state[i], lasting, keys.x, keys.y), T::mma(state[i + 1], lasting, keys.z, keys.w);
        }
        __syncwarp();
        each_sum(read,
                 [&](float sum, int value, int token) { *values.at(token, strip + value) = u16(T::pack(sum, 0.0f)); });
        __syncwarp();
    }
};
static_assert(SCAN_THREADS == 8 * CHUNK, "eight threads fetch a token");

// A block does some strips of one value head of one run.
template <class T> DEVICE void delta_scan(const DeltaArgs& args) {
    __shared__ __align__(128) Stage stages[STAGES];
    __shared__ History first_history;
    start_in_order();
    const Head<T> own{args, args.states.runs[blockIdx.x], int(blockIdx.y)};
    if (own.run.rows == 0) return;
    const int strip = blockIdx.z * SCAN_WARPS + own.warp;
    const bool keeps_history = blockIdx.z == 0 && own.warp < PARTS;
    float state[DIM / 8][4] = {};
    own.load(state, strip);
    for (int age = 0; keeps_history && age < TAPS - 1; ++age) {
        first_history[own.warp][age][own.lane] = own.first_history(own.warp, age);
    }

#pragma unroll 1
    for (int index = 0, begin = 0; index < own.run.stop_count; ++index) {
        const Stop stop = own.stop(index);
        const auto fetch = [&](u32 chunk) {
            const int first = begin + chunk * CHUNK;
            if (first < stop.rows) stages[chunk % STAGES].fetch(own, first, stop.rows - first);
            cp_async_commit();
        };
        __syncthreads();
#pragma unroll 1
        for (u32 chunk = 0; chunk < STAGES - 1; ++chunk) fetch(chunk);
#pragma unroll 1
        for (int chunk = 0, first = begin; first < stop.rows; ++chunk, first += CHUNK) {
            // After the barrier this stage has arrived, and the one before it is free.
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            fetch(chunk + STAGES - 1);
            Stage& stage = stages[u32(chunk) % STAGES];
            stage.advance<T>(state, min(CHUNK, stop.rows - first));
            const int token = own.lane % CHUNK, half = own.lane / CHUNK;
            const uint4 read = *reinterpret_cast<uint4*>(stage.values.at(token, 16 * own.warp + 8 * half));
            if (first + token < stop.rows) reinterpret_cast<uint4*>(own.out(first + token))[2 * strip + half] = read;
        }
        begin = stop.rows;
        own.store(state, strip, stop.table);
        for (int age = 0; keeps_history && age < TAPS - 1; ++age) {
            const int row = begin - (TAPS - 1) + age;
            own.history(stop.table)[own.warp][age][own.lane] =
                row < 0 ? first_history[own.warp][begin + age][own.lane] : own.input(row, own.channel(own.warp));
        }
    }
}
IN_BOTH_TYPES(delta_scan, DeltaArgs, SCAN_THREADS, 2)

// A block does one tile for one value head.
template <class T> DEVICE void delta_finish(const DeltaArgs& args) {
    start_in_order();
    const DeltaTile tile = args.tiles[blockIdx.x];
    const int first = threadIdx.x / WARP * ROWS_PER_WARP;
    if (first >= tile.rows) return;
    const Head<T> own{args, args.states.runs[tile.run], int(blockIdx.y)};
    uint2 reads[ROWS_PER_WARP], gates[ROWS_PER_WARP];
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) {
        const int index = tile.begin + min(first + i, tile.rows - 1);
        reads[i] = own.out(index)[own.lane], gates[i] = *own.gate(index);
    }
#pragma unroll
    for (int i = 0; i < ROWS_PER_WARP; ++i) {
        if (first + i < tile.rows) own.finish(tile.begin + first + i, unpack<T>(reads[i]), gates[i]);
    }
}
IN_BOTH_TYPES(delta_finish, DeltaArgs, THREADS, 4)
