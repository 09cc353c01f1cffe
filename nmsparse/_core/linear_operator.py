"""A matrix as SciPy's and CuPy's iterative solvers take it."""

import abc
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from . import arrays
from .arrays import Array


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
    dtype = arrays.accumulator(weights)

    def product(x: Array, transposed: bool = False) -> Array:
        if x.dtype.kind == "c" and dtype.kind != "c":
            return product(x.real, transposed) + 1j * product(x.imag, transposed)
        return multiply(xp.asarray(x, dtype=np.promote_types(dtype, x.dtype)), transposed)

    def adjoint(x: Array) -> Array:
        return product(x.conj(), True).conj() if dtype.kind == "c" else product(x, True)

    return LinearOperator(
        shape, matvec=product, rmatvec=adjoint, matmat=product, rmatmat=adjoint, dtype=dtype
    )
