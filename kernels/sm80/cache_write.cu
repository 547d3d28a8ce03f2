// Norms and rotates queries and keys, and stores keys and values. blockIdx.x is the row.
#include "rope.cuh"

constexpr int THREADS = 256;

template <class T> DEVICE void cache_write(const CacheWriteArgs& args) {
    start_in_order();
    const int row = blockIdx.x, thread = blockIdx.y * THREADS + threadIdx.x, chunk = thread & (args.head_lanes - 1);
    const int2 slot = args.slot_mapping[row];
    if (slot.y < 0) return;

    const int all_heads = args.heads + (args.kv_sets ? 2 * args.kv_heads : 0),
              place = thread >> __popc(args.head_lanes - 1);
    const int past_queries = min(place, all_heads - 1) - args.heads;
    const HeadKind kind = past_queries < 0 ? QUERY : past_queries < args.kv_heads ? KEY : VALUE;
    const int head = kind == QUERY ? past_queries + args.heads : past_queries - (kind - KEY) * args.kv_heads;
    const Vec8 x = prepare_head<T>(args, row, kind, head, args.head_lanes);
    if (place >= all_heads || chunk >= args.head_chunks) return;

    const u64 target_row =
        kind == QUERY ? u64(row) * args.heads + head : page_row(slot.x, args.page_rows, head, kind == VALUE) + slot.y;
    const u64 index = target_row * args.head_chunks + chunk;
    if (kind != QUERY && args.key_scale > 0) {
        reinterpret_cast<uint2*>(args.cache)[index] = quantize_head(args, kind, x);
    } else {
        (kind == QUERY ? args.queries : args.cache)[index] = x.pack<T>();
    }
}
IN_BOTH_TYPES(cache_write, CacheWriteArgs, THREADS)
