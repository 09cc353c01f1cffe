// A block's sums of products A B^T, strand by strand, in registers. A and B are tiles whose columns are the
// depth of the sum. Half types run on tensor cores; float32 and float64 on fused multiply-adds.
#include "ks_tile.cuh"

// The share of the sums that one warp (tensor cores) or one thread (multiply-adds) holds.
template <int ROWS_, int COLUMNS_, int STRANDS_> struct Part {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, STRANDS = STRANDS_;
    using Transposed = Part<COLUMNS, ROWS, STRANDS>;
};

template <class A, class B, class P> class TensorCoreSums {
    using T = typename A::T;
    static constexpr int DOWN = A::ROWS / P::ROWS, ACROSS = B::ROWS / P::COLUMNS, DEEP = A::STRANDS / P::STRANDS;
    static constexpr int M = P::ROWS / 16, N = P::COLUMNS / 8;  // one instruction adds to 16x8 sums
    static_assert(DOWN * M * 16 == A::ROWS && ACROSS * N * 8 == B::ROWS && N % 2 == 0 && A::COLUMNS % 16 == 0);

    float sums[M][N][P::STRANDS][4] = {};
    const int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    const int first_strand = warp % DEEP * P::STRANDS;
    const int first_column = warp / DEEP % ACROSS * P::COLUMNS, first_row = warp / DEEP / ACROSS * P::ROWS;

    // Load 16 rows by 16 of depth as four 8x8 quarters, in the order that mma wants for its operand.
    template <bool IS_B, class Operand>
    __device__ __forceinline__ static void load_quarters(u32 (&quarters)[4], Operand tile, int row, int depth) {
        const int quarter = threadIdx.x % WARP / 8, line = threadIdx.x % 8;
        row += 8 * (IS_B ? quarter / 2 : quarter % 2) + (Operand::COLUMN_MAJOR ? 0 : line);
        depth += 8 * (IS_B ? quarter % 2 : quarter / 2) + (Operand::COLUMN_MAJOR ? line : 0);
        load_matrices<Operand::COLUMN_MAJOR>(quarters, tile.at(row, depth, 0));
    }

    __device__ __forceinline__ void add_one_strand(A a, B b) {
#pragma unroll
        for (int depth = 0; depth < A::COLUMNS; depth += 16) {
            u32 from_a[M][4], from_b[4];
#pragma unroll
            for (int m = 0; m < M; ++m) load_quarters<false>(from_a[m], a, first_row + 16 * m, depth);
#pragma unroll
            for (int n = 0; n < N; n += 2) {
                load_quarters<true>(from_b, b, first_column + 8 * n, depth);
#pragma unroll
                for (int m = 0; m < M; ++m) {
                    mma<T>(sums[m][n][0], from_a[m], from_b[0], from_b[1]);
                    mma<T>(sums[m][n + 1][0], from_a[m], from_b[2], from_b[3]);
                }
            }
        }
    }

    // Load 8 rows by 8 of depth for each of the part's strands: one load brings an element of them all. Both
    // operands pair depth k with k + 4 instead of k + 1, which gives the same sum and fewer bank conflicts.
    template <class Operand>
    __device__ __forceinline__ void load_strands(u32 (&pairs)[P::STRANDS], Operand tile, int row, int depth) const {
        constexpr u32 LOWER_HALVES = 0x5410, UPPER_HALVES = 0x7632;
        using Words = Vector<Choose<P::STRANDS == 1, u16, u32>, ceil_div(P::STRANDS, 2)>;
        const Words low = *reinterpret_cast<const Words*>(tile.at(row + quad, depth + member, first_strand));
        const Words high = *reinterpret_cast<const Words*>(tile.at(row + quad, depth + member + 4, first_strand));
#pragma unroll
        for (int l = 0; l < P::STRANDS; ++l) {
            pairs[l] = __byte_perm(low.at[l / 2], high.at[l / 2], l % 2 ? UPPER_HALVES : LOWER_HALVES);
        }
    }

    // Operands for several strands take many registers, so they come 8 deep and the loop stays rolled.
    __device__ __forceinline__ void add_strands(A a, B b) {
#pragma unroll 1
        for (int depth = 0; depth < A::COLUMNS; depth += 8) {
            u32 from_a[2 * M][P::STRANDS], from_b[P::STRANDS];
#pragma unroll
            for (int m = 0; m < 2 * M; ++m) load_strands(from_a[m], a, first_row + 8 * m, depth);
#pragma unroll
            for (int n = 0; n < N; ++n) {
                load_strands(from_b, b, first_column + 8 * n, depth);
#pragma unroll
                for (int i = 0; i < M * P::STRANDS; ++i) {
                    const int m = i / P::STRANDS, l = i % P::STRANDS;
                    mma<T>(sums[m][n][l], from_a[2 * m][l], from_a[2 * m + 1][l], from_b[l]);
                }
            }
        }
    }

public:
    static constexpr int THREADS = DOWN * ACROSS * DEEP * WARP;

    __device__ __forceinline__ void add(A a, B b) {
        if constexpr (A::STRANDS == 1) add_one_strand(a, b);
        else add_strands(a, b);
    }

    // Hand each run of sums to visit(row, column, strand, run). A run lies along the strands, or along
    // the columns if there is only one strand.
    template <class Visit> __device__ __forceinline__ void for_each_run(Visit visit) const {
        constexpr bool PAIRS = A::STRANDS == 1;
        constexpr int RUN = PAIRS ? 2 : P::STRANDS;
#pragma unroll
        for (int i = 0; i < M * N * 4; i += PAIRS ? 2 : 1) {
            const int m = i / (4 * N), n = i / 4 % N, slot = i % 4;
            float run[RUN];
#pragma unroll
            for (int r = 0; r < RUN; ++r) run[r] = PAIRS ? sums[m][n][0][slot + r] : sums[m][n][r][slot];
            const int row = m * 16 + slot / 2 * 8 + quad, column = n * 8 + 2 * member + slot % 2;
            visit(first_row + row, first_column + column, first_strand, run);
        }
    }
};

