"""A product as a plan, made once for each layout of its arrays, and calls that only fill in addresses.

A *planner* makes every check that needs no address, and has the back end choose its kernels. It is not
asked again about layouts that it has accepted, and what it refuses is never remembered.
"""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from . import _arrays, _backends
from ._arrays import Array, Layout, Routine

KEPT_PLANS = 1024
"""A plan serves all layers of one shape, for one shape of their input. It holds no array."""


class Place(NamedTuple):
    """Where a plan will run: the kernels, and the module of the arrays."""

    backend: _backends.Backend
    xp: ModuleType

    def view(self, layout: Layout, address: int) -> Array:
        return _arrays.view_at(self.xp, layout, address)


class Plan(NamedTuple):
    """The results to allocate, and a routine for the addresses of the arguments and then of those.

    A result that is None stays None, and has the address 0.
    """

    results: tuple[Layout | None, ...]
    routine: Routine


def run(planner: Callable[..., Plan], named: Mapping[str, Array], *settings: Any) -> list[Array]:
    """The results of the plan ``planner(place, layouts by name, *settings)``, as the first argument's type.

    An argument named ``out`` comes last, and is written to.
    """
    with _arrays.borrow_all(named) as call:
        layouts, addresses = call.locate()
        results, routine = find_plan(
            planner, _backends.select(call.on_gpu), call.xp, call.device, tuple(named), layouts, settings
        )
        if "out" in named:
            *inputs, (_, out) = zip(named, call.arrays, strict=True)
            _arrays.check_writable(out, dict(inputs))
        fresh = []
        for layout in results:
            result, address = call.allocate(layout) if layout else (None, 0)
            fresh.append(result)
            addresses.append(address)
        routine(*addresses)
        return [*map(call.give, fresh)]


@functools.lru_cache(KEPT_PLANS)
def find_plan(
    planner: Callable[..., Plan],
    backend: _backends.Backend,
    xp: ModuleType,
    device: int,
    names: tuple[str, ...],
    layouts: tuple[Any, ...],
    settings: tuple[Any, ...],
) -> Plan:
    """``device`` is the current one, whose limits a plan may depend on."""
    named = {name: fields and Layout(*fields) for name, fields in zip(names, layouts, strict=True)}
    return planner(Place(backend, xp), named, *settings)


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
        routine(*(_arrays.take_apart(copies[k])[1] if k in copies else at for k, at in enumerate(addresses)))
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
