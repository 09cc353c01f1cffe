// Writing a bitmap, and checking one.
#include "packed.cuh"

// Mark the entries that `mask` keeps, or if it is null the nonzeros of w. Set *lost if it misses a nonzero.
// Word is the unsigned type of an entry.
template <class Word>
__global__ void __launch_bounds__(Stripe::THREADS)
mark_kept(const Word* __restrict__ w, Strided w_view, const u8* __restrict__ mask, Strided mask_view,
          u8* __restrict__ bitmap, Strided bitmap_view, u32* lost) {
    const Stripe stripe(w_view.rows, ceil_div(w_view.columns, WARP) * WARP);
    const i64 column = stripe.place;
    const int lane = threadIdx.x % WARP;

    bool nonzero[Stripe::HEIGHT], kept[Stripe::HEIGHT], missed = false;
#pragma unroll
    for (int i = 0; i < Stripe::HEIGHT; ++i) {
        const i64 row = stripe.first_row + i;
        const bool inside = i < stripe.rows && column < w_view.columns;
        nonzero[i] = inside && Word(w[w_view.offset(row, column)] << 1) != 0;  // the shift drops the sign
        kept[i] = mask ? inside && mask[mask_view.offset(row, column)] : nonzero[i];
    }
#pragma unroll
    for (int i = 0; i < Stripe::HEIGHT; ++i) {
        const i64 row = stripe.first_row + i;
        const u32 bits = __ballot_sync(FULL_WARP, kept[i]);
        if (lane % 8 == 0 && i < stripe.rows && column < w_view.columns) {
            bitmap[bitmap_view.offset(row, column / 8)] = bits >> lane;
        }
        missed |= nonzero[i] && !kept[i];
    }
    if (__any_sync(FULL_WARP, missed) && lane == 0) atomicOr(lost, 1u);
}

constexpr u64 EACH_BYTE = 0x0101010101010101, TOP_BITS = 0x80 * EACH_BYTE;

// Bit k becomes byte k.
__device__ __forceinline__ u64 spread(u8 bits) {
    return ((bits * EACH_BYTE & 0x8040201008040201) + 0x7f * EACH_BYTE & TOP_BITS) >> 7;
}

// Set *broken if a bit lies beyond the matrix or a group has more than n, in a column too if `transposable`.
// A thread takes one byte of m rows: its eight columns, and the groups of those rows that start in it.
__global__ void __launch_bounds__(Stripe::THREADS)
check_bitmap(const u8* __restrict__ bitmap, Strided view, u32* broken, Pattern pattern, bool transposable) {
    const Stripe stripe(view.rows, view.columns, pattern.m);
    const i64 first = stripe.place * 8, first_group = ceil_div(first, pattern.m) * pattern.m;
    const int inside = at_most(pattern.columns - first, 8);

    bool bad = false;
    u64 in_columns = 0;  // a byte for each, which holds at most 64
    for (i64 row = stripe.first_row; row < stripe.first_row + stripe.rows; ++row) {
        const u8 bits = bitmap[view.offset(row, stripe.place)];
        in_columns += spread(bits);
        bad |= bits >> inside != 0;
        for (i64 group = first_group; group < first + inside; group += pattern.m) {
            bad |= count_bits(read_bits(bitmap, view, pattern, row, group, pattern.m)) > pattern.n;
        }
    }
    bad |= transposable && (in_columns + (0x7f - pattern.n) * EACH_BYTE & TOP_BITS) != 0;
    if (__any_sync(FULL_WARP, bad) && threadIdx.x % WARP == 0) atomicOr(broken, 1u);
}
