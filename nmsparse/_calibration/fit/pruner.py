"""How a job prunes a matrix, and what it makes of a weight."""

from typing import NamedTuple

import torch

from ...pruning.layer import Pruned, prune_with_mask


class Pruner(NamedTuple):
    """The arguments of `prune_layer` that a job keeps."""

    n: int
    m: int
    method: str
    solver: str
    transposable: bool

    @property
    def moves_weights(self) -> bool:
        return self.method in ("sparsegpt", "alps")

    def prune(self, w: torch.Tensor, gram: torch.Tensor | None) -> Pruned:
        """By magnitude if there is no `gram`."""
        pruner = self._replace(method="magnitude") if gram is None else self
        return prune_with_mask(w, gram=gram, **pruner._asdict())


class PrunedWeight(NamedTuple):
    """Weights in their own dtype, their mask, and the relative reconstruction error.

    `by_magnitude` marks each of the weight's `rows` that the batches left uncalibrated.
    """

    weights: torch.Tensor
    mask: torch.Tensor
    error: float
    by_magnitude: torch.Tensor


def shortfall(by_magnitude: torch.Tensor) -> str:
    """Why the marked part of a weight was not calibrated."""
    share = int(by_magnitude.count_nonzero()) / by_magnitude.numel()
    return "too few tokens reached " + ("it" if share == 1 else f"{share:.0%} of it")


def narrow(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An updated weight can outgrow its type: float16 ends at 65,504."""
    largest = min(torch.finfo(each).max for each in (dtype, weights.dtype))
    return weights.clamp(-largest, largest).to(dtype)
