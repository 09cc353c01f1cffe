"""The product with a transposable 2:4 matrix on Sparse Tensor Cores."""

import functools
import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._compat import cslt_compress, version_of
from . import cusparselt
from .autograd import operator

# What PyTorch's SparseSemiStructuredTensorCUSPARSELT asks of the sides of half-precision operands.
SPARSE_MULTIPLE, DENSE_MULTIPLE = 16, 8
FIRST_CAPABILITY = (8, 0)
# Estimates. Published on an H100: 1.5× dense for three sides of 4096, and 0.75× for three of 1024.
MIN_PRODUCTS, MIN_SIDE = 4096**3, 1024
MIN_VECTORS_TO_COMPRESS = 4096
"""With fewer, compressing the weight takes longer than the sparse product saves."""

_compressed: WeakKeyDictionary[nn.Module, tuple[Any, list[Any]]] = WeakKeyDictionary()


def is_eligible(x: Tensor) -> bool:
    return x.is_cuda and x.dtype in (torch.float16, torch.bfloat16)


def gains(vectors: int, w: Tensor, is_compressed: bool) -> bool:
    """Whether the product is large enough to beat the dense one."""
    fewest = MIN_SIDE if is_compressed else MIN_VECTORS_TO_COMPRESS
    return vectors >= fewest and min(w.shape) >= MIN_SIDE and vectors * w.numel() >= MIN_PRODUCTS


@functools.cache
def has_tensor_cores(device: torch.device) -> bool:
    return (
        torch.backends.cusparselt.is_available()
        and torch.cuda.get_device_capability(device) >= FIRST_CAPABILITY
    )


def kept_compressed(layer: nn.Module, w: Tensor, sources: tuple[Tensor, ...], both: bool) -> list[Any]:
    """The compressed w and, if ``both``, wᵀ: kept until an optimiser steps or ``sources`` change."""
    if not has_tensor_cores(w.device):
        return [None, None]
    _forget_at_every_step()
    state = w.dtype, [(t.data_ptr(), version_of(t)) for t in sources]
    if layer not in _compressed or _compressed[layer][0] != state:
        _compressed[layer] = state, [_compress(w), None]
    pair = _compressed[layer][1]
    if both and pair[1] is None:
        pair[1] = _compress(w.T)
    return pair


def forget(layer: nn.Module) -> None:
    _compressed.pop(layer, None)


@functools.cache
def _forget_at_every_step() -> None:
    """Fused optimisers and FSDP2 change a weight without changing its version."""
    register_optimizer_step_post_hook(lambda *_: _compressed.clear())


def _compress(w: Tensor) -> Tensor:
    return cslt_compress(_padded(w.detach(), SPARSE_MULTIPLE))


def _multiply(x: Tensor, w: Tensor, compressed: Tensor | None = None, turned: Tensor | None = None) -> Tensor:
    """x·wᵀ for matrices, where both w and wᵀ are 2:4 sparse. Either may come compressed."""
    if not has_tensor_cores(x.device):
        warnings.warn(
            "2:4 layers run as masked dense products: Sparse Tensor Cores need compute capability 8.0 and a "
            "PyTorch built with cuSPARSELt",
            stacklevel=1,
        )
        return x @ w.T
    if x.numel() == 0:
        return x.new_zeros(len(x), len(w))
    rows = len(w) + -len(w) % SPARSE_MULTIPLE
    y = cusparselt.multiply(
        _compress(w) if compressed is None else compressed, rows, _padded(x, DENSE_MULTIPLE)
    )
    return y[: len(x), : len(w)].contiguous()


def _padded(matrix: Tensor, row_multiple: int) -> Tensor:
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % SPARSE_MULTIPLE
    return (F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, *ctx.compressed = inputs
    ctx.save_for_backward(x, w)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, w), (need_dx, need_dw, *others) = ctx.saved_tensors, ctx.needs_input_grad
    dx = sparse_matmul(dy, w.T, *reversed(ctx.compressed)) if need_dx else None
    return dx, dy.T @ x if need_dw else None, *(None for _ in others)


sparse_matmul = operator(
    "sparse_matmul", "(Tensor x, Tensor w, Tensor? compressed=None, Tensor? turned=None) -> Tensor", _multiply
)
sparse_matmul.register_fake(lambda x, w, *_: x.new_empty(x.shape[0], w.shape[0]))
sparse_matmul.register_autograd(_differentiate, setup_context=_save)
