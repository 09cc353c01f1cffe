"""A float32 tensor that is read only if it is used, and is widened only where it is used."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from ...torch._compat import make_wrapper_subclass, tree_map_only
from ...torch._state import widen

_SLICE_VALUES = 1 << 22

_aten = torch.ops.aten


class Deferred(torch.Tensor):
    """Stands for `widen(read(), device)`.

    A vision tower is never read, and a large vocabulary's embedding and head stay in their stored type.
    """

    read: Callable[[], torch.Tensor]

    def __new__(
        cls, read: Callable[[], torch.Tensor], like: torch.Tensor, device: torch.device
    ) -> "Deferred":
        deferred = make_wrapper_subclass(cls, like.shape, dtype=torch.float32, device=device)
        deferred.read = cache(read)
        return deferred

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, last = args[0], args[-1]
        if func is _aten.t.default:
            return cls(lambda: first.read().T, torch.empty(first.shape[::-1], device="meta"), first.device)
        if func is _aten.embedding.default:
            table = first.read()
            return widen(func(table, args[1].to(table.device)), first.device)
        if func is _aten.mm.default and not isinstance(first, cls):
            return _product(first, last.read())
        args, kwargs = tree_map_only(cls, lambda each: widen(each.read(), each.device), (args, kwargs or {}))
        return func(*args, **kwargs)


def _product(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    if (matrix.dtype, matrix.device) == (x.dtype, x.device):
        return x @ matrix
    product, step = x.new_empty(len(x), matrix.shape[1]), max(1, _SLICE_VALUES // len(matrix))
    for start in range(0, matrix.shape[1], step):
        product[:, start : start + step] = x @ widen(matrix[:, start : start + step], x.device)
    return product
