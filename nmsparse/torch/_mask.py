"""A transposable mask on a parameter, fixed or refreshed."""

from typing import Any

import torch
from torch import Tensor, nn

from .._checks import check_integer, check_pattern
from ..masks import is_transposable, transposable_mask
from ._sharded import assign, whole


class Mask(nn.Module):
    """Masks a matrix, or the b×c blocks of a Kronecker-sparse factor."""

    keep: Tensor

    def __init__(self, weight: Tensor, n: int, m: int, refresh_every: int | None) -> None:
        super().__init__()
        self.n, self.m = check_pattern(n, m)
        if refresh_every is not None and check_integer("refresh_every", refresh_every) < 1:
            raise ValueError(
                f"refresh_every must be at least 1, or None for a fixed mask, got {refresh_every}"
            )
        rows, columns = _blocks_last(weight).shape[-2:]
        if rows % self.m or columns % self.m:
            what = "weight" if weight.ndim == 2 else f"block of pattern {tuple(weight.shape)}"
            raise ValueError(f"the {rows}×{columns} {what} needs sides that are multiples of m={m}")
        self.refresh_every, self.age = refresh_every, 0
        self.register_buffer("keep", torch.ones_like(weight, dtype=torch.bool))

    @property
    def is_scheduled(self) -> bool:
        return self.refresh_every is not None

    def forward(self, weight: Tensor) -> Tensor:
        if self.refresh_every is None:
            return torch.where(self.keep, weight, 0)
        # Straight through: a pruned entry is w - w = +0.0, and its gradient still reaches w.
        return weight - torch.where(self.keep, 0, weight.detach())

    @torch.no_grad()
    def choose(self, weight: Tensor) -> None:
        """Solve for the mask of ``weight``. A fixed mask also zeroes what it prunes."""
        self.age = 0
        if weight.is_meta:
            return
        entries = whole(weight)
        solve = lossless_mask if self.refresh_every is None else transposable_mask
        _blocks_last(self.keep).copy_(solve(_blocks_last(entries), self.n, self.m))
        if self.refresh_every is None:
            assign(weight, self(entries))

    def advance(self, weight: Tensor) -> None:
        if self.refresh_every is not None:
            self.age += 1
            if self.age >= self.refresh_every:
                self.choose(weight)

    def extra_repr(self) -> str:
        return f"{self.n}:{self.m}, refresh_every={self.refresh_every}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "age"] = torch.tensor(self.age, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.age = int(state.pop(prefix + "age", self.age))
        keep = state.get(prefix + "keep")
        if keep is not None:
            keep = state[prefix + "keep"] = keep.bool()
        if keep is not None and not keep.is_meta and not is_transposable(_blocks_last(keep), self.n, self.m):
            raise ValueError(
                f"{prefix}keep in the state dict is no transposable {self.n}:{self.m} mask; "
                "build the layer with the pattern that it was saved with"
            )
        super()._load_from_state_dict(state, prefix, *args)


def lossless_mask(weight: Tensor, n: int, m: int) -> Tensor:
    """The best transposable mask, which keeps every nonzero of a weight that already has the pattern."""
    keep = transposable_mask(weight, n, m, pad=True)
    # A pruned weight with spare zeros may fit in no mask of exactly n to a line.
    if is_transposable(weight, n, m) and weight.masked_fill(keep, 0).any():
        return weight != 0
    return keep


def _blocks_last(weight: Tensor) -> Tensor:
    return weight.permute(0, 3, 1, 2) if weight.ndim == 4 else weight
