"""What all of nmsparse's layers have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._compat import is_traced
from ._mask import Mask
from ._pretrained import prepare_saving
from ._reminder import watch
from ._sharded import is_sharded
from ._weight import WRITE_ERROR, lazy_weight


class StructuredLinear(nn.Module):
    """y = x·Wᵀ + bias, where W is computed from the layer's parameters."""

    in_features: int
    out_features: int

    def __init__(self) -> None:
        super().__init__()
        watch(self)
        prepare_saving()

    @property
    def weight(self) -> Tensor:
        """W, for a parent that reads it: computed when used, differentiable, and read-only."""
        if is_traced():
            return self._matrix(*self._weights())
        return lazy_weight((self.out_features, self.in_features), self._whole_matrix, self._weights())

    def to_dense(self) -> Tensor:
        """W as a new, differentiable (out, in) tensor."""
        return self._whole_matrix(*self._weights())

    def masked_parameters(self) -> list[tuple[Mask, Tensor]]:
        """Each mask that can be solved anew, with its parameter."""
        return []

    def scheduled_weight(self) -> Tensor | None:
        """A parameter whose mask or share of the output waits for :func:`advance`, if there is one."""
        return next((weight for mask, weight in self.masked_parameters() if mask.is_scheduled), None)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(WRITE_ERROR)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        watch(self)
        prepare_saving()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "weight" in state and not state[prefix + "weight"].numel():
            del state[prefix + "weight"]  # save_pretrained's placeholder, which Trainer meets when it resumes
        super()._load_from_state_dict(state, prefix, *args)

    def _add_bias(self, y: Tensor) -> Tensor:
        bias = self._parameters.get("bias")  # nn.Module finds a parameter only after an AttributeError.
        bias = self.bias if bias is None else bias
        return y if bias is None else y.add_(bias)

    def _weights(self) -> Sequence[Tensor]:
        """The parameters that W is made of."""
        raise NotImplementedError

    def _matrix(self, *weights: Tensor) -> Tensor:
        """W, given those."""
        raise NotImplementedError

    def _whole_matrix(self, *weights: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and any(map(is_sharded, weights)):
            raise RuntimeError(
                "this layer is sharded, so its dense matrix exists only during the forward pass; "
                "do this before fully_shard, or on a model that has loaded the full state dict"
            )
        return self._matrix(*weights)
