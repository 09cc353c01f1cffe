"""A kernel's arguments as addresses and named records of integers, so that a new layout compiles nothing."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from ..._core.arrays.layouts import host_address, view_at
from .jit import ROUTINE_ARGUMENTS
from .numba_internals import compiler
from .simd import I64, primitive

KEPT_PLANS = 256
"""Each function remembers so many plans, by the layouts of its arrays."""

address = host_address
view = functools.partial(view_at, np)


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


@primitive
def call_routine(routine: Any, records: Any) -> Any:
    """Call the code at an address from ``jit.address_of_routine``, on a row of integers and pointers.

    ``records`` is a tuple of tuples, which are laid end to end.
    """

    def emit(context: Any, builder: Any, code: Any, values: Any) -> None:
        fields = [
            builder.ptrtoint(value, I64)
            if isinstance(kind, types.CPointer)
            else context.cast(builder, value, kind, types.int64)
            for record, kinds in zip(cgutils.unpack_tuple(builder, values), records, strict=True)
            for value, kind in zip(cgutils.unpack_tuple(builder, record), kinds, strict=True)
        ]
        row = cgutils.alloca_once(builder, I64, len(fields))
        for index, field in enumerate(fields):
            builder.store(field, builder.gep(row, [I64(index)]))
        compiler.emit_routine_call(context, builder, code, ROUTINE_ARGUMENTS, [row])

    return types.none, emit
