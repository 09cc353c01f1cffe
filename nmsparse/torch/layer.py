"""What all of nmsparse's layers have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _signature
from ._compat import WRAPPER_CHILDREN, is_traced
from ._mask_buffers import MaskOwner
from ._pretrained import load_support
from ._sharded import is_sharded
from ._step_checks import expect_advance
from ._weight import WRITE_ERROR, LazyWeight, lazy_weight, read_only


class StructuredLinear(MaskOwner, nn.Linear):
    """y = x·Wᵀ + bias, where W is computed from the layer's parameters.

    It is an ``nn.Linear`` so that other libraries find it.
    """

    replaces_conv1d = False
    """Whether the model's class has GPT-2's ``Conv1D`` in this place, which stores W as (in, out)."""

    def __init__(self) -> None:
        super().__init__()
        expect_advance(self)
        load_support()

    @property
    def weight(self) -> Tensor:
        """W, for a parent that reads it: computed when used, differentiable, and read-only."""
        if is_traced():
            return read_only(self._matrix(*self._weights()))
        return lazy_weight((self.out_features, self.in_features), self._whole_matrix, self._weights())

    def to_dense(self) -> Tensor:
        """W as a new, differentiable (out, in) tensor."""
        return self._whole_matrix(*self._weights())

    def signature(self) -> int:
        """What the state dict has under ``weight``: the kind of layer, and what its shapes leave open."""
        raise NotImplementedError

    def scheduled_weights(self) -> Sequence[Tensor]:
        """The parameters whose mask or share of the output waits for :func:`advance`."""
        return []

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            return
        # PEFT and torch.func put back what they have taken from the layer or its state dict.
        is_own = isinstance(value, LazyWeight) and value.matrix == self._whole_matrix
        if not is_own and not _signature.matches(value, self.signature()):
            raise RuntimeError(WRITE_ERROR)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        expect_advance(self)
        load_support()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        device = self._weights()[0].device
        if device.type != "meta":  # Loaders that fill such a model by its keys can set only its tensors.
            destination[prefix + "weight"] = torch.tensor(self.signature(), device=device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._check_signature(state, prefix)
        state.pop(prefix + "weight", None)
        # torch.distributed.checkpoint gives a wrapper's prefix only to parameters and buffers.
        unexpected, own = args[3], _unwrapped(prefix + "weight")
        unexpected[:] = [key for key in unexpected if _unwrapped(key) != own]
        expect_advance(self)
        super()._load_from_state_dict(state, prefix, *args)

    def _check_signature(self, state: dict[str, Any], prefix: str) -> None:
        stored = state.get(prefix + "weight")
        # save_pretrained stores an empty one, which Trainer meets when it resumes.
        if stored is not None and stored.numel() and not _signature.matches(stored, self.signature()):
            raise RuntimeError(
                f"{prefix}weight in the state dict is {_signature.describe_stored(stored)}, but the model "
                f"has {_signature.describe(self.signature())} there; build the model as it was saved, and "
                "convert it after loading. To resume after a dense finish, call finish_dense before loading"
            )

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


def _unwrapped(key: str) -> list[str]:
    return [part for part in key.split(".") if part not in WRAPPER_CHILDREN]
