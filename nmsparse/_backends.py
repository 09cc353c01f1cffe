"""The interface of the two back ends. Each is imported on first use, so that ``import nmsparse`` stays light.

A back end gets valid, non-empty arrays with any strides, fills the results that it is given, and raises
nothing about them. Masks see (batch, rows, columns) arrays, and products see matrices of vectors.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

from ._arrays import Array


class Backend(Protocol):
    """What ``_cpu`` and ``_cuda`` both export.

    A mask function returns the flat index of the first NaN or infinity, or None. Without ``check_finite``
    it need not look.
    """

    def exact_mask(self, w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None: ...

    def greedy_mask(self, w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None: ...

    def tsenor_mask(
        self, w: Array, n: int, m: int, out: Array, check_finite: bool, tau: float, iterations: int
    ) -> int | None: ...

    def tsenor_plan(
        self, w: Array, n: int, m: int, out: Array, check_finite: bool, tau: float, iterations: int
    ) -> int | None: ...

    def nm_mask(self, w: Array, n: int, m: int, mask: Array, check_finite: bool) -> int | None: ...

    def apply_mask(self, w: Array, mask: Array, out: Array) -> None: ...

    def is_transposable(self, a: Array, n: int, m: int) -> bool: ...

    def ks_matmul(self, x: Array, factors: Sequence[Array], y: Array, batch_last: bool) -> None: ...

    def ks_matmul_grad(
        self,
        x: Array,
        factors: Sequence[Array],
        dy: Array,
        dx: Array | None,
        dws: Sequence[Array | None],
        batch_last: bool,
    ) -> None: ...


@functools.cache
def select(on_gpu: bool) -> Backend:
    """The kernels for device memory or for host memory."""
    if on_gpu:
        from . import _cuda

        return _cuda
    from . import _cpu

    return _cpu
