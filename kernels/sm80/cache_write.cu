// Norms and rotates queries and keys, and stores keys and values. A warp does one head of one token.
#include "cache.cuh"
#include "quant.cuh"

constexpr int WARPS = 8;
constexpr int MAX_HEAD_DIM = 256;

template <class T> DEVICE void cache_write(const CacheWriteArgs& args) {
    constexpr int TURNS = MAX_HEAD_DIM / 2 / WARP;
    const int lane = threadIdx.x % WARP, head = blockIdx.y * WARPS + threadIdx.x / WARP;
    const int all_heads = args.heads + 2 * args.kv_heads, half = args.cosine_pairs;
    const u64 row = blockIdx.x;
    if (head >= all_heads) return;
    const int2 kv_layer = args.slot_mapping[row];
    if (kv_layer.y < 0) return;

    const bool is_query = head < args.heads, is_value = head >= args.heads + args.kv_heads;
    const int kv_head = head - args.heads - (is_value ? args.kv_heads : 0);
    const u64 target_row =
        is_query ? row * args.heads + head : page_row(kv_layer.x, args.page_rows, kv_head, is_value) + kv_layer.y;
    u32* target = is_query ? args.queries : args.cache;
    const float fp8_scale = is_query ? 0.0f : is_value ? args.value_scale : args.key_scale;
    const int gates = args.heads * (args.query_stride - 1), place = is_query ? head * args.query_stride : head + gates;
    const u32* source = args.qkv + (row * (all_heads + gates) + place) * args.head_pairs;
    const float2* weight = is_value ? nullptr : is_query ? args.query_weight : args.key_weight;
    const float2* rotation = args.cos_sin + row * 2 * half;

    float scale = 1;
    if (weight) {
        float squares = 0;
        for (int pair = lane; pair < args.head_pairs; pair += WARP) {
            const float2 x = T::unpack(__ldg(source + pair));
            squares += x.x * x.x + x.y * x.y;
        }
        scale = rsqrtf(warp_sum(squares) / (2 * args.head_pairs) + (is_query ? args.query_eps : args.key_eps));
    }
    const auto normed = [&](int pair) {
        const float2 x = T::unpack(__ldg(source + pair)), w = weight ? __ldg(weight + pair) : float2{1, 1};
        return float2{x.x * scale * w.x, x.y * scale * w.y};
    };
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const int pair = turn * WARP + lane;
        if (pair >= args.head_pairs) return;
        float2 x = normed(pair);
        if (!is_value && pair < 2 * half) {
            const bool leads = pair < half;
            const int angle = leads ? pair : pair - half;
            const float2 cosine = __ldg(rotation + angle), sine = __ldg(rotation + half + angle);
            const float2 partner = normed(leads ? pair + half : angle);
            const float sign = leads ? -1.0f : 1.0f;
            x = {x.x * cosine.x + sign * partner.x * sine.x, x.y * cosine.y + sign * partner.y * sine.y};
        }
        const u64 index = target_row * args.head_pairs + pair;
        if (fp8_scale > 0) {
            reinterpret_cast<u16*>(target)[index] = fp8_code(x.x / fp8_scale) | fp8_code(x.y / fp8_scale) << 8;
        } else {
            target[index] = T::pack(x.x, x.y);
        }
    }
}
IN_BOTH_TYPES(cache_write, CacheWriteArgs, WARPS* WARP)
