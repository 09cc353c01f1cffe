// A block's sums of products A B^T, lane by lane, in registers. A and B are tiles whose columns are the
// depth of the sum. Half types run on tensor cores; float32 and float64 on fused multiply-adds.
#include "ks_tile.cuh"

// The share of the sums that one warp (tensor cores) or one thread (multiply-adds) holds.
template <int ROWS_, int COLUMNS_, int LANES_> struct Part {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, LANES = LANES_;
    using Transposed = Part<COLUMNS, ROWS, LANES>;
};

template <class A, class B, class P> class TensorCoreSums {
    static constexpr int SIDE = 16;  // of a fragment
    static constexpr int DOWN = A::ROWS / P::ROWS, ACROSS = B::ROWS / P::COLUMNS, DEEP = A::LANES / P::LANES;
    static constexpr int M = P::ROWS / SIDE, N = P::COLUMNS / SIDE;
    static_assert(DOWN * M * SIDE == A::ROWS && ACROSS * N * SIDE == B::ROWS && A::COLUMNS % SIDE == 0);
    using Fragments = u32[P::LANES][4];

    float sums[M][2 * N][P::LANES][4] = {};
    const int warp = threadIdx.x / WARP, quad = threadIdx.x % WARP / 4, member = threadIdx.x % 4;
    const int first_lane = warp % DEEP * P::LANES;
    const int first_column = warp / DEEP % ACROSS * P::COLUMNS, first_row = warp / DEEP / ACROSS * P::ROWS;

    // Load 16 rows by 16 of depth as four 8x8 quarters, in the order that mma wants for its operand.
    template <bool IS_B, class Operand>
    __device__ __forceinline__ void load(Fragments& fragments, Operand tile, int row, int depth) const {
        const auto row_of = [&](int quarter) { return row + 8 * (IS_B ? quarter / 2 : quarter % 2); };
        const auto depth_of = [&](int quarter) { return depth + 8 * (IS_B ? quarter % 2 : quarter / 2); };
        if constexpr (Operand::LANES == 1) {
            const int quarter = threadIdx.x % WARP / 8, line = threadIdx.x % 8;
            const int down = Operand::COLUMN_MAJOR ? 0 : line, deeper = line - down;
            load_matrices<Operand::COLUMN_MAJOR>(fragments[0], tile.at(row_of(quarter) + down, depth_of(quarter) + deeper, 0));
        } else {
            // One load brings the same element of several matrices. Both operands pair depth k with k + 4
            // instead of k + 1, which leaves the sum unchanged and avoids bank conflicts.
#pragma unroll
            for (int quarter = 0; quarter < 4; ++quarter) {
                const int r = row_of(quarter) + quad, k = depth_of(quarter) + member;
                interleave(fragments, quarter, tile.at(r, k, first_lane), tile.at(r, k + 4, first_lane));
            }
        }
    }

    __device__ __forceinline__ static void interleave(Fragments& fragments, int quarter, const void* low, const void* high) {
        using Word = Choose<P::LANES == 1, u16, u32>;
        using Words = Pack<Word, ceil_div(P::LANES, 2)>;
        const Words lows = *static_cast<const Words*>(low), highs = *static_cast<const Words*>(high);
#pragma unroll
        for (int l = 0; l < P::LANES; ++l) {
            fragments[l][quarter] = __byte_perm(lows.at[l / 2], highs.at[l / 2], l % 2 ? 0x7632 : 0x5410);
        }
    }

public:
    static constexpr int THREADS = DOWN * ACROSS * DEEP * WARP;

    __device__ __forceinline__ void add(A a, B b) {
#pragma unroll
        for (int depth = 0; depth < A::COLUMNS; depth += SIDE) {
            Fragments from_a[M], from_b;
#pragma unroll
            for (int m = 0; m < M; ++m) load<false>(from_a[m], a, first_row + m * SIDE, depth);
#pragma unroll
            for (int n = 0; n < N; ++n) {
                load<true>(from_b, b, first_column + n * SIDE, depth);
#pragma unroll
                for (int i = 0; i < M * P::LANES; ++i) {
                    const int m = i / P::LANES, l = i % P::LANES;
                    mma<typename A::T>(sums[m][2 * n][l], from_a[m][l], from_b[l][0], from_b[l][1]);
                    mma<typename A::T>(sums[m][2 * n + 1][l], from_a[m][l], from_b[l][2], from_b[l][3]);
                }
            }
        }
    }

    // Hand each run of sums to visit(row, column, lane, run), and clear it. A run lies along the lanes,
    // or along the columns if there is only one lane.
    template <class Visit> __device__ __forceinline__ void drain(Visit visit) {
        constexpr bool PAIRS = A::LANES == 1;
        constexpr int RUN = PAIRS ? 2 : P::LANES;
#pragma unroll
        for (int i = 0; i < M * 2 * N * 4; i += PAIRS ? 2 : 1) {
            const int m = i / (8 * N), n = i / 4 % (2 * N), slot = i % 4;
            float run[RUN];
#pragma unroll
            for (int r = 0; r < RUN; ++r) {
                float& sum = PAIRS ? sums[m][n][0][slot + r] : sums[m][n][r][slot];
                run[r] = sum;
                sum = 0;
            }
            visit(first_row + m * SIDE + slot / 2 * 8 + quad, first_column + n * 8 + 2 * member + slot % 2, first_lane, run);
        }
    }
};

