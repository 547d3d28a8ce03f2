// One layer of the KV cache is [blocks][kv_heads][keys, values][PAGE_TOKENS][head_dim].
#pragma once
#include "common.cuh"

// Which row of head_dim numbers is the first of a page's keys, or of its values.
DEVICE u64 page_row(u32 block, int kv_heads, int kv_head, bool values) {
    return ((u64(block) * kv_heads + kv_head) * 2 + values) * PAGE_TOKENS;
}
