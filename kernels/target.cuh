// Where a GEMM goes: some of the columns of a wider result.
#pragma once
#include "common.cuh"

struct GemmOut {
    void* first;
    const float* bias;  // May be null.
    int rows;
    int stride;
    int is_f32;
    int unused;

    template <class T> DEVICE void store(int row, int output, float sum) const {
        if (bias) sum += __ldg(bias + output);
        const u64 index = u64(row) * stride + output;
        if (is_f32) {
            static_cast<float*>(first)[index] = sum;
        } else {
            static_cast<u16*>(first)[index] = u16(T::pack(sum, 0.0f));
        }
    }
};
