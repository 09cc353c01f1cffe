"""Kronecker-sparse matrices (Gonon, Zheng, Carrivain and Le 2025, arXiv:2405.15013), in double precision."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def widened(array: ArrayLike) -> np.ndarray:
    """In float64, or in complex128."""
    return np.asarray(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def support(pattern: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The row and the column at which each w[i, j, k, l] sits."""
    _, b, c, d = pattern
    i, j, k, l = np.indices(pattern)
    return (i * b + j) * d + l, (i * c + k) * d + l


def ks_dense(w: ArrayLike) -> np.ndarray:
    """The abd × acd matrix K with support I_a ⊗ 1_{b×c} ⊗ I_d."""
    a, b, c, d = np.shape(w)
    dense = np.zeros((a * b * d, a * c * d), widened(w).dtype)
    dense[support((a, b, c, d))] = widened(w)
    return dense


def ks_matmul(x: ArrayLike, w: ArrayLike, *, batch_last: bool = False) -> np.ndarray:
    """x·Kᵀ, or K·x with the batch last."""
    x = widened(x)
    return ks_dense(w) @ x if batch_last else x @ ks_dense(w).T


def ks_matmul_grad(
    x: ArrayLike, w: ArrayLike, dy: ArrayLike, *, batch_last: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """dx and dw: the dense product's gradients of Re Σ conj(dy)·y, the second read off on the support."""
    x, dy, dense = widened(x).conj(), widened(dy), ks_dense(w).conj()
    if batch_last:
        return dense.T @ dy, (dy @ x.T)[support(np.shape(w))]
    dense_gradient = dy.reshape(-1, dense.shape[0]).T @ x.reshape(-1, dense.shape[1])
    return dy @ dense, dense_gradient[support(np.shape(w))]


def ks_factorize(
    matrix: ArrayLike, left: Sequence[int], right: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The weights of the two chainable factors whose product is nearest to ``matrix``.

    Inner indices that join the same rows to the same columns form one slice of the product, and no two
    slices overlap, so a truncated SVD of each is optimal.
    """
    matrix = widened(matrix)
    rows, columns = ks_dense(np.ones(left)) > 0, ks_dense(np.ones(right)) > 0
    slices: dict[tuple[bytes, bytes], list[int]] = {}
    for inner in range(len(columns)):
        slices.setdefault((rows[:, inner].tobytes(), columns[inner].tobytes()), []).append(inner)
    first, second = np.zeros(rows.shape, matrix.dtype), np.zeros(columns.shape, matrix.dtype)
    for inners in slices.values():
        row, column = rows[:, inners[0]], columns[inners[0]]
        u, s, vt = np.linalg.svd(matrix[np.ix_(row, column)], full_matrices=False)
        for rank, inner in enumerate(inners[: len(s)]):
            first[row, inner], second[inner, column] = u[:, rank], s[rank] * vt[rank]
    return first[support(left)], second[support(right)]
