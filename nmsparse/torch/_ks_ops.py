"""x·Kᵀ for the chain K of some Kronecker-sparse factors, leftmost first."""

from collections.abc import Sequence

from torch import Tensor

from ..kronecker.patterns import matrix_shape
from ..kronecker.product import differentiate, multiply
from ._planned import Planned
from ._product import Product


def _named(factors: Sequence[Tensor]) -> dict[str, Tensor]:
    if not factors:
        raise ValueError("factors is empty; a chain needs at least one factor")
    return {f"factors[{i}]": w for i, w in enumerate(factors)}


def _multiply(x: Tensor, factors: Sequence[Tensor]) -> Tensor:
    return multiply(x, _named(factors), False, None)


def _differentiate(x: Tensor, factors: Sequence[Tensor], dy: Tensor, needs: Sequence[bool]) -> list[Tensor]:
    dx, dws = differentiate(x, _named(factors), dy, False, needs[0], needs[1:])
    return [gradient for gradient in (dx, *dws) if gradient is not None]


def _shape(factors: Sequence[Tensor]) -> tuple[int, int]:
    return matrix_shape([w.shape for w in factors])


ks_matmul = Product(
    "ks_matmul", "Tensor[] factors", Planned(_multiply, "ks_matmul", list), _differentiate, _shape
)
