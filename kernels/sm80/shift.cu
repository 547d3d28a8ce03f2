// Gives each row the one before it in its sequence. A state carries a run's last row to the next run's first.
#include "states.cuh"

constexpr int THREADS = 256;
constexpr int CELL_CHUNKS = CELL_BYTES / sizeof(uint4);

// blockIdx.x is the run, and the blocks along z share out its rows.
extern "C" __global__ __launch_bounds__(THREADS) void shift(const ShiftArgs args) {
    start_in_order();
    const StateSpan run = args.states.runs[blockIdx.x];
    const int column = blockIdx.y * THREADS + threadIdx.x;
    if (run.rows == 0 || column >= args.chunks) return;
    const auto at = [&](int row) { return u64(run.first_row + row) * args.chunks + column; };
    for (int row = 1 + blockIdx.z; row < run.rows; row += gridDim.z) args.out[at(row)] = args.x[at(row - 1)];
    if (blockIdx.z > 0) return;

    const auto carried = [&](int table) {
        return reinterpret_cast<uint4*>(cell_of(args.states, table, column / CELL_CHUNKS)) + column % CELL_CHUNKS;
    };
    args.out[at(0)] = run.source < 0 ? uint4{} : *carried(run.source);
    for (int index = 0; index < run.stop_count; ++index) {
        const Stop stop = stop_of(args.states, run, index);
        *carried(stop.table) = args.x[at(stop.rows - 1)];
    }
}
