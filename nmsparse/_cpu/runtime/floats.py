"""The number formats that kernels read and write. Numba has no half types, so they travel as 16-bit words."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int32, types, uint16, uint32
from numba.core import cgutils

from ..._core.arrays.dtypes import FLOATS
from .jit import inline
from .processor import CONVERTS_FLOAT16
from .simd import Vector, convert, maximum, minimum, primitive, view, where

FLOAT16, BFLOAT16, FLOAT32, FLOAT64, SIGNED, UNSIGNED = range(6)  # The first four index FLOATS.


@functools.cache
def format_of(dtype: np.dtype) -> int:
    """The code by which kernels know ``dtype``; an integer's size is passed beside it."""
    return FLOATS.index(dtype) if dtype in FLOATS else SIGNED if dtype.kind == "i" else UNSIGNED


@functools.cache
def magnitude_bits(dtype: np.dtype) -> np.ndarray:
    """As two words: the bits of an entry apart from a float's sign, and those of the largest finite one."""
    word = np.dtype(f"u{dtype.itemsize}")
    every = np.iinfo(word).max
    if dtype not in FLOATS:
        return np.array([every, every], word)
    return np.array([every >> 1, np.array(np.inf, dtype).view(word) - 1], word)


@primitive
def _extend_half(words: Any) -> Any:
    result = Vector(types.float32, words.lanes)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        halves = builder.bitcast(value, ir.VectorType(ir.HalfType(), words.lanes))
        return builder.fpext(halves, context.get_value_type(result))

    return result, emit


@primitive
def _round_to_half(values: Any) -> Any:
    result = Vector(types.uint16, values.lanes)

    def emit(context: Any, builder: Any, value: Any) -> Any:
        halves = builder.fptrunc(value, ir.VectorType(ir.HalfType(), values.lanes))
        return builder.bitcast(halves, context.get_value_type(result))

    return result, emit


@inline
def from_float16(words: Any) -> Any:
    """Widen a vector of float16 bit patterns to float32."""
    # Without an instruction for it, LLVM would call a runtime library that Numba does not link.
    if CONVERTS_FLOAT16:
        return _extend_half(words)
    wide = convert(words, uint32)
    shifted = (wide & 0x7FFF) << 13
    finite = view(view(shifted, float32) * 2.0**112, uint32)
    return view(where(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite) | (wide & 0x8000) << 16, float32)


@inline
def to_float16(values: Any) -> Any:
    """Round a float32 vector to the nearest float16 bit patterns, ties to even."""
    if CONVERTS_FLOAT16:
        return _round_to_half(values)
    wide = view(values, int32)
    size = wide & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    subnormal = view(view(size, float32) + 0.5, int32) - 0x3F000000  # 0.5 has float16's smallest step
    finite = minimum(maximum(where(size < 113 << 23, subnormal, normal), 0), 0x7C00)
    return convert(where(size > 0x7F800000, 0x7E00, finite) | ((wide >> 16) & 0x8000), uint16)


@inline
def from_bfloat16(words: Any) -> Any:
    """Widen a vector of bfloat16 bit patterns to float32."""
    return view(convert(words, uint32) << 16, float32)


@inline
def to_bfloat16(values: Any) -> Any:
    """Round a float32 vector to the nearest bfloat16 bit patterns, ties to even."""
    wide = view(values, uint32)
    rounded = wide + 0x7FFF + ((wide >> 16) & 1)
    return convert(where(values == values, rounded, wide | 0x400000) >> 16, uint16)


class _BFloat16(ir.Type):
    """LLVM's type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat16(), 32)


def emit_bfloat16_dot(builder: Any, left: Any, right: Any, total: Any) -> Any:
    """Emit ``vdpbf16ps``: add two products to each of 16 float32 sums. Subnormal numbers count as zero."""
    signature = ir.FunctionType(total.type, [total.type, _PAIRS, _PAIRS])
    dot = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(dot, [total, builder.bitcast(left, _PAIRS), builder.bitcast(right, _PAIRS)])


@primitive
def add_pair_products(left: Any, right: Any, total: Any) -> Any:
    """:func:`emit_bfloat16_dot` for kernels."""
    return total, lambda context, builder, *values: emit_bfloat16_dot(builder, *values)
