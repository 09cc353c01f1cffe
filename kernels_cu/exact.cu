// The exact solver: price sweeps, then shortest augmenting paths.
#include "thread_group.cuh"

// nmsparse/_core/scores.py derives these.
constexpr float SCORE_CEILING = 535822336.0f;
constexpr float TOLERANCE = 7e-7f;
constexpr int MIN_NOISE = 8;
constexpr float LONE_OUTLIER = 1.03125f;
constexpr int CLAMP = 2048;
constexpr int ZOOM = 65536;
constexpr int ZOOMED_NOISE = 64;

// A sweep costs about a third of a path, and groups that share a warp wait for each other's paths.
constexpr int SWEEPS = 5;
constexpr int NO_MOVE = -(1 << 29);  // below the gain of any move
constexpr u32 UNREACHED = ~0u;

template <int M> struct Workspace {
    Squares<int, M> scores;
    Lines<int, M> prices;
    Lines<Bits<M>, M> rows;
};

// In 1024ths of the noise. It solves an all-equal block at once.
__device__ __forceinline__ int diagonal_noise(int diagonal) {
    const u64 hash = u32((diagonal + 1) * 0x9E3779B1u);
    return (hash * hash >> 24) % 1024;
}

template <int M>
__device__ __forceinline__ void quantise(const ThreadGroup<M>& group, Workspace<M>& work, const float (&magnitudes)[M], int noise) {
    work.prices.at[threadIdx.x] = noise * diagonal_noise(group.member) >> 10;
    group.sync();
    int column[M];
#pragma unroll
    for (int i = 0; i < M; ++i) column[i] = int(magnitudes[i]) + work.prices.at[group.first + group.diagonal(i)];
    group.put_column(work.scores + group.first, column);
}

// The member's row (or column) of scores, less the price that each crossing line's member passes.
template <bool ROW, int M>
__device__ __forceinline__ void priced_line(int (&line)[M], const ThreadGroup<M>& group, Workspace<M>& work, int price) {
    int crossing[M];
    group.exchange(crossing, price, work.prices);
    group.template get_line<ROW>(line, work.scores + group.first);
#pragma unroll
    for (int k = 0; k < M; ++k) line[k] -= crossing[k];
}

// The price halfway between the line's N-th and (N+1)-th best.
template <bool ROW, int N, int M>
__device__ __forceinline__ int price_line(const ThreadGroup<M>& group, Workspace<M>& work, int crossing) {
    int line[M];
    priced_line<ROW>(line, group, work, crossing);
    const Cut<int> pair = cut<N>(line);
    return (pair.above >> 1) + (pair.below >> 1);
}

// Keep each row's N best at the column prices v. Return the rows that the member's column keeps.
template <int N, int M> __device__ __forceinline__ Bits<M> keep_best(const ThreadGroup<M>& group, Workspace<M>& work, int v) {
    int line[M], sorted[M];
    priced_line<true>(line, group, work, v);
#pragma unroll
    for (int j = 0; j < M; ++j) sorted[j] = line[j];
    const int bound = cut<N>(sorted).above;
    Bits<M> columns = 0, tied = 0;
#pragma unroll
    for (int j = 0; j < M; ++j) {
        columns |= Bits<M>(line[j] >= bound) << j;
        tied |= Bits<M>(line[j] == bound) << j;
    }
    // Ties at the bound kept too many. Each row sheds from its own diagonal on, which spreads the load.
    while (count_bits(columns) > N) {
        const Bits<M> ahead = tied >> group.member << group.member, shed = Bits<M>(1) << lowest_bit(ahead ? ahead : tied);
        columns ^= shed;
        tied ^= shed;
    }
    Bits<M> rows[M], kept = 0;
    group.exchange(rows, columns, work.rows);
#pragma unroll
    for (int i = 0; i < M; ++i) kept |= (rows[i] >> group.member & 1) << i;
    return kept;
}

// Dijkstra over columns, from `source` to the nearest of `goals`, which it returns. It raises the prices on
// the way and leaves each column's predecessor in `parent`.
template <int M>
__device__ __forceinline__ int shortest_path(const ThreadGroup<M>& group, Square<int, M> scores, const int (&column)[M],
                                             Bits<M> kept, int source, Bits<M> goals, int& v, int& parent) {
    u32 distance = group.member == source ? 0 : UNREACHED, reach = 0;
    bool settled = !group.real;
    int j = source;
    while (group.any_in_step(!(goals >> j & 1))) {
        const bool searching = !(goals >> j & 1);
        // The best gain, over the rows that keep column j, of moving that cell to this member's column.
        const Bits<M> movable = group.from_member(kept, j) & ~kept;
        int gain = NO_MOVE;
#pragma unroll
        for (int i = 0; i < M; ++i) {
            const int leaving = scores[i][j];
            if (movable >> i & 1) gain = max(gain, column[i] - leaving);
        }
        const u32 through = reach + u32(v) - u32(group.from_member(v, j)) - u32(gain);
        if (searching && movable && through < distance) distance = through, parent = j;
        settled |= group.member == j;

        const u32 open = settled ? UNREACHED : distance, nearest = ~group.largest(~open);
        const Bits<M> next = group.ballot(open == nearest);
        if (searching) reach = nearest, j = lowest_bit(next & goals ? next & goals : next);
    }
    if (group.real) v += int(reach - min(distance, reach));
    return j;
}

