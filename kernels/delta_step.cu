// The gated delta net for runs of one row.
#include "delta.cuh"

template <class T> DEVICE void delta_step(const DeltaArgs& args) {
    __shared__ float4 vectors[PARTS + 1][WARP];
    const Head<T> own{args};
    if (own.run.rows == 0) return;
    float state[DIM / 8][4] = {};
    own.load(state);
    const float strength = own.strength(0), decay = fast_exp2(own.log2_decay(0));
    const uint2 gate = own.gate(0);

    if (const int part = own.warp; part < PARTS) {
        uint2 inputs[TAPS];
#pragma unroll
        for (int age = 0; age < TAPS - 1; ++age) inputs[age] = own.first_history(part, age);
        inputs[TAPS - 1] = own.input(0, own.channel(part));
        vectors[part][own.lane] = own.convolve(part, inputs);
        for (int stop = 0; stop < own.run.stop_count; ++stop) {
            History& history = own.history(own.stop(stop).table);
#pragma unroll
            for (int age = 0; age < TAPS - 1; ++age) history[part][age][own.lane] = inputs[age + 1];
        }
    }
    __syncthreads();

    const int g = own.lane / 4, t = own.lane % 4;
    const float2 *queries = reinterpret_cast<float2*>(vectors[0]) + t,
                 *keys = reinterpret_cast<float2*>(vectors[1]) + t;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int value = 16 * own.warp + 8 * half + g;
        float known = 0, read = 0;
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) {
            known += state[i][2 * half] * keys[4 * i].x + state[i][2 * half + 1] * keys[4 * i].y;
        }
        const float change = strength * (reinterpret_cast<float*>(vectors[2])[value] - decay * lanes_sum<4>(known));
#pragma unroll
        for (int i = 0; i < DIM / 8; ++i) {
            float &low = state[i][2 * half], &high = state[i][2 * half + 1];
            low = decay * low + keys[4 * i].x * change, high = decay * high + keys[4 * i].y * change;
            read += low * queries[4 * i].x + high * queries[4 * i].y;
        }
        read = lanes_sum<4>(read);
        if (t == 0) reinterpret_cast<float*>(vectors[PARTS])[value] = read;
    }
#pragma unroll 1
    for (int stop = 0; stop < own.run.stop_count; ++stop) own.store(state, own.stop(stop).table);
    __syncthreads();
    if (own.warp == 0) own.finish(0, vectors[PARTS][own.lane], gate);
}
IN_BOTH_TYPES(delta_step, DeltaArgs, THREADS, 2)
