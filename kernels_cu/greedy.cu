// Greedy rounding and local search: a solver by themselves, and the last two steps of TSENOR.
#include "teams.cuh"

// Scores lie in [0, 1], so a swap's gain plus 2 is positive, and then floats order like their bits.
constexpr int BARRED = -1;

// The N-th best of the member's row (or column), among the cells that clear the crossing lines' bars.
template <bool ROW, int N, int M>
__device__ __forceinline__ u32 raise_bar(const Team<M>& team, Square<u32, M> keys, Lines<u32, M>& bars, u32 crossing_bar) {
    u32 line[M], crossing[M];
    team.exchange(crossing, crossing_bar, bars);
    team.template get_line<ROW>(line, keys);
#pragma unroll
    for (int k = 0; k < M; ++k) line[k] = line[k] >= crossing[k] ? line[k] : 0;
    return cut<N>(line).above;
}

// Take cells in falling order while their row and column have room, without sorting them. Rows propose their
// N best cells that no column has refused, and columns refuse all but their N best proposals. When rows and
// columns rank by the same keys, this ends at the greedy choice. Return the rows that the member's column keeps.
template <int N, int M>
__device__ __forceinline__ Bits<M> round_greedily(const Team<M>& team, Square<u32, M> keys, Lines<u32, M>& bars) {
    u32 row_bar, column_bar = 0, previous;
    do {
        previous = column_bar;
        row_bar = raise_bar<true, N>(team, keys, bars, column_bar);
        column_bar = raise_bar<false, N>(team, keys, bars, row_bar);
    } while (team.any_in_step(column_bar != previous));

    u32 column[M], row_bars[M];
    team.exchange(row_bars, row_bar, bars);
    team.template get_line<false>(column, keys);
    Bits<M> kept = 0;
#pragma unroll
    for (int i = 0; i < M; ++i) kept |= Bits<M>(column[i] >= max(row_bars[i], column_bar)) << i;
    return kept;
}

// Add one cell a step, directly or by the best swap, until the rows are full.
template <int N, int M>
__device__ __forceinline__ void local_search(const Team<M>& team, Square<float, M> scores, Bits<M>& kept) {
    float column[M];
    team.template get_line<false>(column, scores);
    int missing = 0;  // from the member's row
#pragma unroll
    for (int i = 0; i < M; ++i) {
        const int count = count_bits(team.ballot(kept >> i & 1));
        if (team.member == i) missing = N - count;
    }
    while (team.any_in_step(missing > 0)) {
        const Bits<M> short_rows = team.ballot(missing > 0);
        const int i = lowest_bit(short_rows), j = lowest_bit(team.ballot(count_bits(kept) < N));
        const bool unused = team.real && !(kept >> i & 1), free = unused && count_bits(kept) < N;
        const bool direct = team.ballot(free) != 0;

        // Swap: add (i, q) and (p, j), drop (p, q). Member q finds its best p.
        const float score = scores[i][team.member];
        const Bits<M> movable = kept & ~team.from_member(kept, j);
        int gain = BARRED, p = 0;
#pragma unroll
        for (int row = 0; row < M; ++row) {
            const int other = __float_as_int(score - column[row] + (scores[row][j] + 2));
            if (movable >> row & 1 && other > gain) gain = other, p = row;
        }
        const int q = team.best_member(direct ? (free ? __float_as_int(score) : BARRED) : (unused ? gain : BARRED));
        p = team.from_member(p, q);
        if (short_rows) {
            if (team.member == q) kept ^= Bits<M>(1) << i;
            if (!direct && (team.member == q || team.member == j)) kept ^= Bits<M>(1) << p;
            missing -= team.member == i;
        }
    }
}

// The rows that the member's column keeps, given its column of priorities.
template <int N, int M>
__device__ __forceinline__ Bits<M> round_and_search(const Team<M>& team, const float (&priority)[M], Square<float, M> scores) {
    __shared__ Squares<u32, M> key_squares;
    __shared__ Lines<u32, M> bars;
    // Keys order like the priorities, and their low bits rank equal cells by their diagonal.
    u32 keys[M];
#pragma unroll
    for (int i = 0; i < M; ++i) keys[i] = (__float_as_uint(priority[i]) << 1 & -u32(WIDTH<M>)) | (M - 1 - team.diagonal(i));
    team.put_column(key_squares + team.first, keys);
    Bits<M> kept = round_greedily<N>(team, key_squares + team.first, bars);
    local_search<N>(team, scores, kept);
    return kept;
}

// The team's block in shared memory, scaled to a maximum of 1.
template <class T, int M>
__device__ __forceinline__ Square<float, M> load_score_square(const T* w, const Matrices& shape, const Patch& block, const Team<M>& team, u64* first_bad) {
    __shared__ Squares<float, M> squares;
    float column[M];
    load_scores(column, w, shape, block, team, 1.0f, first_bad);
    team.put_column(squares + team.first, column);
    return squares + team.first;
}

template <class T, int N, int M>
__global__ void __launch_bounds__(THREADS<M>, MIN_BLOCKS<M>) greedy(const T* __restrict__ w, Matrices shape, bool* __restrict__ mask, u64* first_bad) {
    const Team<M> team;
    const Patch block = locate<M, M>(shape, team.block_number());
    const Square<float, M> scores = load_score_square(w, shape, block, team, first_bad);
    float priority[M];
    team.template get_line<false>(priority, scores);
    store_mask<M>(mask, shape, block, team.member, round_and_search<N>(team, priority, scores));
}
