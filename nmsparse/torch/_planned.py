"""Remembering what an array function found out about a layer's operands, so that it is asked once."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _arrays, _backends
from .._arrays.tensors import from_host

MAX_PLANS = 4096
"""A layer needs one for each shape of its input."""

# From address 1 on, since NumPy takes a buffer at 0 for none.
_ALL_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(1))


class _Plan(NamedTuple):
    """The back end's operands. x and y are matrices, and x reaches ``span`` values beyond its offset."""

    x_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    span: int
    dtype: np.dtype
    matrix: Any
    y_shape: tuple[int, ...]
    result_shape: tuple[int, ...] | None  # if it differs
    give: Callable[[np.ndarray], Tensor]


class Planned:
    """The product ``checked(x, weights, *constants)``, whose first ``fixed`` constants are tensors.

    ``checked`` makes every check, and sets up a GPU's stream. Once it has accepted some parameters in host
    memory, a call with the same addresses and layouts needs neither, and goes to the back end's function
    ``name``. That takes ``matrix(arrays, *other_constants)``. A plan holds no memory and copies no value.
    """

    def __init__(
        self, checked: Callable[..., Tensor], name: str, matrix: Callable[..., Any], fixed: int = 0
    ) -> None:
        self._checked, self._name, self._matrix, self._fixed = checked, name, matrix, fixed
        self._plans: dict[Any, _Plan | None] = {}

    def __call__(self, x: Tensor, weights: Sequence[Tensor], *constants: Any) -> Tensor:
        # Other weights are mostly temporaries, whose addresses do not recur.
        if not (x.is_cpu and weights and type(weights[0]) is nn.Parameter):
            return self._checked(x, weights, *constants)
        tensors, settings = (*weights, *constants[: self._fixed]), constants[self._fixed :]
        try:
            # A storage can be freed or shrunk under a tensor, as FSDP2 does.
            places = [
                (t.data_ptr(), t.untyped_storage().nbytes(), t.dtype, t.shape, t.stride(), t.is_neg())
                for t in tensors
            ]
            key, address = (x.dtype, x.shape, x.stride(), x.is_neg(), settings, *places), x.data_ptr()
        except RuntimeError:  # A tensor is sparse or nested.
            return self._checked(x, weights, *constants)
        plan = self._plans.get(key)
        if plan and address:
            x_shape, x_strides, span, dtype, matrix, y_shape, result_shape, give = plan
            if (x.storage_offset() + span) * dtype.itemsize <= x.untyped_storage().nbytes():
                vectors = np.ndarray(x_shape, dtype, _ALL_MEMORY, address - 1, x_strides)
                y = np.empty(y_shape, dtype)
                getattr(_backends.select(False), self._name)(vectors, matrix, y, False)
                return give(y if result_shape is None else y.reshape(result_shape))
        result = self._checked(x, weights, *constants)
        if key not in self._plans:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[key] = self._plan(x, tensors, settings, tuple(result.shape))
        return result

    def _plan(
        self, x: Tensor, tensors: Sequence[Tensor], settings: Any, shape: tuple[int, ...]
    ) -> _Plan | None:
        """None unless the back end can read the operands where they lie."""
        if any(t.is_neg() or not t.numel() for t in (x, *tensors)):
            return None
        with _arrays.borrow(x=x, **{str(i): t for i, t in enumerate(tensors)}) as call:
            whole, *arrays = call.arrays
        vectors = whole.reshape(-1, whole.shape[-1])
        if not np.may_share_memory(vectors, whole):
            return None
        span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
        views = [
            np.ndarray(a.shape, a.dtype, _ALL_MEMORY, t.data_ptr() - 1, a.strides)
            for a, t in zip(arrays, tensors, strict=True)
        ]
        matrix, y_shape = self._matrix(views, *settings), (len(vectors), shape[-1])
        give = from_host if x.dtype == torch.bfloat16 else torch.from_numpy
        result = y_shape, None if shape == y_shape else shape, give
        return _Plan(vectors.shape, vectors.strides, span, vectors.dtype, matrix, *result)
