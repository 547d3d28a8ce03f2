// Writes rows of a weight in 16 bits, for cuBLAS to multiply many rows of x by. FP4 leaves its global scale
// to that GEMM, and so stays exact.
#include "quant.cuh"

template <class T> DEVICE void dequantize(const DequantizeArgs& args) {
    start_in_order();
    const QuantWeight& weight = args.weight;
    const int row = args.first_row + blockIdx.x, octet = blockIdx.y * blockDim.x + threadIdx.x;
    if (octet >= args.octets) return;
    const u64 index = u64(row) * args.octets + octet;
    Vec8 wide;
    if (weight.group_scales) {
        const u32 qweight = reinterpret_cast<const u32*>(weight.qweight)[index];
        const float scale = fp8_value(
            reinterpret_cast<const unsigned char*>(weight.group_scales)[scale_byte(row, octet / 2, args.octets / 2)]);
#pragma unroll
        for (int i = 0; i < 8; ++i) wide.at[i] = fp4_value(qweight >> 4 * i) * scale;
    } else {
        const uint2 qweight = reinterpret_cast<const uint2*>(weight.qweight)[index];
        const float scale = row_scale_of(weight, row) * block_scale_of(weight, row, octet / 2);
#pragma unroll
        for (int i = 0; i < 8; ++i) wide.at[i] = fp8_value((i < 4 ? qweight.x : qweight.y) >> 8 * (i % 4)) * scale;
    }
    args.out[u64(blockIdx.x) * args.octets + octet] = wide.pack<T>();
}
IN_BOTH_TYPES(dequantize, DequantizeArgs, 256)
