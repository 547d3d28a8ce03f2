// The gated delta net for longer runs, on tensor cores.
//
// They go in rounds of 4 chunks. With G the running sum of log decays in a chunk, and D_ij = exp(G_i - G_j)
// for j <= i, its tokens write Delta = (I + strictly_lower(beta K K^T * D))^-1 beta (V - exp(G) K S), and read
// exp(G) Q S + (Q K^T * D) Delta. A chunk of 16 tokens is one `mma` deep, and its inverse fits in a warp.
#include "delta.cuh"

constexpr int CHUNK = 16;
constexpr int CHUNKS = 4;
constexpr int ROUND = CHUNKS * CHUNK;
constexpr int ROWS_PER_WARP = ROUND * WARP / THREADS;

struct Round {
    // What the tokens read takes the place of their values.
    u16 tiles[PARTS][ROUND * DIM];
    // For each chunk, as operands of `mma`: the inverse times beta, and Q K^T * D.
    uint4 factors[2][CHUNKS][WARP];
    float triangles[CHUNKS][CHUNK][CHUNK];
    float log2_decays[ROUND];
    float betas[ROUND];
    History first_history;

    // Runs of 8 numbers change places by row, so that the 8 rows of a matrix fall in different banks.
    DEVICE u16* at(int part, int row, int column) { return &tiles[part][row * DIM + (column ^ (row & 7) * 8)]; }

    // The 16x16 numbers from here, with the second 8x8 matrix below the first, or else beside it.
    DEVICE u32 square(int part, int row, int column, bool downwards) {
        const int lane = threadIdx.x % WARP, inner = lane / 8 % 2 * 8, outer = lane / 16 * 8;
        row += lane % 8 + (downwards ? inner : outer), column += downwards ? outer : inner;
        return __cvta_generic_to_shared(at(part, row, column));
    }
};
static_assert(sizeof(Round) == DELTA_CHUNKS_SHARED_BYTES);

// 16x16 sums as the first operand of a further GEMM.
template <class T> DEVICE uint4 operand(const float (&left)[4], const float (&right)[4]) {
    return {T::pack(left[0], left[1]), T::pack(left[2], left[3]), T::pack(right[0], right[1]),
            T::pack(right[2], right[3])};
}

// A row from before the run comes from the history.
template <class T> DEVICE uint2 any_input(const Head<T>& own, Round& round, int part, int index) {
    return index < 0 ? round.first_history[part][TAPS - 1 + index][own.lane] : own.input(index, own.channel(part));
}

// Rows past `count` become tokens that neither write nor decay.
template <class T> DEVICE void prepare(const Head<T>& own, Round& round, int begin, int count) {
    const int first = own.warp * ROWS_PER_WARP;
#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
        uint2 inputs[TAPS - 1 + ROWS_PER_WARP];
#pragma unroll
        for (int i = 0; i < TAPS - 1 + ROWS_PER_WARP; ++i) {
            inputs[i] = any_input(own, round, part, begin + min(first + i - (TAPS - 1), count - 1));
        }
#pragma unroll
        for (int i = 0; i < ROWS_PER_WARP; ++i) {
            const uint2 mixed = pack<T>(own.convolve(part, inputs + i));
            *reinterpret_cast<uint2*>(round.at(part, first + i, 4 * own.lane)) = first + i < count ? mixed : uint2{};
        }
    }
    if (const int token = threadIdx.x; token < ROUND) {
        round.betas[token] = token < count ? own.beta(begin + token) : 0.0f;
        // Beyond this nothing is left of a state anyway, and a larger sum would swallow the small ones after it.
        float sum = token < count ? fmaxf(own.log2_decay(begin + token), -64.0f) : 0.0f;
#pragma unroll
        for (int step = 1; step < CHUNK; step *= 2) {
            const float earlier = __shfl_up_sync(ALL_LANES, sum, step);
            if (token % CHUNK >= step) sum += earlier;
        }
        round.log2_decays[token] = sum;
    }
}

// Each warp makes one of the two factors of one chunk.
template <class T> DEVICE void make_factor(Round& round, int count) {
    const int lane = threadIdx.x % WARP, chunk = threadIdx.x / WARP % CHUNKS, first = chunk * CHUNK;
    const bool inverts = threadIdx.x / WARP < CHUNKS;
    if (first >= count) return;
    float sums[2][4] = {};
#pragma unroll
    for (int column = 0; column < DIM; column += 16) {
        const uint4 rows = ldmatrix(round.square(inverts, first, column, true));
        const uint4 keys = ldmatrix(round.square(1, first, column, false));
        T::mma(sums[0], rows, keys.x, keys.y);
        T::mma(sums[1], rows, keys.z, keys.w);
    }
    const auto each = [&](auto visit) {
#pragma unroll
        for (int e = 0; e < 8; ++e)
            visit(sums[e / 4][e % 4], lane / 4 + e % 4 / 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2);
    };
    const float *logs = round.log2_decays + first, *betas = round.betas + first;
    each([&](float& sum, int i, int j) { sum = j <= i ? sum * fast_exp2(logs[i] - logs[j]) : 0.0f; });

    if (inverts) {
        auto& triangle = round.triangles[chunk];
        each([&](float sum, int i, int j) { triangle[i][j] = betas[i] * sum; });
        __syncwarp();
        // Forward substitution, with a column of the inverse in each lane.
        float column[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
            column[i] = i == lane ? betas[i] : 0.0f;
#pragma unroll
            for (int j = 0; j < i; ++j) column[i] -= triangle[i][j] * column[j];
        }
        __syncwarp();
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
            if (lane < CHUNK) triangle[i][lane] = column[i];
        }
        __syncwarp();
        each([&](float& sum, int i, int j) { sum = triangle[i][j]; });
    }
    const uint4 packed = operand<T>(sums[0], sums[1]);
    round.factors[!inverts][chunk][lane] = {packed.x, packed.z, packed.y, packed.w};
}

