// One step of a product, in shared memory: a piece of a packed matrix, still packed, and the part of x that meets it.
//
// Here each group is widened to a power of two of at least RUN columns, so that no run of columns crosses a
// group and no group crosses a word of the bitmap. The usual patterns need no widening, and are copied as they lie.
// Half types have no bank conflicts at 2:4, 4:8 and 8:16, in either direction. Denser patterns, longer groups and
// wider values have some.
#include "packed.cuh"
#include "ptx.cuh"

constexpr int RUN = 4;  // columns that a thread decodes at once

struct Widened {
    int shift;  // a group has 1 << shift columns
    int pitch;  // slots from one row to the next: an odd multiple of 16 bytes

    // The column of the matrix, or one beyond it for padding.
    __device__ __forceinline__ i64 real(i64 column, const Pattern& pattern) const {
        const int within = column & (1 << shift) - 1;
        return within < pattern.m ? (column >> shift) * pattern.m + within : pattern.columns;
    }
};

// Copy `length` columns of ROWS rows to row_start(row), with zeros for what lies outside the matrix.
// Column c is the matrix's source(c), and the columns of a vector are adjacent there. Rows that lie a multiple
// of eight apart must be evenly spaced.
template <int ROWS, int THREADS, class T, class RowStart, class Source>
__device__ __forceinline__ void load_rows(RowStart row_start, int length, const T* matrix, const Strided& view,
                                          i64 first_row, Source source) {
    constexpr int ACROSS = 8, DOWN = THREADS / ACROSS, VECTOR = 16 / sizeof(T);
    static_assert(DOWN % 8 == 0);
    const int my_row = threadIdx.x / ACROSS, rows = at_most(view.rows - first_row, ROWS);
    const auto for_each = [&](int size, auto copy) {
#pragma unroll 1
        for (int column = threadIdx.x % ACROSS * size; column < length; column += ACROSS * size) {
            const i64 real = source(column);
            const int rows_inside = real < view.columns ? rows : 0;
            const T* from = matrix + view.offset(first_row + my_row, real);
            T* to = row_start(my_row) + column;
#pragma unroll
            for (int down = 0; down < ROWS; down += DOWN, from += DOWN * view.row_stride) {
                const int row = my_row + down;
                if (ROWS % DOWN == 0 || row < ROWS) copy(to + (row_start(down) - row_start(0)), from, row < rows_inside);
            }
        }
    };
    if (view.vectorized) for_each(VECTOR, [](T* to, const T* from, bool inside) { copy_async<16>(to, from, inside); });
    else for_each(1, [](T* to, const T* from, bool inside) { *to = inside ? __ldg(from) : T{}; });
}

// ROWS x COLUMNS of the widened matrix, and VECTORS x DEPTH of x. A Word of the bitmap holds whole groups.
template <class T, class X, class Word, int ROWS, int COLUMNS, int VECTORS, int DEPTH, int SKEW_BYTES = 32,
          int X_PADDING_BYTES = 32>
struct Stage {
    static constexpr int WORD_BITS = 8 * sizeof(Word), WORDS = COLUMNS / WORD_BITS;
    // gemv's warps read 16 bytes in each of eight adjacent rows of values, or 32 in each of four rows that lie four
    // apart. The pitch keeps the first free of bank conflicts, and 32 more bytes for every eighth row the second.
    static constexpr int SKEW = SKEW_BYTES / sizeof(T), WORD_PITCH = ROWS + 8, X_PITCH = DEPTH + X_PADDING_BYTES / sizeof(X);
    // A damaged bitmap makes decode read up to 63 slots beyond a group. After the last row, those are the words.
    static_assert(COLUMNS % WORD_BITS == 0 && WORDS * WORD_PITCH * sizeof(Word) >= 63 * sizeof(T));

    Widened widened;
    T* values;
    Word* words;
    X* x;

