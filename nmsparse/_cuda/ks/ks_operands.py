"""The host side of ks_view.cuh and ks_tile.cuh: arrays as stacks of matrices, tiles, and block order.

Activations are always (batch, features) here; a batch-last array arrives as its transposed view.
"""

from typing import NamedTuple

import numpy as np

from ..runtime import driver
from ..runtime.driver import ceil_div
from ..runtime.launches import VECTOR_BYTES, Layout

BAND = 8  # row tiles that run side by side, and so read their weights from DRAM once

_VIEW = np.dtype([("sizes", "i8", 3), ("strides", "i8", 4), ("vectorized", "i8")])
_SCHEDULE = np.dtype([("counts", "u4", 5)])


class Axis(NamedTuple):
    size: int
    stride: int  # in elements


class Stack(NamedTuple):
    """An array as one matrix for each group i < a and channel l < d."""

    group: Axis
    row: Axis
    column: Axis
    channel: Axis
    misalignment: int

    @classmethod
    def of_weights(cls, w: Layout) -> "Stack":
        group, row, column, channel = map(Axis, w.shape, [stride // w.dtype.itemsize for stride in w.strides])
        return cls(group, row, column, channel, w.misalignment)

    @classmethod
    def of_activations(cls, x: Layout, a: int, d: int) -> "Stack":
        row, feature = (stride // x.dtype.itemsize for stride in x.strides)
        width = x.shape[1] // (a * d)
        axes = Axis(a, width * d * feature), Axis(x.shape[0], row), Axis(width, d * feature), Axis(d, feature)
        return cls(*axes, x.misalignment)

    @classmethod
    def contiguous(cls, a: int, b: int, c: int, d: int) -> "Stack":
        return cls(Axis(a, b * c * d), Axis(b, c * d), Axis(c, d), Axis(d, 1), 0)

    def transposed(self) -> "Stack":
        return self._replace(row=self.column, column=self.row)

    def has_vectors(self, along: tuple[str, ...], length: int, itemsize: int) -> bool:
        """Whether the named axes, innermost first, form one run of aligned vectors of ``length`` elements."""
        run = 1
        for name in along:
            size, stride = getattr(self, name)
            if size > 1 and stride != run:
                return False
            run *= size
        others = [getattr(self, name) for name in ("group", "row", "column", "channel") if name not in along]
        return (
            run % length == 0
            and self.misalignment % min(length * itemsize, VECTOR_BYTES) == 0
            and all(size == 1 or stride % length == 0 for size, stride in others)
        )

    def view(self, vectorized: bool = False) -> np.void:
        """Return the kernel's ``View``."""
        sizes = self.row.size, self.column.size, self.channel.size
        strides = self.group.stride, self.row.stride, self.column.stride, self.channel.stride
        return np.void((sizes, strides, vectorized), _VIEW)


NO_VIEW = np.void((0, 0, False), _VIEW)  # goes with a null pointer


class Tile(NamedTuple):
    """The kernel's ``Tile``."""

    dtype: np.dtype
    rows: int
    columns: int
    channels: int
    column_major: bool = False

    def __str__(self) -> str:
        sizes = f"{self.rows}, {self.columns}, {self.channels}"
        return f"Tile<{driver.cpp(self.dtype)}, {sizes}, {driver.cpp(self.column_major)}>"

    @property
    def line_bytes(self) -> int:
        return (self.rows if self.column_major else self.columns) * self.channels * self.dtype.itemsize

    @property
    def bytes(self) -> int:
        pitch = 48 if self.line_bytes == 32 else ceil_div(self.line_bytes, 64) * 64 + 32
        return (self.columns if self.column_major else self.rows) * pitch

    def view(self, stack: Stack) -> np.void:
        """Return the ``View`` through which this tile copies an array, in vectors if it can."""
        length = VECTOR_BYTES // self.dtype.itemsize
        position = "row" if self.column_major else "column"
        if self.channels == 1:
            along: tuple[str, ...] = (position,)
        elif self.channels % length == 0:
            along = ("channel",)
        else:  # a vector spans several positions, so the tile has every channel
            along = ("channel", position)
        return stack.view(stack.has_vectors(along, length, self.dtype.itemsize))


def block_threads(multiplying: int, *tiles: Tile) -> int:
    """Return the threads of a block: whole warps, enough to multiply and to copy a line of each tile."""
    copying = max(tile.line_bytes for tile in tiles) // VECTOR_BYTES
    return ceil_div(max(multiplying, copying), driver.WARP) * driver.WARP


def schedule(a: int, d: int, channels: int, row_tiles: int, column_tiles: int) -> tuple[np.void, int]:
    """Return the kernel's ``Schedule`` and its number of blocks."""
    channel_tiles = ceil_div(d, channels)
    near_tiles = channel_tiles if channels > 1 else 1
    bands = ceil_div(row_tiles, BAND)
    band = ceil_div(row_tiles, bands)
    counts = near_tiles, band, column_tiles, a * channel_tiles // near_tiles, channel_tiles
    return np.void((counts,), _SCHEDULE), a * channel_tiles * column_tiles * band * bands
