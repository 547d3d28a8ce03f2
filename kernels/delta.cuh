// The gated delta net between its two projections: causal convolution, delta rule and gated norm.
//
// A block does one value head of one sequence, and holds its state in registers: transposed, a strip of 16 values
// for each warp, in the layout of `mma`'s sums. Memory has it in that layout too, so both kernels read it whole
// lines at a time. Each value head keeps its own copy of its key head's last inputs, so no two blocks share any.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int DIM = 128;
constexpr int TAPS = 4;
constexpr int PARTS = 3;  // Queries, keys and values.
constexpr int STRIPS = DIM / 16;

// A state is cut into cells, which lie in the blocks of the KV cache: a cell for each strip, and then one for the
// histories of every three heads.
constexpr int CELL_BYTES = 16 * DIM * sizeof(float);
using History = uint2[PARTS][TAPS - 1][WARP];
constexpr int HISTORIES_PER_CELL = CELL_BYTES / sizeof(History);

// One sequence's rows. None, if it only pads a graph's launch.
struct Run {
    int first_row;
    int rows;
    int source;  // The table of the state to start from, or -1 for zeros. Tables and stops are places in `words`.
    int stops;
    int stop_count;
};

// After these many of the run's rows, the state goes to this table. The last stop is at the run's end.
struct Stop {
    int rows;
    int table;
};

struct DeltaArgs {
    const u16* projected;  // Each row has all queries, keys, values, output gates, strengths and decay inputs.
    const float4* taps;    // [TAPS][channels]
    const float* log_rates;
    const float* decay_biases;
    const float4* norm_weight;
    const Run* runs;
    const int* words;
    char* cache;
    uint2* out;
    u64 layer_bytes;  // Of the cache, in which a block has one page for each layer.
    int page_bytes;
    int cells_per_page;
    int cells_per_block;
    int first_cell;
    int key_heads;
    int value_heads;
    float eps;
};

// A lane's share of a head: 4 neighbouring channels.
template <class T> DEVICE float4 unpack(uint2 packed) {
    const float2 low = T::unpack(packed.x), high = T::unpack(packed.y);
    return {low.x, low.y, high.x, high.y};
}

