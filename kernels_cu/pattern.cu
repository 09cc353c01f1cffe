// Applying a mask and checking a pattern.
#include "thread_group.cuh"

constexpr int APPLY_THREADS = 256;

// Word is the unsigned type of an entry. With COUNT > 1, rows are contiguous, aligned and a multiple of COUNT long.
template <class Word, int COUNT>
__global__ void __launch_bounds__(APPLY_THREADS) apply_mask(const Word* __restrict__ w, Matrices shape, const u8* __restrict__ mask, Matrices mask_shape, Word* __restrict__ out) {
    const u64 number = u64(blockIdx.x) * APPLY_THREADS + threadIdx.x;
    const Patch run = locate<1, COUNT>(shape, number);
    if (run.height == 0) return;
    mask_shape.rows = shape.rows, mask_shape.columns = shape.columns;  // Equal anyway; this shares the divisions.
    const auto keep = *reinterpret_cast<const Vector<u8, COUNT>*>(mask + locate<1, COUNT>(mask_shape, number).source);
    auto values = *reinterpret_cast<const Vector<Word, COUNT>*>(w + run.source);
#pragma unroll
    for (int k = 0; k < COUNT; ++k) values.at[k] = keep.at[k] ? values.at[k] : 0;
    *reinterpret_cast<Vector<Word, COUNT>*>(out + run.target) = values;
}

template <class T, int M>
__global__ void __launch_bounds__(THREADS<M>) is_transposable(const T* __restrict__ a, Matrices shape, u32* broken, int n) {
    const ThreadGroup<M> group;
    Key<T> keys[M];
    load_keys(keys, a, shape, locate<M, M>(shape, group.block_number()), group.member);
    int in_column = 0, fullest_row = 0;
#pragma unroll
    for (int i = 0; i < M; ++i) {
        in_column += keys[i] != 0;
        fullest_row = max(fullest_row, count_bits(group.ballot(keys[i] != 0)));
    }
    // A dense matrix breaks the pattern everywhere, so only one thread in a warp reports it.
    const bool any = __any_sync(FULL_WARP, max(in_column, fullest_row) > n);
    if (any && threadIdx.x % WARP == 0) atomicOr(broken, 1u);
}
