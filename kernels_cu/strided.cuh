// A matrix in global memory, with any strides.
#include "common.cuh"

struct Strided {
    i64 rows, columns;
    i64 row_stride, column_stride;  // in elements
    i64 vectorized;                 // rows fall into whole, aligned vectors of the size that the kernel moves

    __device__ __forceinline__ i64 offset(i64 row, i64 column) const {
        return row * row_stride + column * column_stride;
    }
};
