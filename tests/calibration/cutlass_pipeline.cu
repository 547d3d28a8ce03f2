// One warp feeds rows to another through a ring with CUTLASS's barriers and phases, and that one sums them.
#include <cute/arch/copy_sm80.hpp>
#include <cutlass/pipeline/sm90_pipeline.hpp>

constexpr int STAGES = 3;
using Pipeline = cutlass::PipelineAsync<STAGES>;
using Barrier = cutlass::arch::ClusterBarrier;

extern "C" __global__ void sum_rows(const float* rows, float* out, int count) {
    __shared__ Barrier::ValueType full[STAGES], empty[STAGES];
    __shared__ float ring[STAGES][32];
    const int lane = threadIdx.x % 32;
    const bool produces = threadIdx.x < 32;
    if (threadIdx.x < STAGES) Barrier::init(full + lane, 32), Barrier::init(empty + lane, 32);
    __syncthreads();

    auto state = produces ? cutlass::make_producer_start_state<Pipeline>() : Pipeline::PipelineState();
    float sum = 0;
    for (int row = 0; row < count; ++row, ++state) {
        const int stage = state.index();
        if (produces) {
            Barrier::wait(empty + stage, state.phase());
            cute::SM80_CP_ASYNC_CACHEALWAYS<float>::copy(rows[32 * row + lane], ring[stage][lane]);
            cutlass::arch::cpasync_barrier_arrive_noinc(full + stage);
        } else {
            Barrier::wait(full + stage, state.phase());
            sum += ring[stage][lane];
            Barrier::arrive(empty + stage);
        }
    }
    if (!produces) out[lane] = sum;
}
