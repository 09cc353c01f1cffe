"""Products with a packed matrix: by our kernel for a few vectors, and otherwise by dense panels of it."""

from collections.abc import Iterator

from ..._operands import Packed
from .. import cublas, runtime
from ..ks import ks_forward, ks_tiling
from ..plans import even_slices
from ..runtime import Array, ceil_div
from . import few_vectors
from .pack import collect
from .unpack import nm_unpack, unpack_columns

MAX_FEW_VECTORS = 64
PANEL_BYTES = 32 << 20
PANEL_MULTIPLE = 128  # rows or columns, which fill cuBLAS's tiles


def nm_matmul(x: Array, packed: Packed, y: Array, transposed: bool) -> None:
    """Overwrite y with x·Wᵀ, or with x·W if ``transposed``. A panel holds all the terms of its outputs."""
    if x.shape[0] <= MAX_FEW_VECTORS:
        few_vectors.multiply(x, packed, y, bool(transposed))
    elif transposed:
        for columns, panel in _column_panels(packed, x):
            unpack_columns(packed, panel, columns.start)
            _multiply(x, panel[:, : columns.stop - columns.start].T, y[:, columns])
    else:
        for rows, panel in _row_panels(packed, x):
            nm_unpack(_rows_of(packed, rows), panel)
            _multiply(x, panel[:, : packed.columns], y[:, rows])


def nm_weight_grad(x: Array, dy: Array, packed: Packed) -> None:
    """Fill the values with dyᵀ·x at the kept positions, and unused slots with zero."""
    for rows, padded in _row_panels(packed, x):
        panel = padded[:, : packed.columns]
        _multiply(dy[:, rows].T, x.T, panel)
        collect(panel, _rows_of(packed, rows))


def _multiply(a: Array, b: Array, out: Array) -> None:
    """Overwrite out with a·bᵀ. Where cuBLAS cannot, b serves as a Kronecker-sparse factor of one block."""
    if not cublas.try_multiply(a, b, out):
        ks_forward.multiply(a, b[None, :, :, None], out, ks_tiling.dense(a.dtype))


def _row_panels(packed: Packed, like: Array) -> Iterator[tuple[slice, Array]]:
    """Yield ranges of rows, each with room for them. It is the same memory, padded to whole bytes of bits."""
    width = 8 * packed.bitmap.shape[1]
    cuts = _cut(packed.values.shape[0], width * like.itemsize)
    room = runtime.empty((cuts[0].stop, width), like.dtype)
    return ((rows, room[: rows.stop - rows.start]) for rows in cuts)


def _column_panels(packed: Packed, like: Array) -> Iterator[tuple[slice, Array]]:
    """Like ``_row_panels``, for ranges of columns that start at a byte of the bitmap."""
    height = packed.values.shape[0]
    cuts = _cut(packed.columns, height * like.itemsize, least=8)
    room = runtime.empty((height, ceil_div(cuts[0].stop, 8) * 8), like.dtype)
    return ((columns, room[:, : ceil_div(columns.stop - columns.start, 8) * 8]) for columns in cuts)


def _cut(lines: int, line_bytes: int, least: int = 1) -> list[slice]:
    """Cut rows or columns into even ranges that fit in a panel, if ``least`` lines do."""
    fitting = PANEL_BYTES // line_bytes
    return even_slices(lines, fitting, PANEL_MULTIPLE if fitting >= PANEL_MULTIPLE else least)


def _rows_of(packed: Packed, rows: slice) -> Packed:
    return packed._replace(values=packed.values[rows], bitmap=packed.bitmap[rows])
