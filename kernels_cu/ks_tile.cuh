// Tiles in shared memory, the cursors that fill them, and the order in which blocks run.
#include "ks_view.cuh"
#include "pipeline.cuh"

// ROWS x COLUMNS of CHANNELS adjacent matrices. The channels are innermost, as in global memory, so a tile is
// copied as it lies: in lines, which are its rows, or its columns if COLUMN_MAJOR.
template <class Element, int ROWS_, int COLUMNS_, int CHANNELS_, bool COLUMN_MAJOR_> struct Tile {
    using T = Element;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, CHANNELS = CHANNELS_;
    static constexpr bool COLUMN_MAJOR = COLUMN_MAJOR_;
    using Transposed = Tile<T, COLUMNS, ROWS, CHANNELS, !COLUMN_MAJOR>;

    static constexpr int VECTOR = 16 / sizeof(T);
    static constexpr int LINES = COLUMN_MAJOR ? COLUMNS : ROWS;
    static constexpr int POSITIONS = COLUMN_MAJOR ? ROWS : COLUMNS;
    static constexpr int WIDTH = POSITIONS * CHANNELS;
    // Lines lie an odd multiple of 32 bytes apart, or 48 bytes if they are that short.
    static constexpr bool SHORT = WIDTH == 2 * VECTOR;
    static constexpr int PITCH = (SHORT ? 3 : ceil_div(WIDTH, 4 * VECTOR) * 4 + 2) * VECTOR;
    static constexpr int SIZE = LINES * PITCH;
    static_assert(WIDTH % VECTOR == 0);

    T* data;

    __device__ __forceinline__ Transposed transposed() const { return {data}; }
    __device__ __forceinline__ Tile operator+(int tiles) const { return {data + tiles * SIZE}; }

    __device__ __forceinline__ T* at(int row, int column, int channel) const {
        return (COLUMN_MAJOR ? line_start(column) + row * CHANNELS : line_start(row) + column * CHANNELS) + channel;
    }

    // The pitch spreads four lines over the banks. Shifting half of the lines by 16 bytes spreads eight;
    // where a warp reads only half of each position's 32 bytes, neighbouring lines must interleave.
    __device__ __forceinline__ static int line_offset(int line) {
        constexpr bool HALVES = sizeof(T) == 2 && CHANNELS == 16;
        return line * PITCH + (SHORT ? 0 : (HALVES ? line : line >> 2) & 1) * VECTOR;
    }
    __device__ __forceinline__ T* line_start(int line) const { return data + line_offset(line); }
};

// The part of a global array that a tile covers, by line and by element within a line.
template <class Tile> struct Window {
    using T = typename Tile::T;
    i64 line_stride, position_stride, channel_stride;
    int lines, positions, channels;

    __device__ __forceinline__ i64 offset(u32 line, u32 element) const {
        return line * line_stride + element / Tile::CHANNELS * position_stride + element % Tile::CHANNELS * channel_stride;
    }

    // How many lines have this element within the array.
    __device__ __forceinline__ int lines_with(u32 element) const {
        return int(element / Tile::CHANNELS) < positions && int(element % Tile::CHANNELS) < channels ? lines : 0;
    }

    // Neighbouring threads follow the shorter stride, so that a transposed array still coalesces.
    template <int RUN, class Visit> __device__ __forceinline__ void for_each_run(Visit visit) const {
        constexpr int LINES = Tile::LINES, RUNS = Tile::WIDTH / RUN;
        const bool down_first = llabs(line_stride) < llabs(position_stride);
#pragma unroll 1
        for (u32 i = threadIdx.x; i < LINES * RUNS; i += blockDim.x) {
            visit(down_first ? i % LINES : i / RUNS, (down_first ? i / LINES : i % RUNS) * RUN);
        }
    }
};

// Copies for any strides and alignment.
template <class Tile, class T>
__device__ __forceinline__ void gather(Tile tile, const T* corner, Window<Tile> window) {
    if constexpr (sizeof(T) >= 4) {
        window.template for_each_run<1>([&](int line, int element) {
            const bool inside = line < window.lines_with(element);
            copy_async<sizeof(T)>(tile.line_start(line) + element, corner + window.offset(line, element), inside);
        });
    } else {  // no asynchronous copy is this narrow, so keep several plain loads in flight
        constexpr int RUN = 4;
        window.template for_each_run<RUN>([&](int line, int first) {
            Vector<u16, RUN> run = {};
#pragma unroll
            for (int i = 0; i < RUN; ++i) {
                const T* address = corner + window.offset(line, first + i);
                if (line < window.lines_with(first + i)) run.at[i] = bit_cast<u16>(*address);
            }
            *reinterpret_cast<Vector<u16, RUN>*>(tile.line_start(line) + first) = run;
        });
    }
}

