// Completes a step's inputs with what only the device knows.
#include "common.cuh"

constexpr int THREADS = 256;

// Never negative, even where a faulty sampler has written nothing.
DEVICE int token_of(int sampled) { return sampled & (DRAFT_IS_RIGHT - 1); }

// One block applies the changes of the resident lists, and settles what depends on the drafts of the step before.
extern "C" __global__ __launch_bounds__(THREADS) void apply_patches(const PatchArgs args) {
    start_in_order();
    u32* const words = args.words;
    const Patches patches = *reinterpret_cast<const Patches*>(words);
    for (u32 i = threadIdx.x; i < patches.change_count; i += THREADS) {
        words[words[patches.changes + 2 * i]] = words[patches.changes + 2 * i + 1];
    }
    // The drafter's passes are about to overwrite these tokens.
    for (u32 i = threadIdx.x; i < patches.sampled_count; i += THREADS) {
        words[patches.sampled + i] = token_of(args.sampled_id[i]);
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < patches.choice_count; i += THREADS) {
        const WordChoice choice = reinterpret_cast<const WordChoice*>(words + patches.choices)[i];
        u32 accepted = 0;
        while (accepted < choice.drafts && args.sampled_id[choice.sample + accepted] & DRAFT_IS_RIGHT) ++accepted;
        words[choice.at] = words[choice.values + accepted];
    }
}

// A negative token is the complement of the index of a sampled token that the host has not seen yet.
extern "C" __global__ __launch_bounds__(THREADS) void feed_sampled(const FeedArgs args) {
    start_in_order();
    const int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < args.count && args.tokens[row] < 0) args.tokens[row] = token_of(args.sampled_id[~args.tokens[row]]);
}
