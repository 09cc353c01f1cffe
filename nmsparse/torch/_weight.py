"""The ``.weight`` of a layer that stores no dense matrix: computed when used, and refusing every write."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._compat import (
    DisableTorchFunctionSubclass,
    is_alias_of,
    is_in_place,
    make_wrapper_subclass,
    only_read_in_graph,
    schema_of,
    tree_leaves,
    tree_map,
    tree_map_only,
    version_of,
)

WRITE_ERROR = (
    "the .weight of an nmsparse layer is computed from its parameters, so a change to it would be lost; "
    "change the parameters (such as .factors or .values), or take a copy with .clone()"
)

_PROPERTIES = ("dtype", "shape", "ndim", "device", "layout", "requires_grad", "is_cpu", "is_cuda", "is_meta")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__")
_DESCRIPTIONS = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES] + [getattr(Tensor, name) for name in _METHODS]
)
_OPERATIONS = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul")
# The hooks change no number, but a layer would not notice them either.
_WRITES = {"__set__", "__setitem__", "register_hook", "register_post_accumulate_grad_hook"}
_WRITES |= {f"__i{operation}__" for operation in _OPERATIONS}


def _refuse_write(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    name, targets = getattr(func, "__name__", ""), [kwargs.get("out")]
    if name in _WRITES or is_in_place(name) or kwargs.get("inplace"):
        targets.append(args[0] if args else kwargs.get("tensor"))
    if any(isinstance(each, ReadOnly) for each in tree_leaves(targets)):
        raise RuntimeError(WRITE_ERROR)


class ReadOnly(Tensor):
    """A tensor that raises when it, or a view of it, is written to. What is computed from it is ordinary."""

    is_nmsparse_weight = True  # The array functions read such a tensor, and refuse to write it.
    _plain: Tensor

    def plain(self) -> Tensor:
        return self._plain

    def __dlpack__(self, *args: Any, **options: Any) -> Any:
        """Most libraries ignore DLPack's read-only flag, so only a copy is exported."""
        if not options.get("copy"):
            raise BufferError(WRITE_ERROR)
        return self.plain().__dlpack__(*args, **options)

    @property
    def __cuda_array_interface__(self) -> Any:
        raise (BufferError if self.is_cuda else AttributeError)(WRITE_ERROR)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        _refuse_write(func, args, kwargs or {})
        sources: list[tuple[Tensor, int]] = []

        def unwrap(tensor: ReadOnly) -> Tensor:
            plain = tensor.plain()
            sources.append((plain, version_of(plain)))
            return plain

        def protect(result: Any) -> Any:
            if isinstance(result, np.ndarray) and result.base is not None:
                result.flags.writeable = False
            elif isinstance(result, Tensor) and any(is_alias_of(result, t) for t, _ in sources):
                return read_only(result)
            return result

        args, kwargs = tree_map_only(ReadOnly, unwrap, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if any(version_of(tensor) != version for tensor, version in sources):
            raise RuntimeError(WRITE_ERROR)
        return tree_map(protect, result)


class LazyWeight(ReadOnly):
    """``matrix(*weights)``, which is computed once something needs more than its shape, dtype or device."""

    @staticmethod
    def __new__(cls, shape: tuple[int, int], matrix: Callable[..., Tensor], weights: Sequence[Tensor]) -> Any:
        self = make_wrapper_subclass(cls, shape, dtype=weights[0].dtype, device=weights[0].device)
        vars(self).update(matrix=matrix, weights=weights, _plain=None)
        return self

    def plain(self) -> Tensor:
        if self._plain is None:
            # An inference tensor would have no version counter to show a write.
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                self._plain = self.matrix(*self.weights)
        return self._plain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIPTIONS:
            with DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Serve C++ code, which passes by ``__torch_function__``."""
        first = schema_of(func).arguments[0].alias_info
        if first and first.is_write and isinstance(args[0], cls):
            raise RuntimeError(WRITE_ERROR)
        args, kwargs = tree_map_only(cls, lambda w: w.matrix(*w.weights).detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Deferred(torch.autograd.Function):
    """Puts a lazy weight in the graph, for a parent that hands it to an autograd function of its own."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, int], matrix: Callable[..., Tensor], *weights: Tensor) -> Tensor:
        ctx.matrix, ctx.weights = matrix, weights
        return LazyWeight(shape, matrix, weights)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        _, gradients = torch.autograd.functional.vjp(
            ctx.matrix, ctx.weights, gradient, create_graph=torch.is_grad_enabled()
        )
        return None, None, *gradients


def lazy_weight(shape: tuple[int, int], matrix: Callable[..., Tensor], weights: Sequence[Tensor]) -> Tensor:
    """A read-only, differentiable stand-in for ``matrix(*weights)``."""
    if torch.is_grad_enabled() and any(w.requires_grad for w in weights):
        return _Deferred.apply(shape, matrix, *weights)
    return LazyWeight(shape, matrix, weights)


def read_only(matrix: Tensor) -> Tensor:
    """A stand-in for a matrix that is already computed, or recorded by a trace."""
    if torch.compiler.is_dynamo_compiling():
        return only_read_in_graph(matrix, f"{WRITE_ERROR}. Compiled code can only read it", ReadOnly)
    if type(matrix) is Tensor:
        weight = matrix.as_subclass(ReadOnly)
    else:  # A fake tensor cannot change its class.
        weight = LazyWeight(matrix.shape, torch.clone, [matrix])
    weight._plain = matrix
    return weight
