// Attention over the paged cache, on tensor cores.
//
// A "query" is one token's query for one head. Those of a sequence that share a KV head are numbered token by
// token, so a tile of them reads each key once, whatever the size of the group. The host cuts a batch into tiles,
// and a block does one tile for one KV head. Where a tile has only part of its keys, it leaves a partial result
// for `merge_partials`.
#include "cache.cuh"
#include "quant.cuh"

constexpr int THREADS = 128;

// Where a query, and its result, is in the batch.
DEVICE u64 query_offset(const AttentionArgs& args, const Queries& queries, int index) {
    const u32 query = queries.begin + index, token = query / args.group, member = query % args.group;
    return ((u64(queries.first_row + token) * args.kv_heads + blockIdx.y) * args.group + member) * args.head_dim;
}

// A partial result is head_dim normalised outputs, then the log2 of its softmax's denominator.
DEVICE float* partial_result(const AttentionArgs& args, int index) {
    return args.partials + (u64(index) * args.kv_heads + blockIdx.y) * (args.head_dim + 2);
}

// The online softmax of 16 queries in the layout of `mma`: a lane has a share of two of them.
template <int DIM> struct Running {
    float out[DIM / 8][4] = {};
    // Finite, so that a query that has seen no key yet never computes infinity minus infinity.
    float row_max[2] = {-1e30f, -1e30f};
    float total[2] = {};

    DEVICE void raise_peak(int half, float to) {
        const float shrink = fast_exp2(row_max[half] - to);
        row_max[half] = to;
        total[half] *= shrink;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) out[i][2 * half] *= shrink, out[i][2 * half + 1] *= shrink;
    }

    // Turns scores into weights.
    template <int OCTETS> DEVICE void weigh(float (&scores)[OCTETS][4], float scale) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = minus_infinity();
#pragma unroll
            for (int i = 0; i < OCTETS; ++i) best = fmaxf(best, fmaxf(scores[i][2 * half], scores[i][2 * half + 1]));
            best = fmaxf(row_max[half], lanes_max<4>(best) * scale);
            // Peaks soon settle, and rescaling costs about as many instructions as the GEMMs do.
            if (__any_sync(ALL_LANES, best > row_max[half])) raise_peak(half, best);
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                score = fast_exp2(score * scale - best);
                total[half] += score;
            }
        }
    }

    // `spare` has room for this lane's numbers at intervals of WARP.
    DEVICE void hand_over(float* spare) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) spare[half * WARP] = row_max[half], spare[(2 + half) * WARP] = total[half];
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) spare[(4 + i) * WARP] = out[i / 4][i % 4];
    }

    DEVICE void take_over(const float* spare) {
        float share[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            raise_peak(half, fmaxf(row_max[half], spare[half * WARP]));
            share[half] = fast_exp2(spare[half * WARP] - row_max[half]);
            total[half] += share[half] * spare[(2 + half) * WARP];
        }
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) out[i / 4][i % 4] += share[i % 4 / 2] * spare[(4 + i) * WARP];
    }

    template <class T> DEVICE void store(const AttentionArgs& args, const Queries& queries, int first) const {
        const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int index = first + g + 8 * half;
            const float sum = warp_sum<4>(total[half]), inverse = sum == 0 ? 0.0f : __fdividef(args.value_scale, sum);
            if (index >= queries.count) continue;
            if (queries.partial < 0) {
                u32* target = reinterpret_cast<u32*>(args.out + query_offset(args, queries, index)) + t;
#pragma unroll
                for (int i = 0; i < DIM / 8; ++i) {
                    const u32 pair = T::pack(out[i][2 * half] * inverse, out[i][2 * half + 1] * inverse);
                    if (8 * i < args.head_dim) target[4 * i] = pair;
                }
            } else {
                float* target = partial_result(args, queries.partial + index);
#pragma unroll
                for (int i = 0; i < DIM / 8; ++i) {
                    const float2 pair = {out[i][2 * half] * inverse, out[i][2 * half + 1] * inverse};
                    if (8 * i < args.head_dim) reinterpret_cast<float2*>(target)[4 * i + t] = pair;
                }
                if (t == 0) target[args.head_dim] = row_max[half] + __log2f(sum);
            }
        }
    }
};

