// From a row of the QKV projection to what attention takes: heads that are normed and rotated, 8 elements in a lane.
#pragma once
#include "cache.cuh"
#include "quant.cuh"

enum HeadKind { QUERY, KEY, VALUE };

DEVICE const uint4* projected_head(const CacheWriteArgs& args, int row, HeadKind kind, int head) {
    const int queries = args.heads * args.query_stride;
    const int all = queries + args.kv_sets * args.kv_heads;
    const int place = kind == QUERY ? head * args.query_stride : (kind == KEY ? queries : all - args.kv_heads) + head;
    return args.qkv + (u64(row) * all + place) * args.head_chunks;
}

// For a whole warp, in which each group of `lanes` has one head, or for two. Lanes past a head's end get zeros.
template <class T> DEVICE Vec8 prepare_head(const CacheWriteArgs& args, int row, HeadKind kind, int head, int lanes) {
    const uint4* source = projected_head(args, row, kind, head);
    const float2* weight = kind == QUERY ? args.query_weight : kind == KEY ? args.key_weight : nullptr;
    const int chunk = threadIdx.x & (lanes - 1), half = args.cosine_pairs;
    const float2* rotation = args.cos_sin + u64(row) * 2 * half;
    Vec8 x = Vec8::unpack<T>(chunk < args.head_chunks ? source[chunk] : uint4{});

    // The norm's divisor commutes with the rotation, so no load has to wait for it.
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const int pair = 4 * chunk + i;
        const bool rotates = kind != VALUE && pair < 2 * half, leads = pair < half;
        const int angle = leads ? pair : pair - half, other = leads ? pair + half : angle;
        const float2 one = {1, 1}, own_weight = weight && chunk < args.head_chunks ? __ldg(weight + pair) : one;
        const float2 other_weight = weight && rotates ? __ldg(weight + other) : one;
        const float2 partner = T::unpack(rotates ? reinterpret_cast<const u32*>(source)[other] : 0);
        const float2 cosine = rotates ? rotation[angle] : one, sine = rotates ? rotation[half + angle] : float2{};
        const float sign = leads ? -1.0f : 1.0f;
        float &low = x.at[2 * i], &high = x.at[2 * i + 1];
        squares = fmaf(low, low, fmaf(high, high, squares));
        low = fmaf(low * own_weight.x, cosine.x, sign * partner.x * other_weight.x * sine.x);
        high = fmaf(high * own_weight.y, cosine.y, sign * partner.y * other_weight.y * sine.y);
    }
    if (lanes > WARP) {
        const Vec8 others = Vec8::unpack<T>(source[chunk ^ WARP]);
#pragma unroll
        for (float element : others.at) squares = fmaf(element, element, squares);
    }
    for (int step = min(lanes, WARP) / 2; step > 0; step /= 2) squares += __shfl_xor_sync(ALL_LANES, squares, step);
    const float eps = kind == QUERY ? args.query_eps : args.key_eps;
    const float scale = weight || args.norms_values ? rsqrtf(squares / (8 * args.head_chunks) + eps) : 1.0f;
#pragma unroll
    for (float& element : x.at) element *= scale;
    return x;
}

// For an FP8 cache.
DEVICE uint2 quantize_head(const CacheWriteArgs& args, HeadKind kind, const Vec8& x) {
    const float scale = kind == KEY ? args.key_scale : args.value_scale;
    u32 codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) codes[i / 4] |= fp8_code(__fdividef(x.at[i], scale)) << i % 4 * 8;
    return {codes[0], codes[1]};
}
