// Ordinary N:M masks, one thread to a group. Groups run down the rows of `shape`.
#include "matrices.cuh"
#include "networks.cuh"

constexpr int NM_THREADS = 128;

// IN_VECTORS: each group is whole, contiguous and aligned, in the input and in the mask, and M is a power of two.
template <class T, int N, int M, bool IN_VECTORS>
__global__ void __launch_bounds__(NM_THREADS) nm(const T* __restrict__ w, Matrices shape, bool* __restrict__ mask, u64* first_bad) {
    const Patch group = locate<M, 1>(shape, u64(blockIdx.x) * NM_THREADS + threadIdx.x);
    if (group.height == 0) return;

    Key<T> keys[M];
    if constexpr (IN_VECTORS) {
        const auto values = *reinterpret_cast<const Vector<T, M>*>(w + group.source);
#pragma unroll
        for (int k = 0; k < M; ++k) keys[k] = key_of(values.at[k]);
    } else {
#pragma unroll
        for (int k = 0; k < M; ++k) keys[k] = k < group.height ? key_of(w[group.source + k * shape.row_stride]) : 0;
    }
    drop_non_finite<T>(keys, first_bad, [&](int k) { return group.target + k * shape.columns; });

    Key<T> bound = 0;
    if constexpr (N < M) {
        Key<T> sorted[M];
#pragma unroll
        for (int k = 0; k < M; ++k) sorted[k] = keys[k];
        bound = cut<N>(sorted).above;
    }
    int room = N;  // for keys equal to the bound, of which the first are kept
#pragma unroll
    for (int k = 0; k < M; ++k) room -= keys[k] > bound;
    Vector<bool, IN_VECTORS ? M : 1> kept;
#pragma unroll
    for (int k = 0; k < M; ++k) {
        const bool keep = keys[k] > bound || (keys[k] == bound && room > 0);
        room -= keys[k] == bound;
        if constexpr (IN_VECTORS) kept.at[k] = keep;
        else if (k < group.height) mask[group.target + k * shape.columns] = keep;
    }
    if constexpr (IN_VECTORS) *reinterpret_cast<Vector<bool, M>*>(mask + group.target) = kept;
}
