"""Planning a product with a batch of vectors, whatever the matrix: its shape, its result and its axes."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._core import arrays
from .._core.arrays import Array, Layout, Routine
from .plans import Place, Plan


def product_shape(x: Array, matrix: tuple[int, int], batch_last: bool, about: Any) -> tuple[int, ...]:
    """The shape of the product of ``x`` and a matrix of this shape, which an error calls ``about``."""
    rows, columns = matrix
    if batch_last and x.ndim in (1, 2) and x.shape[0] == columns:
        return rows, *x.shape[1:]
    if not batch_last and x.ndim and x.shape[-1] == columns:
        return *x.shape[:-1], rows
    expected = f"({columns}, batch) with batch_last=True" if batch_last else f"(..., {columns})"
    raise ValueError(f"x has shape {x.shape}, but {about} needs {expected}")


def check_like_result(name: str, array: Array, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an ``out`` or a ``dy`` that differs from the product in dtype or shape."""
    arrays.check_dtype(name, array, [dtype])
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the product has shape {shape}")


def plan_product(
    place: Place,
    named: Mapping[str, Layout],
    shape: tuple[int, ...],
    batch_last: bool,
    plan: Callable[[Layout, Layout], Routine],
) -> Plan:
    """For x, then weights, then perhaps ``out``. ``plan(x, y)`` gets non-empty matrices of vectors."""
    x, y = named["x"], named.get("out") or Layout.contiguous(shape, named["x"].dtype)
    check_like_result("out", y, shape, x.dtype)
    results = () if "out" in named else (y,)
    if not (x.size and y.size):
        return Plan(results, plan_zeros(place, y))
    last = len(named) + len(results) - 1
    return Plan(results, plan_on_rows(place, plan, {0: x, last: y}, batch_last, written=last))


def plan_zeros(place: Place, *results: Layout | None) -> Routine:
    """For sums with no terms: clear the results, whose addresses come last."""

    def clear(*addresses: int) -> None:
        for layout, address in zip(results, addresses[-len(results) :], strict=True):
            if layout and layout.size:
                place.view(layout, address)[...] = 0

    return clear


def plan_on_rows(
    place: Place,
    plan: Callable[..., Routine],
    batches: Mapping[int, Layout],
    batch_last: bool,
    written: int | None = None,
) -> Routine:
    """``plan(*matrices)`` for some batches of vectors, each seen as a matrix with one vector in each row.

    Their keys are their places among the routine's addresses. A batch whose vectors are not evenly spaced
    goes through a copy, which for the ``written`` one is copied back.
    """
    uneven = {k: batch for k, batch in batches.items() if not _as_rows(batch, batch_last)}
    even = {**batches} | {k: batch.fresh() for k, batch in uneven.items()}
    routine = plan(*(_as_rows(batch, batch_last) for batch in even.values()))

    def through_copies(*addresses: int) -> None:
        views = {k: place.view(batch, addresses[k]) for k, batch in uneven.items()}
        copies = {k: view.copy() for k, view in views.items()}
        routine(*(arrays.take_apart(copies[k])[1] if k in copies else at for k, at in enumerate(addresses)))
        if written in views:
            views[written][...] = copies[written]

    return through_copies if uneven else routine


def _as_rows(batch: Layout, batch_last: bool) -> Layout | None:
    if batch.ndim == 2:
        return batch.T if batch_last else batch
    (*lengths, features), (*steps, feature_stride) = batch.shape, batch.strides
    axes = [(length, step) for length, step in zip(lengths, steps, strict=True) if length > 1]
    count, stride = axes.pop() if axes else (1, features * abs(feature_stride))
    for length, step in reversed(axes):
        if step != count * stride:
            return None
        count *= length
    return batch._replace(shape=(count, features), strides=(stride, feature_stride))
