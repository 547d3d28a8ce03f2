// Samples and scores tokens. blockIdx.x is a row of logits, with settings of its own.
//
// Nothing is sorted. Each token has a 64-bit key, its logit and then its id, so every filter is a lowest key to keep,
// which a radix search finds. Probabilities are summed as integers, so no result depends on the order in which threads
// arrive.
//
// The blocks of a row share out its groups of tokens, apply masks and penalties, and note each group's best key. The
// last to finish does the rest, and reads only the groups whose best token is still in question.
#include "common.cuh"

constexpr int THREADS = LOGIT_GROUPS;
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
    // Padded, since it is written by columns.
    u64 group_masses[WARP][WARP + 1];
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

DEVICE float logit_of(u64 key) { return __uint_as_float(u32(key >> 32) ^ (key >> 63 ? 0x80000000u : ~0u)); }
DEVICE int token_of(u64 key) { return ~u32(key) >> ID_SHIFT; }

// The best token has 2^40.
DEVICE u64 mass_of(float logit, float best) { return u64(fast_exp2((logit - best) * LOG2_E) * 0x1p40f); }

// A warp has every 32nd group, since the likely tokens of a real vocabulary lie together.
DEVICE int group_of(int lane) { return lane * WARP + threadIdx.x / WARP; }

struct Row {
    const float* logits;
    int vocabulary, group_size;
    // Of this thread's group, or 0 if it is empty.
    u64 best_key;

    // A warp visits the tokens of a group, with several loads in flight.
    template <class Visit> DEVICE void each_in_group(int group, Visit visit) const {
        constexpr int LOADS = 8;
        const int end = min((group + 1) * group_size, vocabulary);
#pragma unroll 1
        for (int first = group * group_size + threadIdx.x % WARP; first < end; first += LOADS * WARP) {
            float loaded[LOADS];
#pragma unroll
            for (int i = 0; i < LOADS; ++i) loaded[i] = first + i * WARP < end ? logits[first + i * WARP] : 0.0f;
#pragma unroll
            for (int i = 0; i < LOADS; ++i) {
                if (first + i * WARP < end) visit(first + i * WARP, loaded[i]);
            }
        }
    }

    // Visits those of the warp's groups that reach `floor`, each by the lane that has it.
    template <class Visit> DEVICE void each_group(u64 floor, Visit visit) const {
#pragma unroll 1
        for (u32 left = __ballot_sync(ALL_LANES, best_key >= max(floor, 1ull)); left; left &= left - 1)
            visit(__ffs(left) - 1);
    }

    // The block visits the tokens from the key `floor` up, and some others.
    template <class Visit> DEVICE void each_token(u64 floor, Visit visit) const {
        each_group(floor, [&](int lane) { each_in_group(group_of(lane), visit); });
    }
};

// The sum over this lane and those before it.
DEVICE u64 lanes_scan(u64 x) {
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
        const u64 earlier = __shfl_up_sync(ALL_LANES, x, step);
        if (threadIdx.x % WARP >= step) x += earlier;
    }
    return x;
}