// Takes a warp's strip of the state through one chunk. All is transposed: rows are values, and columns tokens.
template <class T> DEVICE void advance(Round& round, float (&state)[DIM / 8][4], int chunk) {
    const int lane = threadIdx.x % WARP, strip = threadIdx.x / WARP * 16, first = chunk * CHUNK;
    const auto multiply = [](float (&sums)[2][4], uint4 a, uint4 b) {
        T::mma(sums[0], a, b.x, b.y), T::mma(sums[1], a, b.z, b.w);
    };
    const auto token = [&](int e) { return first + e / 4 * 8 + lane % 4 * 2 + e % 2; };

    float known[2][4] = {}, read[2][4] = {}, change[2][4] = {};
#pragma unroll
    for (int i = 0; i < DIM / 8; i += 2) {
        const uint4 part = operand<T>(state[i], state[i + 1]);
        multiply(known, part, ldmatrix(round.square(1, first, 8 * i, false)));
        multiply(read, part, ldmatrix(round.square(0, first, 8 * i, false)));
    }
    const Vec8 values = Vec8::unpack<T>(load_matrices_transposed(round.square(2, first, strip, false)));
#pragma unroll
    for (int e = 0; e < 8; ++e) {
        const float left = fast_exp2(round.log2_decays[token(e)]);
        known[e / 4][e % 4] = values.at[e] - left * known[e / 4][e % 4];
        read[e / 4][e % 4] *= left;
    }
    multiply(change, operand<T>(known[0], known[1]), round.factors[0][chunk][lane]);
    multiply(read, operand<T>(change[0], change[1]), round.factors[1][chunk][lane]);

    const float whole = round.log2_decays[first + CHUNK - 1], left = fast_exp2(whole);
    __syncwarp();
#pragma unroll
    for (int e = 0; e < 8; ++e) {
        *round.at(2, token(e), strip + lane / 4 + e % 4 / 2 * 8) = u16(T::pack(read[e / 4][e % 4], 0.0f));
        change[e / 4][e % 4] *= fast_exp2(whole - round.log2_decays[token(e)]);
    }
    const uint4 lasting = operand<T>(change[0], change[1]);
#pragma unroll
    for (int i = 0; i < DIM / 8; i += 2) {
#pragma unroll
        for (int e = 0; e < 8; ++e) state[i + e / 4][e % 4] *= left;
        const uint4 keys = load_matrices_transposed(round.square(1, first, 8 * i, true));
        T::mma(state[i], lasting, keys.x, keys.y);
        T::mma(state[i + 1], lasting, keys.z, keys.w);
    }
}

template <class T> DEVICE void delta_chunks(const DeltaArgs& args) {
    extern __shared__ __align__(128) char shared[];
    Round& round = *reinterpret_cast<Round*>(shared);
    const Head<T> own{args};
    if (own.run.rows == 0) return;
    float state[DIM / 8][4] = {};
    own.load(state);
    if (own.warp < PARTS) {
        for (int age = 0; age < TAPS - 1; ++age)
            round.first_history[own.warp][age][own.lane] = own.first_history(own.warp, age);
    }
    __syncthreads();

    int begin = 0;
#pragma unroll 1
    for (int index = 0; index < own.run.stop_count; ++index) {
        const Stop stop = own.stop(index);
#pragma unroll 1
        for (int count; (count = min(ROUND, stop.rows - begin)) > 0; begin += count) {
            prepare(own, round, begin, count);
            __syncthreads();
            make_factor<T>(round, count);
            __syncthreads();
            // Fetched now, to arrive while the chunks take their turns.
            const int first = own.warp * ROWS_PER_WARP;
            uint2 gates[ROWS_PER_WARP];
#pragma unroll
            for (int i = 0; i < ROWS_PER_WARP; ++i) gates[i] = own.gate(begin + min(first + i, count - 1));
#pragma unroll 1
            for (int chunk = 0; chunk * CHUNK < count; ++chunk) advance<T>(round, state, chunk);
            __syncthreads();
#pragma unroll
            for (int i = 0; i < ROWS_PER_WARP; ++i) {
                const uint2 read = *reinterpret_cast<uint2*>(round.at(2, first + i, 4 * own.lane));
                if (first + i < count) own.finish(begin + first + i, unpack<T>(read), gates[i]);
            }
        }
        own.store(state, stop.table);
        if (own.warp < PARTS) {
            History& history = own.history(stop.table);
            for (int age = 0; age < TAPS - 1; ++age) {
                history[own.warp][age][own.lane] = any_input(own, round, own.warp, begin - (TAPS - 1) + age);
            }
        }
    }
}
IN_BOTH_TYPES(delta_chunks, DeltaArgs, THREADS, 1)
