"""x·Kᵀ for the chain K of some Kronecker-sparse factors, leftmost first."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ..kronecker.patterns import matrix_shape
from ..kronecker.product import differentiate, multiply
from ._product import Product


@functools.cache
def _names(count: int) -> list[str]:
    if not count:
        raise ValueError("factors is empty; a chain needs at least one factor")
    return [f"factors[{i}]" for i in range(count)]


def _named(factors: Sequence[Tensor]) -> dict[str, Tensor]:
    return dict(zip(_names(len(factors)), factors))  # noqa: B905 (strict=True doubles its cost)


def _multiply(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    return multiply(x, _named(factors), False, None)


def _differentiate(x: Tensor, factors: Sequence[Tensor], dy: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    dx, dws = differentiate(x, _named(factors), dy, False, needs[0], needs[1:])
    return [gradient for gradient in (dx, *dws) if gradient is not None]


def _shape(factors: Sequence[Tensor]) -> tuple[int, int]:
    return matrix_shape([w.shape for w in factors])


ks_matmul = Product("ks_matmul", "Tensor[] factors", _multiply, _differentiate, _shape)