    __device__ __forceinline__ Stage(Widened widened, int number) : widened(widened) {
        const int slots = ROWS * widened.pitch + ROWS / 8 * SKEW;
        const int bytes = slots * sizeof(T) + WORDS * WORD_PITCH * sizeof(Word) + VECTORS * X_PITCH * sizeof(X);
        values = reinterpret_cast<T*>(dynamic_shared<u8>() + number * bytes);
        words = reinterpret_cast<Word*>(values + slots);
        x = reinterpret_cast<X*>(words + WORDS * WORD_PITCH);
    }

    __device__ __forceinline__ T* values_of(u32 row) const { return values + row * widened.pitch + row / 8 * SKEW; }
    __device__ __forceinline__ X* x_of(int vector) const { return x + vector * X_PITCH; }

    // The words that hold a column's bits, in four rows from a multiple of four.
    __device__ __forceinline__ Vector<Word, 4> four_words(int row, u32 column) const {
        return *reinterpret_cast<const Vector<Word, 4>*>(words + column / WORD_BITS * WORD_PITCH + row);
    }

    template <int THREADS>
    __device__ __forceinline__ void load_values(const T* matrix, const Strided& view, int n, i64 row, i64 column) const {
        const i64 first = (column >> widened.shift) * n;
        load_rows<ROWS, THREADS>([&](int r) { return values_of(r); }, (COLUMNS >> widened.shift) * n, matrix, view,
                                 row, [=](int slot) { return first + slot; });
    }

    template <int THREADS>
    __device__ __forceinline__ void load_words(const u8* bitmap, const Strided& view, const Pattern& pattern, i64 row,
                                               i64 column) const {
        constexpr int DOWN = THREADS / WORDS;
        const int word = threadIdx.x % WORDS, my_row = threadIdx.x / WORDS, rows = at_most(view.rows - row, ROWS);
        Word* target = words + word * WORD_PITCH;
        column += word * WORD_BITS;
        if (view.vectorized) {
            const u8* from = bitmap + view.offset(row + my_row, u64(column) / 8);
#pragma unroll
            for (int down = 0; down < ROWS; down += DOWN, from += DOWN * view.row_stride) {
                const int r = my_row + down;
                if (ROWS % DOWN == 0 || r < ROWS) copy_async<sizeof(Word)>(target + r, from, r < rows && column < pattern.columns);
            }
            return;
        }
#pragma unroll 1
        for (int r = my_row; r < ROWS; r += DOWN) {
            Word bits = 0;
#pragma unroll 1
            for (int bit = 0; bit < WORD_BITS && r < rows; bit += 1 << widened.shift) {
                const i64 first = widened.real(column + bit, pattern);
                bits |= Word(read_bits(bitmap, view, pattern, row + r, first, pattern.m)) << bit;
            }
            target[r] = bits;
        }
    }

    // The weights of RUN columns, with zeros for those that are not kept. A Weight of u32 gets a half type's bits.
    template <class Weight> __device__ __forceinline__ void decode(Weight (&run)[RUN], int n, int row, u32 column) const {
        const Word bits = words[column / WORD_BITS * WORD_PITCH + row];
        const int bit = column % WORD_BITS, group_start = bit >> widened.shift << widened.shift;
        const Word earlier = (Word(1) << bit) - (Word(1) << group_start);
        const T* next = values_of(row) + int(column >> widened.shift) * n + count_bits(bits & earlier);
        // One instruction turns bits into predicates, but the compiler uses it only from bit 1 on.
        const u32 kept = sizeof(Word) == 4 ? __funnelshift_r(bits, bits, bit - 1) : u32(bits >> bit) << 1;
        using Raw = Choose<sizeof(T) == 2, u16, T>;
#pragma unroll
        for (int k = 0; k < RUN; ++k) {
            const Raw raw = kept & 2 << k ? bit_cast<Raw>(*next++) : 0;
            if constexpr (is_same<Weight, u32>) run[k] = raw;
            else run[k] = Weight(bit_cast<T>(raw));
        }
    }
};