// DIM is head_dim or more; the rest is zeros in shared memory. A warp has STRIPS times 16 queries, and KEYS keys of
// each round. KEY_WARPS is 1 where the warps share out the queries, and 4 where they share out the keys. A round's
// keys and then its values each take one of STAGES buffers.
template <class T, bool FP8, int DIM, int STRIPS, int KEYS, int KEY_WARPS, int STAGES>
DEVICE void attend(const AttentionArgs& args) {
    constexpr int STORED = FP8 ? 1 : 2, CHUNKS = DIM / 8, ROW_BYTES = 2 * DIM;
    // A thread copies 16 bytes of the cache at a time, which become WIDTH chunks.
    constexpr int WIDTH = 2 / STORED, ROWS_PER_COPY = THREADS * WIDTH / CHUNKS;
    constexpr int ROWS_PER_LOOKUP = ROWS_PER_COPY > PAGE_TOKENS ? ROWS_PER_COPY : PAGE_TOKENS;
    constexpr int QUERIES = THREADS / WARP / KEY_WARPS * STRIPS * 16, ROUND = KEY_WARPS * KEYS;
    extern __shared__ __align__(128) float shared[];
    const u32 query_buffer = __cvta_generic_to_shared(shared);

    Tile tile = static_cast<const Tile*>(args.work)[blockIdx.x];
    if (tile.queries.count == 0) return;
    tile.key_begin = max(tile.key_begin, args.first_key);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int first_query = warp / KEY_WARPS * STRIPS * 16, own_keys = warp % KEY_WARPS * KEYS;
    const int origin = tile.key_begin & -PAGE_TOKENS, rounds = (tile.key_end - origin + ROUND - 1) / ROUND;

    // Chunks change places by row, so that the 8 rows of a matrix fall in different banks.
    const auto place = [](int row, int chunk) { return row * ROW_BYTES + (chunk ^ (row & 7)) * 16; };
    const auto buffer = [&](u32 stage) { return query_buffer + (QUERIES + stage % STAGES * ROUND) * ROW_BYTES; };
    const int copy_row = threadIdx.x * WIDTH / CHUNKS, copy_chunk = threadIdx.x * WIDTH % CHUNKS;
    const bool in_head = 8 * copy_chunk < args.head_dim;
    // FP8 lands in the first or the second of its two chunks, so that 8 lanes fall in different banks.
    const int second = FP8 ? copy_chunk / 8 % 2 : 0;
    const auto copy = [&](u32 target, const char* source, bool logits_indices) {
        if (!FP8 || args.head_dim % 16 == 0) return cp_async(target, source, logits_indices);
        // Such rows are aligned to only 8 bytes, and end half way through a copy.
        const bool whole = 8 * copy_chunk + 8 < args.head_dim;
        copy_half_async(target, source, logits_indices);
        copy_half_async(target + 8, source + (whole ? 8 : 0), logits_indices && whole);
    };

    // Slots outside the tile's keys become zeros: they may hold NaN, which a weight of 0 would not cancel.
    const auto fetch = [&](int stage) {
        if (stage < 2 * rounds) {
#pragma unroll
            for (int first = 0; first < ROUND; first += ROWS_PER_LOOKUP) {
                const int own_slot = copy_row % PAGE_TOKENS, page = first + copy_row - own_slot;
                const u32 page_key = origin + stage / 2 * ROUND + page;
                const int entry = tile.table + min(page_key, tile.key_end - 1) / PAGE_TOKENS;
                const u64 row = page_row(__ldg(args.tables + entry), args.page_rows, blockIdx.y, stage % 2);
                const char* source =
                    args.cache + ((row + own_slot) * args.head_dim + (in_head ? 8 * copy_chunk : 0)) * STORED;
#pragma unroll
                for (int slot = 0; slot < PAGE_TOKENS; slot += ROWS_PER_COPY) {
                    const int key = page_key + slot + own_slot;
                    copy(buffer(stage) + place(first + slot + copy_row, copy_chunk + second),
                         source + slot * args.head_dim * STORED,
                         in_head && key >= tile.key_begin && key < tile.key_end);
                }
            }
        }
        commit_copies();
    };
    // After the barrier this stage has arrived, and the buffer of the one before it is free.
    const auto advance = [&](int stage) {
        await_copies<STAGES - 2>();
        // The thread that fetched FP8 dequantizes it where it is.
#pragma unroll 4
        for (int row = copy_row; row < (FP8 ? ROUND : 0); row += ROWS_PER_COPY) {
            const auto chunk = [&](int which) -> uint4& {
                const u32 offset = buffer(stage) - query_buffer + place(row, copy_chunk + which);
                return *reinterpret_cast<uint4*>(shared + offset / sizeof(float));
            };
            const uint4 landed = chunk(second), qweight = second ? uint4{landed.z, landed.w, landed.x, landed.y} : landed;
            chunk(second) = fp8_eight<T>(qweight.x, qweight.y);
            chunk(1 - second) = fp8_eight<T>(qweight.z, qweight.w);
        }
        __syncthreads();
        fetch(stage + STAGES - 1);
    };

#pragma unroll 1
    for (int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS; row < QUERIES; row += THREADS / CHUNKS) {
        const bool real = 8 * chunk < args.head_dim && row < tile.queries.count;
        const u16* source = args.queries + (real ? query_offset(args, tile.queries, row) + 8 * chunk : 0);
        cp_async(query_buffer + place(row, chunk), source, real);
    }
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);

    // A query sees the keys from earliest(end) up to its end.
    const auto end_of = [&](int index) {
        return tile.position + int(u32(tile.queries.begin + index) / args.group) + 1;
    };
    const auto earliest = [&](int end) { return max(end - args.window, tile.key_begin); };
    const int all_see_from = earliest(end_of(first_query + STRIPS * 16 - 1));
    const int all_see_to = min(end_of(first_query), tile.key_end);

    Running<DIM> running[STRIPS];
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        const int first_key = origin + round * ROUND + own_keys;
        const bool busy = first_query < tile.queries.count && first_key < tile.key_end;
        uint4 weights[STRIPS][KEYS / 16];

        advance(2 * round);
        if (busy) {
            float scores[STRIPS][KEYS / 8][4] = {};
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
                uint4 queries[STRIPS];
#pragma unroll
                for (int strip = 0; strip < STRIPS; ++strip) {
                    const int row = first_query + 16 * strip + lane % 16;
                    queries[strip] = ldmatrix(query_buffer + place(row, chunk + lane / 16));
                }
#pragma unroll
                for (int octet = 0; octet < KEYS / 8; octet += 2) {
                    const int row = own_keys + 8 * (octet + lane / 16) + lane % 8;
                    const uint4 keys = ldmatrix(buffer(2 * round) + place(row, chunk + lane / 8 % 2));
#pragma unroll
                    for (int strip = 0; strip < STRIPS; ++strip) {
                        T::mma(scores[strip][octet], queries[strip], keys.x, keys.y);
                        T::mma(scores[strip][octet + 1], queries[strip], keys.z, keys.w);
                    }
                }
            }
            if (first_key < all_see_from || first_key + KEYS > all_see_to) {
#pragma unroll
                for (int eighth = 0; eighth < 2 * STRIPS; ++eighth) {
                    const int end = end_of(first_query + 8 * eighth + lane / 4);
                    const int from = earliest(end), to = min(end, tile.key_end);
#pragma unroll
                    for (int i = 0; i < KEYS / 4; ++i) {
                        const int key = first_key + i / 2 * 8 + lane % 4 * 2 + i % 2;
                        if (key < from || key >= to)
                            scores[eighth / 2][i / 2][eighth % 2 * 2 + i % 2] = minus_infinity();
                    }
                }
            }
