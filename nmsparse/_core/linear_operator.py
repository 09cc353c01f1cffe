"""A packed matrix or a chain as others see it: NumPy's functions, Python's operators and SciPy's solvers."""

import abc
import numbers
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import arrays
from .arrays import Array

WAYS_OUT = "use to_scipy() for a SciPy sparse array, or toarray() for a dense one"

# These read only the attributes of their argument.
_INSPECTORS = frozenset({np.shape, np.ndim, np.result_type, np.iscomplexobj, np.isrealobj})


def is_scipy_sparse(value: object) -> bool:
    """Whether this is a sparse array or matrix of SciPy's. It imports nothing, and is quick for an array."""
    return (
        hasattr(value, "tocoo")
        and "scipy.sparse" in sys.modules
        and sys.modules["scipy.sparse"].issparse(value)
    )


def unsupported(matrix: object, what: str) -> TypeError:
    """The error for what only a general matrix can do."""
    return TypeError(f"{type(matrix).__name__} does not support {what}; {WAYS_OUT}")


def _refusing(what: str) -> Any:
    def method(self: object, *args: Any, **options: Any) -> NoReturn:
        raise unsupported(self, what)

    return method


class CompactMatrix(abc.ABC):
    """A matrix that is not stored as an array. NumPy would otherwise take it for a single object."""

    ndim = 2

    @abc.abstractmethod
    def to_dense(self) -> Array: ...

    @abc.abstractmethod
    def as_linear_operator(self) -> Any: ...

    def toarray(self) -> Array:
        """SciPy's name for :meth:`to_dense`."""
        return self.to_dense()

    def matvec(self, x: Array) -> Array:
        """The product with a vector, as :meth:`as_linear_operator` computes it."""
        return self.as_linear_operator().matvec(x)

    def rmatvec(self, x: Array) -> Array:
        """The same for the adjoint."""
        return self.as_linear_operator().rmatvec(x)

    __array_ufunc__ = None  # So that NumPy leaves `x @ matrix` to __rmatmul__.
    __array__ = _refusing("implicit conversion to an array")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        # Refusing __array__ is not enough: np.array_equal, for one, turns that error into False.
        if function not in _INSPECTORS:
            raise unsupported(self, f"{function.__module__}.{function.__name__}")
        return function.__wrapped__(*args, **options)

    __add__ = __radd__ = _refusing("addition")
    __sub__ = __rsub__ = _refusing("subtraction")
    __mul__ = __rmul__ = __neg__ = _refusing("elementwise multiplication")
    __truediv__ = __rtruediv__ = _refusing("elementwise division")
    __pow__ = _refusing("powers")
    __abs__ = _refusing("abs")
    __lt__ = __le__ = __gt__ = __ge__ = _refusing("comparisons")
    __getitem__ = _refusing("indexing")
    __setitem__ = _refusing("assignment to entries")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if other is not self and (isinstance(other, numbers.Number) or hasattr(other, "shape")):
            raise unsupported(self, "comparisons")
        return NotImplemented

    if not TYPE_CHECKING:  # A type checker would accept every name.

        def __getattr__(self, name: str) -> NoReturn:
            message = f"{type(self).__name__} has no attribute {name!r}; {WAYS_OUT}"
            raise AttributeError(message, name=name, obj=self)


def linear_operator(matrix: Any, weights: np.dtype, xp: ModuleType) -> Any:
    """SciPy's or CuPy's ``LinearOperator`` for a matrix of ``xp``'s arrays, whose weights have this dtype."""
    if xp is np:
        from scipy.sparse.linalg import LinearOperator
    else:
        from cupyx.scipy.sparse.linalg import LinearOperator
    dtype = arrays.accumulator(weights)

    def widened(x: Array) -> Array:
        return xp.asarray(x, dtype=np.promote_types(dtype, x.dtype))

    def product(x: Array) -> Array:
        return matrix @ widened(x)

    def adjoint(x: Array) -> Array:
        return (matrix.T @ widened(x).conj()).conj() if dtype.kind == "c" else matrix.T @ widened(x)

    return LinearOperator(
        matrix.shape, matvec=product, rmatvec=adjoint, matmat=product, rmatmat=adjoint, dtype=dtype
    )
