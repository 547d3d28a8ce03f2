// Prefill attention over the paged cache with `mma`, and the merging of prefill's partial results.
#include "attention.cuh"

constexpr int THREADS = 128;

// DIM is head_dim or more; the rest is zeros in shared memory. A warp has STRIPS times 16 queries. A round has KEYS
// keys, which take one buffer, and their values the other. blockIdx.z is the slice of the values.
template <class T, bool FP8, int DIM, int STRIPS, int KEYS> DEVICE void attend(const AttentionArgs& args) {
    constexpr int STORED = FP8 ? 1 : 2, CHUNKS = DIM / 8, ROW_BYTES = 2 * DIM;
    // A thread copies 16 bytes of the cache at a time, which become WIDTH chunks.
    constexpr int WIDTH = 2 / STORED, ROWS_PER_COPY = THREADS * WIDTH / CHUNKS;
    constexpr int ROWS_PER_LOOKUP = ROWS_PER_COPY > PAGE_TOKENS ? ROWS_PER_COPY : PAGE_TOKENS;
    constexpr int QUERIES = THREADS / WARP * STRIPS * 16, STAGES = 2;
    constexpr int VALUES = DIM < VALUE_SLICE ? DIM : VALUE_SLICE;
    extern __shared__ __align__(128) float shared[];
    const u32 query_buffer = __cvta_generic_to_shared(shared);

    start_in_order();
    Tile tile = args.tiles[blockIdx.x];
    if (tile.queries.count == 0) return;
    tile.key_begin = max(tile.key_begin, args.first_key);
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const int first_query = warp * STRIPS * 16;
    const HeadQueries own = {tile.queries, args, int(blockIdx.y), DIM > VALUES ? int(blockIdx.z) : 0};
    const int origin = tile.key_begin & -PAGE_TOKENS, rounds = (tile.key_end - origin + KEYS - 1) / KEYS;

    // Chunks change places by row, so that the 8 rows of a matrix fall in different banks.
    const auto place = [](int row, int chunk) { return row * ROW_BYTES + (chunk ^ (row & 7)) * 16; };
    const auto buffer = [&](u32 stage) { return query_buffer + (QUERIES + stage % STAGES * KEYS) * ROW_BYTES; };
    const int copy_row = threadIdx.x * WIDTH / CHUNKS, copy_chunk = threadIdx.x * WIDTH % CHUNKS;
    const bool in_head = 8 * copy_chunk < args.head_dim;
    // FP8 lands in the first or the second of its two chunks, so that 8 lanes fall in different banks.
    const int second = FP8 ? copy_chunk / 8 % 2 : 0;
    const auto copy = [&](u32 target, const char* source, bool wanted) {
        if (!FP8 || args.head_dim % 16 == 0) return cp_async(target, source, wanted);
        // Such rows are aligned to only 8 bytes, and end half way through a copy.
        const bool whole = 8 * copy_chunk + 8 < args.head_dim;
        cp_async_8(target, source, wanted);
        cp_async_8(target + 8, source + (whole ? 8 : 0), wanted && whole);
    };

    // Slots outside the tile's keys become zeros: they may hold NaN, which a weight of 0 would not cancel.
    const auto fetch = [&](int stage) {
        if (stage < 2 * rounds) {
            const bool wanted = in_head && (DIM == VALUES || stage % 2 == 0 || 8 * copy_chunk / VALUES == own.slice);
#pragma unroll
            for (int first = 0; first < KEYS; first += ROWS_PER_LOOKUP) {
                const int own_slot = copy_row % PAGE_TOKENS, page = first + copy_row - own_slot;
                const u32 page_key = origin + stage / 2 * KEYS + page;
                const int entry = tile.table + min(page_key, tile.key_end - 1) / PAGE_TOKENS;
                const u64 row = page_row(__ldg(args.tables + entry), args.page_rows, blockIdx.y, stage % 2);
                const char* source =
                    args.cache + ((row + own_slot) * args.head_dim + (in_head ? 8 * copy_chunk : 0)) * STORED;
#pragma unroll
                for (int slot = 0; slot < PAGE_TOKENS; slot += ROWS_PER_COPY) {
                    const int key = page_key + slot + own_slot;
                    copy(buffer(stage) + place(first + slot + copy_row, copy_chunk + second),
                         source + slot * args.head_dim * STORED, wanted && key >= tile.key_begin && key < tile.key_end);
                }
            }
        }
        cp_async_commit();
    };
    // After the barrier this stage has arrived, and the buffer of the one before it is free.
    const auto advance = [&](int stage) {
        cp_async_wait<STAGES - 2>();
        // The thread that fetched FP8 dequantizes it where it is.
#pragma unroll 4
        for (int row = copy_row; row < (FP8 ? KEYS : 0); row += ROWS_PER_COPY) {
            const auto chunk = [&](int which) -> uint4& {
                const u32 offset = buffer(stage) - query_buffer + place(row, copy_chunk + which);
                return *reinterpret_cast<uint4*>(shared + offset / sizeof(float));
            };
            const uint4 landed = chunk(second), codes = second ? uint4{landed.z, landed.w, landed.x, landed.y} : landed;
            chunk(second) = fp8_eight<T>(codes.x, codes.y);
            chunk(1 - second) = fp8_eight<T>(codes.z, codes.w);
        }
        __syncthreads();
        fetch(stage + STAGES - 1);
    };

#pragma unroll 1
    for (int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS; row < QUERIES; row += THREADS / CHUNKS) {
        const bool real = 8 * chunk < args.head_dim && row < tile.queries.count;
        const u16* source = args.queries + (real ? own.offset(row) + 8 * chunk : 0);
        cp_async(query_buffer + place(row, chunk), source, real);
    }
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(stage);

    const KeyMask mask{args, tile, first_query, STRIPS * 16};
    OnlineSoftmax<VALUES> softmax[STRIPS];
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        const int first_key = origin + round * KEYS;
        const bool busy = first_query < tile.queries.count && first_key < tile.key_end;
        uint4 probabilities[STRIPS][KEYS / 16];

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
                    const int row = 8 * (octet + lane / 16) + lane % 8;
                    const uint4 keys = ldmatrix(buffer(2 * round) + place(row, chunk + lane / 8 % 2));
#pragma unroll
                    for (int strip = 0; strip < STRIPS; ++strip) {
                        T::mma(scores[strip][octet], queries[strip], keys.x, keys.y);
                        T::mma(scores[strip][octet + 1], queries[strip], keys.z, keys.w);
                    }
                }
            }
