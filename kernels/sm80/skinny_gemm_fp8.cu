// The skinny GEMM for an FP8 weight.
#include "skinny_gemm.cuh"

SHAPE(skinny_gemm_fp8, 8, 2, SkinnyGemm<T, FP8, 8, 1, 1, 64>)
SHAPE(skinny_gemm_fp8, 16, 2, SkinnyGemm<T, FP8, 16, 1, 2, 32>)
SHAPE(skinny_gemm_fp8, 32, 2, SkinnyGemm<T, FP8, 32, 4, 2, 8>)
SHAPE(skinny_gemm_fp8, 64, 1, SkinnyGemm<T, FP8, 64, 4, 2, 8>)
