"""What the layers that hold a packed matrix share: its two arrays, and their checks on loading."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.scheme import Scheme
from ..masks import nm_mask
from ..packed import NMMatrix, pack
from ..packed.encodings import encoding_for
from ..packed.layout import PackedLayout
from ._compat import is_traced
from ._mask import lossless_mask
from ._ops.autograd import is_exporting_onnx, refuse_forward_mode
from ._ops.packed import kept_positions, nm_matmul, nm_unpack, standard_gather, standard_unpack
from ._scheme_choice import kept_per_group
from ._sharded import assign, broadcast, is_sharded
from .dense import materialize, reset_bias
from .layer import StructuredLinear


class PackedBase(StructuredLinear):
    """A layer whose weight is, or is built around, an N:M matrix under a fixed mask: its *core*."""

    is_checked = True
    """False on the meta device, where a loader such as accelerate sets the arrays and skips the signature."""

    def __init__(self, layout: PackedLayout, bias: bool, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        (self.out_features, self.in_features), (self.n, self.m, self.transposable, _) = layout
        self.values = nn.Parameter(torch.empty(layout.values_shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(self.out_features, device=device, dtype=dtype)) if bias else None
        self.register_buffer("bitmap", torch.empty(layout.bitmap_shape, device=device, dtype=torch.uint8))
        self.is_checked = not self.values.is_meta

    @property
    def bitmap(self) -> Tensor:
        """The mask, at a bit for each entry."""
        return self._plain_buffer("bitmap")

    @property
    def scheme(self) -> Scheme:
        """``n``, ``m`` and ``transposable`` as one value."""
        return Scheme(self.n, self.m, self.transposable)

    def reset_parameters(self) -> None:
        reset_bias(self.bias, self.in_features)
        if not self.values.is_meta:
            weight = self.bitmap.new_empty(self.out_features, self.in_features, dtype=self.values.dtype)
            weight = broadcast(nn.init.kaiming_uniform_(weight, a=math.sqrt(5)), self.values)
            self._store(weight, self._choose(weight))

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_checked:
            self._check_own_arrays()
        values = self._parameters.get("values")
        return self._add_bias(self.multiply(x, self.values if values is None else values))

    def multiply(self, x: Tensor, values: Tensor) -> Tensor:
        """The product without the bias, as if the core had these ``values``."""
        raise NotImplementedError

    def kept_entries(self, left: Tensor, right: Tensor) -> Tensor:
        """The values of ``left @ right`` under the layer's mask, without forming that product."""
        if is_exporting_onnx():
            return standard_gather(left @ right, *self._constants())
        # They are the weight gradient for the inputs `right` and the output gradients `left.T`.
        unread = right.new_zeros(()).expand(self.values.shape)
        return nm_matmul.gradients((right, unread), self._constants(), left.T, (False, True))[1]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, n={self.n}, m={self.m}, transposable={self.transposable}"

    @classmethod
    def _replacing(cls, source: nn.Module, weight: Tensor, **pattern: Any) -> Self:
        """A layer with the bias and the modes of ``source``, which is yet to get its weights and bitmap."""
        make: Callable[..., Self] = cls  # A subclass takes the arguments of nn.Linear.
        layer = make(*weight.shape[::-1], source.bias is not None, "meta", weight.dtype, **pattern)
        zeros = {name: weight.new_zeros(()) for name, _ in layer.named_parameters() if name != "bias"}
        materialize(layer, source, zeros)
        layer.is_checked = not weight.is_meta
        return layer

    def _choose(self, weight: Tensor) -> Tensor:
        if self.transposable:
            return lossless_mask(weight, self.n, self.m)
        return nm_mask(weight, self.n, self.m, pad=True)

    def _store(self, weight: Tensor, keep: Tensor) -> None:
        kept = torch.where(keep, weight, 0)
        packed = pack(kept, self.n, self.m, mask=keep, transposable=self.transposable, pad=True)
        assign(self.values, packed.values)
        self.bitmap.copy_(packed.bitmap)

    def _constants(self) -> tuple[Any, ...]:
        return self._plain_buffer("bitmap"), self.in_features, self.n, self.m, self.transposable

    def _weights(self) -> Sequence[Tensor]:
        return [self.values]

    def _matrix(self, *weights: Tensor) -> Tensor:
        refuse_forward_mode(*weights)
        unpack = standard_unpack if is_exporting_onnx() else nm_unpack
        return unpack(*weights, *self._constants())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        encoding = encoding_for((self.out_features, self.in_features), self.scheme)
        signature = state.get(prefix + "weight")
        # A half type rounds the signatures of some patterns to one number.
        is_signed = signature is not None and signature.ndim == 0 and not signature.is_floating_point()
        for own, stored in encoding.keys("weight").items():
            tensor = state.get(prefix + stored)
            if tensor is not None and tensor.ndim > 1 and tensor.numel() and prefix + own not in state:
                state[prefix + own] = state.pop(prefix + stored)
        self._check_signature(state, prefix)
        if not self.scheme.wrap and any(prefix + key in state for key in ("left", "weight_left")):
            raise RuntimeError(
                f"{prefix}weight in the state dict has wrappers, which only a WrappedLinear holds"
            )
        values, bitmap = state.get(prefix + "values"), state.get(prefix + "bitmap")
        if bitmap is not None and not bitmap.is_meta:
            self._check_bitmap(bitmap, prefix)
            if not is_signed and values is not None and values.shape == self.values.shape:
                self._check_unused_slots(values, bitmap, prefix)
            self.is_checked = True
        super()._load_from_state_dict(state, prefix, *args)

    def _check_own_arrays(self) -> None:
        if not is_traced() and type(self.bitmap) is Tensor and not self.bitmap.is_meta:
            self._check_bitmap(self.bitmap, "")
            self._check_unused_slots(self.values.detach(), self.bitmap, "")
            self.is_checked = True

    def _check_unused_slots(self, values: Tensor, bitmap: Tensor, prefix: str) -> None:
        """Without a signature, only these show that the values were laid out for smaller groups."""
        if is_sharded(values) or values.is_meta:
            return
        counts = kept_per_group(kept_positions(bitmap.to(values.device), self.in_features), self.m)
        is_unused = torch.arange(self.n, device=values.device) >= counts[:, :, None]
        if values[is_unused.flatten(1)].any():
            raise ValueError(
                f"{prefix}values in the state dict were not packed as {self.n}:{self.m}; "
                "build the layer with the pattern that it was saved with"
            )

    def _check_bitmap(self, bitmap: Tensor, prefix: str) -> None:
        shape = self.out_features, self.in_features
        values = torch.zeros((), device=bitmap.device).expand(self.values.shape)
        try:
            NMMatrix(values, bitmap, shape, self.n, self.m, transposable=self.transposable)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}bitmap in the state dict does not fit the layer: {error}") from None


@torch.no_grad()
def compile_kernels(model: nn.Module) -> None:
    """Compile now what a first request on the CPU would wait for: the products for any number of tokens."""
    layers = (each for each in model.modules() if isinstance(each, PackedBase) and each.values.is_cpu)
    for layer in {(each.values.dtype, each.scheme): each for each in layers}.values():
        for vectors in 1, 32, 256:
            layer.multiply(layer.values.new_zeros(vectors, layer.in_features), layer.values)
