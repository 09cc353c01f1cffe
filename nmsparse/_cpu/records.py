"""A kernel's arguments as addresses and named records of integers, so that a new layout compiles nothing."""

import ctypes
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba.core import types

from .simd import I64, primitive

KEPT_PLANS = 256
"""Each function remembers so many plans, by the layouts of its arrays."""

_pointer_at = ctypes.c_size_t.from_address
_DATA_OFFSET = object.__basicsize__


def address(array: np.ndarray) -> int:
    """``array.ctypes.data`` in a tenth of the time: NumPy's C interface puts it after the object's header."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def as_row(*records: Iterable[int]) -> np.ndarray:
    """Records end to end, which Numba takes faster than tuples."""
    return np.fromiter(itertools.chain(*records), np.int64)


@primitive
def read_record(record: Any, row: Any, index: Any) -> Any:
    """Record ``index`` of those that start at the pointer ``row``; ``record`` is their NamedTuple class."""
    count = len(record.instance_class._fields)
    result = types.NamedUniTuple(types.int64, count, record.instance_class)

    def emit(context: Any, builder: Any, _: Any, first: Any, place: Any) -> Any:
        start = builder.gep(first, [builder.mul(place, I64(count))])
        return context.make_tuple(
            builder, result, [builder.load(builder.gep(start, [I64(i)])) for i in range(count)]
        )

    return result, emit
