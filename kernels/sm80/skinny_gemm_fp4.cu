// The skinny GEMM for an NVFP4 weight.
#include "skinny_gemm.cuh"

SHAPE(skinny_gemm_fp4, 8, 2, SkinnyGemm<T, FP4, 8, 1, 2, 32>)
SHAPE(skinny_gemm_fp4, 16, 2, SkinnyGemm<T, FP4, 16, 2, 2, 16>)
SHAPE(skinny_gemm_fp4, 32, 2, SkinnyGemm<T, FP4, 32, 4, 2, 8>)
SHAPE(skinny_gemm_fp4, 64, 1, SkinnyGemm<T, FP4, 64, 8, 1, 4>)
