// The skinny GEMM for a BF16 or F16 weight.
#include "skinny_gemm.cuh"

SHAPE(skinny_gemm_16bit, 8, 2, DenseGemm<T, 8>)
SHAPE(skinny_gemm_16bit, 16, 2, DenseGemm<T, 16>)
SHAPE(skinny_gemm_16bit, 32, 2, DenseGemm<T, 32>)
SHAPE(skinny_gemm_16bit, 64, 1, DenseGemm<T, 64>)
