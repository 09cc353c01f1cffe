"""The shapes and dtypes of a packed matrix's two arrays."""

from typing import Any, NamedTuple

import numpy as np

from .. import _arrays
from .._arrays import Array
from .._checks import check_integer, check_pattern
from .._operands import Packed

_BYTES = (np.dtype(np.uint8),)


class PackedLayout(NamedTuple):
    """All that describes a packed matrix of ``shape`` (out, in), apart from its arrays."""

    shape: tuple[int, int]
    n: int
    m: int
    transposable: bool

    def __str__(self) -> str:
        return f"a {self.shape[0]}×{self.shape[1]} matrix packed at {self.n}:{self.m}"

    @property
    def values_shape(self) -> tuple[int, int]:
        return self.shape[0], -(-self.shape[1] // self.m) * self.n

    @property
    def bitmap_shape(self) -> tuple[int, int]:
        return self.shape[0], -(-self.shape[1] // 8)

    def operand(self, values: Array, bitmap: Array) -> Packed:
        """Check the dtypes and shapes of the two arrays, which keeps kernels in bounds. Neither is read."""
        _arrays.check_dtype("values", values, _arrays.FLOATS)
        _arrays.check_dtype("bitmap", bitmap, _BYTES)
        if values.shape != self.values_shape:
            raise ValueError(f"values has shape {values.shape}, but {self} needs {self.values_shape}")
        if bitmap.shape != self.bitmap_shape:
            raise ValueError(f"bitmap has shape {bitmap.shape}, but {self} needs {self.bitmap_shape}")
        return Packed(values, bitmap, self.shape[1], self.n, self.m, self.transposable)


def check_layout(shape: Any, n: Any, m: Any, transposable: Any) -> PackedLayout:
    """A :class:`PackedLayout` from a caller's arguments."""
    try:
        rows, columns = (check_integer("shape", size) for size in shape)
    except (TypeError, ValueError):
        raise TypeError(f"shape must be two integers, (out, in), got {shape!r}") from None
    if min(rows, columns) < 0:
        raise ValueError(f"shape cannot be negative, got {(rows, columns)}")
    return PackedLayout((rows, columns), *check_pattern(n, m), bool(transposable))
