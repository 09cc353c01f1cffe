// y = x (left right)^T in one launch, for patterns (1, b, p, q) and (p, q, c, 1).
#include "ks_product.cuh"

// The intermediate z stays in shared memory, as the tiles that the left factor reads. Column j of the
// right factor's group i is column i of the left factor's lane j.
template <class Z, int SPACING> struct Intermediate {
    typename Z::T* data;
    int group;

    __device__ __forceinline__ Z tile(int lane_tile) const { return {data + lane_tile * SPACING}; }
    __device__ __forceinline__ typename Z::T* at(int row, u32 column, int) const {
        return tile(column / Z::LANES).at(row, group, column % Z::LANES);
    }
};

// A block takes X::ROWS rows of the batch through both factors, and streams all the weights from L2.
template <class X, class Right, class RightPart, class Left, class LeftPart, int THREADS, int RIGHT_STAGES,
          int LEFT_STAGES, class T = typename X::T>
__global__ void __launch_bounds__(THREADS)
ks_monarch(const T* x, View x_view, const T* right, View right_view, const T* left, View left_view, T* y, View y_view) {
    using Z = Tile<T, X::ROWS, Left::COLUMNS, Left::LANES, false>;
    using Y = Tile<T, X::ROWS, Left::ROWS, Left::LANES, false>;
    constexpr int LANE_TILES = Right::ROWS / Left::LANES;
    constexpr int SPACING = Z::SIZE > Y::SIZE ? Z::SIZE : Y::SIZE;  // each tile of y is staged over its z

    const i64 row = i64(blockIdx.x) * X::ROWS;
    Intermediate<Z, SPACING> z{dynamic_shared<T>()};
    T* const stages = z.tile(LANE_TILES).data;

    // The right factor, a group at a time. Groups that only pad z to a whole tile load nothing but zeros.
    const X x_tiles{stages};
    const Right right_tiles{(x_tiles + RIGHT_STAGES).data};
    const auto load_right = [&](int group, int stage) {
        const i64 column = group < left_view.columns ? 0 : x_view.columns;
        (x_tiles + stage).template load<THREADS>(x, x_view, {group, row, column, 0});
        (right_tiles + stage).template load<THREADS>(right, right_view, {group, 0, column, 0});
    };
    const auto use_right = [&](int group, int stage) {
        Product<X, Right, RightPart, THREADS> product;
        product.add(x_tiles + stage, right_tiles + stage);
        z.group = group;
        product.round_into(z);
    };
    pipeline<RIGHT_STAGES>(Z::COLUMNS, load_right, use_right);

    // The left factor, a tile of lanes at a time.
    const Left left_tiles{stages};
    const auto load_left = [&](int lane_tile, int stage) {
        (left_tiles + stage).template load<THREADS>(left, left_view, {0, 0, 0, lane_tile * Left::LANES});
    };
    const auto use_left = [&](int lane_tile, int stage) {
        Product<Z, Left, LeftPart, THREADS> product;
        product.add(z.tile(lane_tile), left_tiles + stage);
        const Y y_tile{z.tile(lane_tile).data};
        __syncthreads();
        product.round_into(y_tile);
        __syncthreads();
        y_tile.template store<THREADS>(y, y_view, {0, row, 0, lane_tile * Left::LANES});
    };
    pipeline<LEFT_STAGES>(LANE_TILES, load_left, use_left);
}