#pragma unroll
            for (int strip = 0; strip < STRIPS; ++strip) {
                mask.apply(scores[strip], strip, first_key);
                softmax[strip].rescale(softmax[strip].exponentiate(scores[strip], args.scale));
#pragma unroll
                for (int i = 0; i < KEYS / 16; ++i) {
                    probabilities[strip][i] = mma_operand<T>(scores[strip][2 * i], scores[strip][2 * i + 1]);
                }
            }
        }

        advance(2 * round + 1);
        if (busy) {
#pragma unroll
            for (int i = 0; i < KEYS / 16; ++i) {
#pragma unroll
                for (int chunk = 0; chunk < VALUES / 8; chunk += 2) {
                    const int row = 16 * i + lane % 16;
                    const uint4 values =
                        ldmatrix_trans(buffer(2 * round + 1) + 2 * VALUES * own.slice + place(row, chunk + lane / 16));
#pragma unroll
                    for (int strip = 0; strip < STRIPS; ++strip) {
                        T::mma(softmax[strip].out[chunk], probabilities[strip][i], values.x, values.y);
                        T::mma(softmax[strip].out[chunk + 1], probabilities[strip][i], values.z, values.w);
                    }
                }
            }
        }
    }

#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
        softmax[strip].template store<T>(own, first_query + 16 * strip);
    }
}

// These shapes stand again in crates/ops/src/plan/tiles.rs. None takes over 99 KiB, the limit of sm_89 and sm_120.
#define SHAPE(name, ...)                                                                                         \
    template <class T> DEVICE void name(const AttentionArgs& args) { attend<T, false, __VA_ARGS__>(args); }      \
    template <class T> DEVICE void name##_fp8(const AttentionArgs& args) { attend<T, true, __VA_ARGS__>(args); } \
    IN_BOTH_TYPES(name, AttentionArgs, THREADS)                                                                  \
    IN_BOTH_TYPES(name##_fp8, AttentionArgs, THREADS)
SHAPE(attn_prefill_64, 64, 2, 64)
SHAPE(attn_prefill_128, 128, 2, 32)
SHAPE(attn_prefill_256, 256, 1, 32)
SHAPE(attn_prefill_512, 512, 1, 16)

// A warp does one query.
template <class T> DEVICE void merge_partials(const AttentionArgs& args) {
    start_in_order();
    const Merge merge = args.merges[blockIdx.x];
    const int index = (blockIdx.z * THREADS + threadIdx.x) / WARP, chunk = threadIdx.x % WARP;
    if (index >= merge.queries.count) return;
#pragma unroll 1
    for (int slice = 0; slice * VALUE_SLICE + 8 * chunk < args.head_dim; ++slice) {
        const HeadQueries queries = {merge.queries, args, int(blockIdx.y), slice};
        reinterpret_cast<uint4*>(queries.result(index))[chunk] =
            merge_parts(queries, merge.parts, index, chunk).pack<T>();
    }
}
IN_BOTH_TYPES(merge_partials, AttentionArgs, THREADS)
