// The skinny GEMM for an INT8 weight.
#include "skinny_gemm.cuh"

SHAPE(skinny_gemm_int8, 8, 2, SkinnyGemm<T, INT8, 8, 1, 1, 64>)
SHAPE(skinny_gemm_int8, 16, 2, SkinnyGemm<T, INT8, 16, 1, 2, 32>)
SHAPE(skinny_gemm_int8, 32, 1, SkinnyGemm<T, INT8, 32, 4, 2, 8>)
SHAPE(skinny_gemm_int8, 64, 1, SkinnyGemm<T, INT8, 64, 4, 2, 8>)
