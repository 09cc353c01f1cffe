// A block's sums of products A B^T, channel by channel, in registers. A and B are tiles whose columns are the
// depth of the sum. Half types run on tensor cores; float32 and float64 on fused multiply-adds.
//
// For half types, operand loads have no bank conflicts with 1, 2, 4, 6, 12 or 16 channels. They are two-way with
// 3 or 8, and where a warp takes 4 of 16. Staging the output is two-way with an even number of channels.
#include "ks_tile.cuh"

// The share of the sums that one warp (tensor cores) or one thread (multiply-adds) holds.
template <int ROWS_, int COLUMNS_, int CHANNELS_> struct Subtile {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CHANNELS = CHANNELS_;
    using Transposed = Subtile<COLUMNS, ROWS, CHANNELS>;
};

template <class A, class B, class P> class TensorCoreSums {
    using T = typename A::T;
    static constexpr int DOWN = A::ROWS / P::ROWS, ACROSS = B::ROWS / P::COLUMNS, DEEP = A::CHANNELS / P::CHANNELS;
    static constexpr int M = P::ROWS / 16, N = P::COLUMNS / 8;  // one instruction adds to 16x8 sums
    static_assert(DOWN * M * 16 == A::ROWS && ACROSS * N * 8 == B::ROWS && N % 2 == 0 && A::COLUMNS % 16 == 0);

    float sums[M][N][P::CHANNELS][4] = {};
    const int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    const int first_channel = warp % DEEP * P::CHANNELS;
    const int first_column = warp / DEEP % ACROSS * P::COLUMNS, first_row = warp / DEEP / ACROSS * P::ROWS;

    // Load 16 rows by 16 of depth as four 8x8 quarters, in the order that mma wants for its operand.
    template <bool IS_B, class Operand>
    __device__ __forceinline__ static void load_quarters(u32 (&quarters)[4], Operand tile, int row, int depth) {
        const int quarter = threadIdx.x % WARP / 8, line = threadIdx.x % 8;
        row += 8 * (IS_B ? quarter / 2 : quarter % 2) + (Operand::COLUMN_MAJOR ? 0 : line);
        depth += 8 * (IS_B ? quarter % 2 : quarter / 2) + (Operand::COLUMN_MAJOR ? line : 0);
        load_matrices<Operand::COLUMN_MAJOR>(quarters, tile.at(row, depth, 0));
    }

    __device__ __forceinline__ void add_one_channel(A a, B b) {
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

    // Load 8 rows by 8 of depth for each of the subtile's channels: one load brings an element of them all. Both
    // operands pair depth k with k + 4 instead of k + 1, which gives the same sum and fewer bank conflicts.
    template <class Operand>
    __device__ __forceinline__ void load_channels(u32 (&pairs)[P::CHANNELS], Operand tile, int row, int depth) const {
        constexpr u32 LOWER_HALVES = 0x5410, UPPER_HALVES = 0x7632;
        using Words = Vector<Choose<P::CHANNELS == 1, u16, u32>, ceil_div(P::CHANNELS, 2)>;
        const Words low = *reinterpret_cast<const Words*>(tile.at(row + quad, depth + member, first_channel));
        const Words high = *reinterpret_cast<const Words*>(tile.at(row + quad, depth + member + 4, first_channel));
#pragma unroll
        for (int l = 0; l < P::CHANNELS; ++l) {
            pairs[l] = __byte_perm(low.at[l / 2], high.at[l / 2], l % 2 ? UPPER_HALVES : LOWER_HALVES);
        }
    }

    // Operands for several channels take many registers, so they come 8 deep and the loop stays rolled.
    __device__ __forceinline__ void add_channels(A a, B b) {
#pragma unroll 1
        for (int depth = 0; depth < A::COLUMNS; depth += 8) {
            u32 from_a[2 * M][P::CHANNELS], from_b[P::CHANNELS];
#pragma unroll
            for (int m = 0; m < 2 * M; ++m) load_channels(from_a[m], a, first_row + 8 * m, depth);
#pragma unroll
            for (int n = 0; n < N; ++n) {
                load_channels(from_b, b, first_column + 8 * n, depth);
#pragma unroll
                for (int i = 0; i < M * P::CHANNELS; ++i) {
                    const int m = i / P::CHANNELS, l = i % P::CHANNELS;
                    mma<T>(sums[m][n][l], from_a[2 * m][l], from_a[2 * m + 1][l], from_b[l]);
                }
            }
        }
    }

public:
    static constexpr int THREADS = DOWN * ACROSS * DEEP * WARP;

    __device__ __forceinline__ void add(A a, B b) {
        if constexpr (A::CHANNELS == 1) add_one_channel(a, b);
        else add_channels(a, b);
    }

    // Hand each run of sums to visit(row, column, channel, run). A run lies along the channels, or along
    // the columns if there is only one channel.
    template <class Visit> __device__ __forceinline__ void for_each_run(Visit visit) const {
        constexpr bool PAIRS = A::CHANNELS == 1;
        constexpr int RUN = PAIRS ? 2 : P::CHANNELS;
#pragma unroll
        for (int i = 0; i < M * N * 4; i += PAIRS ? 2 : 1) {
            const int m = i / (4 * N), n = i / 4 % N, slot = i % 4;
            float run[RUN];
#pragma unroll
            for (int r = 0; r < RUN; ++r) run[r] = PAIRS ? sums[m][n][0][slot + r] : sums[m][n][r][slot];
            const int row = m * 16 + slot / 2 * 8 + quad, column = n * 8 + 2 * member + slot % 2;
            visit(first_row + row, first_column + column, first_channel, run);
        }
    }
};

template <class A, class B, class P> class MultiplyAddSums {
    using T = typename A::T;
    static constexpr int DOWN = A::ROWS / P::ROWS, ACROSS = B::ROWS / P::COLUMNS, DEEP = A::CHANNELS / P::CHANNELS;
    // One load brings the subtile's channels, or if the tile has a single channel RUN positions of a line.
    static constexpr bool WHOLE_VECTORS = P::ROWS % A::VECTOR == 0 && P::COLUMNS % A::VECTOR == 0;
    static constexpr int RUN = A::CHANNELS > 1 ? 1 : WHOLE_VECTORS ? A::VECTOR : 2;
    static_assert(DOWN % 2 == 0 && ACROSS % 2 == 0 && P::ROWS % RUN == 0 && P::COLUMNS % RUN == 0);

    T sums[P::ROWS][P::COLUMNS][P::CHANNELS] = {};
    // Four neighbouring threads form a 2x2 square: shared memory serves wide loads twice as fast in pairs.
    const int square = threadIdx.x / 4, first_channel = square % DEEP * P::CHANNELS;
    const int across = square / DEEP % (ACROSS / 2) * 2 + threadIdx.x % 2;
    const int down = square / DEEP / (ACROSS / 2) * 2 + threadIdx.x / 2 % 2;

    // The i-th row of an operand that belongs to `owner`, one of OWNERS threads that take turns.
    template <class Operand, int OWNERS> __device__ __forceinline__ static int row_of(int owner, int i) {
        constexpr int TURN = Operand::COLUMN_MAJOR ? RUN : 1;
        return (i / TURN * OWNERS + owner) * TURN + i % TURN;
    }

    template <int OWNERS, class Operand, int ROWS>
    __device__ __forceinline__ void load(T (&values)[RUN][ROWS][P::CHANNELS], Operand tile, int owner,
                                         int depth) const {
        using Loaded = Vector<T, RUN * P::CHANNELS>;
        constexpr bool ALONG_ROWS = Operand::COLUMN_MAJOR;
#pragma unroll
        for (int v = 0; v < ROWS; ++v) {
            const int i = ALONG_ROWS ? v / RUN * RUN : v, k = ALONG_ROWS ? v % RUN : 0;
            const T* first = tile.at(row_of<Operand, OWNERS>(owner, i), depth + k, first_channel);
            const Loaded vector = *reinterpret_cast<const Loaded*>(first);
#pragma unroll
            for (int e = 0; e < RUN * P::CHANNELS; ++e) {
                const int r = e / P::CHANNELS;
                values[ALONG_ROWS ? k : r][ALONG_ROWS ? i + r : i][e % P::CHANNELS] = vector.at[e];
            }
        }
    }

public:
    static constexpr int THREADS = DOWN * ACROSS * DEEP;

    __device__ __forceinline__ void add(A a, B b) {
#pragma unroll
        for (int depth = 0; depth < A::COLUMNS; depth += RUN) {
            T from_a[RUN][P::ROWS][P::CHANNELS], from_b[RUN][P::COLUMNS][P::CHANNELS];
            load<DOWN>(from_a, a, down, depth);
            load<ACROSS>(from_b, b, across, depth);
#pragma unroll
            for (int step = 0; step < RUN * P::CHANNELS; ++step) {
                const int k = step / P::CHANNELS, l = step % P::CHANNELS;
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
            visit(row_of<A, DOWN>(down, i), row_of<B, ACROSS>(across, j), first_channel, sums[i][j]);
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
    static_assert(A::COLUMNS == B::COLUMNS && A::CHANNELS == B::CHANNELS && Sums::THREADS <= THREADS);

    Sums sums;
    const bool holds_sums = Sums::THREADS == THREADS || threadIdx.x < Sums::THREADS;

public:
    __device__ __forceinline__ void add(A a, B b) {
        if (!holds_sums) return;
        if constexpr (FLIP) sums.add(b, a);
        else sums.add(a, b);
    }

    // Round the sums into shared memory at target.at(row, column, channel).
    template <class Target> __device__ __forceinline__ void round_into(Target target) const {
        if (!holds_sums) return;
        sums.for_each_run([&](int row, int column, int channel, const auto& run) {
            auto rounded = round_to<T>(run);
            T* slot = FLIP ? target.at(column, row, channel) : target.at(row, column, channel);
            *reinterpret_cast<decltype(rounded)*>(slot) = rounded;
        });
    }

    // Store the sums, unrounded, straight to a global array whose channels are contiguous.
    __device__ __forceinline__ void store(Accumulator<T>* array, const View& view, Index corner) const {
        static_assert(!FLIP);
        if (!holds_sums) return;
        Accumulator<T>* origin = array + view.offset(corner);
        const int rows = at_most(view.rows - corner.row, A::ROWS);
        const int columns = at_most(view.columns - corner.column, B::ROWS);
        const int channels = at_most(view.channels - corner.channel, A::CHANNELS);
        sums.for_each_run([&](int row, int column, int channel, const auto& run) {
            Accumulator<T>* first = origin + view.offset({0, row, column, channel});
            const int room = A::CHANNELS == 1 ? columns - column : channels - channel;
            const int length = row < rows && column < columns ? room : 0;
#pragma unroll
            for (int r = 0; r < sizeof(run) / sizeof(run[0]); ++r) {
                if (r < length) first[A::CHANNELS == 1 ? r * view.column_stride : r] = run[r];
            }
        });
    }
};
