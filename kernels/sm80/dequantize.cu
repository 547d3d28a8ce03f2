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
    if (weight.code == INT4 || weight.code == INT8) {
        const int bits = weight.code == INT4 ? 4 : 8;
        const u64 place = (u64(row / 8) * weight.groups + (octet * bits / 16 >> weight.group_shift)) * 8 + row % 8;
        const u32 factor = reinterpret_cast<const u16*>(weight.group_scales)[place];
        const u32 zero_point =
            weight.zero_points ? reinterpret_cast<const u8*>(weight.zero_points)[place] : 1 << (bits - 1);
        const u32* words = reinterpret_cast<const u32*>(weight.qweight) + index * bits / 4;
        wide = Vec8::unpack<T>(bits == 4 ? dequantize_octet<T, INT4>({words[0]}, 0, factor, zero_point)
                                         : dequantize_octet<T, INT8>({words[0], words[1]}, 0, factor, zero_point));
        const float scale = row_scale_of(weight, row);
#pragma unroll
        for (float& number : wide.at) number *= scale;
    } else if (weight.code == FP4) {
        const u32 qweight = reinterpret_cast<const u32*>(weight.qweight)[index];
        const float scale =
            fp8_value(reinterpret_cast<const u8*>(weight.group_scales)[scale_byte(row, octet / 2, args.octets / 2)]);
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
