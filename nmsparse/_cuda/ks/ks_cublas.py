"""One factor as a·d dense products by cuBLAS, for blocks so large that our tiles would lose.

A tile of 16 channels is at most 32×64, so L2 limits it, and even with one channel ``mma.sync`` is slower than
the ``wgmma`` of cuBLAS. With d > 1 each call copies the weights, channel by channel.

The thresholds come from the model in tests/cuda/ks_predict.py. Close calls stay with our kernel.
"""

from ..runtime import cublas, driver
from ..runtime.driver import Array
from ..runtime.launches import Layout, even_slices, layout
from . import ks_permute, ks_tiling

MIN_BATCH = 1024  # pays for a copy of the weights and for more launches
MAX_CHANNELS = 16  # of one of our tiles, whose sides shrink as the root of its channels
MIN_PERMUTED_SIDE = 1100  # times that root: from here, L2 slows our tiles more than two permutations cost
WORKSPACE_BYTES = 128 << 20
SLICE_MULTIPLE = 256  # rows; with fewer, cuBLAS would mostly read weights


def suits(x: Layout, w: Layout, y: Layout) -> bool:
    if x.shape[0] < MIN_BATCH:
        return False
    _, b, c, d = w.shape
    if _needs_no_permutation(x, y, d):
        return b > ks_tiling.SIDES[-1]  # Our kernel would read x more than once.
    side = 2 * b * c / (b + c)
    return w.itemsize == 2 and d > 2 and side**2 * min(d, MAX_CHANNELS) >= MIN_PERMUTED_SIDE**2


def try_multiply(x: Array, w: Array, y: Array) -> bool:
    """Overwrite y with x Kᵀ and return True, or return False if cuBLAS cannot do it."""
    a, b, c, d = w.shape
    direct = _needs_no_permutation(layout(x), layout(y), d)
    if driver.is_capturing() or not (direct or (ks_permute.suits(x, c, d) and ks_permute.suits(y, b, d))):
        return False
    blocks = w.transpose(0, 3, 1, 2)
    if d > 1:
        blocks = driver.contiguous_copy(blocks)
    if not direct:
        return _permuted(x, blocks.reshape(a * d, b, c), y, d)
    xs, ys = (array.reshape(len(x), a, -1, d).transpose(1, 3, 0, 2) for array in (x, y))
    if d < a:  # One call steps through one axis, so the loop takes the shorter.
        xs, blocks, ys = (array.swapaxes(0, 1) for array in (xs, blocks, ys))
    return all(cublas.try_multiply(xs[i], blocks[i], ys[i]) for i in range(len(xs)))


def _needs_no_permutation(x: Layout, y: Layout, d: int) -> bool:
    return d == 1 or (x.batch_inner and y.batch_inner)


def _permuted(x: Array, blocks: Array, y: Array, d: int) -> bool:
    count, b, c = blocks.shape
    slices = even_slices(len(x), WORKSPACE_BYTES // (count * (b + c) * x.itemsize), SLICE_MULTIPLE)
    x_room, y_room = (driver.empty((slices[0].stop, count * width), x.dtype) for width in (c, b))
    for rows in slices:
        size = rows.stop - rows.start
        separate_x, separate_y = x_room[:size], y_room[:size]
        ks_permute.permute(x[rows], separate_x, c, d, separate=True)
        xs, ys = (array.reshape(size, count, -1).swapaxes(0, 1) for array in (separate_x, separate_y))
        if not cublas.try_multiply(xs, blocks, ys):
            return False
        ks_permute.permute(separate_y, y[rows], b, d, separate=False)
    return True
