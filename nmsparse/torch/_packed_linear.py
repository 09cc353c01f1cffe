"""A linear layer that stores, multiplies and trains only the kept weights of an N:M matrix."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from ..packed.layout import check_layout
from . import _signature
from ._compat import is_autocast_on
from ._ops.autograd import autocast
from ._ops.packed import kept_positions, nm_matmul
from ._packed_base import PackedBase
from ._scheme_choice import choose_scheme
from ._sparse_linear import TransposableSparseLinear
from .dense import dense_weight, materialize


class PackedLinear(PackedBase):
    """Like ``nn.Linear``, with its weight stored as a :class:`nmsparse.NMMatrix` under a fixed mask.

    The forward product and both gradients run on the packed values, so the gradient and the optimiser's
    state shrink with the weight.

    Parameters
    ----------
    n, m : int
        n weights are kept of every m. m need not divide the sizes.
    transposable : bool
        Whether the columns have the pattern too, which makes the input gradient as fast as the product.

    Attributes
    ----------
    values : parameter of shape (out, ⌈in/m⌉·n)
    bitmap : uint8 buffer of shape (out, ⌈in/8⌉)

    Examples
    --------
    >>> layer = PackedLinear.from_dense(nn.Linear(32, 16), n=8, m=16)
    >>> layer.values.shape, layer(torch.ones(5, 32)).shape
    (torch.Size([16, 16]), torch.Size([5, 16]))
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
    ) -> None:
        super().__init__(check_layout((out_features, in_features), n, m, transposable), bias, device, dtype)
        self.reset_parameters()

    @classmethod
    def from_dense(
        cls, dense: nn.Module, *, n: int | None = None, m: int | None = None, transposable: bool | None = None
    ) -> Self:
        """Prune an ``nn.Linear`` or a GPT-2 ``Conv1D`` by magnitude; by default to transposable 2:4.

        For what is not given, a layer that is already pruned keeps its own pattern, and so all its weights.
        """
        weight = dense_weight(dense).detach()
        pattern = choose_scheme(weight, n, m, transposable).to_dict()
        return cls._replacing(dense, weight, **pattern)._prune(weight)

    @classmethod
    def from_masked(cls, masked: TransposableSparseLinear) -> Self:
        """The packed layer with the same weights and the same mask."""
        if not isinstance(masked, TransposableSparseLinear):
            raise TypeError(f"masked must be a TransposableSparseLinear, got {type(masked).__name__}")
        if masked.is_finished:
            raise ValueError("finish_dense has dropped this layer's mask")
        weight = masked.to_dense().detach()
        layer = cls._replacing(masked, weight, n=masked.mask.n, m=masked.mask.m)
        return layer._prune(weight, masked.mask.keep)

    def to_masked(
        self, *, refresh_every: int | None = None, masked_decay: float = 0.0
    ) -> TransposableSparseLinear:
        """The :class:`TransposableSparseLinear` with the same weights and the same mask."""
        if not self.transposable:
            raise ValueError("this layer's mask is not transposable, so only a PackedLinear can hold it")
        sizes = self.in_features, self.out_features, self.bias is not None
        layer = TransposableSparseLinear(
            *sizes, "meta", self.values.dtype, n=self.n, m=self.m, refresh_every=refresh_every
        )
        materialize(layer, self, {"unmasked": self.to_dense()})
        layer.mask.keep.copy_(kept_positions(self.bitmap, self.in_features))
        layer.mask.reset_counters()
        layer.masked_decay = masked_decay
        return layer

    def multiply(self, x: Tensor, values: Tensor) -> Tensor:
        if is_autocast_on():
            x, values = autocast(x, values)
        return nm_matmul(x, (values,), *self._constants())

    def signature(self) -> int:
        return _signature.encode(_signature.PACKED, self.n, self.m)

    def _prune(self, weight: Tensor, keep: Tensor | None = None) -> Self:
        if not weight.is_meta:
            self._store(weight, self._choose(weight) if keep is None else keep)
        return self
