"""A product of Kronecker-sparse factors, such as a Monarch or a butterfly matrix."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._core import arrays
from .._core.arrays import Array
from .._core.linear_operator import CompactMatrix, linear_operator, unsupported
from .._dispatch.promotion import promoted
from .patterns import Pattern, check_chain, matrix_shape
from .product import differentiate, multiply, operate


class KSChain(CompactMatrix):
    """The matrix K = K₀·K₁·…, given by the weights of its factors, leftmost first.

    The chain refers to the caller's arrays, so it follows changes made to them in place.

    Attributes
    ----------
    factors : tuple of arrays
        Each of shape (a, b, c, d), as for :func:`ks_matmul`, all with one dtype and on one device.
    patterns : tuple of (a, b, c, d)
    shape : (rows, columns) of K

    Examples
    --------
    >>> chain = KSChain([np.ones((1, 2, 2, 2)), np.ones((2, 2, 2, 1))])
    >>> chain @ np.arange(4.0)
    array([6., 6., 6., 6.])
    """

    def __init__(self, factors: Iterable[Array]) -> None:
        if hasattr(factors, "shape") or not isinstance(factors, Iterable):
            raise TypeError(
                f"factors must be a list of arrays, got {type(factors).__name__}; for one, pass [w]"
            )
        self.factors = tuple(factors)
        if not self.factors:
            raise ValueError("factors is empty; a chain needs at least one factor")
        with arrays.borrow(**self._named()) as call:
            for name, w in zip(self._named(), call.arrays, strict=True):
                arrays.check_dtype(name, w, arrays.INEXACT if w is call.arrays[0] else [call.arrays[0].dtype])
            self.patterns: tuple[Pattern, ...] = tuple(check_chain("factors", [w.shape for w in call.arrays]))
        self.shape = matrix_shape(self.patterns)

    def __repr__(self) -> str:
        return f"<KSChain {self.shape[0]}×{self.shape[1]}: {' · '.join(map(str, self.patterns))}>"

    @property
    def T(self) -> "KSChain":
        """The transpose, not conjugated. Its factors are views of these, if their type has views."""
        return KSChain([arrays.swap_axes(w, 1, 2) for w in reversed(self.factors)])

    def apply(self, x: Array, *, batch_last: bool = False, out: Array = None) -> Array:
        """x·Kᵀ, or K·x if ``batch_last``, as :func:`ks_matmul` computes it for one factor."""
        return multiply(x, self._named(), batch_last, out, allow_complex=True)

    def grad(
        self,
        x: Array,
        dy: Array,
        *,
        batch_last: bool = False,
        need_dx: bool = True,
        need_dw: bool | Sequence[bool] = True,
    ) -> tuple[Array, list[Array]]:
        """The gradients (dx, [dw₀, dw₁, …]) of ``sum(dy * self.apply(x))``; one that is not needed is None.

        ``need_dw`` is one flag, or one for each factor. Intermediate activations are recomputed from ``x``.
        For complex arrays, see :func:`ks_matmul_grad`.
        """
        needs = list(need_dw) if isinstance(need_dw, Iterable) else [need_dw] * len(self.factors)
        if len(needs) != len(self.factors):
            raise ValueError(f"need_dw has {len(needs)} flags, but the chain has {len(self.factors)} factors")
        return differentiate(x, self._named(), dy, batch_last, need_dx, needs, allow_complex=True)

    def __matmul__(self, other: "KSChain | Array") -> "KSChain | Array":
        """K·x for a vector or a matrix; with another chain, the chain of both. Dtypes are promoted."""
        if not hasattr(other, "toarray"):
            return operate(other, self._named(), True)
        if not isinstance(other, KSChain):
            raise unsupported(self, f"@ with a {type(other).__name__}")
        if self.shape[1] != other.shape[0]:
            raise ValueError(
                f"@ needs matching inner sizes, got chains of shapes {self.shape} and {other.shape}"
            )
        return KSChain(_in_one_dtype(self.factors + other.factors))

    def __rmatmul__(self, x: Array) -> Array:
        """x·K."""
        return operate(x, self._named(), False)

    def to_dense(self) -> Array:
        """K as an ordinary matrix, with the type, dtype and device of the factors."""
        with arrays.borrow(**self._named()) as call:
            rows, columns = self.shape
            identity = call.xp.eye(min(rows, columns), dtype=call.arrays[0].dtype)
            chain = KSChain(call.arrays)
            return call.give(chain @ identity if columns <= rows else chain.T.apply(identity))

    def to_scipy(self) -> Any:
        """K as a ``scipy.sparse.csr_array`` in host memory: the product of the sparse factors.

        SciPy has no half types, so they become float32.

        Examples
        --------
        >>> KSChain([np.ones((2, 2, 2, 3))]).to_scipy().nnz
        24
        """
        with arrays.borrow(**self._named()) as call:
            factors = [w.astype(arrays.accumulator(w.dtype)) for w in call.arrays]
            on_host = [w.get() for w in factors] if call.on_gpu else factors
        return functools.reduce(operator.matmul, map(_compressed_rows, on_host))

    def as_linear_operator(self) -> Any:
        """K as a ``LinearOperator``: SciPy's for host memory, and ``cupyx.scipy``'s for a GPU.

        It takes NumPy or CuPy vectors of any real or complex dtype, and computes in the dtype that they and
        the factors promote to, float32 at least. ``rmatvec`` is the adjoint.
        """
        with arrays.borrow(**self._named()) as call:
            return linear_operator(KSChain(call.arrays), call.arrays[0].dtype, call.xp)

    def _named(self) -> dict[str, Array]:
        return {f"factors[{i}]": w for i, w in enumerate(self.factors)}


def _in_one_dtype(factors: Sequence[Array]) -> list[Array]:
    """Only those that lack the common dtype are copied."""
    with arrays.borrow_all({f"factors[{i}]": w for i, w in enumerate(factors)}) as call:
        dtype = functools.reduce(promoted, (w.dtype for w in call.arrays))
        pairs = zip(factors, call.arrays, strict=True)
        return [own if w.dtype == dtype else call.give(w.astype(dtype)) for own, w in pairs]


def _compressed_rows(w: np.ndarray) -> Any:
    from scipy.sparse import csr_array

    a, b, c, d = w.shape
    columns = np.arange(a * c * d).reshape(a, 1, c, d)
    values, indices = (np.swapaxes(each, 2, 3).flatten() for each in np.broadcast_arrays(w, columns))
    return csr_array((values, indices, np.arange(0, w.size + 1, c)), shape=(a * b * d, a * c * d))
