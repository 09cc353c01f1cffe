"""A kernel's arguments as addresses and named records of integers, so that a new layout compiles nothing."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numba.core import types

from .._arrays.layouts import host_address, view_at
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
