// One layer of the KV cache is [blocks][kv_heads][keys, values][PAGE_TOKENS][head_dim], perhaps with padding after
// each block.
#pragma once
#include "common.cuh"

// Which row of head_dim elements is the first of a page's keys, or of its values.
DEVICE u64 page_row(u32 block, int page_rows, int kv_head, bool values) {
    return u64(block) * page_rows + (2 * kv_head + values) * PAGE_TOKENS;
}
