// The gated delta net token by token, for runs of one row and its drafts.
#include "delta.cuh"

constexpr int MAX_ROWS = DELTA_STEP_ROWS;

// Writes the vectors of all the run's rows, and the histories of all its stops. One warp does a part.
template <class T> DEVICE void convolve_run(const Head<T>& own, int part, float4 (*vectors)[PARTS + 1][WARP]) {
    uint2 inputs[TAPS];
#pragma unroll
    for (int age = 0; age < TAPS - 1; ++age) inputs[age] = own.first_history(part, age);
#pragma unroll 1
    for (int row = 0, stop = 0; row < own.run.rows; ++row) {
        inputs[TAPS - 1] = own.input(row, own.channel(part));
        vectors[row][part][own.lane] = own.convolve(part, inputs);
#pragma unroll
        for (int age = 0; age < TAPS - 1; ++age) inputs[age] = inputs[age + 1];
        for (; stop < own.run.stop_count && own.stop(stop).rows == row + 1; ++stop) {
            History& history = own.history(own.stop(stop).table);
#pragma unroll
            for (int age = 0; age < TAPS - 1; ++age) history[part][age][own.lane] = inputs[age];
        }
    }
}

template <class T> DEVICE void delta_step(const DeltaArgs& args) {
    // After a row's parts comes what it reads from the state.
    __shared__ float4 vectors[MAX_ROWS][PARTS + 1][WARP];
    __shared__ float2 scalars[MAX_ROWS];
    const Head<T> own{args};
    if (own.run.rows == 0) return;
    float state[DIM / 8][4] = {};
    own.load(state);
    if (own.warp < PARTS) convolve_run(own, own.warp, vectors);
    if (own.warp == PARTS && own.lane < own.run.rows) {
        scalars[own.lane] = {own.beta(own.lane), fast_exp2(own.log2_decay(own.lane))};
    }
    __syncthreads();

    const int g = own.lane / 4, t = own.lane % 4;
#pragma unroll 1
    for (int row = 0, stop = 0; row < own.run.rows; ++row) {
        const auto [beta, decay] = scalars[row];
        const float2 *queries = reinterpret_cast<float2*>(vectors[row][0]) + t,
                     *keys = reinterpret_cast<float2*>(vectors[row][1]) + t;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int value = 16 * own.warp + 8 * half + g;
            float known = 0, read = 0;
#pragma unroll
            for (int i = 0; i < DIM / 8; ++i) {
                known += state[i][2 * half] * keys[4 * i].x + state[i][2 * half + 1] * keys[4 * i].y;
            }
            const float logits_indices = reinterpret_cast<float*>(vectors[row][2])[value];
            const float change = beta * (logits_indices - decay * warp_sum<4>(known));
#pragma unroll
            for (int i = 0; i < DIM / 8; ++i) {
                float &low = state[i][2 * half], &high = state[i][2 * half + 1];
                low = decay * low + keys[4 * i].x * change, high = decay * high + keys[4 * i].y * change;
                read += low * queries[4 * i].x + high * queries[4 * i].y;
            }
            read = warp_sum<4>(read);
            if (t == 0) reinterpret_cast<float*>(vectors[row][PARTS])[value] = read;
        }
#pragma unroll 1
        for (; stop < own.run.stop_count && own.stop(stop).rows == row + 1; ++stop)
            own.store(state, own.stop(stop).table);
    }
    __syncthreads();
#pragma unroll 1
    for (int row = own.warp; row < own.run.rows; row += THREADS / WARP) {
        own.finish(row, vectors[row][PARTS][own.lane], own.gate(row));
    }
}
IN_BOTH_TYPES(delta_step, DeltaArgs, THREADS, 2)