// Move cells from overfull columns to short ones, each along a cheapest path.
template <int N, int M>
__device__ __forceinline__ void mend(const ThreadGroup<M>& group, Square<int, M> scores, Bits<M>& kept, int& v) {
    while (group.any_in_step(count_bits(kept) > N)) {
        const Bits<M> over = group.ballot(count_bits(kept) > N), wanting = group.ballot(count_bits(kept) < N);
        int column[M], parent = 0;
        group.template get_line<false>(column, scores);
        // A group with nothing left to mend finds its goal at its source.
        const int source = lowest_bit(over);
        int k = shortest_path(group, scores, column, kept, source, over ? wanting : 1, v, parent);
        while (group.any_in_step(k != source)) {
            const int j = group.from_member(parent, k);
            const Bits<M> movable = group.from_member(kept, j) & ~group.from_member(kept, k);
            const int i = group.best_member(movable >> group.member & 1 ? scores[group.member][k] - scores[group.member][j] : NO_MOVE);
            if (k != source) {
                if (group.member == j || group.member == k) kept ^= Bits<M>(1) << i;
                k = j;
            }
        }
    }
}

// Replace the magnitudes by their reduced costs, clamped and enlarged.
template <int N, int M>
__device__ __forceinline__ void magnify(float (&magnitudes)[M], const ThreadGroup<M>& group, Workspace<M>& work, int v) {
    int u[M];
    group.exchange(u, price_line<true, N>(group, work, v), work.prices);
#pragma unroll
    for (int i = 0; i < M; ++i) {
        const int whole = int(magnitudes[i]), reduced = min(max(whole - u[i] - v, -CLAMP), CLAMP);
        magnitudes[i] = (float(reduced + CLAMP) + (magnitudes[i] - float(whole))) * ZOOM;
    }
}

// The member's column of scores in [-1, 1], spread over the solver's range.
template <int M>
__device__ __forceinline__ void load_signed(float (&scores)[M], const float* w, const Matrices& shape, const Patch& block, int member) {
    const int height = member < block.length ? block.height : 0;
    i64 at = block.source + member * shape.column_stride;
#pragma unroll
    for (int i = 0; i < M; ++i, at += shape.row_stride) scores[i] = i < height ? w[at] * (SCORE_CEILING / 2) : 0;
}

template <class T, int N, int M, bool SIGNED = false>
__global__ void __launch_bounds__(THREADS<M>, MIN_BLOCKS<M>) exact(const T* __restrict__ w, Matrices shape, bool* __restrict__ mask, u64* first_bad) {
    __shared__ Workspace<M> work;
    const ThreadGroup<M> group;
    const Patch block = locate<M, M>(shape, group.block_number());

    float magnitudes[M], total = 0;
    if constexpr (SIGNED) load_signed(magnitudes, w, shape, block, group.member);
    else load_scores(magnitudes, w, shape, block, group, SCORE_CEILING, first_bad);
#pragma unroll
    for (int i = 0; i < M; ++i) total += magnitudes[i];
    total = group.reduce(total, [](float a, float b) { return a + b; });
    constexpr float NOISE_SHARE = TOLERANCE / ((N < M - N ? N : M - N) * M);
    const int noise = SIGNED ? MIN_NOISE : int(fmaxf(total * (float(N) / M), SCORE_CEILING) * NOISE_SHARE);
    const bool coarse = SIGNED || ((noise < MIN_NOISE || total < LONE_OUTLIER * SCORE_CEILING) && total > 0);

    // A second pass, on magnified reduced costs, serves blocks in which a few entries dwarf the rest.
    Bits<M> result = 0;
#pragma unroll 1
    for (bool zoomed = false;; zoomed = true) {
        quantise(group, work, magnitudes, zoomed ? ZOOMED_NOISE : max(noise, MIN_NOISE));
        int v = 0;
#pragma unroll 1
        for (int sweep = 0; sweep < SWEEPS; ++sweep) {
            v = price_line<false, N>(group, work, price_line<true, N>(group, work, v));
            v -= group.from_member(v, 0);  // Only differences matter; this keeps the prices within 32 bits.
        }
        Bits<M> kept = keep_best<N>(group, work, v);
        mend<N>(group, work.scores + group.first, kept, v);
        if (coarse || !zoomed) result = kept;
        if (zoomed || !group.any_in_step(coarse)) break;
        magnify<N>(magnitudes, group, work, v);
    }
    store_mask<M>(mask, shape, block, group.member, result);
}