template <class T> DEVICE uint2 pack(float4 x) { return {T::pack(x.x, x.y), T::pack(x.z, x.w)}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 silu(float4 x) { return x * float4{sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }
DEVICE float head_squares(float4 x) { return lanes_sum(x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w); }

template <class T> struct Head {
    const DeltaArgs& args;
    const Run run = args.runs[blockIdx.x];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, head = blockIdx.y;
    const int channels = (2 * args.key_heads + args.value_heads) * DIM;
    const int gates = channels + args.value_heads * DIM;

    DEVICE const u16* row(int index) const {
        return args.projected + u64(run.first_row + index) * (gates + 2 * args.value_heads);
    }

    DEVICE Stop stop(int index) const { return reinterpret_cast<const Stop*>(args.words + run.stops)[index]; }

    DEVICE char* cell(int table, u32 index) const {
        index += args.first_cell;
        const u32 block = args.words[table + index / args.cells_per_block], within = index % args.cells_per_block;
        const u64 page = within / args.cells_per_page * args.layer_bytes + u64(block) * args.page_bytes;
        return args.cache + page + within % args.cells_per_page * CELL_BYTES;
    }

    DEVICE History& history(int table) const {
        char* start = cell(table, args.value_heads * STRIPS + head / HISTORIES_PER_CELL);
        return reinterpret_cast<History*>(start)[head % HISTORIES_PER_CELL];
    }

    DEVICE uint2 first_history(int part, int age) const {
        return run.source < 0 ? uint2{} : history(run.source)[part][age][lane];
    }

    DEVICE void load(float (&state)[DIM / 8][4]) const {
        if (run.source < 0) return;
        const float4* strip = reinterpret_cast<float4*>(cell(run.source, head * STRIPS + warp)) + lane;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) {
            const float4 four = strip[i * WARP];
            state[i][0] = four.x, state[i][1] = four.y, state[i][2] = four.z, state[i][3] = four.w;
        }
    }

    DEVICE void store(const float (&state)[DIM / 8][4], int table) const {
        float4* strip = reinterpret_cast<float4*>(cell(table, head * STRIPS + warp)) + lane;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) strip[i * WARP] = {state[i][0], state[i][1], state[i][2], state[i][3]};
    }

    // This lane's first channel.
    DEVICE int channel(int part) const {
        return (part * args.key_heads + (part == 2 ? head : head * args.key_heads / args.value_heads)) * DIM + 4 * lane;
    }

    DEVICE uint2 input(int index, int channel) const {
        return __ldg(reinterpret_cast<const uint2*>(row(index) + channel));
    }

    // Of the inputs that end with a token's own. Queries and keys come out with length 1.
    DEVICE float4 convolve(int part, const uint2* inputs) const {
        float4 sum = {};
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            sum = sum + __ldg(args.taps + (tap * channels + channel(part)) / 4) * unpack<T>(inputs[tap]);
        }
        sum = silu(sum);
        return part == 2 ? sum : sum * rsqrtf(head_squares(sum) + 1e-6f);
    }

    DEVICE float scalar(int index, int which) const {
        return T::unpack(__ldg(row(index) + gates + which * args.value_heads + head)).x;
    }

    DEVICE float strength(int index) const { return sigmoid(scalar(index, 0)); }

    DEVICE float log2_decay(int index) const {
        const float x = scalar(index, 1) + args.decay_biases[head];
        const float softplus = fmaxf(x, 0.0f) + log1pf(fast_exp2(-LOG2_E * fabsf(x)));
        return -LOG2_E * fast_exp2(LOG2_E * args.log_rates[head]) * softplus;
    }

    DEVICE uint2 gate(int index) const { return input(index, channels + head * DIM + 4 * lane); }

    // The queries' factor comes only here, so that F16 never holds numbers that small.
    DEVICE void finish(int index, float4 read, uint2 gate) const {
        read = read * rsqrtf(DIM);
        const float4 normed = read * rsqrtf(head_squares(read) / DIM + args.eps) * __ldg(args.norm_weight + lane);
        const u64 target = u64(run.first_row + index) * args.value_heads + head;
        args.out[target * WARP + lane] = pack<T>(normed * silu(unpack<T>(gate)));
    }
};

// For runs of one row.
template <class T> DEVICE void delta_step(const DeltaArgs& args) {
    __shared__ float4 vectors[PARTS + 1][WARP];
    const Head<T> own{args};
    if (own.run.rows == 0) return;
    float state[DIM / 8][4] = {};
    own.load(state);
    const float strength = own.strength(0), decay = fast_exp2(own.log2_decay(0));
    const uint2 gate = own.gate(0);

    if (const int part = own.warp; part < PARTS) {
        uint2 inputs[TAPS];
#pragma unroll
        for (int age = 0; age < TAPS - 1; ++age) inputs[age] = own.first_history(part, age);
        inputs[TAPS - 1] = own.input(0, own.channel(part));
        vectors[part][own.lane] = own.convolve(part, inputs);
        for (int stop = 0; stop < own.run.stop_count; ++stop) {
            History& history = own.history(own.stop(stop).table);
#pragma unroll
            for (int age = 0; age < TAPS - 1; ++age) history[part][age][own.lane] = inputs[age + 1];
        }
    }
    __syncthreads();

    const int g = own.lane / 4, t = own.lane % 4;
    const float2 *queries = reinterpret_cast<float2*>(vectors[0]) + t, *keys = reinterpret_cast<float2*>(vectors[1]) + t;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int value = 16 * own.warp + 8 * half + g;
        float known = 0, read = 0;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) {
            known += state[i][2 * half] * keys[4 * i].x + state[i][2 * half + 1] * keys[4 * i].y;
        }
        const float change = strength * (reinterpret_cast<float*>(vectors[2])[value] - decay * lanes_sum<4>(known));
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) {
            float &low = state[i][2 * half], &high = state[i][2 * half + 1];
            low = decay * low + keys[4 * i].x * change, high = decay * high + keys[4 * i].y * change;
            read += low * queries[4 * i].x + high * queries[4 * i].y;
        }
        read = lanes_sum<4>(read);
        if (t == 0) reinterpret_cast<float*>(vectors[PARTS])[value] = read;
    }
