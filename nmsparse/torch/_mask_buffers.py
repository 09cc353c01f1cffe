"""Masks and bitmaps that survive a moving average of a model's buffers or of its state dict."""

from typing import Any

import torch
from torch import Tensor, nn

_ROUNDING = 1e-6
"""More than float32 loses in averaging a number with itself, as a share of that number."""


class MaskTensor(Tensor):
    """A boolean mask or a bitmap. Writing an average of itself and a newer one to it gives the newer one.

    A plain tensor would take the union of two masks, and would round a byte down even between equal ones.
    Whatever is computed from it, copied or pickled is a plain tensor.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # It is off, so that operations cost no more.
    plain: Tensor

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if isinstance(other, Tensor) and other.is_floating_point() and not (self.is_meta or other.is_meta):
            other = other.to(self.device)
            if self.dtype == torch.bool:
                other = self ^ ((other - self.float()).abs() > _ROUNDING)
            elif torch.allclose(other, other.round(), rtol=_ROUNDING, atol=0):
                other = other.round()
            else:
                raise ValueError("packed layers with different masks cannot be averaged")
        return super().copy_(other, non_blocking)

    def __sub__(self, other: Any) -> Tensor:
        """A running mean subtracts, which PyTorch refuses for booleans and wraps around for bytes."""
        return self.float() - other.float() if isinstance(other, MaskTensor) else super().__sub__(other)

    def detach(self) -> Tensor:
        return _protected(super().detach())

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)
        self.plain = super().detach()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().detach().__reduce_ex__(protocol)


class _Buffers(dict[str, Any]):
    def __setitem__(self, name: str, tensor: Any) -> None:
        super().__setitem__(name, _protected(tensor))


class MaskOwner(nn.Module):
    """A module that lists its boolean and byte buffers as that class, whoever has set them."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self._buffers: dict[str, Any] = _Buffers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers = _Buffers({k: _protected(v) for k, v in self._buffers.items()})

    def _plain_buffer(self, name: str) -> Tensor:
        """The same memory for an operator, since traces refuse any class of tensor that they do not know."""
        if name not in self._buffers:
            raise AttributeError(name)
        mask = self._buffers[name]
        return mask.plain if type(mask) is MaskTensor else mask


def _protected(tensor: Any) -> Any:
    if type(tensor) is not Tensor or tensor.dtype not in (torch.bool, torch.uint8):
        return tensor
    mask = tensor.as_subclass(MaskTensor)
    mask.plain = tensor
    return mask
