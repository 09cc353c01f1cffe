"""x·Kᵀ for the chain K of some Kronecker-sparse factors, leftmost first."""

from collections.abc import Sequence

from torch import Tensor

from ..kronecker import KSChain
from ..kronecker.patterns import matrix_shape
from ._product import Product


def _multiply(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    return KSChain(factors).apply(x)


def _differentiate(x: Tensor, factors: Sequence[Tensor], dy: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    dx, dws = KSChain(factors).grad(x, dy, need_dx=needs[0], need_dw=needs[1:])
    return [gradient for gradient in (dx, *dws) if gradient is not None]


def _shape(factors: Sequence[Tensor]) -> tuple[int, int]:
    return matrix_shape([w.shape for w in factors])


ks_matmul = Product("ks_matmul", "Tensor[] factors", _multiply, _differentiate, _shape)
