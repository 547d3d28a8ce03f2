// One of NVIDIA's routines, compiled twice: on sm_89 it is a cvt instruction, and on the host it is integer code.
#include <cuda_fp8.h>

__host__ __device__ inline unsigned short rounded(float2 pair) {
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
}

#ifdef KERNEL
extern "C" __global__ void round_pairs(const float2* pairs, unsigned short* codes) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  codes[index] = rounded(pairs[index]);
}
#else
extern "C" void round_pairs(const float2* pairs, unsigned short* codes, int count) {
  for (int index = 0; index < count; ++index) codes[index] = rounded(pairs[index]);
}
#endif
