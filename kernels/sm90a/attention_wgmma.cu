// Prefill attention over the paged cache with `wgmma`.
//
// A block stays on its multiprocessor and takes tiles of 128 queries in turn. One warpgroup loads: queries, and a ring
// of buffers for keys and values. The other two have 64 queries each. They take turns on the tensor cores, and each
// computes one round's softmax while the GEMM with the values of the round before is under way.
//
// Pages have only 16 keys, and the slots after a sequence's end may hold NaN. So `cp.async` loads them, which can fill
// with zeros, and not TMA.
#include "attention.cuh"
#include "hopper.cuh"

constexpr int QUERIES = 128, THREADS = 3 * WARPGROUP, CONSUMER_WARPS = 8;

// DIM is head_dim or more; the rest is zeros in shared memory. A round has KEYS keys.
template <class T, bool FP8, int DIM, int KEYS, int BUFFERS> struct Attention {
    static constexpr int CHUNKS = DIM / 8, BUFFER_BYTES = 2 * DIM * KEYS, QUERY_BYTES = 2 * DIM * QUERIES;

    const AttentionArgs& args;
    // Of the queries, which the buffers follow, and then the barriers.
    const u32 start;

    DEVICE u32 buffer(int index) const { return start + QUERY_BYTES + index * BUFFER_BYTES; }
    // For each buffer, and last for the queries.
    DEVICE Mbarrier full(int index) const { return {buffer(BUFFERS) + 8 * index}; }
    DEVICE Mbarrier empty(int index) const { return full(BUFFERS + 1 + index); }
    DEVICE Mbarrier turn(int consumer) const { return empty(BUFFERS + 1 + consumer); }

    // The ring holds keys one round ahead of values: K0, K1, V0, K2, V1 and so on.
    struct Ring {
        int index = 0;
        u32 parity = 0;

        DEVICE Ring next() {
            const Ring now = *this;
            if (++index == BUFFERS) index = 0, parity ^= 1;
            return now;
        }
    };

    // Tiles come longest first, so blocks that go back and forth over them end at about the same time.
    template <class Visit> DEVICE void each_tile(Visit visit) const {
#pragma unroll 1
        for (u32 pass = 0;; ++pass) {
            const u32 item = pass * gridDim.x + (pass % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
            if (item >= args.tile_count * args.kv_heads) return;
            Tile tile = args.tiles[item / args.kv_heads];
            // Only padding follows.
            if (tile.queries.count == 0) return;
            tile.key_begin = max(tile.key_begin, args.first_key);
            const int origin = tile.key_begin & -PAGE_TOKENS,
                      rounds = max((tile.key_end - origin + KEYS - 1) / KEYS, 1);
            visit(tile, HeadQueries{tile.queries, args, int(item % args.kv_heads)}, origin, rounds, pass % 2);
        }
    }

    DEVICE void load_page_rows(const Tile& tile, int kv_head, int first_key, bool values, Ring at) const {
        // A thread takes 16 bytes of the cache at a time, which become WIDTH chunks.
        constexpr int WIDTH = FP8 ? 2 : 1, ROWS_AT_ONCE = WARPGROUP * WIDTH / CHUNKS, COPIES = KEYS / ROWS_AT_ONCE;
        const int own_row = threadIdx.x * WIDTH / CHUNKS, chunk = threadIdx.x * WIDTH % CHUNKS;
        const bool in_head = 8 * chunk < args.head_dim;
        const u32 row_bytes = args.head_dim * 2 / WIDTH, page_bytes = args.page_rows * row_bytes;
        const char* own = args.cache + u32(page_row(0, 0, kv_head, values) + own_row % PAGE_TOKENS) * row_bytes +
                          (in_head ? chunk * 16 / WIDTH : 0);
        const u32* table = args.tables + tile.table;
        const auto source = [&](int copy) {
            const int row = copy * ROWS_AT_ONCE,
                      page = row / PAGE_TOKENS + (ROWS_AT_ONCE > PAGE_TOKENS ? own_row / PAGE_TOKENS : 0);
            const u32 block =
                __ldg(table + min(u32(first_key) / PAGE_TOKENS + page, u32(tile.key_end - 1) / PAGE_TOKENS));
            return own + row % PAGE_TOKENS * row_bytes + u64(block) * page_bytes;
        };
        // Slots outside the tile's keys become zeros, since a probability of 0 would not cancel a NaN.
        const int from = tile.key_begin - first_key - own_row, to = in_head ? tile.key_end - first_key - own_row : 0;
        const auto is_real = [&](int copy) { return copy * ROWS_AT_ONCE >= from && copy * ROWS_AT_ONCE < to; };
        const auto target = [&](int copy, int which) {
            const int row = copy * ROWS_AT_ONCE;
            return buffer(at.index) + panel_place(KEYS, own_row + row % 8, chunk + which) + row / 8 * 1024;
        };
        if constexpr (FP8) {
            // They are dequantized on their way from memory.
            uint4 codes[COPIES] = {};
#pragma unroll
            for (int copy = 0; copy < COPIES; ++copy) {
                if (is_real(copy)) codes[copy] = __ldcg(reinterpret_cast<const uint4*>(source(copy)));
            }
            empty(at.index).wait(at.parity ^ 1, args.max_polls);
#pragma unroll
            for (int copy = 0; copy < COPIES; ++copy) {
                // Lanes in neighbouring panels begin with different chunks, to fall in different banks.
                const bool swaps = chunk / 8 % 2;
                const uint4 four = codes[copy], ordered = swaps ? uint4{four.z, four.w, four.x, four.y} : four;
                store_shared(target(copy, swaps), fp8_eight<T>(ordered.x, ordered.y));
                store_shared(target(copy, !swaps), fp8_eight<T>(ordered.z, ordered.w));
            }
            full(at.index).arrive();
        } else {
            empty(at.index).wait(at.parity ^ 1, args.max_polls);
#pragma unroll
            for (int copy = 0; copy < COPIES; ++copy) cp_async(target(copy, 0), source(copy), is_real(copy));
            full(at.index).arrive_after_copies();
        }
    }

    DEVICE void produce() const {
        Ring ring;
        each_tile([&](const Tile& tile, const HeadQueries& queries, int origin, int rounds, u32 parity) {
#pragma unroll 1
            for (int step = 0; step < 2 * rounds; ++step) {
                const bool values = step == 2 * rounds - 1 || (step > 0 && step % 2 == 0);
                const int round = values ? (step - 1) / 2 : (step + 1) / 2;
                load_page_rows(tile, queries.kv_head, origin + round * KEYS, values, ring.next());
                if (step > 0) continue;
                empty(BUFFERS).wait(parity ^ 1, args.max_polls);
#pragma unroll 2
                for (int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS; row < QUERIES;
                     row += WARPGROUP / CHUNKS) {
                    const bool real = 8 * chunk < args.head_dim && row < queries.count;
                    cp_async(start + panel_place(QUERIES, row, chunk),
                             args.queries + (real ? queries.offset(row) + 8 * chunk : 0), real);
                }
                full(BUFFERS).arrive_after_copies();
            }
        });
        // A thread must not end before its copies have.
        cp_async_commit();
        cp_async_wait<0>();
    }

    template <int SLICE = 0> DEVICE void multiply_keys(float (&scores)[KEYS / 8][4], u64 queries, u64 keys) const {
        wgmma<T, KEYS, (SLICE > 0)>(scores, queries + panel_place(QUERIES, 0, 2 * SLICE) / 16,
                                    keys + panel_place(KEYS, 0, 2 * SLICE) / 16);
        if constexpr (SLICE + 1 < DIM / 16) multiply_keys<SLICE + 1>(scores, queries, keys);
    }

    DEVICE void consume(int consumer) const {
        Ring ring;
        u32 turn_parity = consumer == 0;
        const u64 own_queries = panel_descriptor(start + consumer * 64 * 128, QUERIES);
        const int first_query = (threadIdx.x - WARPGROUP) / WARP * 16;
        each_tile([&](const Tile& tile, const HeadQueries& queries, int origin, int rounds, u32 parity) {
            const KeyMask mask{args, tile, first_query, 16};
            OnlineSoftmax<DIM> softmax;
            float scores[KEYS / 8][4];
            uint4 probabilities[KEYS / 16];
            // Each returns the buffer that it reads until its wait.
            const auto take = [&] {
                const Ring at = ring.next();
                full(at.index).wait(at.parity, args.max_polls);
                fence_async_proxy();
                return at.index;
            };
            const auto start_scores = [&](int index) {
                wgmma_fence();
                multiply_keys(scores, own_queries, panel_descriptor(buffer(index), KEYS));
                wgmma_commit();
            };
            const auto start_values = [&](int index) {
                constexpr int N = DIM < 128 ? DIM : 128;
                const u64 values = panel_descriptor(buffer(index), KEYS);
                pin(softmax.out), pin(probabilities);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < KEYS / 16 * DIM / N; ++i) {
                    const int slice = i / (DIM / N), first = i % (DIM / N) * N / 8;
                    wgmma<T, N>(softmax.out + first, probabilities[slice],
                                values + panel_place(KEYS, 16 * slice, first) / 16);
                }
                wgmma_commit();
            };
            const auto exponentiate = [&](int index, int round) {
                pin(scores);
                empty(index).arrive_as_warp();
                if (round == rounds - 1) empty(BUFFERS).arrive_as_warp();
                mask.apply(scores, 0, origin + round * KEYS);
                return softmax.exponentiate(scores, args.scale);
            };
            const auto round_probabilities = [&] {
#pragma unroll
                for (int i = 0; i < KEYS / 16; ++i) probabilities[i] = mma_operand<T>(scores[2 * i], scores[2 * i + 1]);
            };
            const auto end_values = [&](int index) {
                wgmma_wait<0>();
                pin(softmax.out);
                empty(index).arrive_as_warp();
            };

            full(BUFFERS).wait(parity, args.max_polls);
            const int first_keys = take();
            start_scores(first_keys);
            wgmma_wait<0>();
            exponentiate(first_keys, 0);
            round_probabilities();
#pragma unroll 1
            for (int round = 1; round < rounds; ++round) {
                const int keys = take();
                turn(consumer).wait(turn_parity, args.max_polls), turn_parity ^= 1;
                start_scores(keys);
                const int values = take();
                start_values(values);
                turn(1 - consumer).arrive_as_warp();
                wgmma_wait<1>();
                const float2 shrink = exponentiate(keys, round);
                end_values(values);
                round_probabilities();
                softmax.rescale(shrink);
            }
            const int last_values = take();
            start_values(last_values);
            end_values(last_values);
            softmax.template store<T>(queries, first_query);
        });
    }

    DEVICE void run() const {
        launch_dependents();
        if (threadIdx.x <= BUFFERS) full(threadIdx.x).init(WARPGROUP), empty(threadIdx.x).init(CONSUMER_WARPS);
        if (threadIdx.x < 2) turn(threadIdx.x).init(CONSUMER_WARPS / 2);
        __syncthreads();
        wait_for_dependencies();
        // From a shuffle, the compiler knows that it is the same in all lanes.
        const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
        if (warpgroup == 0) {
            lower_registers<56>();
            produce();
        } else {
            raise_registers<224>();
            consume(warpgroup - 1);
        }
    }
};

template <class Form> DEVICE void attend(const AttentionArgs& args) {
    extern __shared__ __align__(1024) char shared[];
    Form{args, u32(__cvta_generic_to_shared(shared))}.run();
}

// These shapes stand again in crates/ops/src/plan/tiles.rs.
#define SHAPE(name, ...)                                                                                               \
    template <class T> DEVICE void name(const AttentionArgs& args) { attend<Attention<T, false, __VA_ARGS__>>(args); } \
    template <class T> DEVICE void name##_fp8(const AttentionArgs& args) {                                             \
        attend<Attention<T, true, __VA_ARGS__>>(args);                                                                 \
    }                                                                                                                  \
    IN_BOTH_TYPES(name, AttentionArgs, THREADS, 1)                                                                     \
    IN_BOTH_TYPES(name##_fp8, AttentionArgs, THREADS, 1)
SHAPE(attn_wgmma_64, 64, 128, 6)
SHAPE(attn_wgmma_128, 128, 128, 4)
SHAPE(attn_wgmma_256, 256, 64, 4)
