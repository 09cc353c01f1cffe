"""Linear layers whose weight is a chain of Kronecker-sparse factors."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..kronecker import factorize, monarch_patterns
from ..kronecker.patterns import check_chain, matrix_shape
from . import _signature
from ._compat import is_autocast_on, listed_parameters
from ._guide import Guide, follow_checkpoint
from ._mask import Mask
from ._masked_layer import MaskedLinear
from ._ops.autograd import autocast
from ._ops.ks import ks_matmul
from .dense import dense_weight, materialize, reset_bias


class KSLinear(MaskedLinear):
    """y = x·Kᵀ + bias, like ``nn.Linear``, where K is a product of Kronecker-sparse factors.

    A factor starts from a normal distribution with deviation √min(b, c) / c, and wants the learning rate
    that :func:`parameter_groups` gives it (Qiu et al. 2024, arXiv:2406.06248).

    Parameters
    ----------
    patterns : sequence of (a, b, c, d), leftmost factor first
    sparsity : (n, m), optional
        Put a transposable n:m mask on every b×c block. It thins the weights, and saves no time.
    refresh_every, masked_decay : optional
        For those masks, as in :class:`TransposableSparseLinear`.

    Examples
    --------
    >>> KSLinear([(1, 4, 4, 8), (4, 8, 16, 1)])(torch.ones(5, 64)).shape
    torch.Size([5, 32])
    """

    first_mask = "masks.0"
    loaded_parts: frozenset[str] = frozenset()  # of a checkpoint that comes shard by shard

    def __init__(
        self,
        patterns: Iterable[Sequence[int]],
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        sparsity: tuple[int, int] | None = None,
        refresh_every: int | None = None,
        masked_decay: float = 0.0,
    ) -> None:
        super().__init__()
        self.patterns = tuple(check_chain("patterns", patterns))
        self.out_features, self.in_features = matrix_shape(self.patterns)
        self.factors = nn.ParameterList(torch.empty(p, device=device, dtype=dtype) for p in self.patterns)
        self.bias = nn.Parameter(torch.empty(self.out_features, device=device, dtype=dtype)) if bias else None
        self.masks = _block_masks(self.factors, sparsity, refresh_every)
        self.guide: Guide | None = None
        self.masked_decay = masked_decay
        self.reset_parameters()

    @classmethod
    def from_dense(cls, dense: nn.Module, patterns: Iterable[Sequence[int]], **options: Any) -> Self:
        """The layer nearest to an ``nn.Linear`` or a GPT-2 ``Conv1D``, by :func:`nmsparse.factorize`."""
        dtype = dense_weight(dense).dtype
        return cls(patterns, dense.bias is not None, "meta", dtype, **options)._fit(dense)

    def reset_parameters(self) -> None:
        for w, (_, b, c, _) in zip(self.factors, self.patterns, strict=True):
            nn.init.normal_(w, std=math.sqrt(min(b, c)) / c)
        reset_bias(self.bias, self.in_features)
        self._choose_masks()

    def forward(self, x: Tensor) -> Tensor:
        factors = listed_parameters(self, "factors", len(self.patterns))
        if self.masks is not None:
            factors = self._masked(factors)
        if is_autocast_on():
            x, *factors = autocast(x, *factors)
        y = ks_matmul(x, factors)
        if self.guide is not None and self.guide.is_active:
            y = self.guide(x, y)
        return self._add_bias(y)

    def all_masks(self) -> dict[str, Mask]:
        return {f"masks.{index}": mask for index, mask in enumerate(self.masks or ())}

    def signature(self) -> int:
        return _signature.encode(
            _signature.CHAIN if self.masks is None else _signature.MASKED_CHAIN, len(self.patterns)
        )

    def scheduled_weights(self) -> Sequence[Tensor]:
        is_guided = self.guide is not None and self.guide.is_active
        return self._weights() if is_guided else super().scheduled_weights()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, patterns={list(self.patterns)}"

    def _masked(self, factors: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.masks is None:
            return factors
        return [mask.forward(w) for mask, w in zip(self.masks, factors, strict=True)]

    def _weights(self) -> Sequence[Tensor]:
        guides = [self.guide.weight] if self.guide is not None and self.guide.is_active else []
        return [*self.factors, *guides]

    def _matrix(self, *weights: Tensor) -> Tensor:
        factors, guides = self._masked(weights[: len(self.patterns)]), weights[len(self.patterns) :]
        identity = torch.eye(self.out_features, dtype=factors[0].dtype, device=factors[0].device)
        matrix = ks_matmul(identity, [w.transpose(1, 2) for w in reversed(factors)])
        return self.guide.blend(guides[0], matrix) if self.guide is not None and guides else matrix

    def _choose_masks(self) -> None:
        for mask, w in self.masked_parameters():
            mask.choose(w)

    def _fit(self, dense: nn.Module) -> Self:
        weight = dense_weight(dense)
        if weight.shape != (self.out_features, self.in_features):
            raise ValueError(
                f"dense maps {weight.shape[1]}→{weight.shape[0]} features, but the patterns map "
                f"{self.in_features}→{self.out_features}"
            )
        factors = self.factors if weight.is_meta else factorize(weight, self.patterns).factors
        materialize(self, dense, {f"factors.{i}": w for i, w in enumerate(factors)})
        self._choose_masks()
        return self

    def _shed(self) -> None:
        del self.masks
        self.masks = None

    def _is_ordinary(self, weight: Tensor | None) -> bool:
        return _signature.matches(weight, _signature.encode(_signature.CHAIN, len(self.patterns)))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        follow_checkpoint(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *args)


class MonarchLinear(KSLinear):
    """A :class:`KSLinear` with the two factors of :func:`nmsparse.monarch_patterns`.

    Parameters
    ----------
    blocks : int, optional
        Fewer, larger blocks mean more weights. The default has the fewest weights.

    Examples
    --------
    >>> sum(p.numel() for p in MonarchLinear(2048, 2048, bias=False).parameters())
    196608
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        blocks: int | None = None,
        sparsity: tuple[int, int] | None = None,
        refresh_every: int | None = None,
        masked_decay: float = 0.0,
    ) -> None:
        patterns = monarch_patterns(out_features, in_features, blocks=blocks)
        masking: Any = {"sparsity": sparsity, "refresh_every": refresh_every, "masked_decay": masked_decay}
        super().__init__(patterns, bias, device, dtype, **masking)

    @classmethod
    def from_dense(cls, dense: nn.Module, **options: Any) -> Self:  # type: ignore[override]
        """The Monarch layer nearest to an ``nn.Linear`` or a GPT-2 ``Conv1D``."""
        weight = dense_weight(dense)
        layer = cls(weight.shape[1], weight.shape[0], dense.bias is not None, "meta", weight.dtype, **options)
        return layer._fit(dense)


def _block_masks(factors: Iterable[Tensor], sparsity: Any, refresh_every: int | None) -> nn.ModuleList | None:
    if sparsity is None:
        if refresh_every is not None:
            raise ValueError(
                f"refresh_every={refresh_every} needs a mask to refresh; pass sparsity=(n, m) too"
            )
        return None
    if not isinstance(sparsity, tuple | list) or len(sparsity) != 2:
        raise TypeError(f"sparsity must be a pair (n, m), such as (2, 4), got {sparsity!r}")
    n, m = sparsity
    return nn.ModuleList(Mask(w, n, m, refresh_every) for w in factors)