template <class A, class B, class P> class MultiplyAddSums {
    using T = typename A::T;
    static constexpr int DOWN = A::ROWS / P::ROWS, ACROSS = B::ROWS / P::COLUMNS, DEEP = A::LANES / P::LANES;
    // A thread that holds every lane reads RUN positions of a line in one 16-byte load.
    static constexpr int RUN = DEEP == 1 ? A::VECTOR / P::LANES : 1;
    static_assert(DOWN % 2 == 0 && ACROSS % 2 == 0 && P::ROWS % RUN == 0 && P::COLUMNS % RUN == 0);

    T sums[P::ROWS][P::COLUMNS][P::LANES] = {};
    // Four neighbouring threads form a 2x2 square: shared memory serves wide loads twice as fast in pairs.
    const int square = threadIdx.x / 4, first_lane = square % DEEP * P::LANES;
    const int across = square / DEEP % (ACROSS / 2) * 2 + threadIdx.x % 2;
    const int down = square / DEEP / (ACROSS / 2) * 2 + threadIdx.x / 2 % 2;

    // The i-th row of an operand that belongs to `owner`, one of OWNERS threads that take turns.
    template <class Operand, int OWNERS> __device__ __forceinline__ static int row_of(int owner, int i) {
        constexpr int TURN = Operand::COLUMN_MAJOR ? RUN : 1;
        return (i / TURN * OWNERS + owner) * TURN + i % TURN;
    }

    template <int OWNERS, class Operand, int ROWS>
    __device__ __forceinline__ void load(T (&values)[RUN][ROWS][P::LANES], Operand tile, int owner, int depth) const {
        using Vector = Pack<T, RUN * P::LANES>;
        constexpr bool ALONG_ROWS = Operand::COLUMN_MAJOR;
#pragma unroll
        for (int v = 0; v < ROWS; ++v) {
            const int i = ALONG_ROWS ? v / RUN * RUN : v, k = ALONG_ROWS ? v % RUN : 0;
            const Vector vector = *reinterpret_cast<const Vector*>(tile.at(row_of<Operand, OWNERS>(owner, i), depth + k, first_lane));
#pragma unroll
            for (int e = 0; e < RUN * P::LANES; ++e) {
                const int r = e / P::LANES;
                values[ALONG_ROWS ? k : r][ALONG_ROWS ? i + r : i][e % P::LANES] = vector.at[e];
            }
        }
    }

public:
    static constexpr int THREADS = DOWN * ACROSS * DEEP;

    __device__ __forceinline__ void add(A a, B b) {
#pragma unroll
        for (int depth = 0; depth < A::COLUMNS; depth += RUN) {
            T from_a[RUN][P::ROWS][P::LANES], from_b[RUN][P::COLUMNS][P::LANES];
            load<DOWN>(from_a, a, down, depth);
            load<ACROSS>(from_b, b, across, depth);
#pragma unroll
            for (int step = 0; step < RUN * P::LANES; ++step) {
                const int k = step / P::LANES, l = step % P::LANES;
#pragma unroll
                for (int i = 0; i < P::ROWS; ++i) {
#pragma unroll
                    for (int j = 0; j < P::COLUMNS; ++j) sums[i][j][l] += from_a[k][i][l] * from_b[k][j][l];
                }
            }
        }
    }

    // As TensorCoreSums::drain.
    template <class Visit> __device__ __forceinline__ void drain(Visit visit) {
#pragma unroll
        for (int cell = 0; cell < P::ROWS * P::COLUMNS; ++cell) {
            const int i = cell / P::COLUMNS, j = cell % P::COLUMNS;
            visit(row_of<A, DOWN>(down, i), row_of<B, ACROSS>(across, j), first_lane, sums[i][j]);
#pragma unroll
            for (int l = 0; l < P::LANES; ++l) sums[i][j][l] = 0;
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
    static_assert(A::COLUMNS == B::COLUMNS && A::LANES == B::LANES && Sums::THREADS <= THREADS);

    Sums sums;
    const bool holds_sums = Sums::THREADS == THREADS || threadIdx.x < Sums::THREADS;

public:
    __device__ __forceinline__ void add(A a, B b) {
        if (!holds_sums) return;
        if constexpr (FLIP) sums.add(b, a);
        else sums.add(a, b);
    }

    // Round the sums into shared memory at target.at(row, column, lane), and start again from zero.
    template <class Target> __device__ __forceinline__ void round_into(Target target) {
        if (!holds_sums) return;
        sums.drain([&](int row, int column, int lane, const auto& run) {
            auto rounded = round_to<T>(run);
            T* slot = FLIP ? target.at(column, row, lane) : target.at(row, column, lane);
            *reinterpret_cast<decltype(rounded)*>(slot) = rounded;
        });
    }

    // Store the sums, unrounded, straight to global memory.
    __device__ __forceinline__ void store(Accumulator<T>* array, const View& view, Index corner) {
        static_assert(!FLIP);
        if (!holds_sums) return;
        sums.drain([&](int row, int column, int lane, const auto& run) {
#pragma unroll
            for (int r = 0; r < sizeof(run) / sizeof(run[0]); ++r) {
                Index at = {corner.group, corner.row + row, corner.column + column, corner.lane + lane};
                (A::LANES == 1 ? at.column : at.lane) += r;
                if (view.contains(at)) array[view.offset(at)] = run[r];
            }
        });
    }
};
