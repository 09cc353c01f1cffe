// The exact solver for M = 4, one thread to a block, which compares all masks by meeting in the middle: the
// best top two rows and the best bottom two for each way of filling the columns, then the best join.
#include "matrices.cuh"

constexpr int EXACT4_THREADS = 128;
constexpr int FILLS = 81;  // Two rows put 0, 1 or 2 cells in each column: four digits in base 3.

__device__ constexpr int cells_in(int row) { return (row & 1) + (row >> 1 & 1) + (row >> 2 & 1) + (row >> 3); }
__device__ constexpr int fill_of(int row) { return (row & 1) + 3 * (row >> 1 & 1) + 9 * (row >> 2 & 1) + 27 * (row >> 3); }

// Whether two more rows can bring every column of `fill` to n.
__device__ constexpr bool completes(int fill, int n) {
    const auto fits = [=](int digit) { return n - 2 <= digit && digit <= n; };
    return fits(fill % 3) && fits(fill / 3 % 3) && fits(fill / 9 % 3) && fits(fill / 27);
}

struct Option {
    bool found;  // known at compile time, once the loops are unrolled
    float total;
    u32 mask;  // cell (i, j) is bit 4i + j

    __device__ __forceinline__ void consider(float other_total, u32 other_mask) {
        if (!found || other_total > total) total = other_total, mask = other_mask;
        found = true;
    }
};

__device__ __forceinline__ float row_total(const float (&scores)[16], int i, int row) {
    float total = -0.0f;  // Unlike +0, adding it changes nothing, so the compiler drops it.
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        if (row >> j & 1) total += scores[4 * i + j];
    }
    return total;
}

template <int N> __device__ __forceinline__ void best_pairs(Option (&best)[FILLS], const float (&scores)[16], int i) {
#pragma unroll
    for (int upper = 1; upper < 15; ++upper) {
#pragma unroll
        for (int lower = 1; lower < 15; ++lower) {
            if (cells_in(upper) == N && cells_in(lower) == N) {
                const float total = row_total(scores, i, upper) + row_total(scores, i + 1, lower);
                best[fill_of(upper) + fill_of(lower)].consider(total, (upper | lower << 4) << 4 * i);
            }
        }
    }
}

// IN_VECTORS: rows are contiguous and aligned, and no block is cut, so a block's row is one load and one store.
template <class T, int N, bool IN_VECTORS>
__global__ void __launch_bounds__(EXACT4_THREADS) exact4(const T* __restrict__ w, Matrices shape, bool* __restrict__ mask, u64* first_bad) {
    const Patch block = locate<4, 4>(shape, u64(blockIdx.x) * EXACT4_THREADS + threadIdx.x);
    if (block.height == 0) return;

    Key<T> keys[16];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const i64 at = block.source + i * shape.row_stride;
        Vector<T, 4> row;
        if constexpr (IN_VECTORS) row = *reinterpret_cast<const Vector<T, 4>*>(w + at);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if constexpr (IN_VECTORS) keys[4 * i + j] = key_of(row.at[j]);
            else keys[4 * i + j] = i < block.height && j < block.length ? key_of(w[at + j * shape.column_stride]) : 0;
        }
    }
    const auto index_of = [&](int cell) { return block.target + cell / 4 * shape.columns + cell % 4; };
    float scores[16];
    magnitudes_of<T>(scores, keys, drop_non_finite<T>(keys, first_bad, index_of));

    Option top[FILLS] = {}, bottom[FILLS] = {}, best = {};
    best_pairs<N>(top, scores, 0);
    best_pairs<N>(bottom, scores, 2);
#pragma unroll
    for (int fill = 0; fill < FILLS; ++fill) {
        if (top[fill].found && completes(fill, N)) {
            const Option& rest = bottom[N * fill_of(15) - fill];
            best.consider(top[fill].total + rest.total, top[fill].mask | rest.mask);
        }
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const i64 at = block.target + i * shape.columns;
        const u32 row = best.mask >> 4 * i & 15;
        if constexpr (IN_VECTORS) {
            *reinterpret_cast<u32*>(mask + at) = row * 0x204081u & 0x1010101u;  // bit j becomes byte j
        } else {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
                if (i < block.height && j < block.length) mask[at + j] = row >> j & 1;
            }
        }
    }
}