template <class A, class B, class P> class MultiplyAddSums {
    using T = typename A::T;
    static constexpr int DOWN = A::ROWS / P::ROWS, ACROSS = B::ROWS / P::COLUMNS, DEEP = A::STRANDS / P::STRANDS;
    // One load brings the part's strands, or if the tile has a single strand RUN positions of a line.
    static constexpr bool WHOLE_VECTORS = P::ROWS % A::VECTOR == 0 && P::COLUMNS % A::VECTOR == 0;
    static constexpr int RUN = A::STRANDS > 1 ? 1 : WHOLE_VECTORS ? A::VECTOR : 2;
    static_assert(DOWN % 2 == 0 && ACROSS % 2 == 0 && P::ROWS % RUN == 0 && P::COLUMNS % RUN == 0);

    T sums[P::ROWS][P::COLUMNS][P::STRANDS] = {};
    // Four neighbouring threads form a 2x2 square: shared memory serves wide loads twice as fast in pairs.
    const int square = threadIdx.x / 4, first_strand = square % DEEP * P::STRANDS;
    const int across = square / DEEP % (ACROSS / 2) * 2 + threadIdx.x % 2;
    const int down = square / DEEP / (ACROSS / 2) * 2 + threadIdx.x / 2 % 2;

    // The i-th row of an operand that belongs to `owner`, one of OWNERS threads that take turns.
    template <class Operand, int OWNERS> __device__ __forceinline__ static int row_of(int owner, int i) {
        constexpr int TURN = Operand::COLUMN_MAJOR ? RUN : 1;
        return (i / TURN * OWNERS + owner) * TURN + i % TURN;
    }

    template <int OWNERS, class Operand, int ROWS>
    __device__ __forceinline__ void load(T (&values)[RUN][ROWS][P::STRANDS], Operand tile, int owner,
                                         int depth) const {
        using Loaded = Vector<T, RUN * P::STRANDS>;
        constexpr bool ALONG_ROWS = Operand::COLUMN_MAJOR;
#pragma unroll
        for (int v = 0; v < ROWS; ++v) {
            const int i = ALONG_ROWS ? v / RUN * RUN : v, k = ALONG_ROWS ? v % RUN : 0;
            const T* first = tile.at(row_of<Operand, OWNERS>(owner, i), depth + k, first_strand);
            const Loaded vector = *reinterpret_cast<const Loaded*>(first);
#pragma unroll
            for (int e = 0; e < RUN * P::STRANDS; ++e) {
                const int r = e / P::STRANDS;
                values[ALONG_ROWS ? k : r][ALONG_ROWS ? i + r : i][e % P::STRANDS] = vector.at[e];
            }
        }
    }

public:
    static constexpr int THREADS = DOWN * ACROSS * DEEP;

    __device__ __forceinline__ void add(A a, B b) {
#pragma unroll
        for (int depth = 0; depth < A::COLUMNS; depth += RUN) {
            T from_a[RUN][P::ROWS][P::STRANDS], from_b[RUN][P::COLUMNS][P::STRANDS];
            load<DOWN>(from_a, a, down, depth);
            load<ACROSS>(from_b, b, across, depth);
#pragma unroll
            for (int step = 0; step < RUN * P::STRANDS; ++step) {
                const int k = step / P::STRANDS, l = step % P::STRANDS;
#pragma unroll
                for (int i = 0; i < P::ROWS; ++i) {
#pragma unroll
                    for (int j = 0; j < P::COLUMNS; ++j) sums[i][j][l] += from_a[k][i][l] * from_b[k][j][l];
                }
            }
        }
    }

    // As TensorCoreSums::for_each_run.
    template <class Visit> __device__ __forceinline__ void for_each_run(Visit visit) const {
#pragma unroll
        for (int cell = 0; cell < P::ROWS * P::COLUMNS; ++cell) {
            const int i = cell / P::COLUMNS, j = cell % P::COLUMNS;
            visit(row_of<A, DOWN>(down, i), row_of<B, ACROSS>(across, j), first_strand, sums[i][j]);
        }
    }
};

