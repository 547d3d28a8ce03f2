// Recurrent states, which are cut into cells that lie in the blocks of the KV cache, and a batch's runs over them.
#pragma once
#include "common.cuh"

constexpr int CELL_BYTES = 8192;

// One sequence's rows. None, if it only pads a graph's launch.
struct StateSpan {
    int first_row;
    int rows;
    int source;  // The table of the state to start from, or -1 for zeros. Tables and stops are places in `words`.
    int writes;
    int stop_count;
};

// After these many of the run's rows, the state goes to this table. The last stop is at the run's end.
struct Stop {
    int rows;
    int table;
};

struct States {
    const StateSpan* runs;
    const int* words;
    char* cache;
    u64 layer_bytes;  // Of the cache, in which a block has one page for each layer.
    int page_bytes;
    int cells_per_page;
    int cells_per_block;
    int first_cell;

    DEVICE Stop stop(const StateSpan& run, int index) const {
        return reinterpret_cast<const Stop*>(words + run.writes)[index];
    }

    DEVICE char* cell(int table, u32 index) const {
        index += first_cell;
        const u32 block = words[table + index / cells_per_block], within = index % cells_per_block;
        const u64 page = within / cells_per_page * layer_bytes + u64(block) * page_bytes;
        return cache + page + within % cells_per_page * CELL_BYTES;
    }
};
