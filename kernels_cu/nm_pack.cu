// Collect the kept entries of a dense matrix: the values of W, or those of its gradient.
#include "packed.cuh"

// The position of the set bit that has `rank` set bits below it, if there is one among the lowest m.
__device__ __forceinline__ int select_bit(u64 bits, int rank, int m) {
    u32 rest = bits;
    int position = 0;
    if (m > 32 && rank >= count_bits(rest)) rank -= count_bits(rest), rest = bits >> 32, position = 32;
#pragma unroll
    for (int half = 16; half > 0; half /= 2) {
        const int below = count_bits(rest & (1u << half) - 1);
        if (rank >= below) rank -= below, rest >>= half, position += half;
    }
    return position;
}

// A thread fills one slot in a few rows, with zero if the slot is unused.
template <class From, class To>
__global__ void __launch_bounds__(Stripe::THREADS)
nm_pack(const From* __restrict__ dense, Strided dense_view, const u8* __restrict__ bitmap, Strided bitmap_view,
        To* __restrict__ values, Strided values_view, Pattern pattern) {
    const Stripe stripe(values_view.rows, values_view.columns);
    const i64 group = stripe.place / pattern.n, first = group * pattern.m;
    const int rank = stripe.place - group * pattern.n;
    u64 bits[Stripe::HEIGHT];
    read_bits(bits, bitmap, bitmap_view, pattern, stripe.first_row, first, pattern.m);

    const From* source = dense + dense_view.offset(stripe.first_row, first);
    From kept[Stripe::HEIGHT] = {};
#pragma unroll
    for (int i = 0; i < Stripe::HEIGHT; ++i, source += dense_view.row_stride) {
        const u32 column = select_bit(bits[i], rank, pattern.m);
        if (rank < count_bits(bits[i])) kept[i] = source[column * dense_view.column_stride];
    }
    To* target = values + values_view.offset(stripe.first_row, stripe.place);
#pragma unroll
    for (int i = 0; i < Stripe::HEIGHT; ++i, target += values_view.row_stride) {
        if (i < stripe.rows) *target = To(kept[i]);
    }
}
