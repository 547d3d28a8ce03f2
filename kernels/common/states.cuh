// Recurrent states, which are cut into cells that lie in the blocks of the KV cache, and a batch's runs over them.
#pragma once
#include "common.cuh"

// After these many of the run's rows, the state goes to this table. The last stop is at the run's end.
struct Stop {
    int rows;
    int table;
};

DEVICE Stop stop_of(const States& states, const StateSpan& run, int index) {
    return reinterpret_cast<const Stop*>(states.words + run.writes)[index];
}

DEVICE char* cell_of(const States& states, int table, u32 index) {
    index += states.first_cell;
    const u32 block = states.words[table + index / states.cells_per_block], within = index % states.cells_per_block;
    const u64 page = within / states.cells_per_page * states.layer_bytes + u64(block) * states.page_bytes;
    return states.cache + page + within % states.cells_per_page * CELL_BYTES;
}
