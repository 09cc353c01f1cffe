// Tiles in shared memory, the pipeline that fills them, and the order in which blocks take them.
#include "ks_view.cuh"
#include "ptx.cuh"

// ROWS x COLUMNS of LANES adjacent matrices. The lanes are innermost, as in global memory, so a tile is
// copied as it lies: in lines, which are its rows, or its columns if COLUMN_MAJOR.
template <class Element, int ROWS_, int COLUMNS_, int LANES_, bool COLUMN_MAJOR_> struct Tile {
    using T = Element;
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, LANES = LANES_;
    static constexpr bool COLUMN_MAJOR = COLUMN_MAJOR_;
    using Transposed = Tile<T, COLUMNS, ROWS, LANES, !COLUMN_MAJOR>;

    static constexpr int VECTOR = 16 / sizeof(T);
    static constexpr int LINES = COLUMN_MAJOR ? COLUMNS : ROWS;
    static constexpr int POSITIONS = COLUMN_MAJOR ? ROWS : COLUMNS;
    static constexpr int WIDTH = POSITIONS * LANES;
    static constexpr int PITCH = (ceil_div(WIDTH, 4 * VECTOR) * 4 + 2) * VECTOR;  // an odd multiple of 32 bytes
    static constexpr int SIZE = LINES * PITCH;
    static_assert(WIDTH % VECTOR == 0);

    T* data;

    __device__ __forceinline__ Transposed transposed() const { return {data}; }
    __device__ __forceinline__ Tile operator+(int tiles) const { return {data + tiles * SIZE}; }

    __device__ __forceinline__ T* at(int row, int column, int lane) const {
        return (COLUMN_MAJOR ? line_start(column) + row * LANES : line_start(row) + column * LANES) + lane;
    }

    // Start to load the tile whose first element is `corner`, with zeros beyond the array's edges.
    template <int THREADS> __device__ __forceinline__ void load(const T* array, const View& view, Index corner) const {
        const T* origin = array + view.offset(corner);
        const Window window(view, corner);
        if (view.vectorized) {
            for_each_vector<THREADS>(window, [&](T* slot, i64 offset, bool inside) {
                copy_async<16>(slot, origin + offset, inside);
            });
        } else {
            for_each_element<THREADS>(window, [&](T* slot, i64 offset, bool inside) {
                if constexpr (sizeof(T) >= 4) copy_async<sizeof(T)>(slot, origin + offset, inside);
                else *slot = inside ? origin[offset] : bit_cast<T>(u16(0));
            });
        }
    }

    // Store the part of the tile that lies within the array.
    template <int THREADS> __device__ __forceinline__ void store(T* array, const View& view, Index corner) const {
        T* origin = array + view.offset(corner);
        const Window window(view, corner);
        if (view.vectorized) {
            for_each_vector<THREADS>(window, [&](const T* slot, i64 offset, bool inside) {
                const uint4 vector = *reinterpret_cast<const uint4*>(slot);
                if (inside) *reinterpret_cast<uint4*>(origin + offset) = vector;
            });
        } else {
            for_each_element<THREADS>(window, [&](const T* slot, i64 offset, bool inside) {
                if (inside) origin[offset] = *slot;
            });
        }
    }

private:
    // The pitch spreads four lines over the banks. Shifting half of the lines by 16 bytes spreads eight;
    // where a warp reads only half of each position's 32 bytes, neighbouring lines must interleave.
    __device__ __forceinline__ T* line_start(int line) const {
        constexpr bool HALVES = sizeof(T) == 2 && LANES == 16;
        return data + line * PITCH + ((HALVES ? line : line >> 2) & 1) * VECTOR;
    }

    // The array as seen from the tile's corner, by line and by element within a line.
    struct Window {
        i64 line_stride, position_stride, lane_stride;
        int lines, positions, lanes;

        __device__ __forceinline__ Window(const View& view, Index corner) {
            const int rows = count_below(view.rows, corner.row, ROWS);
            const int columns = count_below(view.columns, corner.column, COLUMNS);
            line_stride = COLUMN_MAJOR ? view.column_stride : view.row_stride;
            position_stride = COLUMN_MAJOR ? view.row_stride : view.column_stride;
            lane_stride = view.lane_stride;
            lines = COLUMN_MAJOR ? columns : rows;
            positions = COLUMN_MAJOR ? rows : columns;
            lanes = LANES == 1 ? 1 : count_below(view.lanes, corner.lane, LANES);
        }
        __device__ __forceinline__ i64 offset(u32 line, u32 element) const {
            return line * line_stride + element / LANES * position_stride + element % LANES * lane_stride;
        }
        __device__ __forceinline__ bool contains(int line, u32 element) const {
            return line < lines && int(element / LANES) < positions && int(element % LANES) < lanes;
        }
    };

    // A thread keeps its place within the line and steps down the tile, so an address costs one addition.
    template <int THREADS, class Visit>
    __device__ __forceinline__ void for_each_vector(const Window& window, Visit visit) const {
        constexpr int ACROSS = WIDTH / VECTOR, DOWN = THREADS / ACROSS;
        static_assert(DOWN > 0);
        const int first = threadIdx.x / ACROSS, element = threadIdx.x % ACROSS * VECTOR;
        if (THREADS % ACROSS != 0 && first >= DOWN) return;
        const int lines_inside = window.contains(first, element) ? window.lines - first : 0;
        i64 offset = window.offset(first, element);
#pragma unroll
        for (int down = 0; down < LINES; down += DOWN, offset += DOWN * window.line_stride) {
            if (down + DOWN <= LINES || first + down < LINES) {
                visit(line_start(first + down) + element, offset, down < lines_inside);
            }
        }
    }

    // Any strides. Neighbouring threads follow the shorter stride, so a transposed array still coalesces.
    template <int THREADS, class Visit>
    __device__ __forceinline__ void for_each_element(const Window& window, Visit visit) const {
        const bool down_first = llabs(window.line_stride) < llabs(window.position_stride);
#pragma unroll 4
        for (u32 i = threadIdx.x; i < LINES * WIDTH; i += THREADS) {
            const u32 line = down_first ? i % LINES : i / WIDTH, element = down_first ? i / LINES : i % WIDTH;
            visit(line_start(line) + element, window.offset(line, element), window.contains(line, element));
        }
    }
};