#pragma unroll
            for (int strip = 0; strip < STRIPS; ++strip) {
                running[strip].weigh(scores[strip], args.scale);
#pragma unroll
                for (int i = 0; i < KEYS / 16; ++i) {
                    const float *a = scores[strip][2 * i], *b = scores[strip][2 * i + 1];
                    weights[strip][i] = {T::pack(a[0], a[1]), T::pack(a[2], a[3]), T::pack(b[0], b[1]),
                                         T::pack(b[2], b[3])};
                }
            }
        }

        advance(2 * round + 1);
        if (busy) {
#pragma unroll
            for (int i = 0; i < KEYS / 16; ++i) {
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
                    const int row = own_keys + 16 * i + lane % 16;
                    const uint4 values =
                        load_matrices_transposed(buffer(2 * round + 1) + place(row, chunk + lane / 16));
#pragma unroll
                    for (int strip = 0; strip < STRIPS; ++strip) {
                        T::mma(running[strip].out[chunk], weights[strip][i], values.x, values.y);
                        T::mma(running[strip].out[chunk + 1], weights[strip][i], values.z, values.w);
                    }
                }
            }
        }
    }

    if (KEY_WARPS > 1) {
        constexpr int ELEMENTS = (4 + DIM / 2) * WARP;
        __syncthreads();
        if (warp > 0) running[0].hand_over(shared + (warp - 1) * ELEMENTS + lane);
        __syncthreads();
        if (warp > 0) return;
#pragma unroll 1
        for (int other = 0; other < KEY_WARPS - 1; ++other) running[0].take_over(shared + other * ELEMENTS + lane);
    }
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
        running[strip].template store<T>(args, tile.queries, first_query + 16 * strip);
    }
}

