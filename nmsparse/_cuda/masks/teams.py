"""What the mask launchers share: the ``Matrices`` argument, the grid of teams, and the non-finite flag."""

from typing import Any

import numpy as np

from ..._scores import team_width
from .. import runtime
from ..runtime import Array, ceil_div

_FIELDS = ("batch", "rows", "columns", "batch_stride", "row_stride", "column_stride")
_MATRICES = np.dtype([(name, np.int64) for name in _FIELDS])
_NONE_FOUND = 2**64 - 1


def describe(array: Array) -> np.void:
    """A 3-D array as ``Matrices`` in matrices.cuh."""
    return np.void((*array.shape, *runtime.element_strides(array)), _MATRICES)


def count_patches(array: Array, height: int, length: int) -> int:
    """How many height × length patches cover a 3-D array."""
    return array.shape[0] * ceil_div(array.shape[1], height) * ceil_div(array.shape[2], length)


def has_vectors(array: Array, axis: int, count: int) -> bool:
    """Whether ``axis`` falls into contiguous runs of ``count`` entries, each aligned as a ``Vector``."""
    others = [stride for k, stride in enumerate(array.strides) if k != axis and array.shape[k] > 1]
    alignment = min(count * array.itemsize, 16)
    runs = (
        count & (count - 1) == 0 and array.shape[axis] % count == 0 and array.strides[axis] == array.itemsize
    )
    return runs and all(offset % alignment == 0 for offset in (runtime.address(array), *others))


def team_grid(array: Array, m: int) -> tuple[int, int]:
    """The grid and the threads that give each m×m block a ``Team``, as in teams.cuh."""
    width = team_width(m)
    threads = 128 if width <= runtime.WARP else 64
    return ceil_div(count_patches(array, m, m), threads // width), threads


def launch_checked(
    kernel: runtime.Kernel, grid: tuple[int, int], w: Array, out: Array, check_finite: bool, *settings: Any
) -> int | None:
    """Launch a mask kernel. With ``check_finite``, wait for it and return the first non-finite index."""
    first_bad = runtime.full(1, _NONE_FOUND, np.uint64) if check_finite else None
    runtime.launch(kernel, *grid, (w, describe(w), out, first_bad, *settings))
    found = _NONE_FOUND if first_bad is None else runtime.read(first_bad)
    return None if found == _NONE_FOUND else found
