"""Recognising the products with given weights among the operations that PyTorch dispatches.

A hook on a layer would miss experts, attention's fused projections and every parent that reads `.weight`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ...torch._compat import storage_id
from ...torch._state import State
from .weights import Piece, Weight

_aten = torch.ops.aten
# The place of each product's left operand.
_OPERANDS = {_aten.mm.default: 0, _aten.addmm.default: 1, _aten.bmm.default: 0, _aten.baddbmm.default: 1}


class Product(NamedTuple):
    """`x` is what the piece is multiplied with, and `unfold` makes a row of it for each output row."""

    piece: Piece
    x: torch.Tensor
    unfold: Callable[[torch.Tensor], torch.Tensor] = torch.clone  # the model may write to x later
    is_whole_result: bool = False  # the operation's result is just these rows


class MatmulFinder:
    """`tensors` holds the weights, each contiguous. A piece counts only if whole groups fit into it."""

    def __init__(self, weights: Mapping[str, Weight], tensors: State) -> None:
        self._weights = weights
        self._by_storage: dict[int, State] = {}
        for name in weights:
            self._by_storage.setdefault(storage_of(tensors[name]), {})[name] = tensors[name]

    def find(self, func: Any, args: Sequence[Any]) -> list[Product]:
        if func is _aten.convolution.default:
            products = self._convolutions(*args)
        elif func in _OPERANDS:
            products = self._matrix_products(*args[_OPERANDS[func] :][:2])
        else:
            return []
        return [product for product in products if self._fits(product.piece)]

    def _fits(self, piece: Piece) -> bool:
        known_axis, scheme = self._weights[piece.name].inputs_axis, self._weights[piece.name].scheme
        has_groups_in_rows = scheme.transposable or (piece.inputs_axis == 0 and not piece.is_convolution)
        is_aligned = not has_groups_in_rows or piece.first % scheme.m == piece.stop % scheme.m == 0
        return is_aligned and (scheme.transposable or known_axis in (None, piece.inputs_axis))

    def _owner(self, view: torch.Tensor) -> tuple[str, int] | None:
        """The weight that `view` lies in, and at which element it starts."""
        for name, tensor in self._by_storage.get(storage_of(view), {}).items():
            if 0 <= (offset := view.storage_offset() - tensor.storage_offset()) < tensor.numel():
                return name, offset
        return None

    def _matrix_products(self, left: torch.Tensor, right: torch.Tensor) -> Iterator[Product]:
        for x, w in (left, right), (right.mT, left.mT):
            if storage_of(w) not in self._by_storage or not w.numel():
                continue
            if w.ndim == 2:
                pairs = [(x, w)]
            elif w.stride(0) == 0:  # one matrix for the whole batch
                pairs = [(x.flatten(0, 1), w[0])]
            else:
                pairs = list(zip(x, w, strict=True))
            for rows, matrix in pairs:
                if piece := self._piece(matrix):
                    yield Product(piece, rows, is_whole_result=right.ndim == 2 and w is right)

    def _piece(self, matrix: torch.Tensor) -> Piece | None:
        """`matrix` is (in, out)."""
        if (owner := self._owner(matrix)) and not self._weights[owner[0]].is_convolution:
            name, offset = owner
            width = self._weights[name].shape[-1]
            for inputs_axis, rows in (1, matrix.T), (0, matrix):
                if rows.is_contiguous() and rows.shape[1] == width and offset % width == 0:
                    return Piece(name, offset // width, offset // width + len(rows), inputs_axis)
        return None

    def _convolutions(self, x: torch.Tensor, w: torch.Tensor, _: Any, *settings: Any) -> Iterator[Product]:
        *geometry, groups = settings
        if not (owner := self._owner(w)):
            return
        name, weight = owner[0], self._weights[owner[0]]
        if w.shape == weight.shape and weight.inputs_axis is not None and (weight.inputs_axis or groups == 1):
            size, unfold = weight.rows // groups, partial(_patches, w.shape[2:], *geometry)
            for group, channels in enumerate(x.chunk(groups, dim=1)):
                piece = Piece(name, group * size, (group + 1) * size, weight.inputs_axis, is_convolution=True)
                yield Product(piece, channels, unfold)


def storage_of(tensor: torch.Tensor) -> int:
    """What a tensor has in common with its views, and with no other that is alive."""
    return storage_id(tensor) if tensor.layout == torch.strided else id(tensor)


def _patches(
    kernel: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    output_paddings: Sequence[int],
    x: torch.Tensor,
) -> torch.Tensor:
    """What the kernel covers at each place of the output, in the order of `Piece.view`."""
    for place, length in enumerate(kernel):
        # A setting that is the same for all axes may be given once.
        stride, padding, dilation, extra = (
            each[place % len(each)] for each in (strides, paddings, dilations, output_paddings)
        )
        x, span = x.movedim(2 + place, -1), dilation * (length - 1) + 1
        if is_transposed:  # a plain convolution of the input spread out, with the kernel reversed
            spread = x.new_zeros(*x.shape[:-1], (x.shape[-1] - 1) * stride + 1)
            spread[..., ::stride] = x
            x, stride, padding = spread, 1, span - 1 - padding
        x = torch.nn.functional.pad(x, (padding, padding + extra)).unfold(-1, span, stride)[..., ::dilation]
        x = (x.flip(-1) if is_transposed else x).movedim(-2, 2 + place)
    return x.movedim(1, -1).flatten(0, len(kernel)).flatten(1)
