// Order statistics of a line held in registers.
#include "common.cuh"

// Batcher's odd-even merge of two sorted runs of RUN values, from the pass that compares GAP apart.
template <int FIRST, int COUNT, int RUN, int GAP, class Value, int M>
__device__ __forceinline__ void merge_runs(Value (&line)[M]) {
#pragma unroll
    for (int low = GAP % RUN; low + GAP < COUNT; ++low) {
        if ((low - GAP % RUN) / GAP % 2 == 0 && low / (2 * RUN) == (low + GAP) / (2 * RUN)) {
            const Value left = line[FIRST + low], right = line[FIRST + low + GAP];
            line[FIRST + low] = max(left, right);
            line[FIRST + low + GAP] = min(left, right);
        }
    }
    if constexpr (GAP > 1) merge_runs<FIRST, COUNT, RUN, GAP / 2>(line);
    else if constexpr (2 * RUN < COUNT) merge_runs<FIRST, COUNT, 2 * RUN, 2 * RUN>(line);
}

// The RANK-th largest of a line whose halves are each in falling order.
template <int RANK, class Value, int M> __device__ __forceinline__ Value ranked(const Value (&line)[M]) {
    constexpr int HALF = M / 2, FEWEST = RANK > M - HALF ? RANK - (M - HALF) : 0, MOST = RANK < HALF ? RANK : HALF;
    // The best RANK are some of the first half's best and the rest from the second's.
    const auto worst_of = [&](int some) {
        if (some == 0) return line[HALF + RANK - 1];
        return some == RANK ? line[RANK - 1] : min(line[some - 1], line[HALF + RANK - some - 1]);
    };
    Value best = worst_of(FEWEST);
#pragma unroll
    for (int some = FEWEST + 1; some <= MOST; ++some) best = max(best, worst_of(some));
    return best;
}

template <class Value> struct Cut { Value above, below; };

// The N-th and (N+1)-th largest of a line, which is left in disorder. The compiler drops unused comparisons.
template <int N, class Value, int M> __device__ __forceinline__ Cut<Value> cut(Value (&line)[M]) {
    static_assert(0 < N && N < M);
    merge_runs<0, M / 2, 1, 1>(line);
    merge_runs<M / 2, M - M / 2, 1, 1>(line);
    return {ranked<N>(line), ranked<N + 1>(line)};
}
