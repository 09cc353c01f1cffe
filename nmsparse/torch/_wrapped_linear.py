"""A linear layer whose weight is a packed N:M core between two block-diagonal factors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.scheme import Scheme, check_block
from ..packed import WrappedMatrix
from ..packed.layout import check_layout
from ..pruning import prune_wrapped
from . import _signature
from ._compat import is_autocast_on
from ._ops.autograd import autocast
from ._ops.ks import ks_matmul
from ._ops.wrappers import in_steps, wrapped_matmul
from ._packed_base import PackedBase
from ._scheme_choice import choose_scheme
from ._sharded import assign
from .dense import dense_weight


class WrappedLinear(PackedBase):
    """Like ``nn.Linear``, with its weight stored as a :class:`nmsparse.WrappedMatrix` under a fixed mask.

    All three parts train. After ``values.requires_grad_(False)`` only the wrappers do, and the core's
    gradient is not computed. A new layer's wrappers are the identity.

    Parameters
    ----------
    n, m, transposable
        The core's pattern, as for :class:`PackedLinear`.
    block : int
        The side of the wrappers' blocks. A size that it does not divide takes its largest divisor below that.

    Attributes
    ----------
    left, right : parameters of shape (a, b, b, 1), with a·b = out and in
    values, bitmap : the core, as in :class:`PackedLinear`

    Examples
    --------
    >>> layer = WrappedLinear(64, 48, block=32)
    >>> layer.left.shape, layer(torch.ones(5, 64)).shape
    (torch.Size([2, 24, 24, 1]), torch.Size([5, 48]))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        n: int = 2,
        m: int = 4,
        transposable: bool = True,
        block: int = 32,
    ) -> None:
        layout = check_layout((out_features, in_features), n, m, transposable)
        super().__init__(layout, bias, device, dtype)
        self.block = check_block("block", block)
        self.left, self.right = (
            nn.Parameter(torch.empty(side // b, b, b, 1, device=device, dtype=dtype))
            for side, b in zip(layout.shape, self.scheme.blocks(layout.shape), strict=True)
        )
        self.reset_parameters()

    @classmethod
    def from_dense(
        cls,
        dense: nn.Module,
        *,
        n: int | None = None,
        m: int | None = None,
        transposable: bool | None = None,
        block: int = 32,
        gram: Tensor | None = None,
    ) -> Self:
        """Fit an ``nn.Linear`` or a GPT-2 ``Conv1D`` by :func:`nmsparse.prune_wrapped`, with its ``gram``.

        The pattern is chosen as by :meth:`PackedLinear.from_dense`. A weight that has it already becomes the
        core unchanged.
        """
        weight = dense_weight(dense).detach()
        pattern = choose_scheme(weight, n, m, transposable).to_dict()
        layer = cls._replacing(dense, weight, **pattern, block=block)
        return layer if weight.is_meta else layer._fit(weight, gram)

    @classmethod
    def from_matrix(cls, dense: nn.Module, matrix: WrappedMatrix, *, block: int = 32) -> Self:
        """The layer in place of ``dense``, from what ``prune_wrapped`` made of it with this ``block``."""
        weight, core = dense_weight(dense), matrix.core
        layer = cls._replacing(dense, weight, n=core.n, m=core.m, transposable=core.transposable, block=block)
        fits = matrix.left.shape == layer.left.shape and matrix.right.shape == layer.right.shape
        if core.transposed or not fits:
            raise ValueError(
                f"{matrix} was not made from a {type(dense).__name__} like this with block={block}"
            )
        return layer._take(matrix)

    @property
    def scheme(self) -> Scheme:
        """The core's pattern, with ``block`` as its ``wrap``."""
        return Scheme(self.n, self.m, self.transposable, self.block)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if not self.values.is_meta:
            self._reset_wrappers()

    def multiply(self, x: Tensor, values: Tensor) -> Tensor:
        left, right = self._parameters.get("left"), self._parameters.get("right")
        left, right = self.left if left is None else left, self.right if right is None else right
        if left.dtype != values.dtype:  # An adapter's update may be wider than the layer.
            left, right = left.to(values.dtype), right.to(values.dtype)
        if is_autocast_on():
            x, left, values, right = autocast(x, left, values, right)
        # The gradient of left needs the core's output, which would cost another product to recompute.
        product = in_steps if left.requires_grad and torch.is_grad_enabled() else wrapped_matmul
        return product(x, (left, values, right), *self._constants())

    def signature(self) -> int:
        return _signature.encode(_signature.WRAPPED, self.n, self.m)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, block={self.block}"

    def _fit(self, weight: Tensor, gram: Tensor | None) -> Self:
        keep = self._choose(weight)
        if not torch.where(keep, 0, weight).any():
            self._store(weight, keep)
            self._reset_wrappers()
            return self
        return self._take(
            prune_wrapped(weight, self.n, self.m, gram=gram, block=self.block, transposable=self.transposable)
        )

    def _take(self, matrix: WrappedMatrix) -> Self:
        parts = matrix.core.values, matrix.left, matrix.right, matrix.core.bitmap
        for own, part in zip([*self._weights(), self.bitmap], parts, strict=True):
            assign(own, part)
        return self

    def _reset_wrappers(self) -> None:
        for factor in self.left, self.right:
            identity = torch.eye(factor.shape[1], device=self.bitmap.device, dtype=factor.dtype)
            assign(factor, identity[..., None].repeat(len(factor), 1, 1, 1))

    def _weights(self) -> Sequence[Tensor]:
        return [self.values, self.left, self.right]

    def _matrix(self, *weights: Tensor) -> Tensor:
        """Half types are rounded once."""
        values, left, right = (each.to(torch.promote_types(each.dtype, torch.float32)) for each in weights)
        by_left = ks_matmul(super()._matrix(values).T, (left,)).T
        return ks_matmul(by_left, (right.transpose(1, 2),)).to(weights[0].dtype)
