// How the Kronecker-sparse kernels see an array in global memory.
//
// Pattern (a, b, c, d) is a * d small dense products. Every array is a stack of matrices, indexed by a
// group i < a and a channel l < d: x is (batch, c), y is (batch, b), and w is (b, c).
#include "common.cuh"

struct Index { i64 group, row, column, channel; };

struct View {
    i64 rows, columns, channels;
    i64 group_stride, row_stride, column_stride, channel_stride;  // in elements
    i64 vectorized;  // every vector that the kernel moves is contiguous, aligned, and wholly in or out

    __device__ __forceinline__ i64 offset(Index at) const {
        return at.group * group_stride + at.row * row_stride + at.column * column_stride + at.channel * channel_stride;
    }
};

// Round N sums to T.
template <class T, class Sum, int N> __device__ __forceinline__ Vector<T, N> round_to(const Sum (&sums)[N]) {
    if constexpr (sizeof(T) == 2 && N % 2 == 0) {  // one instruction rounds a pair
        Vector<u32, N / 2> pairs;
#pragma unroll
        for (int i = 0; i < N; i += 2) {
            const float low = sums[i], high = sums[i + 1];
            pairs.at[i / 2] = is_same<T, __half> ? bit_cast<u32>(__floats2half2_rn(low, high))
                                                 : bit_cast<u32>(__floats2bfloat162_rn(low, high));
        }
        return bit_cast<Vector<T, N>>(pairs);
    } else {
        Vector<T, N> rounded;
#pragma unroll
        for (int i = 0; i < N; ++i) rounded.at[i] = T(sums[i]);
        return rounded;
    }
}
