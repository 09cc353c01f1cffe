"""Planning the operator ``@``, which converts its operands to a common dtype as NumPy's does."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._core import arrays
from .._core.arrays import Layout
from .._core.arrays.layouts import VECTOR_BYTES
from .plans import Place, Plan

Planner = Callable[[Mapping[str, Layout]], Plan]
"""Plans a product for x, the matrix's arrays and perhaps out."""


def promoted(first: np.dtype, second: np.dtype) -> np.dtype:
    """NumPy's common dtype. bfloat16, for which it has few rules, counts as float32 beside any other."""
    if first == second:
        return first
    return np.promote_types(*(np.float32 if each == arrays.BFLOAT16 else each for each in (first, second)))


def check_operand(x: Any, matrix: tuple[int, int], on_right: bool) -> None:
    """Refuse an ``x`` whose shape does not fit that side of a matrix with the shape ``matrix``."""
    rows, columns = matrix
    if on_right and not (x.ndim in (1, 2) and x.shape[0] == columns):
        raise ValueError(
            f"a {rows}×{columns} matrix @ x needs x of shape ({columns},) or ({columns}, k), got {x.shape}"
        )
    if not on_right and x.shape[-1:] != (rows,):
        raise ValueError(f"x @ a {rows}×{columns} matrix needs x of shape (..., {rows}), got {x.shape}")


def result_dtype(x: Layout, weights: Layout) -> np.dtype:
    """The dtype of the product of these two."""
    arrays.check_dtype("x", x, arrays.REALS + arrays.COMPLEXES)
    return promoted(x.dtype, weights.dtype)


def plan_converted(
    place: Place, plan: Planner, named: Mapping[str, Layout], dtypes: Mapping[str, np.dtype]
) -> Plan:
    """``plan`` for copies of the arguments in ``dtypes``. One that has its dtype already is not copied."""
    changed = {name: dtype for name, dtype in dtypes.items() if dtype != named[name].dtype}
    inner = plan({**named} | {name: Layout.contiguous(named[name].shape, changed[name]) for name in changed})

    def through_copies(*addresses: int) -> None:
        copies = {
            k: place.view(layout, addresses[k]).astype(changed[name], order="C")
            for k, (name, layout) in enumerate(named.items())
            if name in changed
        }
        inner.routine(
            *(arrays.take_apart(copies[k])[1] if k in copies else at for k, at in enumerate(addresses))
        )

    return Plan(inner.results, through_copies) if changed else inner


def plan_by_parts(plan: Planner, named: Mapping[str, Layout], shape: tuple[int, ...]) -> Plan:
    """A real matrix's product of this shape with a complex x: the real parts, then the imaginary ones."""
    x, y = named["x"], Layout.contiguous(shape, named["x"].dtype)
    real = np.finfo(x.dtype).dtype

    def part(whole: Layout, offset: int) -> Layout:
        return whole._replace(dtype=real, misalignment=(whole.misalignment + offset) % VECTOR_BYTES)

    parts = {at: plan({**named, "x": part(x, at), "out": part(y, at)}).routine for at in (0, real.itemsize)}

    def routine(x: int, *others: int) -> None:
        for offset, multiply in parts.items():
            multiply(x + offset, *others[:-1], others[-1] + offset)

    return Plan((y,), routine)
