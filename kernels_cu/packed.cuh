// What the kernels for packed N:M matrices share. docs/packed.md has the format: bit c of a row of the
// bitmap says whether column c is kept, and each group of m columns has n slots in that row of the values.
#include "bits.cuh"
#include "strided.cuh"

struct Pattern {
    i64 columns;  // of the dense matrix
    int n, m;
};

// The bits of `count` columns from `first`, at most 64, in ROWS rows from `row`, which load side by side. What
// lies beyond the matrix is never kept.
template <int ROWS>
__device__ __forceinline__ void read_bits(u64 (&bits)[ROWS], const u8* bitmap, const Strided& view,
                                          const Pattern& pattern, i64 row, i64 first, int count) {
    count = first < pattern.columns ? at_most(pattern.columns - first, count) : 0;
    const int rows = count > 0 ? at_most(view.rows - row, ROWS) : 0, skipped = u64(first) % 8;
    const u8* bytes = bitmap + view.offset(row, u64(first) / 8);
    const u64 wanted = count < 64 ? (u64(1) << count) - 1 : ~u64(0);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) bits[i] = i < rows ? bytes[i * view.row_stride] >> skipped : 0;
#pragma unroll 1
    for (int done = 8 - skipped; done < count; done += 8) {
        bytes += view.column_stride;
#pragma unroll
        for (int i = 0; i < ROWS; ++i) bits[i] |= u64(i < rows ? bytes[i * view.row_stride] : 0) << done;
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i) bits[i] &= wanted;
}

__device__ __forceinline__ u64 read_bits(const u8* bitmap, const Strided& view, const Pattern& pattern, i64 row,
                                         i64 first, int count) {
    u64 bits[1];
    read_bits(bits, bitmap, view, pattern, row, first, count);
    return bits[0];
}

// A thread's work in an element-wise kernel: one of `across` places in each of up to `height` rows.
// Neighbouring threads take neighbouring places, and the rows share the cost of the divisions.
struct Stripe {
    static constexpr int THREADS = 256, HEIGHT = 8;
    i64 place, first_row;
    int rows;  // none after the last stripe

    __device__ __forceinline__ Stripe(i64 all_rows, i64 across, int height = HEIGHT) {
        const u64 number = u64(blockIdx.x) * THREADS + threadIdx.x, band = number / across;
        place = number - band * across;
        first_row = band * height;
        rows = at_most(all_rows - first_row, height);
    }
};