// These shapes stand again in crates/ops/src/plan/tiles.rs. None takes over 99 KiB, the limit of sm_89 and sm_120.
#define SHAPE(name, ...)                                                                                         \
    template <class T> DEVICE void name(const AttentionArgs& args) { attend<T, false, __VA_ARGS__>(args); }      \
    template <class T> DEVICE void name##_fp8(const AttentionArgs& args) { attend<T, true, __VA_ARGS__>(args); } \
    IN_BOTH_TYPES(name, AttentionArgs, THREADS)                                                                  \
    IN_BOTH_TYPES(name##_fp8, AttentionArgs, THREADS)
SHAPE(attn_prefill_64, 64, 2, 64, 1, 2)
SHAPE(attn_prefill_128, 128, 2, 32, 1, 2)
SHAPE(attn_prefill_256, 256, 1, 32, 1, 2)
SHAPE(attn_decode_64, 64, 1, 16, 4, 4)
SHAPE(attn_decode_128, 128, 1, 16, 4, 4)
SHAPE(attn_decode_256, 256, 1, 16, 4, 2)

// A block does one query, which has at most THREADS parts, and a thread two of its outputs.
template <class T> DEVICE void merge_partials(const AttentionArgs& args) {
    __shared__ float logs[THREADS];
    const Merge merge = static_cast<const Merge*>(args.work)[blockIdx.x];
    const int index = blockIdx.z;
    if (index >= merge.queries.count) return;
    const auto part = [&](int at) {
        return partial_result(args, merge.queries.partial + at * merge.queries.count + index);
    };
    logs[threadIdx.x] = threadIdx.x < merge.parts ? part(threadIdx.x)[args.head_dim] : minus_infinity();
    __syncthreads();
    float row_max = minus_infinity();
#pragma unroll
    for (int at = 0; at < THREADS; at += WARP) row_max = fmaxf(row_max, logs[at + threadIdx.x % WARP]);
    row_max = lanes_max(row_max);
    if (2 * threadIdx.x >= args.head_dim) return;

    float total = 0, low = 0, high = 0;
#pragma unroll 8
    for (int at = 0; at < merge.parts; ++at) {
        const float2 pair = reinterpret_cast<const float2*>(part(at))[threadIdx.x];
        const float share = fast_exp2(logs[at] - row_max);
        total += share, low += share * pair.x, high += share * pair.y;
    }
    u32* target = reinterpret_cast<u32*>(args.out + query_offset(args, merge.queries, index));
    target[threadIdx.x] = T::pack(__fdividef(low, total), __fdividef(high, total));
}
IN_BOTH_TYPES(merge_partials, AttentionArgs, THREADS)
