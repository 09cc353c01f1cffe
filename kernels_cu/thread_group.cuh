// What the block solvers share. A group of threads solves one M×M block on chip: its member k owns row k and
// column k. Control flow around a group's operations must be the same in the whole warp.
#include "bits.cuh"
#include "matrices.cuh"
#include "networks.cuh"

template <int M> constexpr int WIDTH = M <= 4 ? 4 : M <= 8 ? 8 : M <= 16 ? 16 : M <= 32 ? 32 : 64;
// A group wider than a warp is a whole thread block, so that it can use the block's barrier.
template <int M> constexpr int THREADS = M <= WARP ? 128 : 64;
// Left to itself, the compiler spills a few registers to fit more blocks than the solvers need.
template <int M> constexpr int MIN_BLOCKS = M <= 16 ? 5 : 2;

// One row for each thread. With an odd pitch, a warp reads its rows or its columns without bank conflicts.
template <class Value, int M> using Squares = Value[THREADS<M>][WIDTH<M> + 1];
template <class Value, int M> using Square = Value (*)[WIDTH<M> + 1];
// One value for each thread, which its group reads 16 bytes at a time.
template <class Value, int M> struct alignas(16) Lines { Value at[THREADS<M>]; };

template <int M> struct ThreadGroup {
    static constexpr bool TWO_WARPS = WIDTH<M> > WARP;
    const int member = threadIdx.x % WIDTH<M>;
    const int first = threadIdx.x - member;  // its first thread, and its first row in Squares and Lines
    const bool real = member < M;            // members from M on own nothing, but take part

    __device__ __forceinline__ u64 block_number() const {
        return u64(blockIdx.x) * (THREADS<M> / WIDTH<M>) + threadIdx.x / WIDTH<M>;
    }

    __device__ __forceinline__ void sync() const {
        if constexpr (TWO_WARPS) __syncthreads();
        else __syncwarp();
    }

    // Whether the condition holds in any group that runs in step with this one.
    __device__ __forceinline__ bool any_in_step(bool condition) const {
        if constexpr (TWO_WARPS) return __syncthreads_or(condition);
        else return __any_sync(FULL_WARP, condition);
    }

    template <class Value, class Combine>
    __device__ __forceinline__ Value across_warps(Value value, Combine combine) const {
        __shared__ Value partial[2];
        if (member % WARP == 0) partial[member / WARP] = value;
        sync();
        value = combine(partial[0], partial[1]);
        sync();
        return value;
    }

    template <class Value, class Combine> __device__ __forceinline__ Value reduce(Value value, Combine combine) const {
#pragma unroll
        for (int step = 1; step < WIDTH<M> && step < WARP; step *= 2) {
            value = combine(value, __shfl_xor_sync(FULL_WARP, value, step));
        }
        if constexpr (TWO_WARPS) value = across_warps(value, combine);
        return value;
    }

    template <class Value> __device__ __forceinline__ Value largest(Value value) const {
        return reduce(value, [](Value a, Value b) { return max(a, b); });
    }

    // The real members in which the condition holds.
    __device__ __forceinline__ Bits<M> ballot(bool condition) const {
        const u32 votes = __ballot_sync(FULL_WARP, condition && real);
        if constexpr (TWO_WARPS) return across_warps(u64(votes), [](u64 low, u64 high) { return low | high << WARP; });
        else return (votes >> first % WARP) & (FULL_WARP >> (WARP - WIDTH<M>));
    }

    // The first real member with the largest value.
    __device__ __forceinline__ int best_member(int value) const { return lowest_bit(ballot(value == largest(value))); }

    // The value in member `source`, which the whole group agrees on.
    template <class Value> __device__ __forceinline__ Value from_member(Value value, int source) const {
        if constexpr (TWO_WARPS) {
            const Value near = __shfl_sync(FULL_WARP, value, source % WARP);
            return across_warps(near, [=](Value low, Value high) { return source < WARP ? low : high; });
        } else {
            return __shfl_sync(FULL_WARP, value, source, WIDTH<M>);
        }
    }

    // Give each member every member's value.
    template <class Value> __device__ __forceinline__ void exchange(Value (&all)[M], Value own, Lines<Value, M>& lines) const {
        constexpr int STEP = 16 / sizeof(Value);
        lines.at[threadIdx.x] = own;
        sync();
#pragma unroll
        for (int k = 0; k < M; k += STEP) {
            const auto vector = *reinterpret_cast<const Vector<Value, STEP>*>(lines.at + first + k);
#pragma unroll
            for (int step = 0; step < STEP; ++step) {
                if (k + step < M) all[k + step] = vector.at[step];
            }
        }
        sync();
    }

    // Make a square from the members' columns. The cells beyond M stay unwritten.
    template <class Value> __device__ __forceinline__ void put_column(Square<Value, M> square, const Value (&column)[M]) const {
        sync();
#pragma unroll
        for (int i = 0; i < M; ++i) square[i][member] = column[i];
        sync();
    }

    // The member's row or column of a square; an idle member reads a real one.
    template <bool ROW, class Value> __device__ __forceinline__ void get_line(Value (&line)[M], Square<Value, M> square) const {
        const int own = real ? member : 0;
#pragma unroll
        for (int k = 0; k < M; ++k) line[k] = ROW ? square[own][k] : square[k][own];
    }

    // The diagonal (member - i) mod M of the member's cell in row i.
    __device__ __forceinline__ int diagonal(int i) const { return real ? member - i + (member < i ? M : 0) : 0; }
};

// The keys of the member's column, zero beyond the edge. A warp reads consecutive entries of each row.
template <class T, int M>
__device__ __forceinline__ void load_keys(Key<T> (&keys)[M], const T* w, const Matrices& shape, const Patch& block, int member) {
    const int height = member < block.length ? block.height : 0;
    i64 at = block.source + member * shape.column_stride;
#pragma unroll
    for (int i = 0; i < M; ++i, at += shape.row_stride) keys[i] = i < height ? key_of(w[at]) : 0;
}

// The magnitudes of the member's column, with the block scaled to a maximum of `ceiling`.
template <class T, int M>
__device__ __forceinline__ void load_scores(float (&scores)[M], const T* w, const Matrices& shape, const Patch& block,
                                            const ThreadGroup<M>& group, float ceiling, u64* first_bad) {
    Key<T> keys[M];
    load_keys(keys, w, shape, block, group.member);
    const auto index_of = [&](int i) { return block.target + i * shape.columns + group.member; };
    const float top = magnitudes_of<T>(scores, keys, group.largest(drop_non_finite<T>(keys, first_bad, index_of)));
    const float scale = top > 0 ? __fdividef(ceiling, top) : 0;
#pragma unroll
    for (int i = 0; i < M; ++i) scores[i] *= scale;
}

// Write value_of(i) down the member's column.
template <int M, class Out, class ValueOf>
__device__ __forceinline__ void store_column(Out* out, const Matrices& shape, const Patch& block, int member, ValueOf value_of) {
    const int height = member < block.length ? block.height : 0;
    i64 at = block.target + member;
#pragma unroll
    for (int i = 0; i < M; ++i, at += shape.columns) {
        if (i < height) out[at] = value_of(i);
    }
}

// Write the member's column of the mask, from the set of rows that it keeps.
template <int M>
__device__ __forceinline__ void store_mask(bool* mask, const Matrices& shape, const Patch& block, int member, Bits<M> kept) {
    store_column<M>(mask, shape, block, member, [=](int i) { return bool(kept >> i & 1); });
}
