// Expand a packed matrix, or a panel of its columns.
#include "packed.cuh"

constexpr int HEIGHT = 4;  // rows of a thread, whose loads are all under way at once

template <class To, class From>
__device__ __forceinline__ void store_run(To* target, const From (&run)[8], const Strided& view, int inside) {
    Vector<To, 8> converted;
#pragma unroll
    for (int k = 0; k < 8; ++k) converted.at[k] = To(run[k]);
    if (view.vectorized) {
        const auto pieces = bit_cast<Vector<uint4, sizeof(converted) / 16>>(converted);
#pragma unroll
        for (int i = 0; i < sizeof(converted) / 16; ++i) __stwb(reinterpret_cast<uint4*>(target) + i, pieces.at[i]);
    } else {
#pragma unroll
        for (int k = 0; k < 8; ++k) {
            if (k < inside) target[k * view.column_stride] = converted.at[k];
        }
    }
}

// `dense` gets the columns from `first_column`, a multiple of 8. A thread expands one byte of the bitmap in
// a few rows. Bits beyond a group's n-th are ignored, so no slot outside the group is read.
template <class From, class To>
__global__ void __launch_bounds__(Stripe::THREADS)
nm_unpack(const From* __restrict__ values, Strided values_view, const u8* __restrict__ bitmap, Strided bitmap_view,
          To* __restrict__ dense, Strided dense_view, Pattern pattern, i64 first_column) {
    const Stripe stripe(dense_view.rows, ceil_div(dense_view.columns, 8), HEIGHT);
    const i64 first = first_column + stripe.place * 8, group = first / pattern.m;
    const int earlier = first - group * pattern.m;  // columns of the first group that lie in earlier bytes
    const int inside = at_most(dense_view.columns - stripe.place * 8, 8);
    u32 group_starts = 0;
#pragma unroll 1
    for (int k = pattern.m - earlier; k < 8; k += pattern.m) group_starts |= 1u << k;

    u64 bits[HEIGHT], earlier_bits[HEIGHT];
    read_bits(bits, bitmap, bitmap_view, pattern, stripe.first_row, first, 8);
    read_bits(earlier_bits, bitmap, bitmap_view, pattern, stripe.first_row, first - earlier, earlier);

    const From* slots = values + values_view.offset(stripe.first_row, group * pattern.n);
    From runs[HEIGHT][8] = {};
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i, slots += values_view.row_stride) {
        u32 slot = count_bits(earlier_bits[i]), end = pattern.n;
#pragma unroll
        for (int k = 0; k < 8; ++k) {
            if (k > 0 && group_starts >> k & 1) slot = end, end += pattern.n;
            const bool kept = u32(bits[i]) >> k & 1 && slot < end;
            const From* source = slots + slot * values_view.column_stride;
            if (kept) runs[i][k] = *source;
            slot += kept;
        }
    }

    To* target = dense + dense_view.offset(stripe.first_row, stripe.place * 8);
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i, target += dense_view.row_stride) {
        if (i < stripe.rows) store_run(target, runs[i], dense_view, inside);
    }
}
