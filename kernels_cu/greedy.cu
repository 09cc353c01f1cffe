// Greedy rounding and local search: a solver by themselves, and the last two steps of TSENOR.
#include "thread_group.cuh"

// Scores lie in [0, 1], so a swap's gain plus 2 is positive, and then floats order like their bits.
constexpr int BARRED = -1;

// The N-th best of the member's row (or column), among the cells that clear the crossing lines' bars.
template <bool ROW, int N, int M>
__device__ __forceinline__ u32 raise_bar(const ThreadGroup<M>& group, Square<u32, M> keys, Lines<u32, M>& bars, u32 crossing_bar) {
    u32 line[M], crossing[M];
    group.exchange(crossing, crossing_bar, bars);
    group.template get_line<ROW>(line, keys);
#pragma unroll
    for (int k = 0; k < M; ++k) line[k] = line[k] >= crossing[k] ? line[k] : 0;
    return cut<N>(line).above;
}

// Take cells in falling order while their row and column have room, without sorting them. Rows propose their
// N best cells that no column has refused, and columns refuse all but their N best proposals. When rows and
// columns rank by the same keys, this ends at the greedy choice. Return the rows that the member's column keeps.
template <int N, int M>
__device__ __forceinline__ Bits<M> round_greedily(const ThreadGroup<M>& group, Square<u32, M> keys, Lines<u32, M>& bars) {
    u32 row_bar, column_bar = 0, previous;
    do {
        previous = column_bar;
        row_bar = raise_bar<true, N>(group, keys, bars, column_bar);
        column_bar = raise_bar<false, N>(group, keys, bars, row_bar);
    } while (group.any_in_step(column_bar != previous));

    u32 column[M], row_bars[M];
    group.exchange(row_bars, row_bar, bars);
    group.template get_line<false>(column, keys);
    Bits<M> kept = 0;
#pragma unroll
    for (int i = 0; i < M; ++i) kept |= Bits<M>(column[i] >= max(row_bars[i], column_bar)) << i;
    return kept;
}

// Add one cell a step, directly or by the best swap, until the rows are full.
template <int N, int M>
__device__ __forceinline__ void local_search(const ThreadGroup<M>& group, Square<float, M> scores, Bits<M>& kept) {
    float column[M];
    group.template get_line<false>(column, scores);
    int missing = 0;  // from the member's row
#pragma unroll
    for (int i = 0; i < M; ++i) {
        const int count = count_bits(group.ballot(kept >> i & 1));
        if (group.member == i) missing = N - count;
    }
    while (group.any_in_step(missing > 0)) {
        const Bits<M> short_rows = group.ballot(missing > 0);
        const int i = lowest_bit(short_rows), j = lowest_bit(group.ballot(count_bits(kept) < N));
        const bool unused = group.real && !(kept >> i & 1), free = unused && count_bits(kept) < N;
        const bool direct = group.ballot(free) != 0;

        // Swap: add (i, q) and (p, j), drop (p, q). Member q finds its best p.
        const float score = scores[i][group.member];
        const Bits<M> movable = kept & ~group.from_member(kept, j);
        int gain = BARRED, p = 0;
#pragma unroll
        for (int row = 0; row < M; ++row) {
            const int other = __float_as_int(score - column[row] + (scores[row][j] + 2));
            if (movable >> row & 1 && other > gain) gain = other, p = row;
        }
        const int q = group.best_member(direct ? (free ? __float_as_int(score) : BARRED) : (unused ? gain : BARRED));
        p = group.from_member(p, q);
        if (short_rows) {
            if (group.member == q) kept ^= Bits<M>(1) << i;
            if (!direct && (group.member == q || group.member == j)) kept ^= Bits<M>(1) << p;
            missing -= group.member == i;
        }
    }
}

// The rows that the member's column keeps, given its column of priorities.
template <int N, int M>
__device__ __forceinline__ Bits<M> round_and_search(const ThreadGroup<M>& group, const float (&priority)[M], Square<float, M> scores) {
    __shared__ Squares<u32, M> key_squares;
    __shared__ Lines<u32, M> bars;
    // Keys order like the priorities, and their low bits rank equal cells by their diagonal.
    u32 keys[M];
#pragma unroll
    for (int i = 0; i < M; ++i) keys[i] = (__float_as_uint(priority[i]) << 1 & -u32(WIDTH<M>)) | (M - 1 - group.diagonal(i));
    group.put_column(key_squares + group.first, keys);
    Bits<M> kept = round_greedily<N>(group, key_squares + group.first, bars);
    local_search<N>(group, scores, kept);
    return kept;
}

// The group's block in shared memory, scaled to a maximum of 1.
template <class T, int M>
__device__ __forceinline__ Square<float, M> load_score_square(const T* w, const Matrices& shape, const Patch& block, const ThreadGroup<M>& group, u64* first_bad) {
    __shared__ Squares<float, M> squares;
    float column[M];
    load_scores(column, w, shape, block, group, 1.0f, first_bad);
    group.put_column(squares + group.first, column);
    return squares + group.first;
}

template <class T, int N, int M>
__global__ void __launch_bounds__(THREADS<M>, MIN_BLOCKS<M>) greedy(const T* __restrict__ w, Matrices shape, bool* __restrict__ mask, u64* first_bad) {
    const ThreadGroup<M> group;
    const Patch block = locate<M, M>(shape, group.block_number());
    const Square<float, M> scores = load_score_square(w, shape, block, group, first_bad);
    float priority[M];
    group.template get_line<false>(priority, scores);
    store_mask<M>(mask, shape, block, group.member, round_and_search<N>(group, priority, scores));
}
