// Strided input for the mask kernels, and the magnitudes of its entries.
#include "common.cuh"

// A batch of matrices, with strides in elements. Outputs have the same shape and are contiguous.
struct Matrices {
    i64 batch, rows, columns;
    i64 batch_stride, row_stride, column_stride;
};

// Where a HEIGHT × LENGTH patch lies. Patches are numbered row by row through the whole batch.
struct Patch {
    i64 source;  // offset of its first entry in the input
    i64 target;  // and in the output, which is also that entry's flat index
    int height, length;  // smaller where the edge cuts it; zero after the last patch
};

template <int HEIGHT, int LENGTH> __device__ __forceinline__ Patch locate(const Matrices& w, u64 number) {
    const u64 across = ceil_div(w.columns, LENGTH), down = ceil_div(w.rows, HEIGHT);
    const u64 band = number / across;
    const i64 matrix = band / down, row = (band - matrix * down) * HEIGHT, column = (number - band * across) * LENGTH;
    if (matrix >= w.batch) return {0, 0, 0, 0};
    return {matrix * w.batch_stride + row * w.row_stride + column * w.column_stride,
            (matrix * w.rows + row) * w.columns + column,
            int(min(w.rows - row, i64(HEIGHT))), int(min(w.columns - column, i64(LENGTH)))};
}

template <class T> constexpr bool is_float =
    is_same<T, __half> || is_same<T, __nv_bfloat16> || is_same<T, float> || is_same<T, double>;

// A key is an unsigned integer that orders like |value|. For floats it is the bits of a float or a double,
// with NaN above infinity; no arithmetic touches them, which would flush subnormals to zero.
template <class T> using Key = Choose<sizeof(T) == 8, u64, u32>;
template <class T> constexpr Key<T> INFINITE_KEY = Key<T>(sizeof(T) == 8 ? 0x7ffull << 52 : 0xffull << 23);

template <class T> __device__ __forceinline__ Key<T> key_of(T value) {
    if constexpr (is_same<T, __half>) return bit_cast<u32>(__half2float(value)) & 0x7fffffffu;
    else if constexpr (is_same<T, __nv_bfloat16>) return (u32(bit_cast<u16>(value)) << 16) & 0x7fffffffu;
    else if constexpr (is_float<T>) return bit_cast<Key<T>>(value) & (~Key<T>(0) >> 1);
    else if constexpr (T(-1) < T(0)) return value < 0 ? Key<T>(0) - Key<T>(value) : Key<T>(value);
    else return value;
}

template <class Value, int COUNT> __device__ __forceinline__ Value largest(const Value (&values)[COUNT]) {
    Value top = values[0];
#pragma unroll
    for (int k = 1; k < COUNT; ++k) top = max(top, values[k]);
    return top;
}

// Count NaN and infinity as zero, lower *first_bad (if given) to index_of(k) for each, and return the largest key.
template <class T, int COUNT, class IndexOf>
__device__ __forceinline__ Key<T> drop_non_finite(Key<T> (&keys)[COUNT], u64* first_bad, IndexOf index_of) {
    const Key<T> top = largest(keys);
    if (!is_float<T> || top < INFINITE_KEY<T>) return top;
    int first = 0;
#pragma unroll
    for (int k = COUNT - 1; k >= 0; --k) {
        if (keys[k] >= INFINITE_KEY<T>) keys[k] = 0, first = k;
    }
    if (first_bad) atomicMin(first_bad, u64(index_of(first)));
    return largest(keys);
}

// Turn keys into magnitudes, all times one power of two that keeps `top` far from float's limits. Return top's.
template <class T, int COUNT>
__device__ __forceinline__ float magnitudes_of(float (&magnitudes)[COUNT], const Key<T> (&keys)[COUNT], Key<T> top) {
    const auto convert_all = [&](auto convert) {
#pragma unroll
        for (int k = 0; k < COUNT; ++k) magnitudes[k] = convert(keys[k]);
        return convert(top);
    };
    if constexpr (!is_float<T>) {
        return convert_all([](Key<T> key) { return float(key); });
    } else if constexpr (is_same<T, double>) {
        const u64 exponent = min(max(top >> 52, u64(1)), u64(2045));
        const double scale = bit_cast<double>((2046 - exponent) << 52);
        return convert_all([=](u64 key) { return float(bit_cast<double>(key) * scale); });
    } else {
        constexpr u32 SMALLEST_NORMAL = 1u << 23, TINY = (127u - 40) << 23, LARGE = (127u + 40) << 23;
        if (top - TINY <= LARGE - TINY || top == 0) return convert_all([](u32 key) { return bit_cast<float>(key); });
        if (top > LARGE) return convert_all([](u32 key) { return bit_cast<float>(key) * 0x1p-64f; });
        return convert_all([](u32 key) {
            return key < SMALLEST_NORMAL ? float(key) * 0x1p-59f : bit_cast<float>(key) * 0x1p90f;
        });
    }
}
