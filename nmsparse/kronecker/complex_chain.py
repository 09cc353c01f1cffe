"""A complex chain as a longer real one, so that both back ends' kernels serve it.

Each complex value travels as four reals, one for each term of a product (xr·wr, xi·wi, xi·wr, xr·wi), side by
side along d. Small constant factors spread the values into terms and combine them again. The real chain's
gradients are then those of Re Σ conj(dy)·y, with the real and the imaginary part as two variables.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from .._core.arrays import Array, Layout, Routine, take_apart
from .._dispatch.plans import Place
from .patterns import matrix_shape

_SPREAD = np.array([[1, 0], [0, 1], [0, 1], [1, 0]])
_COMBINE = np.array([[1, -1, 0, 0], [0, 0, 1, 1]])
_BETWEEN = _SPREAD @ _COMBINE


class ComplexProducts:
    """The work of one plan for complex arrays: the product, or its gradients."""

    def __init__(self, place: Place) -> None:
        self.backend, self.xp = place
        self._routine: Routine | None = None

    def multiply(self, x: Array, factors: Sequence[Array], y: Array) -> None:
        def plan(x: Layout, *others: Layout) -> Routine:
            return self.backend.plan_ks_matmul(x, others[:-1], others[-1])

        result = self._room_for(y)
        self._run(plan, self._as_reals(x), *self._real_chain(factors), self._as_reals(result))
        if result is not y:
            y[...] = result

    def differentiate(
        self, x: Array, factors: Sequence[Array], dy: Array, dx: Array | None, dws: Sequence[Array | None]
    ) -> None:
        def plan(x: Layout, dy: Layout, *others: Layout) -> Routine:
            count = len(others) // 2
            return self.backend.plan_ks_matmul_grad(x, dy, others[:count], others[count], others[count + 1 :])

        chain, result = self._real_chain(factors), None if dx is None else self._room_for(dx)
        sums: list[Array] = [None] * len(chain)
        sums[1::2] = [
            None if dw is None else self.xp.empty(w.shape, w.dtype)
            for w, dw in zip(chain[1::2], dws, strict=True)
        ]
        real_dx = None if result is None else self._as_reals(result)
        self._run(plan, self._as_reals(x), self._as_reals(dy), *chain, real_dx, *sums)
        if dx is not None and result is not dx:
            dx[...] = result
        for dw, terms in zip(dws, sums[1::2], strict=True):
            if dw is not None:
                terms = terms.reshape(*dw.shape, 2, 2)
                self._as_reals(dw)[...] = (terms[..., 0, :] + terms[..., 1, :]).reshape(*dw.shape[:3], -1)

    def _run(self, plan: Callable[..., Routine], *reals: Array | None) -> None:
        """The complex arrays' layouts fix those of the real ones, so the first call plans for all."""
        if self._routine is None:
            self._routine = plan(*(None if each is None else Layout(*take_apart(each)[0]) for each in reals))
        self._routine(*[take_apart(each)[1] for each in reals])

    def _room_for(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self.xp.empty(array.shape, array.dtype)

    def _as_reals(self, array: Array) -> Array:
        """Real and imaginary parts in turn along the last axis; a view if the array is contiguous."""
        return self.xp.ascontiguousarray(array).view(f"f{array.itemsize // 2}")

    def _real_chain(self, factors: Sequence[Array]) -> list[Array]:
        """The constant factors, with the weights at the odd places between them."""
        weights = [self._as_reals(self.xp.stack([w, w], axis=-1)).reshape(*w.shape[:3], -1) for w in factors]
        shapes = [matrix_shape([w.shape]) for w in factors]
        blocks = [_COMBINE, *[_BETWEEN] * (len(factors) - 1), _SPREAD]
        constants = [
            self.xp.broadcast_to(self.xp.asarray(block[..., None], weights[0].dtype), (size, *block.shape, 1))
            for block, size in zip(blocks, [shapes[0][0], *(columns for _, columns in shapes)], strict=True)
        ]
        return [constants[0], *itertools.chain(*zip(weights, constants[1:], strict=True))]
