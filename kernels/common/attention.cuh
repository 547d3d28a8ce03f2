// What the attention kernels share.
//
// A "query" is one token's query for one head. Those of a sequence that share a KV head are numbered token by token, so
// a tile of them reads each key once, whatever the size of the group. The host cuts a batch into tiles, and a block
// does one for one KV head at a time. Where a tile has only part of its keys, it leaves a partial result.
#pragma once
#include "cache.cuh"
#include "quant.cuh"

// Some queries for one KV head, and for one slice of its values.
struct HeadQueries : Queries {
    const AttentionArgs& args;
    int kv_head;
    int slice = 0;

    DEVICE int row(int index) const { return first_row + u32(begin + index) / args.group; }
    DEVICE int head(int index) const { return kv_head * args.group + u32(begin + index) % args.group; }

    // Where a query is in the batch.
    DEVICE u64 offset(int index) const {
        return (u64(row(index)) * args.kv_heads * args.group + head(index)) * args.head_dim;
    }

    DEVICE u16* result(int index) const { return args.out + offset(index) + slice * VALUE_SLICE; }

    // A partial result is head_dim normalized outputs, then for each slice the log2 of its softmax's denominator.
    DEVICE float* partial_result(int index) const {
        return args.partials + (u64(partial + index) * args.kv_heads + kv_head) * (args.head_dim + PARTIAL_EXTRA) +
               slice * VALUE_SLICE;
    }
    DEVICE int log_place() const { return args.head_dim - slice * (VALUE_SLICE - 1); }

    // As a log2. Partial results leave it out, so that it counts once.
    DEVICE float sink(int index) const {
        return args.sinks ? __ldg(args.sinks + head(index)) * LOG2_E : minus_infinity();
    }
};

// Which keys a warp's queries see.
struct KeyMask {
    const AttentionArgs& args;
    const Tile& tile;
    const int first_query, queries;
    const int all_see_from = earliest(end_of(first_query + queries - 1));
    const int all_see_to = last(end_of(first_query));

    // A query sees the keys from earliest(end) up to last(end).
    DEVICE int end_of(int index) const { return tile.position + int(u32(tile.queries.begin + index) / args.group) + 1; }
    DEVICE int earliest(int end) const { return max(end - args.window, tile.key_begin); }
    DEVICE int last(int end) const { return min(max(end, tile.least_end), tile.key_end); }

    // To the scores of this strip of 16 queries.
    template <int OCTETS> DEVICE void apply(float (&scores)[OCTETS][4], int strip, int first_key) const {
        if (first_key >= all_see_from && first_key + 8 * OCTETS <= all_see_to) return;
        const int lane = threadIdx.x % WARP, own_key = first_key + lane % 4 * 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int end = end_of(first_query + 16 * strip + 8 * half + lane / 4);
            const int from = earliest(end) - own_key, to = last(end) - own_key;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; ++i) {
                const int key = i / 2 * 8 + i % 2;
                if (key < from || key >= to) scores[i / 2][2 * half + i % 2] = minus_infinity();
            }
        }
    }
};

// The online softmax of 16 queries in the layout of `mma`: a lane has a share of two of them.
template <int DIM> struct OnlineSoftmax {
    float out[DIM / 8][4] = {};
    // Finite, so that a query that has seen no key yet never computes infinity minus infinity.
    float row_max[2] = {-1e30f, -1e30f};
    float total[2] = {};

    // Turns scores into probabilities. Returns what `rescale` has to get before their values are added.
    template <int OCTETS> DEVICE float2 exponentiate(float (&scores)[OCTETS][4], float scale) {
        float shrink[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = minus_infinity(), sums[2] = {};
#pragma unroll
            for (int i = 0; i < OCTETS; ++i) best = fmaxf(best, fmaxf(scores[i][2 * half], scores[i][2 * half + 1]));
            best = fmaxf(row_max[half], warp_max<4>(best) * scale);
            shrink[half] = fast_exp2(row_max[half] - best), row_max[half] = best;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; ++i) {
                float& score = scores[i / 2][2 * half + i % 2];
                sums[i % 2] += score = fast_exp2(score * scale - best);
            }
            total[half] = total[half] * shrink[half] + (sums[0] + sums[1]);
        }
        return {shrink[0], shrink[1]};
    }

    DEVICE void rescale(float2 shrink) {
        // Maxima soon settle, and this costs about as many instructions as the GEMMs do.
        if (__all_sync(ALL_LANES, shrink.x == 1 && shrink.y == 1)) return;
#pragma unroll
        for (int i = 0; i < DIM / 2; ++i) out[i / 4][i % 4] *= i % 4 < 2 ? shrink.x : shrink.y;
    }

    template <class T> DEVICE void store(const HeadQueries& queries, int first) const {
        const AttentionArgs& args = queries.args;
        const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int index = first + g + 8 * half;
            float sum = warp_sum<4>(total[half]);
            if (index >= queries.count) continue;
            if (queries.partial < 0) sum += fast_exp2(queries.sink(index) - row_max[half]);
            const float inverse = sum == 0 ? 0.0f : __fdividef(args.value_scale, sum);
            if (queries.partial < 0) {
                u32* target = reinterpret_cast<u32*>(queries.result(index)) + t;
#pragma unroll
                for (int i = 0; i < DIM / 8; ++i) {
                    const u32 pair = T::pack(out[i][2 * half] * inverse, out[i][2 * half + 1] * inverse);
                    if (8 * i < args.head_dim) target[4 * i] = pair;
                }
            } else {
                float* target = queries.partial_result(index);
#pragma unroll
                for (int i = 0; i < DIM / 8; ++i) {
                    const float2 pair = {out[i][2 * half] * inverse, out[i][2 * half + 1] * inverse};
                    if (8 * i < args.head_dim) reinterpret_cast<float2*>(target)[4 * i + t] = pair;
                }
                if (t == 0) target[queries.log_place()] = row_max[half] + __log2f(sum);
            }
        }
    }
};

// 8 outputs of one query, from sets of keys that were attended to apart.
struct Combined {
    Vec8 sums = {};
    float row_max = -1e30f, total = 0;

    // `part` is normalized, and `log2_total` the logarithm of what it was divided by.
    DEVICE void add(const Vec8& part, float log2_total) {
        const float best = fmaxf(row_max, log2_total), shrink = fast_exp2(row_max - best),
                    share = fast_exp2(log2_total - best);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums.at[i] = fmaf(sums.at[i], shrink, share * part.at[i]);
        total = fmaf(total, shrink, share), row_max = best;
    }

    DEVICE Vec8 normalized() const {
        Vec8 result = sums;
#pragma unroll
        for (float& element : result.at) element *= total == 0 ? 0.0f : __fdividef(1.0f, total);
        return result;
    }
};

// `queries` are those of the merge, whose parts follow one another.
DEVICE Vec8 merge_parts(const HeadQueries& queries, int parts, int index, int chunk) {
    constexpr int TOGETHER = 9;
    Combined combined;
    combined.add({}, queries.sink(index));
#pragma unroll 1
    for (int first = 0; first < parts; first += TOGETHER) {
        Vec8 outputs[TOGETHER];
        float logs[TOGETHER];
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) {
            const float* part = queries.partial_result(min(first + i, parts - 1) * queries.count + index);
            outputs[i] = Vec8::load(reinterpret_cast<const float4*>(part), chunk), logs[i] = part[queries.log_place()];
        }
#pragma unroll
        for (int i = 0; i < TOGETHER; ++i) combined.add(outputs[i], first + i < parts ? logs[i] : minus_infinity());
    }
    return combined.normalized();
}
