"""A complex chain as a longer real one, so that both back ends' kernels serve it.

Each complex value travels as four reals, one for each term of a product (xr·wr, xi·wi, xi·wr, xr·wi), side by
side along d. Small constant factors spread the values into terms and combine them again. The real chain's
gradients are then those of Re Σ conj(dy)·y, with the real and the imaginary part as two variables.
"""

import itertools
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from .._core.arrays import Array
from .._dispatch.backends import Backend
from .patterns import matrix_shape

_SPREAD = np.array([[1, 0], [0, 1], [0, 1], [1, 0]])
_COMBINE = np.array([[1, -1, 0, 0], [0, 0, 1, 1]])


class ComplexProducts:
    """A back end's two Kronecker-sparse functions, for complex arrays of the module ``xp``."""

    def __init__(self, backend: Backend, xp: ModuleType) -> None:
        self.backend, self.xp = backend, xp

    def ks_matmul(self, x: Array, factors: Sequence[Array], y: Array) -> None:
        result = self._room_for(y)
        self.backend.ks_matmul(self._as_reals(x), self._real_chain(factors), self._as_reals(result), False)
        if result is not y:
            y[...] = result

    def ks_matmul_grad(
        self,
        x: Array,
        factors: Sequence[Array],
        dy: Array,
        dx: Array | None,
        dws: Sequence[Array | None],
    ) -> None:
        chain, result = self._real_chain(factors), None if dx is None else self._room_for(dx)
        sums: list[Array] = [None] * len(chain)
        sums[1::2] = [
            None if dw is None else self.xp.empty(w.shape, w.dtype)
            for w, dw in zip(chain[1::2], dws, strict=True)
        ]
        real_dx = None if result is None else self._as_reals(result)
        self.backend.ks_matmul_grad(self._as_reals(x), chain, self._as_reals(dy), real_dx, sums, False)
        if dx is not None and result is not dx:
            dx[...] = result
        for dw, terms in zip(dws, sums[1::2], strict=True):
            if dw is not None:
                terms = terms.reshape(*dw.shape, 2, 2)
                self._as_reals(dw)[...] = (terms[..., 0, :] + terms[..., 1, :]).reshape(*dw.shape[:3], -1)

    def _room_for(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self.xp.empty(array.shape, array.dtype)

    def _as_reals(self, array: Array) -> Array:
        """Real and imaginary parts in turn along the last axis; a view if the array is contiguous."""
        return self.xp.ascontiguousarray(array).view(f"f{array.itemsize // 2}")

    def _real_chain(self, factors: Sequence[Array]) -> list[Array]:
        """The constant factors, with the weights at the odd places between them."""
        weights = [self._as_reals(self.xp.stack([w, w], axis=-1)).reshape(*w.shape[:3], -1) for w in factors]
        shapes = [matrix_shape([w.shape]) for w in factors]
        blocks = [_COMBINE, *[_SPREAD @ _COMBINE] * (len(factors) - 1), _SPREAD]
        constants = [
            self.xp.broadcast_to(self.xp.asarray(block[..., None], weights[0].dtype), (size, *block.shape, 1))
            for block, size in zip(blocks, [shapes[0][0], *(columns for _, columns in shapes)], strict=True)
        ]
        return [constants[0], *itertools.chain(*zip(weights, constants[1:], strict=True))]
