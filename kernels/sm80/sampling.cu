// Chooses and scores tokens. A block does one row of logits, with settings of its own.
//
// Nothing is sorted. Each token has a 64-bit key, its logit and then its id, so every filter is a lowest key to
// keep, which a radix search finds. Probabilities are summed as integers, so no result depends on the order in
// which threads arrive.
#include "common.cuh"

constexpr int THREADS = 1024;
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
// Five digits cover a logit and an id of 23 bits.
constexpr int ID_SHIFT = 64 - 5 * DIGIT_BITS;
constexpr int NONE = -1;
constexpr int NOT_FINITE = -1, ALL_BANNED = -2;

struct Alternative {
    int token;
    float logit;
};

struct Scratch {
    u32 counts[BINS];
    // In halves, since 64-bit atomics on shared memory are compare-and-swap loops.
    u32 masses_low[BINS];
    u32 masses_high[BINS];
    u64 warps[WARP];
    u64 found_before;
    u32 found_bin;
    u32 listed;
};
__shared__ Scratch scratch;

// The better logit has the greater key, and among equals the lower id.
DEVICE u64 key_of(float logit, u32 token) {
    const u32 bits = __float_as_uint(logit);
    return u64(bits ^ (u32(int(bits) >> 31) | 0x80000000u)) << 32 | ~token << ID_SHIFT;
}

DEVICE int token_of(u64 key) { return ~u32(key) >> ID_SHIFT; }

// The best token has 2^40.
DEVICE u64 mass_of(float logit, float best) { return u64(fast_exp2((logit - best) * LOG2_E) * 0x1p40f); }

// Visits begin, begin + stride and so on, with several loads in flight.
template <class Visit> DEVICE void each_token(const float* row, int begin, int end, int stride, Visit visit) {
    constexpr int LOADS = 8;
    int token = begin;
#pragma unroll 1
    for (; token + (LOADS - 1) * stride < end; token += LOADS * stride) {
        float logits[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) logits[i] = row[token + i * stride];
#pragma unroll
        for (int i = 0; i < LOADS; ++i) visit(token + i * stride, logits[i]);
    }
#pragma unroll 1
    for (; token < end; token += stride) visit(token, row[token]);
}

template <class Visit> DEVICE void each_token(const float* row, int vocabulary, Visit visit) {
    each_token(row, threadIdx.x, vocabulary, THREADS, visit);
}

// The sum over this lane and those before it.
DEVICE u64 lanes_scan(u64 x) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, x, step);
        if (threadIdx.x % WARP >= step) x += earlier;
    }
    return x;
}

