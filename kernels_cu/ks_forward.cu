// y = x w^T for each group and lane. With w transposed it gives the gradient of x.
#include "ks_product.cuh"

// A block computes `rows_per_block` rows of one column tile of y, a tile at a time. If `resident`, it
// keeps its weights in shared memory and the pipeline runs on from one tile into the next. Otherwise it
// has a single tile, streams the weights beside x, and stages y over the finished pipeline.
template <class X, class W, class Y, class P, int THREADS, int STAGES, class T = typename X::T>
__global__ void __launch_bounds__(THREADS)
ks_forward(const T* x, View x_view, const T* w, View w_view, T* y, View y_view, Schedule schedule,
           int rows_per_block, bool resident) {
    const Index corner = schedule.corner(rows_per_block, Y::COLUMNS, Y::LANES);
    if (corner.row >= y_view.rows) return;
    const int row_tiles = ceil_div(count_below(y_view.rows, corner.row, rows_per_block), Y::ROWS);
    const int depth_tiles = ceil_div(x_view.columns, X::COLUMNS);

    const X x_tiles{dynamic_shared<T>()};
    const W w_tiles{(x_tiles + STAGES).data};
    const Y y_tile{resident ? (w_tiles + depth_tiles).data : x_tiles.data};
    Product<X, W, P, THREADS, Y::COLUMN_MAJOR> product;

    // Steps run through the depth of one row tile after another.
    struct Cursor { int row, depth_tile; } loading = {}, using_now = {};
    const auto advance = [&](Cursor& cursor) {
        if (++cursor.depth_tile == depth_tiles) cursor = {cursor.row + Y::ROWS, 0};
    };
    const auto w_tile = [&](Cursor cursor, int stage) { return w_tiles + (resident ? cursor.depth_tile : stage); };

    const auto load = [&](int, int stage) {
        const i64 depth = i64(loading.depth_tile) * X::COLUMNS;
        (x_tiles + stage).template load<THREADS>(x, x_view, {corner.group, corner.row + loading.row, depth, corner.lane});
        if (loading.row == 0) {
            w_tile(loading, stage).template load<THREADS>(w, w_view, {corner.group, corner.column, depth, corner.lane});
        }
        advance(loading);
    };
    const auto use = [&](int, int stage) {
        product.add(x_tiles + stage, w_tile(using_now, stage));
        if (using_now.depth_tile == depth_tiles - 1) {
            if (!resident) __syncthreads();
            product.round_into(y_tile);
            __syncthreads();
            y_tile.template store<THREADS>(y, y_view, {corner.group, corner.row + using_now.row, corner.column, corner.lane});
        }
        advance(using_now);
    };
    pipeline<STAGES>(row_tiles * depth_tiles, load, use);
}
