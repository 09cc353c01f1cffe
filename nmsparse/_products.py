"""What the products with Kronecker-sparse and with packed matrices share: shapes, results and operators."""

import abc
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from . import _arrays
from ._arrays import Array, Layout, Routine
from ._planning import Place, Plan, plan_on_rows, plan_zeros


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
    _arrays.check_dtype(name, array, [dtype])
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


class TakenBySolvers(abc.ABC):
    """The two methods by which the functions of ``scipy.sparse.linalg`` accept a matrix as it is."""

    @abc.abstractmethod
    def as_linear_operator(self) -> Any: ...

    def matvec(self, x: Array) -> Array:
        """The product with a vector, as :meth:`as_linear_operator` computes it."""
        return self.as_linear_operator().matvec(x)

    def rmatvec(self, x: Array) -> Array:
        """The same for the adjoint."""
        return self.as_linear_operator().rmatvec(x)


def linear_operator(
    shape: tuple[int, int], weights: np.dtype, xp: ModuleType, multiply: Callable[[Array, bool], Array]
) -> Any:
    """SciPy's or CuPy's ``LinearOperator`` for a matrix whose weights have this dtype.

    ``multiply(x, transposed)`` gets vectors in columns, at least as precise as float32 and the weights, and
    complex only if those are.
    """
    if xp is np:
        from scipy.sparse.linalg import LinearOperator
    else:
        from cupyx.scipy.sparse.linalg import LinearOperator
    dtype = _arrays.accumulator(weights)

    def product(x: Array, transposed: bool = False) -> Array:
        if x.dtype.kind == "c" and dtype.kind != "c":
            return product(x.real, transposed) + 1j * product(x.imag, transposed)
        return multiply(xp.asarray(x, dtype=np.promote_types(dtype, x.dtype)), transposed)

    def adjoint(x: Array) -> Array:
        return product(x.conj(), True).conj() if dtype.kind == "c" else product(x, True)

    return LinearOperator(
        shape, matvec=product, rmatvec=adjoint, matmat=product, rmatmat=adjoint, dtype=dtype
    )
