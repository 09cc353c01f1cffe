// dw = dy^T x for each group and channel, and dx = dy w from the same read of dy where the block fits.
#include "ks_product.cuh"

// A block sums one tile of dw over split blockIdx.y of the batch, into that split's own copy of dw, so
// that the order of the sum is fixed. Unless DxSubtile is void the tile is the whole matrix, and the block
// keeps w in shared memory to compute dx as well.
template <class X, class Dy, class DwSubtile, class DxSubtile, int THREADS, int STAGES, class T = typename X::T>
__global__ void __launch_bounds__(THREADS, 1)
ks_grad(const T* x, View x_view, const T* dy, View dy_view, const T* w, View w_view, T* dx, View dx_view,
        Accumulator<T>* partials, View dw_view, i64 dw_size, Schedule schedule, i64 rows_per_split) {
    constexpr bool WITH_DX = !is_same<DxSubtile, void>;
    using W = Tile<T, Dy::COLUMNS, X::COLUMNS, X::CHANNELS, false>;

    const Index corner = schedule.corner(W::ROWS, W::COLUMNS, W::CHANNELS);
    if (corner.row >= dw_view.rows) return;
    const i64 first_row = blockIdx.y * rows_per_split;
    const int steps = ceil_div(min(rows_per_split, x_view.rows - first_row), X::ROWS);

    const X x_tiles{dynamic_shared<T>()};
    const Dy dy_tiles{(x_tiles + STAGES).data};
    const W w_tile{(dy_tiles + STAGES).data};
    if constexpr (WITH_DX) Cursor<W, THREADS>(w, w_view, corner).load(w_tile);  // arrives with the first step

    Cursor<X, THREADS> x_at(x, x_view, {corner.group, first_row, corner.column, corner.channel});
    Cursor<Dy, THREADS> dy_at(dy, dy_view, {corner.group, first_row, corner.row, corner.channel});
    Cursor<X, THREADS, T> dx_at(dx, dx_view, {corner.group, first_row, 0, corner.channel});
    constexpr Index STEP = {0, X::ROWS, 0, 0};
    const auto load = [&](int stage) {
        x_at.load(x_tiles + stage);
        dy_at.load(dy_tiles + stage);
        x_at.move(STEP);
        dy_at.move(STEP);
    };
    Pipeline<STAGES> pipeline(steps, load);

    Product<typename Dy::Transposed, typename X::Transposed, DwSubtile, THREADS> dw_product;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        const int stage = pipeline.next(load);
        dw_product.add((dy_tiles + stage).transposed(), (x_tiles + stage).transposed());
        if constexpr (WITH_DX) {
            const X dx_tile{(w_tile + 1).data};
            Product<Dy, typename W::Transposed, DxSubtile, THREADS, X::COLUMN_MAJOR> dx_product;
            dx_product.add(dy_tiles + stage, w_tile.transposed());
            dx_product.round_into(dx_tile);
            __syncthreads();
            dx_at.store(dx_tile);
            dx_at.move(STEP);
        }
    }
    dw_product.store(partials + blockIdx.y * dw_size, dw_view, corner);
}
