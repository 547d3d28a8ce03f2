// The gated delta net token by token, for runs of one row and its drafts.
//
// Where there are few heads in all, several blocks share out a head's strips. The norm needs them all, so the last
// block to finish applies it.
#include "delta.cuh"

constexpr int MAX_ROWS = DELTA_STEP_ROWS;

// Of one part: the history, and then the run's rows.
using Inputs = uint2[TAPS - 1 + MAX_ROWS][WARP];

// Writes the vectors of all the run's rows. One warp does a part.
template <class T>
DEVICE void convolve_run(const Head<T>& own, int part, Inputs& kept, float4 (*vectors)[PARTS + 1][WARP]) {
    uint2 inputs[TAPS];
#pragma unroll
    for (int age = 0; age < TAPS - 1; ++age) inputs[age] = own.first_history(part, age);
#pragma unroll 1
    for (int row = 0; row < own.run.rows; ++row) {
        inputs[TAPS - 1] = own.input(row, own.channel(part));
        vectors[row][part][own.lane] = own.convolve(part, inputs);
#pragma unroll
        for (int age = 0; age < TAPS - 1; ++age) kept[row + 1 + age][own.lane] = inputs[age] = inputs[age + 1];
    }
}

template <class T> DEVICE void delta_step(const DeltaArgs& args) {
    // After a row's parts comes what it reads from the state.
    __shared__ float4 vectors[MAX_ROWS][PARTS + 1][WARP];
    __shared__ Inputs inputs[PARTS];
    __shared__ float2 scalars[MAX_ROWS];
    const Head<T> own{args, args.states.runs[blockIdx.x], int(blockIdx.y)};
    const int strips = STRIPS / gridDim.z, strip = blockIdx.z * strips + own.warp % strips;
    const bool has_strip = own.warp < strips, is_split = gridDim.z > 1;
    launch_dependents();
    if (own.run.rows > 0) own.prefetch(strip);
    // Padding leaves its place to the next kernel.
    if (own.run.rows > 0 || blockIdx.x == 0) wait_for_dependencies();
    if (own.run.rows == 0) return;
    if (own.warp < own.run.rows) prefetch_to_l1(own.gate(own.warp));
    float state[DIM / 8][4] = {};
    if (has_strip) own.load(state, strip);
    if (own.warp < PARTS) convolve_run(own, own.warp, inputs[own.warp], vectors);
    if (own.warp == PARTS && own.lane < own.run.rows) {
        scalars[own.lane] = {own.beta(own.lane), fast_exp2(own.log2_decay(own.lane))};
    }
    __syncthreads();

    const int g = own.lane / 4, t = own.lane % 4;
#pragma unroll 1
    for (int row = 0, stop = 0; has_strip && row < own.run.rows; ++row) {
        const auto [beta, decay] = scalars[row];
        const float2 *queries = reinterpret_cast<float2*>(vectors[row][0]) + t,
                     *keys = reinterpret_cast<float2*>(vectors[row][1]) + t;
        const int value = 16 * strip + g;
        float known[2] = {}, change[2], read[2] = {};
#pragma unroll
        for (int e = 0; e < DIM / 4; ++e) {
            known[e % 2] +=
                state[e / 2][e % 2 * 2] * keys[e / 2 * 4].x + state[e / 2][e % 2 * 2 + 1] * keys[e / 2 * 4].y;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float target = reinterpret_cast<float*>(vectors[row][2])[value + 8 * half];
            change[half] = beta * (target - decay * warp_sum<4>(known[half]));
        }
        // Makes the compiler load the keys again, for which there are no registers.
        __syncwarp();
#pragma unroll
        for (int e = 0; e < DIM / 4; ++e) {
            float &low = state[e / 2][e % 2 * 2], &high = state[e / 2][e % 2 * 2 + 1];
            const float2 key = keys[e / 2 * 4], query = queries[e / 2 * 4];
            low = decay * low + key.x * change[e % 2], high = decay * high + key.y * change[e % 2];
            read[e % 2] += low * query.x + high * query.y;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float sum = warp_sum<4>(read[half]);
            if (t == 0) reinterpret_cast<float*>(vectors[row][PARTS])[value + 8 * half] = sum;
        }
#pragma unroll 1
        for (; stop < own.run.stop_count && own.stop(stop).rows == row + 1; ++stop)
            own.store(state, strip, own.stop(stop).table);
    }
    __syncthreads();
    const int item = blockIdx.x * gridDim.y + blockIdx.y;
    float4* const reads = args.reads + item * MAX_ROWS * WARP;
#pragma unroll 1
    for (int row = own.warp; is_split && row < own.run.rows; row += THREADS / WARP) {
        if (own.lane * gridDim.z / WARP == blockIdx.z)
            __stcg(reads + row * WARP + own.lane, vectors[row][PARTS][own.lane]);
    }
    if (is_split && !arrives_last(args.counters + item, gridDim.z)) return;
#pragma unroll 1
    for (int row = own.warp; row < own.run.rows; row += THREADS / WARP) {
        const float4 read = is_split ? __ldcg(reads + row * WARP + own.lane) : vectors[row][PARTS][own.lane];
        own.finish(row, read, *own.gate(row));
    }
    // Only now has every block read the first history, whose place a stop may take. The last warps have least to do.
    const int part = THREADS / WARP - 1 - own.warp;
#pragma unroll 1
    for (int index = 0; part < PARTS && index < own.run.stop_count; ++index) {
        const Stop stop = own.stop(index);
        History& history = own.history(stop.table);
#pragma unroll
        for (int age = 0; age < TAPS - 1; ++age) history[part][age][own.lane] = inputs[part][stop.rows + age][own.lane];
    }
}
IN_BOTH_TYPES(delta_step, DeltaArgs, THREADS, 2)
