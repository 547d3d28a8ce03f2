// Attention of up to 16 queries over the paged cache, on tensor cores.
//
// Each warp streams every fourth page through buffers of its own, so the warps meet only at the end. An FP8 cache is
// dequantized in registers. Where a sequence's keys are split among blocks, the last to finish merges their results.
//
// Given the QKV projection, it also does the work of `cache_write` and of the output gates. It then starts on the pages
// of earlier steps before that projection is ready.
#include "attention.cuh"
#include "rope.cuh"

constexpr int WARPS = 4, THREADS = WARPS * WARP, QUERIES = 16;

// DIM is head_dim or more; the rest is zeros in shared memory. Or else a head has SLICES times DIM: then a page's keys
// come a slice at a time, blockIdx.z is the slice of the values, and the cache has to be written beforehand.
template <class T, bool FP8, int DIM, int SLICES> struct Decode {
    static constexpr int PAGE_STAGES = SLICES + 1;
    static constexpr int CHUNKS = DIM / 8, STORED = FP8 ? 1 : 2;
    // A buffer has a page's keys or its values, as they are stored.
    static constexpr int ROW_CHUNKS = DIM * STORED / 16, BUFFER_BYTES = PAGE_TOKENS * DIM * STORED;
    static constexpr int BUFFERS = DECODE_WARP_BYTES / BUFFER_BYTES < 8 ? DECODE_WARP_BYTES / BUFFER_BYTES : 8;

    const AttentionArgs& args;
    const Tile& tile;
    char* const shared;

    const CacheWriteArgs& write = args.write;
    const HeadQueries queries = {tile.queries, args, int(blockIdx.y), SLICES > 1 ? int(blockIdx.z) : 0};
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const bool writes = SLICES == 1 && write.kv_sets > 0;
    // The keys from here on are not in the cache yet.
    const int stored_end = writes ? min(tile.position, tile.key_end) : tile.key_end;
    // A page goes to the same warp whatever the tile, so that a query's sums do not depend on its neighbours.
    const int first_page = tile.key_begin / PAGE_TOKENS + ((warp - tile.key_begin / PAGE_TOKENS) & (WARPS - 1));
    const int pages = ((tile.key_end + PAGE_TOKENS - 1) / PAGE_TOKENS - first_page + WARPS - 1) / WARPS;

    // Chunks change places by row, so that the 8 rows of a matrix fall in different banks.
    template <int WIDTH> static DEVICE int place(int row, int chunk) {
        return (row * WIDTH + (chunk ^ (WIDTH < 8 ? row / 2 % 4 : row % 8))) * 16;
    }

    DEVICE u32 address(const char* pointer) const { return __cvta_generic_to_shared(pointer); }
    DEVICE char* query_buffer(int slice) const {
        return shared + WARPS * DECODE_WARP_BYTES + slice * QUERIES * 2 * DIM;
    }
    // The last stage of a page is its values.
    static DEVICE bool has_values(u32 stage) { return stage % PAGE_STAGES == SLICES; }
    DEVICE char* buffer(u32 stage) const { return shared + warp * DECODE_WARP_BYTES + stage % BUFFERS * BUFFER_BYTES; }
    DEVICE int page(u32 stage) const { return first_page + stage / PAGE_STAGES * WARPS; }

    DEVICE u64 page_offset(u32 stage) const {
        const u64 row =
            page_row(__ldg(args.tables + tile.table + page(stage)), args.page_rows, blockIdx.y, has_values(stage));
        const int slice = SLICES == 1 ? 0 : has_values(stage) ? queries.slice : stage % PAGE_STAGES;
        return (row * args.head_dim + slice * DIM) * STORED;
    }

    // Slots outside the tile's keys become zeros: they may hold NaN, which a probability of 0 would not cancel.
    DEVICE void fetch(int stage) const {
        if (stage < PAGE_STAGES * pages) {
            const int chunk = lane % ROW_CHUNKS, own_row = lane / ROW_CHUNKS, row_bytes = args.head_dim * STORED;
            const bool in_head = 16 * chunk < row_bytes, whole = 16 * chunk + 8 < row_bytes;
            const char* source = args.cache + page_offset(stage) + own_row * row_bytes + (in_head ? 16 * chunk : 0);
#pragma unroll
            for (int row = 0; row < PAGE_TOKENS; row += WARP / ROW_CHUNKS) {
                const int key = page(stage) * PAGE_TOKENS + own_row + row;
                const bool real = in_head && key >= tile.key_begin && key < stored_end;
                const u32 target = address(buffer(stage) + place<ROW_CHUNKS>(own_row + row, chunk));
                if (!FP8 || row_bytes % 16 == 0) {
                    cp_async(target, source + row * row_bytes, real);
                } else {
                    // Such rows are aligned to only 8 bytes, and end half way through a chunk.
                    cp_async_8(target, source + row * row_bytes, real);
                    cp_async_8(target + 8, source + row * row_bytes + (whole ? 8 : 0), real && whole);
                }
            }
        }
        cp_async_commit();
    }

    // Waits for a stage, and adds this step's keys or values to it and to the cache.
    DEVICE u32 receive(int stage) const {
        cp_async_wait<BUFFERS - 1>();
        __syncwarp();
        if (SLICES > 1) return address(buffer(stage));
        const int first = page(stage) * PAGE_TOKENS, end = min(first + PAGE_TOKENS, tile.key_end),
                  chunk = lane % CHUNKS;
        const HeadKind kind = has_values(stage) ? VALUE : KEY;
#pragma unroll 1
        for (int begin = max(first, max(stored_end, tile.key_begin)); begin < end; begin += WARP / CHUNKS) {
            const int key = begin + lane / CHUNKS, slot = key - first;
            const Vec8 x =
                prepare_head<T>(write, queries.first_row + min(key, end - 1) - tile.position, kind, blockIdx.y, CHUNKS);
            if (key < end && chunk < write.head_chunks) {
                char* stored = reinterpret_cast<char*>(write.cache) + page_offset(stage) +
                               (slot * args.head_dim + 8 * chunk) * STORED;
                char* buffered = buffer(stage) + place<ROW_CHUNKS>(slot, chunk * STORED / 2) + chunk * STORED % 2 * 8;
                if (FP8) {
                    *reinterpret_cast<uint2*>(stored) = *reinterpret_cast<uint2*>(buffered) =
                        quantize_head(write, kind, x);
                } else {
                    *reinterpret_cast<uint4*>(stored) = *reinterpret_cast<uint4*>(buffered) = x.pack<T>();
                }
            }
            __syncwarp();
        }
        return address(buffer(stage));
    }

    DEVICE void load_queries(int slice) const {
        const int chunk = threadIdx.x % CHUNKS;
        if (stored_end < tile.key_end && threadIdx.x < 2 * write.head_chunks) {
            const HeadKind kind = threadIdx.x % 2 ? VALUE : KEY;
            prefetch_to_l1(projected_head(write, queries.first_row, kind, blockIdx.y) + threadIdx.x / 2);
        }
#pragma unroll 2
        for (int first = 0; first < QUERIES; first += THREADS / CHUNKS) {
            const int index = first + threadIdx.x / CHUNKS, real = min(index, queries.count - 1);
            uint4 x = {};
            if (SLICES == 1 && first < queries.count && write.qkv) {
                x = prepare_head<T>(write, queries.row(real), QUERY, queries.head(real), CHUNKS).template pack<T>();
            } else if (first < queries.count && 8 * chunk < args.head_dim) {
                x = reinterpret_cast<const uint4*>(args.queries + queries.offset(real))[slice * CHUNKS + chunk];
            }
            const auto half = [&](int which, int offset) -> uint2& {
                return *reinterpret_cast<uint2*>(query_buffer(slice) + place<CHUNKS>(index, which) + offset);
            };
            if (FP8) {
                // A lane gets 4 neighbouring elements of an FP8 key, so the queries are put in that order.
#pragma unroll
                for (int turn = 0; turn < 2; ++turn) {
                    const int odd = (turn + chunk / 8) % 2;
                    half(chunk & -2 | odd, chunk % 2 * 8) = odd ? uint2{x.y, x.w} : uint2{x.x, x.z};
                }
            } else {
                *reinterpret_cast<uint4*>(&half(chunk, 0)) = x;
            }
        }
    }

    DEVICE void multiply_keys(u32 keys, int slice, float (&scores)[2][4]) const {
        const auto query = [&](int step) {
            return ldmatrix(address(query_buffer(slice)) + place<CHUNKS>(lane % 16, 2 * step + lane / 16));
        };
        // Two chains of sums, which the tensor cores overlap.
        float odd[2][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 2) {
            const uint4 four = ldmatrix(keys + place<ROW_CHUNKS>(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
            if (FP8) {
                const uint4 low = fp8_eight<T>(four.x, four.z), high = fp8_eight<T>(four.y, four.w), a = query(chunk),
                            b = query(chunk + 1);
                T::mma(scores[0], a, low.x, low.y), T::mma(scores[1], a, low.z, low.w);
                T::mma(odd[0], b, high.x, high.y), T::mma(odd[1], b, high.z, high.w);
            } else {
                const uint4 a = query(chunk / 2);
                auto& sums = chunk % 4 ? odd : scores;
                T::mma(sums[0], a, four.x, four.y), T::mma(sums[1], a, four.z, four.w);
            }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) scores[i / 4][i % 4] += odd[i / 4][i % 4];
    }

    // With FP8, two neighbouring octets of `out` get the even and the odd ones of their 16 columns.
    DEVICE void multiply_values(u32 values, uint4 probabilities, float (&out)[DIM / 8][4]) const {
#pragma unroll
        for (int chunk = 0; chunk < ROW_CHUNKS; chunk += 2) {
            const uint4 four = ldmatrix_trans(values + place<ROW_CHUNKS>(lane % 16, chunk + lane / 16));
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const u32 low = i ? four.z : four.x, high = i ? four.w : four.y;
                if constexpr (FP8) {
                    T::mma(out[2 * (chunk + i)], probabilities, fp8_pair<T>(low, 0, 2), fp8_pair<T>(high, 0, 2));
                    T::mma(out[2 * (chunk + i) + 1], probabilities, fp8_pair<T>(low, 1, 3), fp8_pair<T>(high, 1, 3));
                } else {
                    T::mma(out[chunk + i], probabilities, low, high);
                }
            }
        }
    }

    // A warp's results take the place of its buffers. Quads of columns change places, to fall in different banks.
    DEVICE float4* warp_result(int of, int index, int quad) const {
        quad ^= quad / 8 % 2 | index % 2 * 4 | (index & 2);
        return reinterpret_cast<float4*>(shared + of * DECODE_WARP_BYTES) + index * 2 * CHUNKS + quad;
    }

    DEVICE void hand_over(const OnlineSoftmax<DIM>& softmax, float* logs) const {
        const int t = lane % 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int index = lane / 4 + 8 * half;
            const float sum = warp_sum<4>(softmax.total[half]),
                        inverse = sum == 0 ? 0.0f : __fdividef(args.value_scale, sum);
            if (index >= queries.count) continue;
            logs[index] = softmax.row_max[half] + __log2f(sum);
#pragma unroll
            for (int i = 0; i < DIM / 8; i += 2) {
                const float *a = softmax.out[i] + 2 * half, *b = softmax.out[i + 1] + 2 * half;
                if (FP8) {
                    *warp_result(warp, index, 2 * i + t) = {a[0] * inverse, b[0] * inverse, a[1] * inverse,
                                                            b[1] * inverse};
                } else {
                    reinterpret_cast<float2*>(warp_result(warp, index, 2 * i + t / 2))[t % 2] = {a[0] * inverse,
                                                                                                 a[1] * inverse};
                    reinterpret_cast<float2*>(warp_result(warp, index, 2 * i + 2 + t / 2))[t % 2] = {b[0] * inverse,
                                                                                                     b[1] * inverse};
                }
            }
        }
    }

    // Visits this thread's share of the results, each by its query and its chunk.
    template <class Visit> DEVICE void each_output(Visit visit) const {
#pragma unroll 1
        for (int index = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS; index < queries.count;
             index += THREADS / CHUNKS) {
            if (8 * chunk < args.head_dim) visit(index, chunk);
        }
    }

    // Each head's gate follows its query.
    DEVICE uint4 gate(int index, int chunk) const {
        return write.query_stride == 2
                   ? projected_head(write, queries.row(index), QUERY, queries.head(index))[write.head_chunks + chunk]
                   : uint4{};
    }

    DEVICE void store(int index, int chunk, Vec8 result, uint4 gate) const {
        const Vec8 gates = Vec8::unpack<T>(gate);
#pragma unroll
        for (int i = 0; i < 8; ++i) result.at[i] *= write.query_stride == 2 ? sigmoid(gates.at[i]) : 1.0f;
        reinterpret_cast<uint4*>(queries.result(index))[chunk] = result.pack<T>();
    }

    DEVICE void run(float (&logs)[WARPS][QUERIES]) const {
        if (!writes) wait_for_dependencies();
#pragma unroll 1
        for (int stage = 0; stage < BUFFERS; ++stage) fetch(stage);
        if (write.query_weight && threadIdx.x < DIM / 16 && threadIdx.x / 2 * 32 < args.head_dim) {
            prefetch_to_l1((threadIdx.x % 2 ? write.key_weight : write.query_weight) + threadIdx.x / 2 * 16);
        }
        const Merge merge = queries.partial < 0 ? Merge{} : args.merges[tile.merge];
        wait_for_dependencies();
#pragma unroll
        for (int slice = 0; slice < SLICES; ++slice) load_queries(slice);
        __syncthreads();

        const KeyMask mask{args, tile, 0, queries.count};
        OnlineSoftmax<DIM> softmax;
#pragma unroll 1
        for (int stage = 0; stage < PAGE_STAGES * pages; stage += PAGE_STAGES) {
            float scores[2][4] = {};
#pragma unroll
            for (int slice = 0; slice < SLICES; ++slice) {
                multiply_keys(receive(stage + slice), slice, scores);
                __syncwarp();
                fetch(stage + slice + BUFFERS);
            }
            mask.apply(scores, 0, page(stage) * PAGE_TOKENS);
            softmax.rescale(softmax.exponentiate(scores, args.scale));
            multiply_values(receive(stage + SLICES), mma_operand<T>(scores[0], scores[1]), softmax.out);
            __syncwarp();
            fetch(stage + SLICES + BUFFERS);
        }
        hand_over(softmax, logs[warp]);
        __syncthreads();

        each_output([&](int index, int chunk) {
            const uint4 own_gate = gate(index, chunk);
            Combined combined;
            if (queries.partial < 0) combined.add({}, queries.sink(index));
#pragma unroll
            for (int of = 0; of < WARPS; ++of) {
                const float4 quads[] = {*warp_result(of, index, 2 * chunk), *warp_result(of, index, 2 * chunk + 1)};
                combined.add(Vec8::load(quads, 0), logs[of][index]);
            }
            const Vec8 result = combined.normalized();
            if (queries.partial < 0) return store(index, chunk, result, own_gate);
            float* target = queries.partial_result(index);
            result.store(reinterpret_cast<float4*>(target), chunk);
            if (chunk == 0) target[queries.log_place()] = combined.row_max + __log2f(combined.total);
        });
        u32* counter = args.counters + (tile.merge * args.kv_heads + blockIdx.y) * SLICES + queries.slice;
        if (queries.partial < 0 || !arrives_last(counter, merge.parts)) return;
        each_output([&](int index, int chunk) {
            const uint4 own_gate = gate(index, chunk);
            store(index, chunk,
                  merge_parts({merge.queries, args, queries.kv_head, queries.slice}, merge.parts, index, chunk),
                  own_gate);
        });
    }
};

