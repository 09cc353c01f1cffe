"""The shapes and dtypes of a packed matrix's two arrays."""

from typing import Any, NamedTuple, Self

import numpy as np

from .._core import arrays
from .._core.arrays import Array
from .._core.checks import check_integer
from .._core.packed_operand import Packed
from .._core.scheme import Scheme, check_scheme

_BYTES = (np.dtype(np.uint8),)


class PackedLayout(NamedTuple("PackedLayout", [("shape", tuple[int, int]), ("scheme", Scheme)])):
    """All that describes a packed matrix of ``shape`` (out, in), apart from its arrays."""

    __slots__ = ()

    def __new__(cls, shape: tuple[int, int], *scheme: Any) -> Self:
        """Takes a :class:`Scheme` or, as a user's pickle of an ``NMMatrix`` holds them, its fields."""
        return super().__new__(cls, shape, Scheme(*scheme) if scheme[1:] else scheme[0])

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.shape, *self.scheme

    def __str__(self) -> str:
        return f"a {self.shape[0]}×{self.shape[1]} matrix packed at {self.scheme.n}:{self.scheme.m}"

    @property
    def values_shape(self) -> tuple[int, int]:
        return self.shape[0], -(-self.shape[1] // self.scheme.m) * self.scheme.n

    @property
    def bitmap_shape(self) -> tuple[int, int]:
        return self.shape[0], -(-self.shape[1] // 8)

    def operand(self, values: Array, bitmap: Array) -> Packed:
        """Check the dtypes and shapes of the two arrays, which keeps kernels in bounds. Neither is read."""
        arrays.check_dtype("values", values, arrays.FLOATS)
        arrays.check_dtype("bitmap", bitmap, _BYTES)
        if values.shape != self.values_shape:
            raise ValueError(f"values has shape {values.shape}, but {self} needs {self.values_shape}")
        if bitmap.shape != self.bitmap_shape:
            raise ValueError(f"bitmap has shape {bitmap.shape}, but {self} needs {self.bitmap_shape}")
        return Packed(values, bitmap, self.shape[1], self.scheme)


def check_layout(shape: Any, n: Any, m: Any, transposable: Any) -> PackedLayout:
    """A :class:`PackedLayout` from a caller's arguments."""
    try:
        rows, columns = (check_integer("shape", size) for size in shape)
    except (TypeError, ValueError):
        raise TypeError(f"shape must be two integers, (out, in), got {shape!r}") from None
    if min(rows, columns) < 0:
        raise ValueError(f"shape cannot be negative, got {(rows, columns)}")
    return PackedLayout((rows, columns), check_scheme(n, m, transposable))
