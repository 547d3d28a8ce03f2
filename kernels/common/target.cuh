// Stores a GEMM's results.
#pragma once
#include "common.cuh"

template <class T> DEVICE void store_sum(const GemmOut& target, int row, int output, float sum) {
    if (target.bias) sum += __ldg(target.bias + output);
    const u64 index = u64(row) * target.stride + output;
    if (target.is_f32) {
        static_cast<float*>(target.first)[index] = sum;
    } else {
        static_cast<u16*>(target.first)[index] = u16(T::pack(sum, 0.0f));
    }
}