template <class T, bool FP8, int DIM> DEVICE void attend(const AttentionArgs& args) {
    extern __shared__ __align__(128) char shared[];
    __shared__ float logs[WARPS][QUERIES];
    constexpr int SLICES = (DIM + VALUE_SLICE - 1) / VALUE_SLICE;
    launch_dependents();
    Tile tile = args.tiles[blockIdx.x];
    tile.key_begin = max(tile.key_begin, args.first_key);
    if (tile.queries.count > 0) return Decode<T, FP8, DIM / SLICES, SLICES>{args, tile, shared}.run(logs);
    // Padding leaves its place to the next kernel.
    if (blockIdx.x == 0) wait_for_dependencies();
}

#define SHAPE(name, DIM)                                                                                 \
    template <class T> DEVICE void name(const AttentionArgs& args) { attend<T, false, DIM>(args); }      \
    template <class T> DEVICE void name##_fp8(const AttentionArgs& args) { attend<T, true, DIM>(args); } \
    IN_BOTH_TYPES(name, AttentionArgs, THREADS, DIM > 128 ? 2 : 3)                                       \
    IN_BOTH_TYPES(name##_fp8, AttentionArgs, THREADS, DIM > 128 ? 2 : 3)
SHAPE(attn_decode_64, 64)
SHAPE(attn_decode_128, 128)
SHAPE(attn_decode_256, 256)
SHAPE(attn_decode_512, 512)
