"""Whether an array can take a result: it must share no memory with itself or with an input."""

from typing import Any

import numpy as np

from .dtypes import Array
from .layouts import Layout, take_apart, view_at


def check_writable(out: Array, inputs: dict[str, Array]) -> None:
    """Refuse a borrowed ``out`` that cannot be written, or that shares memory with itself or an input."""
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    span = out.itemsize
    for stride, length in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if out.size and length > 1 and stride < span:
            raise ValueError(
                f"out's entries may overlap each other (strides {out.strides}); pass a plain array"
            )
        span += stride * (length - 1)
    for name, array in inputs.items():
        if _may_overlap(out, array):
            raise ValueError(f"out overlaps {name}; pass a separate array, or leave out unset")


def _may_overlap(first: Array, second: Array) -> bool:
    effort: Any = 100_000  # Past this many steps of an exact test, NumPy assumes an overlap.
    return np.may_share_memory(_addresses(first), _addresses(second), max_work=effort)


def _addresses(array: Array) -> np.ndarray:
    """A NumPy array at the same addresses. It must not be read, but an overlap test does not read it."""
    if isinstance(array, np.ndarray):
        return array
    fields, address, _ = take_apart(array)
    return view_at(np, Layout(*fields), address)