// Call use(step, stage) for each step, while load(step, stage) runs STAGES - 1 steps ahead of it.
template <int STAGES, class Load, class Use>
__device__ __forceinline__ void pipeline(int steps, Load load, Use use) {
    static_assert(STAGES >= 2);
#pragma unroll 1
    for (int step = 1 - STAGES; step < steps; ++step) {
        // After this barrier the step's tiles are whole, and nobody still reads the previous step's.
        wait_copies<STAGES - 2>();
        __syncthreads();
        const int ahead = step + STAGES - 1;
        if (ahead < steps) load(ahead, u32(ahead) % STAGES);
        commit_copies();
        if (step >= 0) use(step, u32(step) % STAGES);
    }
}

// Which output a block computes. Blocks that run at the same time should find each other's reads in L2,
// so the index runs over, fastest first: lane tiles that share cache lines, a band of row tiles, the
// column tiles, the remaining lane tiles and the groups, and the bands.
struct Schedule {
    u32 near_tiles, band, column_tiles, far_tiles, lane_tiles;

    __device__ __forceinline__ Index corner(i64 rows, int columns, int lanes) const {
        u32 rest = blockIdx.x;
        const auto take = [&](u32 count) {
            const u32 digit = rest % count;
            rest /= count;
            return digit;
        };
        const u32 near = take(near_tiles), in_band = take(band), column_tile = take(column_tiles);
        const u32 stack = take(far_tiles) * near_tiles + near;
        return {stack / lane_tiles, (rest * band + in_band) * rows, i64(column_tile) * columns,
                i64(stack % lane_tiles) * lanes};
    }
};