// The sums for an output that is row-major, or column-major if FLIP: that one is computed as B A^T, so
// that each thread's runs lie along its lines. Threads beyond those that hold sums only help to copy.
template <class A, class B, class P, int THREADS, bool FLIP = false> class Product {
    using T = typename A::T;
    template <class... Arguments>
    using Unit = Choose<sizeof(T) == 2, TensorCoreSums<Arguments...>, MultiplyAddSums<Arguments...>>;
    using Sums = Choose<FLIP, Unit<B, A, typename P::Transposed>, Unit<A, B, P>>;
    static_assert(A::COLUMNS == B::COLUMNS && A::STRANDS == B::STRANDS && Sums::THREADS <= THREADS);

    Sums sums;
    const bool holds_sums = Sums::THREADS == THREADS || threadIdx.x < Sums::THREADS;

public:
    __device__ __forceinline__ void add(A a, B b) {
        if (!holds_sums) return;
        if constexpr (FLIP) sums.add(b, a);
        else sums.add(a, b);
    }

    // Round the sums into shared memory at target.at(row, column, strand).
    template <class Target> __device__ __forceinline__ void round_into(Target target) const {
        if (!holds_sums) return;
        sums.for_each_run([&](int row, int column, int strand, const auto& run) {
            auto rounded = round_to<T>(run);
            T* slot = FLIP ? target.at(column, row, strand) : target.at(row, column, strand);
            *reinterpret_cast<decltype(rounded)*>(slot) = rounded;
        });
    }

    // Store the sums, unrounded, straight to a global array whose strands are contiguous.
    __device__ __forceinline__ void store(Accumulator<T>* array, const View& view, Index corner) const {
        static_assert(!FLIP);
        if (!holds_sums) return;
        Accumulator<T>* origin = array + view.offset(corner);
        const int rows = at_most(view.rows - corner.row, A::ROWS);
        const int columns = at_most(view.columns - corner.column, B::ROWS);
        const int strands = at_most(view.strands - corner.strand, A::STRANDS);
        sums.for_each_run([&](int row, int column, int strand, const auto& run) {
            Accumulator<T>* first = origin + view.offset({0, row, column, strand});
            const int room = A::STRANDS == 1 ? columns - column : strands - strand;
            const int length = row < rows && column < columns ? room : 0;
#pragma unroll
            for (int r = 0; r < sizeof(run) / sizeof(run[0]); ++r) {
                if (r < length) first[A::STRANDS == 1 ? r * view.column_stride : r] = run[r];
            }
        });
    }
};
