// Blocks of at most 4x4, such as butterflies: a thread keeps its weights in registers and walks the batch.
#include "ks_view.cuh"

// A thread's V neighbouring elements of each column of an array: V channels, or V rows if ALONG_ROWS.
template <class T, int V, bool ALONG_ROWS> struct Strip {
    using Sum = Accumulator<T>;
    static constexpr int BYTES = V * sizeof(T);
    using Bits = Choose<BYTES == 16, uint4, Choose<BYTES == 8, uint2, Choose<BYTES == 4, u32, Vector<T, V>>>>;

    // Start to load; nothing waits for the elements until `widen` uses them.
    template <int COLUMNS>
    __device__ __forceinline__ static void fetch(Bits (&bits)[COLUMNS], const T* array, const View& view, Index at) {
        const T* first = array + view.offset(at);
        if (V == 1 || view.vectorized) {
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) bits[k] = *reinterpret_cast<const Bits*>(first + k * view.column_stride);
        } else {
#pragma unroll
            for (int k = 0; k < COLUMNS; ++k) {
                Vector<T, V> vector = {};
#pragma unroll
                for (int v = 0; v < V; ++v) {
                    if (v < length(view, at)) vector.at[v] = first[k * view.column_stride + v * stride(view)];
                }
                bits[k] = bit_cast<Bits>(vector);
            }
        }
    }

    template <int COLUMNS>
    __device__ __forceinline__ static void widen(Sum (&values)[COLUMNS][V], const Bits (&bits)[COLUMNS]) {
#pragma unroll
        for (int i = 0; i < COLUMNS * V; ++i) values[i / V][i % V] = Sum(bit_cast<Vector<T, V>>(bits[i / V]).at[i % V]);
    }

    __device__ __forceinline__ static void store(const Sum (&values)[V], T* array, const View& view, Index at) {
        T* first = array + view.offset(at);
        const Vector<T, V> vector = round_to<T>(values);
        if (V == 1 || view.vectorized) {
            // Beside the other branch, the compiler splits a plain store into words.
            if constexpr (BYTES == 8 || BYTES == 16) __stwb(reinterpret_cast<Bits*>(first), bit_cast<Bits>(vector));
            else *reinterpret_cast<Bits*>(first) = bit_cast<Bits>(vector);
        } else {
#pragma unroll
            for (int v = 0; v < V; ++v) {
                if (v < length(view, at)) first[v * stride(view)] = vector.at[v];
            }
        }
    }

private:
    __device__ __forceinline__ static i64 stride(const View& view) {
        return ALONG_ROWS ? view.row_stride : view.channel_stride;
    }
    __device__ __forceinline__ static int length(const View& view, Index at) {
        return at_most(ALONG_ROWS ? view.rows - at.row : view.channels - at.channel, V);
    }
};

template <class Sum> __device__ __forceinline__ Sum warp_sum(Sum sum) {
#pragma unroll
    for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(FULL_WARP, sum, distance);
    return sum;
}

// y = x w^T if PRODUCT; partials[split] = dy^T x over the split's rows if GRADIENT. The backward pass
// runs both with w transposed, so that its x is the caller's dy. A thread owns V channels of a group; if
// BATCH_INNER a warp owns one channel, and each thread V rows at a time. Splits take turns at the rows.
template <class T, int B, int C, int V, bool BATCH_INNER, bool PRODUCT, bool GRADIENT, int THREADS>
__global__ void __launch_bounds__(THREADS)
ks_small(const T* x, View x_view, const T* dy, View dy_view, const T* w, View w_view, T* y, View y_view,
         Accumulator<T>* partials, View dw_view, i64 dw_size, i64 groups, i64 splits) {
    using Sum = Accumulator<T>;
    using Activations = Strip<T, V, BATCH_INNER>;
    constexpr int CHANNELS = BATCH_INNER ? 1 : V, GROUP_THREADS = BATCH_INNER ? WARP : 1, ROWS = BATCH_INNER ? V : 1;

    // Neighbouring thread groups take neighbouring memory.
    const i64 channel_tiles = ceil_div(x_view.channels, CHANNELS), stacks = groups * channel_tiles;
    const i64 thread_group = (i64(blockIdx.x) * THREADS + threadIdx.x) / GROUP_THREADS;
    if (thread_group >= stacks * splits) return;
    const i64 stack = BATCH_INNER ? thread_group / splits : thread_group % stacks;
    const i64 split = BATCH_INNER ? thread_group % splits : thread_group / stacks;
    const i64 group = stack / channel_tiles, channel = stack % channel_tiles * CHANNELS;
    const int member = threadIdx.x % GROUP_THREADS;

    Sum weights[B][C][CHANNELS], dw[B][C][CHANNELS] = {};
#pragma unroll
    for (int j = 0; j < B; ++j) {
        if constexpr (PRODUCT) {
            using Weights = Strip<T, CHANNELS, false>;
            typename Weights::Bits bits[C];
            Weights::fetch(bits, w, w_view, {group, j, 0, channel});
            Weights::widen(weights[j], bits);
        }
    }

    // The next row is under way while this one is multiplied and stored.
    typename Activations::Bits next_x[C], next_dy[B];
    const auto fetch = [&](i64 row) {
        if (row >= x_view.rows) return;
        Activations::fetch(next_x, x, x_view, {group, row, 0, channel});
        if constexpr (GRADIENT) Activations::fetch(next_dy, dy, dy_view, {group, row, 0, channel});
    };
    const i64 first_row = (split * GROUP_THREADS + member) * ROWS, step = splits * GROUP_THREADS * ROWS;
    fetch(first_row);
#pragma unroll 1
    for (i64 row = first_row; row < x_view.rows; row += step) {
        Sum xs[C][V], dys[B][V];
        Activations::widen(xs, next_x);
        if constexpr (GRADIENT) Activations::widen(dys, next_dy);
        fetch(row + step);
#pragma unroll
        for (int j = 0; j < B; ++j) {
            Sum ys[V] = {};
#pragma unroll
            for (int i = 0; i < C * V; ++i) {
                const int k = i / V, v = i % V;
                if constexpr (PRODUCT) ys[v] += weights[j][k][v % CHANNELS] * xs[k][v];
                if constexpr (GRADIENT) dw[j][k][v % CHANNELS] += dys[j][v] * xs[k][v];
            }
            if constexpr (PRODUCT) Activations::store(ys, y, y_view, {group, row, j, channel});
        }
    }

    if constexpr (GRADIENT) {
#pragma unroll
        for (int i = 0; i < B * C; ++i) {
            Sum(&sums)[CHANNELS] = dw[i / C][i % C];
            if constexpr (BATCH_INNER) sums[0] = warp_sum(sums[0]);
            const Index at = {group, i / C, i % C, channel};
            if (member == 0) Strip<Sum, CHANNELS, false>::store(sums, partials + split * dw_size, dw_view, at);
        }
    }
}