#pragma unroll 1
    for (int stop = 0; stop < own.run.stop_count; ++stop) own.store(state, own.stop(stop).table);
    __syncthreads();
    if (own.warp == 0) own.finish(0, vectors[PARTS][own.lane], gate);
}
IN_BOTH_TYPES(delta_step, DeltaArgs, THREADS, 2)

// Longer runs go in rounds of 4 chunks. With G the running sum of log decays in a chunk, and D_ij = exp(G_i - G_j)
// for j <= i, its tokens write Delta = (I + strictly_lower(beta K K^T * D))^-1 beta (V - exp(G) K S), and read
// exp(G) Q S + (Q K^T * D) Delta. A chunk of 16 tokens is one `mma` deep, and its inverse fits in a warp.
constexpr int CHUNK = 16;
constexpr int CHUNKS = 4;
constexpr int ROUND = CHUNKS * CHUNK;
constexpr int ROWS_PER_WARP = ROUND * WARP / THREADS;

// Its size stands again in crates/ops/src/cuda/delta.rs.
struct Round {
    // What the tokens read takes the place of their values.
    u16 tiles[PARTS][ROUND * DIM];
    // For each chunk, as operands of `mma`: the inverse times beta, and Q K^T * D.
    uint4 factors[2][CHUNKS][WARP];
    float triangles[CHUNKS][CHUNK][CHUNK];
    float log2_decays[ROUND];
    float strengths[ROUND];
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
static_assert(sizeof(Round) == 60160);

// 16x16 sums as the first operand of a further product.
template <class T> DEVICE uint4 operand(const float (&left)[4], const float (&right)[4]) {
    return {T::pack(left[0], left[1]), T::pack(left[2], left[3]), T::pack(right[0], right[1]), T::pack(right[2], right[3])};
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
        round.strengths[token] = token < count ? own.strength(begin + token) : 0.0f;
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
        const uint4 rows = load_matrices(round.square(inverts, first, column, true));
        const uint4 keys = load_matrices(round.square(1, first, column, false));
        T::mma(sums[0], rows, keys.x, keys.y);
        T::mma(sums[1], rows, keys.z, keys.w);
    }
    const auto each = [&](auto visit) {
#pragma unroll
        for (int e = 0; e < 8; ++e) visit(sums[e / 4][e % 4], lane / 4 + e % 4 / 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2);
    };
    const float *logs = round.log2_decays + first, *strengths = round.strengths + first;
    each([&](float& sum, int i, int j) { sum = j <= i ? sum * fast_exp2(logs[i] - logs[j]) : 0.0f; });

    if (inverts) {
        auto& triangle = round.triangles[chunk];
        each([&](float sum, int i, int j) { triangle[i][j] = strengths[i] * sum; });
        __syncwarp();
        // Forward substitution, with a column of the inverse in each lane.
        float column[CHUNK];
#pragma unroll
        for (int i = 0; i < CHUNK; ++i) {
            column[i] = i == lane ? strengths[i] : 0.0f;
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
    const auto multiply = [](float (&sums)[2][4], uint4 a, uint4 b) { T::mma(sums[0], a, b.x, b.y), T::mma(sums[1], a, b.z, b.w); };
    const auto token = [&](int e) { return first + e / 4 * 8 + lane % 4 * 2 + e % 2; };

    float known[2][4] = {}, read[2][4] = {}, change[2][4] = {};
#pragma unroll
    for (int i = 0; i < DIM / 8; i += 2) {
        const uint4 part = operand<T>(state[i], state[i + 1]);
        multiply(known, part, load_matrices(round.square(1, first, 8 * i, false)));
        multiply(read, part, load_matrices(round.square(0, first, 8 * i, false)));
    }
    const Eight values = Eight::unpack<T>(load_matrices_transposed(round.square(2, first, strip, false)));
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
    float state[DIM / 8][4] = {};
    own.load(state);
    if (own.warp < PARTS) {
        for (int age = 0; age < TAPS - 1; ++age) round.first_history[own.warp][age][own.lane] = own.first_history(own.warp, age);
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
