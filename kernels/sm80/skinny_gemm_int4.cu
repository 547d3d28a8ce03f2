// The skinny GEMM for an INT4 weight.
#include "skinny_gemm.cuh"

SHAPE(skinny_gemm_int4, 8, 2, SkinnyGemm<T, INT4, 8, 2, 1, 32>)
SHAPE(skinny_gemm_int4, 16, 2, SkinnyGemm<T, INT4, 16, 2, 2, 16>)
SHAPE(skinny_gemm_int4, 32, 2, SkinnyGemm<T, INT4, 32, 4, 2, 8>)
SHAPE(skinny_gemm_int4, 64, 1, SkinnyGemm<T, INT4, 64, 8, 1, 4>)
