// CUTLASS's sm_80 BF16 GEMM, with the host code that fills in its argument but does not launch it.
#include <cstring>

#include "cutlass/gemm/device/gemm.h"

using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
using Bf16 = cutlass::bfloat16_t;
using Gemm = cutlass::gemm::device::Gemm<Bf16, Rows, Bf16, Columns, float, Rows, float,
                                         cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
                                         cutlass::gemm::GemmShape<128, 128, 32>,
                                         cutlass::gemm::GemmShape<64, 64, 32>>;
using Kernel = Gemm::GemmKernel;

#ifdef KERNEL
extern "C" __global__ void product(Kernel::Params params) {
  extern __shared__ __align__(16) char storage[];
  Kernel()(params, *reinterpret_cast<Kernel::SharedStorage*>(storage));
}
#else
// `launch` receives the grid's width and height, the threads in a block and the bytes of shared memory.
extern "C" void plan(int m, int n, int k, Bf16* a, Bf16* b, float* out, void* argument, unsigned* launch) {
  Gemm::ThreadblockSwizzle swizzle;
  auto tiles = swizzle.get_tiled_shape({m, n, k}, {128, 128, 32}, 1);
  Kernel::Params params({m, n, k}, tiles, {a, k}, {b, k}, {out, n}, {out, n}, {1.0f, 0.0f});
  std::memcpy(argument, &params, sizeof params);
  dim3 grid = swizzle.get_grid_shape(tiles);
  launch[0] = grid.x;
  launch[1] = grid.y;
  launch[2] = Kernel::kThreadCount;
  launch[3] = sizeof(Kernel::SharedStorage);
}
#endif