DEVICE u64 lanes_greatest(u64 x) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) x = max(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Lane i gets what the last lane of warp i gave.
DEVICE u64 across_warps(u64 x) {
    __syncthreads();
    if (threadIdx.x % WARP == WARP - 1) scratch.warps[threadIdx.x / WARP] = x;
    __syncthreads();
    return scratch.warps[threadIdx.x % WARP];
}

DEVICE u64 block_greatest(u64 x) { return lanes_greatest(across_warps(lanes_greatest(x))); }

struct Sums {
    u64 before;  // Over the threads before this one.
    u64 total;
};

DEVICE Sums block_sums(u64 x) {
    const u64 within = lanes_scan(x), warps = across_warps(within), through = lanes_scan(warps);
    return {__shfl_sync(ALL_LANES, through - warps, threadIdx.x / WARP) + within - x,
            __shfl_sync(ALL_LANES, through, WARP - 1)};
}

// Of the tokens from the key `floor` up, the best that make up `need` tokens, or BY_MASS that `share` of their
// mass. Returns a key that parts them from the rest.
template <bool BY_MASS>
DEVICE u64 cut(const float* row, int vocabulary, u64 floor, u64 need, float share = 0, float best = 0) {
    u64 prefix = 0, known = 0;
#pragma unroll 1
    for (int shift = 64 - DIGIT_BITS; shift >= ID_SHIFT; shift -= DIGIT_BITS) {
        const bool first = known == 0;
        // Each thread owns two bins, and thread 0 the best.
        const int upper = BINS - 1 - 2 * threadIdx.x;
        __syncthreads();
        for (int bin = upper - 1; bin <= upper; ++bin) {
            scratch.counts[bin] = scratch.masses_low[bin] = scratch.masses_high[bin] = 0;
        }
        __syncthreads();
        each_token(row, vocabulary, [&](int token, float logit) {
            const u64 key = key_of(logit, token);
            if (key < floor || (key & known) != prefix) return;
            const int bin = key >> shift & (BINS - 1);
            // Counts only end a search by mass early, which is not worth them while all tokens take part.
            if (!BY_MASS || !first) atomicAdd(&scratch.counts[bin], 1);
            if (BY_MASS) {
                const u64 mass = mass_of(logit, best);
                const u32 low = u32(mass);
                const u32 high = u32(mass >> 32) + (atomicAdd(&scratch.masses_low[bin], low) > ~low);
                if (high) atomicAdd(&scratch.masses_high[bin], high);
            }
        });
        __syncthreads();

        const auto amount = [](int bin) {
            return BY_MASS ? u64(scratch.masses_high[bin]) << 32 | scratch.masses_low[bin] : scratch.counts[bin];
        };
        const u64 in_upper = amount(upper), in_both = in_upper + amount(upper - 1);
        const Sums sums = block_sums(in_both);
        if (BY_MASS && first) need = max(1ull, u64(ceil(double(share) * double(sums.total))));
        if (sums.total < need) return floor;
        if (sums.before < need && need <= sums.before + in_both) {
            const bool is_upper = need <= sums.before + in_upper;
            scratch.found_bin = is_upper ? upper : upper - 1;
            scratch.found_before = sums.before + (is_upper ? 0 : in_upper);
        }
        __syncthreads();
        prefix |= u64(scratch.found_bin) << shift;
        known |= u64(BINS - 1) << shift;
        need -= scratch.found_before;
        if (scratch.counts[scratch.found_bin] == (BY_MASS ? 1 : need)) break;
    }
    return max(prefix, floor);
}

// The token at which the cumulative mass, in the order of ids, passes `uniform`. Each turn narrows the range of
// ids to one warp's share of it.
DEVICE int draw(const float* row, int vocabulary, u64 floor, float best, u64 uniform) {
    const int lane = threadIdx.x % WARP;
    int begin = 0, end = vocabulary;
    u64 target = 0;
#pragma unroll 1
    for (bool first = true; end - begin > 1; first = false) {
        const int share = (end - begin + WARP - 1) / WARP, own = begin + threadIdx.x / WARP * share;
        u64 mass = 0;
        each_token(row, own + lane, min(own + share, end), WARP, [&](int token, float logit) {
            if (key_of(logit, token) >= floor) mass += mass_of(logit, best);
        });
        const u64 warps = across_warps(lanes_scan(mass)), through = lanes_scan(warps);
        if (first) target = __umul64hi(uniform, __shfl_sync(ALL_LANES, through, WARP - 1));
        const int passed = __popc(__ballot_sync(ALL_LANES, through <= target));
        target -= __shfl_sync(ALL_LANES, through - warps, passed);
        begin += passed * share;
        end = min(begin + share, end);
    }
    return begin;
}

DEVICE void score(const SampleArgs& args, const DeviceSampleRow& sample_row, const float* row, float best, int chosen, DeviceSampledToken* sampled) {
    const float own = row[chosen];
    u64 mass = 0, better = 0;
    each_token(row, args.vocabulary, [&](int, float logit) { mass += mass_of(logit, best), better += logit > own; });
    if (threadIdx.x == 0) scratch.listed = 0;
    mass = block_sums(mass).total, better = block_sums(better).total;
    if (threadIdx.x == 0) *sampled = {mass, chosen, own, best, u32(better) + 1};

    Alternative* alternatives = reinterpret_cast<Alternative*>(sampled + 1);
    if (sample_row.listed != NONE) {
        for (int i = threadIdx.x; i < sample_row.alternatives; i += THREADS) {
            const int token = args.words[sample_row.listed + i];
            alternatives[i] = {token, row[token]};
        }
    } else if (sample_row.alternatives > 0) {
        const u64 floor = cut<false>(row, args.vocabulary, 0, sample_row.alternatives);
        each_token(row, args.vocabulary, [&](int token, float logit) {
            if (key_of(logit, token) >= floor) alternatives[atomicAdd(&scratch.listed, 1)] = {token, logit};
        });
    }
}

DEVICE bool allows(const SampleArgs& args, int mask, int token) {
    return mask == NONE || args.words[mask + token / 32] >> token % 32 & 1;
}

// Writes the row as the grammar leaves it. Returns its best logit.
DEVICE float restrict_to_grammar(const SampleArgs& args, const DeviceSampleRow& sample_row, const float* raw, float* work) {
    u64 best = 0;
    __syncthreads();
    each_token(raw, args.vocabulary, [&](int token, float logit) {
        work[token] = logit = allows(args, sample_row.grammar, token) ? logit : minus_infinity();
        best = max(best, key_of(logit, token));
    });
    return raw[token_of(block_greatest(best))];
}

// Writes the row that the job chooses from. Returns the key of its best token.
DEVICE u64 adjust(const SampleArgs& args, const DeviceSampleRow& sample_row, const float* raw, float* work) {
    const auto store = [&](int token, float logit) {
        const bool allowed = allows(args, sample_row.grammar, token) && allows(args, sample_row.mask, token);
        work[token] = !allowed ? minus_infinity() : sample_row.temperature > 0 ? logit / sample_row.temperature : logit;
    };
    const int fed = sample_row.fed == NONE ? NONE : int(args.words[sample_row.fed]);
    const auto apply = [&](Edit edit) {
        const int count = edit.in_output + (edit.token == fed);
        float logit = raw[edit.token] + edit.bias;
        if ((edit.in_prompt || count) && logit > minus_infinity()) {
            logit = fminf(fmaxf(logit > 0 ? logit / sample_row.repetition : logit * sample_row.repetition, -1e30f), 1e30f);
        }
        store(edit.token, count ? logit - (sample_row.frequency * count + sample_row.presence) : logit);
    };
    each_token(raw, args.vocabulary, store);
    __syncthreads();
    // The token's own edit, if it has one, replaces this.
    if (fed != NONE && threadIdx.x == 0) apply({u32(fed), 0, 0, 0});
    __syncthreads();
    for (int i = threadIdx.x; i < sample_row.edit_count; i += THREADS) {
        apply(reinterpret_cast<const Edit*>(args.words + sample_row.edits)[i]);
    }
    __syncthreads();
    u64 best = 0;
    each_token(work, args.vocabulary, [&](int token, float logit) { best = max(best, key_of(logit, token)); });
    return block_greatest(best);
}

extern "C" __global__ __launch_bounds__(THREADS) void sample(const SampleArgs args) {
    const DeviceSampleRow& sample_row = args.sample_rows[blockIdx.x];
    if (!sample_row.live) return;
    const int vocabulary = args.vocabulary;
    const float* raw = args.logits + u64(sample_row.row) * vocabulary;
    float* work = args.work + u64(blockIdx.x) * vocabulary;
    DeviceSampledToken* sampled = reinterpret_cast<DeviceSampledToken*>(args.results + sample_row.sampled);
    const auto decide = [&](int token) {
        if (threadIdx.x != 0) return;
        sampled->token = token;
        // Even a failed draw may be fed to one more step.
        if (sample_row.given == NONE) args.sampled_id[sample_row.sampled_id] = max(token, 0);
    };

    u64 best_key = 0;
    each_token(raw, vocabulary, [&](int token, float logit) {
        best_key = max(best_key, fabsf(logit) < -minus_infinity() ? key_of(logit, token) : ~0ull);
    });
    best_key = block_greatest(best_key);
    if (best_key == ~0ull) return decide(NOT_FINITE);
    const float raw_best = raw[token_of(best_key)];

    const bool edited = sample_row.edit_count > 0 || sample_row.fed != NONE;
    const bool adjusted = sample_row.grammar != NONE || sample_row.mask != NONE || edited || sample_row.temperature > 0;
    if (adjusted) best_key = adjust(args, sample_row, raw, work);
    int token = sample_row.given == NONE ? token_of(best_key) : sample_row.given;
    const float best = adjusted ? work[token_of(best_key)] : raw_best;
    if (best == minus_infinity()) return decide(ALL_BANNED);

    if (sample_row.temperature > 0) {
        // Minus zero plus zero has a greater key than it had.
        u64 floor = min(best_key, key_of(best + sample_row.log_min_p, ~0u));
        if (sample_row.top_k != NONE) floor = cut<false>(work, vocabulary, floor, sample_row.top_k);
        if (sample_row.top_p < 1) floor = cut<true>(work, vocabulary, floor, 0, sample_row.top_p, best);
        token = draw(work, vocabulary, floor, best, sample_row.uniform);
        if (sample_row.processed) {
            each_token(work, vocabulary, [&](int id, float logit) {
                if (key_of(logit, id) < floor) work[id] = minus_infinity();
            });
            __syncthreads();
        }
    }
    decide(token);
    if (sample_row.alternatives == NONE) return;
    const bool processed = adjusted && sample_row.processed, restricted = !processed && sample_row.grammar != NONE;
    const float row_max = processed ? best : restricted ? restrict_to_grammar(args, sample_row, raw, work) : raw_best;
    score(args, sample_row, processed || restricted ? work : raw, row_max, token, sampled);
}
