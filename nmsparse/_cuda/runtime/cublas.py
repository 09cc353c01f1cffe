"""Dense products by cuBLAS, on arrays as they lie.

``cupy.matmul`` will not do: it copies every view that is not contiguous, its ``out`` too, takes TF32 if the
environment says so, and lets cuBLAS add the parts of a split sum in a half type.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..._core.arrays import accumulator
from . import driver
from .driver import Array
from .launches import PLANS_KEPT, Layout, layout

MAX_INT = 2**31 - 1
DISALLOW_REDUCED_PRECISION_REDUCTION = 16  # a cublasMath_t in cublas_api.h, which CuPy's binding lacks
# cudaDataType in library_types.h.
DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}


class _Operand(NamedTuple):
    """A stack of column-major matrices, in the order of cuBLAS's arguments."""

    data_type: int
    leading: int  # elements from one column to the next
    stride: int  # and from one matrix to the next


class _Gemm(NamedTuple):
    """result = left·right in cuBLAS's column-major terms."""

    swapped: bool  # whether left is b and right is a, which gives the transpose of a·bᵀ
    transposed: tuple[bool, bool]
    sizes: tuple[int, int, int]
    operands: tuple[_Operand, _Operand, _Operand]
    matrices: int
    zero_and_one: np.ndarray  # of the type in which sums are kept


def try_multiply(a: Array, b: Array, out: Array) -> bool:
    """Overwrite out with a·bᵀ and return True, for matrices or for stacks of them along a first axis.

    Return False if cuBLAS cannot take their strides, or if CuPy refuses to call it now.
    """
    gemm = _plan(layout(a), layout(b), layout(out))
    if gemm is None or driver.is_capturing():
        return False
    blas, handle = driver.cublas()
    left, right, result = map(driver.address, (b, a, out) if gemm.swapped else (a, b, out))
    zero = gemm.zero_and_one.ctypes.data
    one = zero + gemm.zero_and_one.itemsize
    mode = blas.getMathMode(handle)  # The handle is CuPy's.
    blas.setMathMode(handle, DISALLOW_REDUCED_PRECISION_REDUCTION)
    try:
        blas.gemmStridedBatchedEx(
            handle,
            *[blas.CUBLAS_OP_T if each else blas.CUBLAS_OP_N for each in gemm.transposed],
            *gemm.sizes,
            *(one, left, *gemm.operands[0], right, *gemm.operands[1]),
            *(zero, result, *gemm.operands[2]),
            gemm.matrices,
            blas.CUBLAS_COMPUTE_64F if a.itemsize == 8 else blas.CUBLAS_COMPUTE_32F,
            blas.CUBLAS_GEMM_DEFAULT,
        )
    finally:
        blas.setMathMode(handle, mode)
    return True


@functools.lru_cache(PLANS_KEPT)
def _plan(a: Layout, b: Layout, out: Layout) -> _Gemm | None:
    result, swapped = _either_way(out, transposed=False)
    first, second = (b, a) if swapped else (a, b)
    left, left_transposed = _either_way(first, transposed=False)
    right, right_transposed = _either_way(second, transposed=True)
    sizes = first.shape[-2], second.shape[-2], a.shape[-1]
    count = out.shape[0] if len(out.shape) == 3 else 1
    if not (left and right and result) or max(*sizes, count) > MAX_INT:
        return None
    scalars = np.array([0, 1], accumulator(a.dtype))
    return _Gemm(swapped, (left_transposed, right_transposed), sizes, (left, right, result), count, scalars)


def _either_way(array: Layout, transposed: bool) -> tuple[_Operand | None, bool]:
    """Return the array, or its transpose, as column-major. Failing that return the other one, and True."""
    wanted = _column_major(array, transposed)
    return (wanted, False) if wanted else (_column_major(array, not transposed), True)


def _column_major(array: Layout, transposed: bool) -> _Operand | None:
    axes = list(zip(array.shape, array.element_strides, strict=True))
    (rows, down), (columns, across) = reversed(axes[-2:]) if transposed else axes[-2:]
    leading = across if columns > 1 else rows
    stride = axes[0][1] if len(axes) == 3 and axes[0][0] > 1 else 0
    if (rows == 1 or down == 1) and rows <= leading <= MAX_INT and stride >= 0:
        return _Operand(DATA_TYPES[array.dtype.name], leading, stride)
    return None
