// Stores a GEMM's results.
#pragma once
#include "common.cuh"

template <class T> DEVICE void store_result(const GemmOut& target, u64 index, float value) {
    if (target.is_f32) {
        static_cast<float*>(target.first)[index] = value;
    } else {
        static_cast<u16*>(target.first)[index] = u16(T::pack(value, 0.0f));
    }
}
