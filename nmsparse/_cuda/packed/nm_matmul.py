"""Products with a packed matrix: by our own kernels for a small batch, and otherwise on dense panels."""

from collections.abc import Callable, Iterator

from ..._core.arrays import Layout, Routine
from ..._core.packed_operand import Packed
from ..ks import ks_forward, ks_tiling
from ..runtime import cublas, driver
from ..runtime.driver import Array, ceil_div
from ..runtime.launches import even_slices, on_arrays
from . import gemv, sparse_mma
from .nm_pack import collect
from .nm_unpack import nm_unpack, unpack_columns

MAX_GEMV_BATCH = 64
MAX_SPARSE_BATCH = 128
PANEL_BYTES = 32 << 20
PANEL_MULTIPLE = 128  # rows or columns, which fill cuBLAS's tiles


def plan_nm_matmul(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """Plan to overwrite y with x·Wᵀ, or with x·W if ``transposed``."""
    return route(x, packed, transposed)(x, packed, y, transposed)


def route(x: Layout, packed: Packed, transposed: bool) -> Callable[[Layout, Packed, Layout, bool], Routine]:
    """Choose a product's planner. Our kernels are for batches so small that reading W takes the time."""
    batch = x.shape[0]
    sparse = batch <= MAX_SPARSE_BATCH and sparse_mma.can_multiply(x, packed, transposed)
    if batch <= MAX_GEMV_BATCH:
        return sparse_mma.plan if sparse else gemv.plan
    # cuBLAS reads x at full speed by rows or by columns, and our kernels only by aligned rows.
    return sparse_mma.plan if sparse and all(sparse_mma.in_vectors(x, packed)) else plan_panels


def plan_panels(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    def by_panels(x: Array, values: Array, bitmap: Array, y: Array) -> None:
        _by_panels(x, packed._replace(values=values, bitmap=bitmap), y, transposed)

    return on_arrays(by_panels, x, packed.values, packed.bitmap, y)


def plan_nm_weight_grad(x: Layout, dy: Layout, packed: Packed) -> Routine:
    """Plan to fill the values with dyᵀ·x at the kept positions, and unused slots with zero."""

    def by_panels(x: Array, dy: Array, bitmap: Array, values: Array) -> None:
        dw = packed._replace(values=values, bitmap=bitmap)
        for rows, padded in _row_panels(dw, x):
            panel = padded[:, : dw.columns]
            _multiply(dy[:, rows].T, x.T, panel)
            collect(panel, _rows_of(dw, rows))

    return on_arrays(by_panels, x, dy, packed.bitmap, packed.values)


def _by_panels(x: Array, packed: Packed, y: Array, transposed: bool) -> None:
    """A panel holds all the terms of its outputs."""
    if transposed:
        for columns, panel in _column_panels(packed, x):
            unpack_columns(packed, panel, columns.start)
            _multiply(x, panel[:, : columns.stop - columns.start].T, y[:, columns])
    else:
        for rows, panel in _row_panels(packed, x):
            nm_unpack(_rows_of(packed, rows), panel)
            _multiply(x, panel[:, : packed.columns], y[:, rows])


def _multiply(a: Array, b: Array, out: Array) -> None:
    """Overwrite out with a·bᵀ. Where cuBLAS cannot, b serves as a Kronecker-sparse factor of one block."""
    if not cublas.try_multiply(a, b, out):
        ks_forward.multiply(a, b[None, :, :, None], out, ks_tiling.dense(a.dtype))


def _row_panels(packed: Packed, like: Array) -> Iterator[tuple[slice, Array]]:
    """Yield ranges of rows, each with room for them. It is the same memory, padded to whole bytes of bits."""
    width = 8 * packed.bitmap.shape[1]
    cuts = _cut(packed.values.shape[0], width * like.itemsize)
    room = driver.empty((cuts[0].stop, width), like.dtype)
    return ((rows, room[: rows.stop - rows.start]) for rows in cuts)


def _column_panels(packed: Packed, like: Array) -> Iterator[tuple[slice, Array]]:
    """Like ``_row_panels``, for ranges of columns that start at a byte of the bitmap."""
    height = packed.values.shape[0]
    cuts = _cut(packed.columns, height * like.itemsize, least=8)
    room = driver.empty((height, ceil_div(cuts[0].stop, 8) * 8), like.dtype)
    return ((columns, room[:, : ceil_div(columns.stop - columns.start, 8) * 8]) for columns in cuts)


def _cut(lines: int, line_bytes: int, least: int = 1) -> list[slice]:
    """Cut rows or columns into even ranges that fit in a panel, if ``least`` lines do."""
    fitting = PANEL_BYTES // line_bytes
    return even_slices(lines, fitting, PANEL_MULTIPLE if fitting >= PANEL_MULTIPLE else least)


def _rows_of(packed: Packed, rows: slice) -> Packed:
    return packed._replace(values=packed.values[rows], bitmap=packed.bitmap[rows])
