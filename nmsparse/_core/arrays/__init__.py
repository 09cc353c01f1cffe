"""Any framework's arrays in, the caller's type out: all that knows dtypes, DLPack and streams."""

from .call import Call, borrow, borrow_all, serving_torch, swap_axes
from .cuda import OnStream, cuda_problem, import_cupy
from .devices import HOST, device_of
from .dtypes import (
    BFLOAT16,
    COMPLEXES,
    FLOATS,
    INEXACT,
    INTEGERS,
    REALS,
    Array,
    accumulator,
    bfloat16,
    check_dtype,
    is_float,
)
from .layouts import Layout, Routine, on_views, take_apart, view_at
from .overlap import check_writable
from .tensors import from_host

__all__ = [
    "BFLOAT16",
    "COMPLEXES",
    "FLOATS",
    "HOST",
    "INEXACT",
    "INTEGERS",
    "REALS",
    "Array",
    "Call",
    "Layout",
    "OnStream",
    "Routine",
    "accumulator",
    "bfloat16",
    "borrow",
    "borrow_all",
    "check_dtype",
    "check_writable",
    "cuda_problem",
    "device_of",
    "from_host",
    "import_cupy",
    "is_float",
    "on_views",
    "serving_torch",
    "swap_axes",
    "take_apart",
    "view_at",
]