// Over the lanes that are multiples of `apart` from this one.
DEVICE u64 lanes_greatest(u64 x, int apart = 1) {
    for (int step = WARP / 2; step >= apart; step /= 2) x = max(x, __shfl_xor_sync(ALL_LANES, x, step));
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
template <bool BY_MASS> DEVICE u64 cut(const Row& row, u64 floor, u64 need, float share = 0, float best = 0) {
    if (!BY_MASS && need <= LOGIT_GROUPS) {
        // The groups fall into at least `need` sets, and the worst of the sets' best tokens has that many from it up.
        const int sets_in_warp = 1 << (32 - __clz(int(need - 1) / WARP));
        floor = max(floor, ~block_greatest(~lanes_greatest(row.best_key, sets_in_warp)));
    }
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
        row.each_token(max(floor, prefix), [&](int token, float logit) {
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

// The token at which the cumulative mass, in the order of ids, passes `uniform`.
DEVICE int sample_token(const Row& row, u64 floor, float best, u64 uniform) {
    const auto kept_mass = [&](int token, float logit) {
        return key_of(logit, token) >= floor ? mass_of(logit, best) : 0;
    };
    u64 own = 0;
    row.each_group(floor, [&](int lane) {
        u64 mass = 0;
        row.each_in_group(group_of(lane), [&](int token, float logit) { mass += kept_mass(token, logit); });
        mass = __shfl_sync(ALL_LANES, lanes_scan(mass), WARP - 1);
        if (lane == threadIdx.x % WARP) own = mass;
    });
    scratch.group_masses[threadIdx.x % WARP][threadIdx.x / WARP] = own;
    __syncthreads();

    // Each thread has one of the candidates, in their order. Returns the one in which the target lies, if any.
    u64 target = 0;
    const auto find = [&](u64 mass, bool is_first) {
        const Sums sums = block_sums(mass);
        if (is_first) target = __umul64hi(uniform, sums.total);
        if (target >= sums.total) return target -= sums.total, NONE;
        if (sums.before <= target && target < sums.before + mass)
            scratch.found_bin = threadIdx.x, scratch.found_before = sums.before;
        __syncthreads();
        return target -= scratch.found_before, int(scratch.found_bin);
    };
    const int begin = find(scratch.group_masses[threadIdx.x / WARP][threadIdx.x % WARP], true) * row.group_size;
    const int end = min(begin + row.group_size, row.vocabulary);
#pragma unroll 1
    for (int first = begin; first < end; first += THREADS) {
        const int token = first + threadIdx.x,
                  found = find(token < end ? kept_mass(token, row.logits[token]) : 0, false);
        if (found != NONE) return first + found;
    }
    return end - 1;
}

DEVICE void score(const SampleArgs& args, const DeviceSampleRow& settings, const Row& row, int chosen,
                  DeviceSampledToken* sampled) {
    const float own = row.logits[chosen], best = logit_of(block_greatest(row.best_key));
    u64 mass = 0, better = 0;
    row.each_token(0, [&](int, float logit) { mass += mass_of(logit, best), better += logit > own; });
    if (threadIdx.x == 0) scratch.listed = 0;
    mass = block_sums(mass).total, better = block_sums(better).total;
    if (threadIdx.x == 0) *sampled = {mass, chosen, own, best, u32(better) + 1};

    Alternative* alternatives = reinterpret_cast<Alternative*>(sampled + 1);
    if (settings.listed != NONE) {
        for (int i = threadIdx.x; i < settings.alternatives; i += THREADS) {
            const int token = args.words[settings.listed + i];
            alternatives[i] = {token, row.logits[token]};
        }
    } else if (settings.alternatives > 0) {
        const u64 floor = cut<false>(row, 0, settings.alternatives);
        row.each_token(floor, [&](int token, float logit) {
            if (key_of(logit, token) >= floor) alternatives[atomicAdd(&scratch.listed, 1)] = {token, logit};
        });
    }
}

DEVICE bool allows(const SampleArgs& args, int mask, int token) {
    return mask == NONE || args.words[mask + token / 32] >> token % 32 & 1;
}

// Writes a row to `work` without the tokens that it does not `keep`.
template <class Keep> DEVICE Row restricted(const Row& row, float* work, Keep keep) {
    Row rest = {work, row.vocabulary, row.group_size, 0};
    __syncthreads();
    row.each_group(0, [&](int lane) {
        u64 best = 0;
        row.each_in_group(group_of(lane), [&](int token, float logit) {
            work[token] = logit = keep(token, logit) ? logit : minus_infinity();
            best = max(best, key_of(logit, token));
        });
        best = lanes_greatest(best);
        if (lane == threadIdx.x % WARP) rest.best_key = best;
    });
    __syncthreads();
    return rest;
}

// Finds the best keys of this block's groups. If the row is `adjusted`, it writes their part of the row to sample from.
DEVICE void adjust(const SampleArgs& args, const DeviceSampleRow& settings, bool adjusted, const Row& raw, float* work,
                   ulonglong2* maxima) {
    const int groups = (raw.vocabulary + raw.group_size - 1) / raw.group_size;
    const int first = groups * blockIdx.y / gridDim.y, end = groups * (blockIdx.y + 1) / gridDim.y;
    const auto store = [&](int token, float logit) {
        const bool allowed = allows(args, settings.grammar, token) && allows(args, settings.mask, token);
        work[token] = !allowed ? minus_infinity() : settings.temperature > 0 ? logit / settings.temperature : logit;
    };
    const auto find_best = [&](const Row& row, bool is_raw) {
#pragma unroll 1
        for (int group = first + threadIdx.x / WARP; group < end; group += THREADS / WARP) {
            u64 best = 0;
            row.each_in_group(group, [&](int token, float logit) {
                best = max(best, is_raw && !(fabsf(logit) < -minus_infinity()) ? ~0ull : key_of(logit, token));
                if (is_raw && adjusted) store(token, logit);
            });
            best = lanes_greatest(best);
            if (threadIdx.x % WARP == 0) (is_raw ? maxima[group].x : maxima[group].y) = best;
        }
    };
    find_best(raw, true);
    if (!adjusted) return;

    const int uncounted = settings.fed_count + settings.accepted_count;
    const auto fed = [&](int i) {
        return args.words[i < settings.fed_count ? settings.fed + i : settings.accepted + i - settings.fed_count];
    };
    const auto apply = [&](Edit edit) {
        if (edit.token < first * raw.group_size || edit.token >= min(end * raw.group_size, raw.vocabulary)) return;
        int count = edit.uses / 2;
#pragma unroll 1
        for (int i = 0; i < uncounted; ++i) count += fed(i) == edit.token;
        float logit = raw.logits[edit.token] + edit.bias;
        if ((edit.uses || count) && logit > minus_infinity()) {
            logit = fminf(fmaxf(logit > 0 ? logit / settings.repetition : logit * settings.repetition, -1e30f), 1e30f);
        }
        store(edit.token, count ? logit - (settings.frequency * count + settings.presence) : logit);
    };
    __syncthreads();
    // Each pass knows more of a token than the one before, and replaces its result.
    if (threadIdx.x < uncounted) apply({fed(threadIdx.x), 0, 0});
    __syncthreads();
    for (int i = threadIdx.x; i < settings.history_count; i += THREADS) {
        const HistoryEntry entry = reinterpret_cast<const HistoryEntry*>(args.words + settings.history)[i];
        apply({entry.token, 0, entry.uses});
    }
    __syncthreads();
    for (int i = threadIdx.x; i < settings.edit_count; i += THREADS) {
        apply(reinterpret_cast<const Edit*>(args.words + settings.edits)[i]);
    }
    __syncthreads();
    find_best({work, raw.vocabulary, raw.group_size}, false);
}

extern "C" __global__ __launch_bounds__(THREADS) void sample(const SampleArgs args) {
    launch_dependents();
    const DeviceSampleRow& settings = args.sample_rows[blockIdx.x];
    const bool is_live = settings.live;
    wait_for_dependencies();
    if (!is_live) return;
    Row raw = {args.logits + u64(settings.row) * args.vocabulary, args.vocabulary, args.group_size, 0};
    float* work = args.work + u64(blockIdx.x) * args.vocabulary;
    ulonglong2* maxima = args.maxima + blockIdx.x * LOGIT_GROUPS;
    const bool edited = settings.edit_count + settings.history_count + settings.fed_count > 0;
    const bool adjusted = settings.grammar != NONE || settings.mask != NONE || edited || settings.temperature > 0;
    adjust(args, settings, adjusted, raw, work, maxima);
    if (!arrives_last(args.counters + blockIdx.x, gridDim.y)) return;

    DeviceSampledToken* sampled = reinterpret_cast<DeviceSampledToken*>(args.results + settings.sampled);
    const auto decide = [&](int token) {
        if (threadIdx.x != 0) return;
        sampled->token = token;
        if (settings.given != NONE) return;
        const bool is_draft = settings.draft != NONE && token >= 0 && args.words[settings.draft] == token;
        // Even a failed sample may be fed to one more step.
        args.sampled_id[settings.sampled_id] = max(token, 0) | (is_draft ? DRAFT_IS_RIGHT : 0);
    };
    const int group = group_of(threadIdx.x % WARP);
    const ulonglong2 own = group * args.group_size < args.vocabulary ? maxima[group] : ulonglong2{};
    raw.best_key = own.x;
    u64 best_key = block_greatest(own.x), floor = 0;
    if (best_key == ~0ull) return decide(NOT_FINITE);
    Row row = raw;
    if (adjusted) row.logits = work, row.best_key = own.y, best_key = block_greatest(own.y);
    int token = settings.given == NONE ? token_of(best_key) : settings.given;
    const float best = logit_of(best_key);
    if (best == minus_infinity()) return decide(ALL_BANNED);

    if (settings.temperature > 0) {
        // Minus zero plus zero has a greater key than it had.
        floor = min(best_key, key_of(best + settings.log_min_p, ~0u));
        if (settings.top_k != NONE) floor = cut<false>(row, floor, settings.top_k);
        if (settings.top_p < 1) floor = cut<true>(row, floor, 0, settings.top_p, best);
        token = sample_token(row, floor, best, settings.uniform);
    }
    decide(token);
    if (settings.alternatives == NONE) return;
    // Raw scores reflect the grammar, and processed ones the filters.
    const bool processed = adjusted && settings.processed;
    if (!processed) row = raw;
    if (processed || settings.grammar != NONE) {
        row = restricted(row, work, [&](int id, float logit) {
            return processed ? key_of(logit, id) >= floor : allows(args, settings.grammar, id);
        });
    }
    score(args, settings, row, token, sampled);
}
