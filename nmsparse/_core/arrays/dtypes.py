"""Which dtypes the functions take, and in which they compute."""

import functools
from collections.abc import Collection
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy, CuPy, PyTorch or JAX array, or anything else with ``__dlpack__``."""

# Importing ml_dtypes can take a second, so bfloat16 goes by its name, which a dtype compares equal to.
BFLOAT16 = "bfloat16"
FLOATS: tuple[np.dtype | str, ...] = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
REALS: tuple[np.dtype | str, ...] = (*FLOATS, *INTEGERS, np.dtype(bool))
COMPLEXES = np.dtype("complex64"), np.dtype("complex128")
INEXACT: tuple[np.dtype | str, ...] = (*FLOATS, *COMPLEXES)


@functools.cache
def bfloat16() -> np.dtype:
    """The dtype that NumPy and CuPy use for bfloat16."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


@functools.cache
def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums of these floats are kept: float32 for the half types, else their own."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def largest_finite(dtype: np.dtype) -> float:
    """Its bits are one below infinity's. NumPy's ``finfo`` does not know bfloat16."""
    return float((np.array([np.inf], dtype).view(f"u{dtype.itemsize}") - 1).view(dtype)[0])


def is_float(dtype: object) -> bool:
    """Whether a dtype of NumPy or PyTorch, or the name of one, is among ``FLOATS``."""
    return str(dtype).removeprefix("torch.") in map(str, FLOATS)


def check_dtype(name: str, array: Array, allowed: Collection[np.dtype | str]) -> None:
    """Refuse a missing array, or one whose dtype is not among ``allowed``."""
    if array is None:
        raise TypeError(f"{name} must be an array, got None")
    dtype = array.dtype
    for choice in allowed:
        if choice is dtype:  # The usual case; a comparison with bfloat16's name takes far longer.
            return
    if dtype not in allowed:
        choices = ", ".join(map(str, allowed))
        raise TypeError(f"{name} has dtype {dtype}; convert it to one of: {choices}")
