"""Fitting a chain of Kronecker-sparse factors to a dense matrix."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from types import ModuleType

import numpy as np

from .._core import arrays
from .._core.arrays import Array
from .chain import KSChain
from .patterns import Pattern, check_chain, matrix_shape


def factorize(matrix: Array, patterns: Iterable[Sequence[int]]) -> KSChain:
    """The chain with these patterns that approximates ``matrix``, on its device and in its dtype.

    For one or two factors it is the nearest in the Frobenius norm. Longer chains split off one orthonormal
    factor at a time, from the left (Le, Zheng, Riccietti and Gribonval, "Butterfly factorization with error
    guarantees"); a matrix that is such a product comes back to rounding error.

    Parameters
    ----------
    matrix : array of shape (rows, columns)
        Real or complex. Half types are computed in float32; integers give float64 factors.
    patterns : sequence of (a, b, c, d), leftmost first
        Each adjacent pair must be chainable: a₁ divides a₂, d₂ divides d₁, and a₂ divides a₁c₁.

    Examples
    --------
    >>> from scipy.linalg import hadamard
    >>> chain = factorize(hadamard(8), [(1, 2, 2, 4), (2, 2, 2, 2), (4, 2, 2, 1)])
    >>> np.allclose(chain.to_dense(), hadamard(8))
    True
    """
    checked = check_chain("patterns", patterns)
    for i, (left, right) in enumerate(itertools.pairwise(checked)):
        _check_chainable(i, left, right)
    with arrays.borrow(matrix=matrix) as call:
        (matrix,), xp = call.arrays, call.xp
        arrays.check_dtype("matrix", matrix, arrays.REALS + arrays.COMPLEXES)
        if matrix.shape != matrix_shape(checked):
            raise ValueError(
                f"matrix has shape {matrix.shape}, but the patterns multiply to {matrix_shape(checked)}"
            )
        dtype = matrix.dtype if matrix.dtype in arrays.INEXACT else np.dtype(np.float64)
        matrix = matrix.astype(arrays.accumulator(dtype), copy=False)
        if not xp.isfinite(matrix).all():
            index = tuple(xp.argwhere(~xp.isfinite(matrix))[0].tolist())
            raise ValueError(f"matrix has a NaN or an infinity at index {index}; repair it first")

        factors, rest = [], _on_support(xp, matrix, functools.reduce(_product_pattern, checked))
        for i, left in enumerate(checked[:-1]):
            factor, rest = _split(xp, rest, left, functools.reduce(_product_pattern, checked[i + 1 :]))
            factors.append(factor)
        return KSChain([call.give(w.astype(dtype, order="C")) for w in _balanced(xp, [*factors, rest])])


def _check_chainable(i: int, left: Pattern, right: Pattern) -> None:
    (a1, _, c1, d1), (a2, _, _, d2) = left, right
    for holds, rule in (
        (a2 % a1 == 0, f"a₁ = {a1} must divide a₂ = {a2}"),
        (d1 % d2 == 0, f"d₂ = {d2} must divide d₁ = {d1}"),
        (a1 * c1 % a2 == 0, f"a₂ = {a2} must divide a₁c₁ = {a1 * c1}"),
    ):
        if not holds:
            raise ValueError(
                f"patterns[{i}] = {left} and patterns[{i + 1}] = {right} are not chainable: {rule}. "
                "KSChain can multiply by such factors, but factorize needs a chainable pair"
            )


def _product_pattern(left: Pattern, right: Pattern) -> Pattern:
    (a1, b1, _, d1), (a2, _, c2, d2) = left, right
    return a1, b1 * d1 // d2, a2 * c2 // a1, d2


def _on_support(xp: ModuleType, matrix: Array, pattern: Pattern) -> Array:
    a, b, c, d = pattern
    return xp.einsum("ijlikl->ijkl", matrix.reshape(a, b, d, a, c, d))


def _split(xp: ModuleType, product: Array, left: Pattern, right: Pattern) -> tuple[Array, Array]:
    """The best two factors for the weights of their product pattern; the left one is orthonormal."""
    (a1, b1, c1, d1), (a2, _, c2, d2) = left, right
    p, q, rank = a2 // a1, d1 // d2, a1 * c1 // a2
    slices = product.reshape(a1, b1, q, p, c2, d2).transpose(0, 3, 2, 5, 1, 4)
    u, s, vt = xp.linalg.svd(slices, full_matrices=False)
    used = min(rank, b1, c2)
    first, second = xp.zeros((a1, p, q, d2, b1, rank), u.dtype), xp.zeros((a1, p, q, d2, rank, c2), u.dtype)
    first[..., :used] = u[..., :used]
    second[..., :used, :] = s[..., :used, None] * vt[..., :used, :]
    return first.transpose(0, 4, 1, 5, 2, 3).reshape(left), second.transpose(0, 1, 4, 2, 5, 3).reshape(right)


def _balanced(xp: ModuleType, factors: list[Array]) -> list[Array]:
    """Share the scale among the factors, by powers of two. In the last alone it could overflow float16."""
    exponents = [int(xp.frexp(xp.abs(w).max())[1]) for w in factors]
    share, extra = divmod(sum(exponents), len(factors))
    return [
        xp.ldexp(xp.ascontiguousarray(w).view(w.real.dtype), share + (i < extra) - own).view(w.dtype)
        for i, (w, own) in enumerate(zip(factors, exponents, strict=True))
    ]