template <class Tile, class T>
__device__ __forceinline__ void scatter(Tile tile, T* corner, Window<Tile> window) {
    window.template for_each_run<1>([&](int line, int element) {
        T* address = corner + window.offset(line, element);
        if (line < window.lines_with(element)) *address = tile.line_start(line)[element];
    });
}

__device__ constexpr int power_of_two_within(int n) { return n < 2 ? 1 : 2 * power_of_two_within(n / 2); }

// A block's place in a global array, from which it copies tiles. Beyond the array's edges it loads
// zeros and stores nothing. Element is const for an input.
template <class Tile, int THREADS, class Element = const typename Tile::T> class Cursor {
    using T = typename Tile::T;
    static constexpr int ACROSS = Tile::WIDTH / Tile::VECTOR, DOWN = power_of_two_within(THREADS / ACROSS);
    static_assert(ACROSS <= THREADS);

    const View& view;
    const u32 my_line = threadIdx.x / ACROSS, my_element = threadIdx.x % ACROSS * Tile::VECTOR;
    // From the tile's corner to the array's edges. Registers are scarce, and no block goes FAR in rows or channels.
    static constexpr int FAR = 1 << 30;
    int rows_left, channels_left;
    i64 columns_left;
    Element* mine;  // this thread's first vector of the tile

    __device__ __forceinline__ Window<Tile> window() const {
        const int rows = min(rows_left, Tile::ROWS), columns = at_most(columns_left, Tile::COLUMNS);
        const int channels = Tile::CHANNELS == 1 ? 1 : min(channels_left, Tile::CHANNELS);
        if constexpr (Tile::COLUMN_MAJOR) {
            return {view.column_stride, view.row_stride, view.channel_stride, columns, rows, channels};
        }
        return {view.row_stride, view.column_stride, view.channel_stride, rows, columns, channels};
    }

    __device__ __forceinline__ i64 my_offset() const { return window().offset(my_line, my_element); }

    // A thread keeps its place within the line and steps down the tile, so an address costs one addition.
    // With DOWN a power of two, the steps in shared memory are the same constants for every thread.
    template <class Visit> __device__ __forceinline__ void for_each_vector(Tile tile, Visit visit) const {
        if (ACROSS * DOWN < THREADS && my_line >= DOWN) return;
        const int lines = window().lines_with(my_element) - int(my_line);
        T* slot = tile.line_start(my_line) + my_element;
        Element* address = mine;
#pragma unroll
        for (int down = 0; down < Tile::LINES; down += DOWN, address += DOWN * window().line_stride) {
            if (down + DOWN <= Tile::LINES || my_line + down < Tile::LINES) {
                visit(slot + Tile::line_offset(down), address, down < lines);
            }
        }
    }

public:
    __device__ __forceinline__ Cursor(Element* array, const View& view, Index corner) : view(view) {
        rows_left = at_most(view.rows - corner.row, FAR);
        channels_left = at_most(view.channels - corner.channel, FAR);
        columns_left = view.columns - corner.column;
        mine = array + view.offset(corner) + my_offset();
    }

    __device__ __forceinline__ void move(Index by) {
        rows_left -= by.row;
        channels_left -= by.channel;
        columns_left -= by.column;
        mine += view.offset(by);
    }

    // Start to load a tile.
    __device__ __forceinline__ void load(Tile tile) const {
        if (!view.vectorized) return gather(tile, mine - my_offset(), window());
        for_each_vector(tile, [](T* slot, const T* address, bool inside) {
            copy_async<16>(slot, address, inside);
        });
    }

    __device__ __forceinline__ void store(Tile tile) const {
        if (!view.vectorized) return scatter(tile, mine - my_offset(), window());
        for_each_vector(tile, [](const T* slot, T* address, bool inside) {
            const uint4 vector = *reinterpret_cast<const uint4*>(slot);
            if (inside) *reinterpret_cast<uint4*>(address) = vector;
        });
    }
};

// Which output a block computes. Blocks that run at the same time should find each other's reads in L2,
// so the index runs over, fastest first: channel tiles that share cache lines, a band of row tiles, the
// column tiles, the remaining channel tiles and the groups, and the bands.
struct Schedule {
    u32 near_tiles, band, column_tiles, far_tiles, channel_tiles;

    __device__ __forceinline__ Index corner(i64 rows, int columns, int channels) const {
        u32 rest = blockIdx.x;
        const auto take = [&](u32 count) {
            const u32 digit = rest % count;
            rest /= count;
            return digit;
        };
        const u32 near = take(near_tiles), in_band = take(band), column_tile = take(column_tiles);
        const u32 stack = take(far_tiles) * near_tiles + near;
        return {stack / channel_tiles, (rest * band + in_band) * rows, i64(column_tile) * columns,
                i64(stack % channel_tiles) * channels};
    }
};
