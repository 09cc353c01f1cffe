"""Any framework's arrays in, the caller's type out: all that knows dtypes, DLPack and streams."""

from .call import Call, borrow, swap_axes
from .cuda import OnStream, cuda_problem, import_cupy
from .devices import HOST, device_of
from .dtypes import BFLOAT16, FLOATS, INTEGERS, REALS, Array, accumulator, bfloat16, check_dtype
from .overlap import check_writable

__all__ = [
    "BFLOAT16",
    "FLOATS",
    "HOST",
    "INTEGERS",
    "REALS",
    "Array",
    "Call",
    "OnStream",
    "accumulator",
    "bfloat16",
    "borrow",
    "check_dtype",
    "check_writable",
    "cuda_problem",
    "device_of",
    "import_cupy",
    "swap_axes",
]
