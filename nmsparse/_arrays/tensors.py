"""PyTorch's tensors, read by their address.

DLPack costs several times as much, and hands out a null pointer for a tensor that has no memory of its own.
``Tensor.numpy`` would forbid the storage ever to be resized, which FSDP needs.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .dtypes import BFLOAT16, COMPLEXES, REALS, Array, bfloat16

_DTYPE_NAMES = frozenset(map(str, (*REALS, *COMPLEXES)))


class _Layout(NamedTuple):
    """A tensor as NumPy and CuPy describe it. Strides and span are in bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]
    span: int


class _HostMemory(ctypes.c_char * sys.maxsize):  # type: ignore[misc]
    """A buffer from any address on, which keeps the ``storage`` there alive."""

    __slots__ = ("storage",)


class _NoPlainMemory(TypeError, ValueError):
    """A ValueError too, which is what callers catch for a tensor on the wrong device, such as meta."""


def _is_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


is_tensor: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_tensor)
"""Whether a type is a tensor's. A remembered answer costs no Python frame."""


def is_on_host(name: str, tensor: Array) -> bool:
    """False for a CUDA device. A class or a device that keeps the values anywhere else is refused."""
    if _is_stand_in(tensor.__class__):
        raise _no_plain_memory(name, f"is a {type(tensor).__name__}")
    if tensor.is_cpu:
        return True
    if tensor.is_cuda:
        return False
    if tensor.is_meta:
        raise _no_plain_memory(name, "is on the device meta")
    raise ValueError(f"{name} is on the device {tensor.device}; move it to the CPU or a CUDA device")


def prepare_output(out: Array) -> None:
    """Refuse a tensor that cannot simply be overwritten, and tell autograd of the write."""
    if _is_read_only(type(out)):
        raise ValueError("out is read-only; pass a writable array")
    if out.requires_grad or out.is_neg() or out.is_conj():
        raise ValueError(
            "out must be a plain tensor, not one that requires grad or is lazily negated or conjugated"
        )
    sys.modules["torch"].autograd.graph.increment_version(out)


def view_on_host(name: str, tensor: Array) -> np.ndarray:
    """A NumPy array on the tensor's memory."""
    storage, address, (shape, dtype, strides, span) = _locate(name, tensor)
    if not span:
        return np.empty(shape, dtype)
    memory = _HostMemory.from_address(address)
    memory.storage = storage
    return np.ndarray(shape, dtype, memory, 0, strides)


def view_on_gpu(cupy: ModuleType, name: str, tensor: Array, device: int) -> Array:
    """A CuPy array on the tensor's memory."""
    storage, address, (shape, dtype, strides, span) = _locate(name, tensor)
    memory = cupy.cuda.UnownedMemory(address, span, storage, device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def from_host(array: np.ndarray) -> Array:
    """A tensor on a NumPy array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.kind == "V":  # bfloat16, which PyTorch does not take from NumPy
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def empty_on_gpu(shape: tuple[int, ...], dtype: Any, device: int) -> Array:
    """A tensor from PyTorch's allocator, for a NumPy dtype."""
    return sys.modules["torch"].empty(shape, dtype=_torch_dtype(dtype), device=_gpu(device))


def on_storage_of(owner: Array, array: Array) -> Array:
    """A CuPy array that lies within a tensor's memory, as a tensor on the same storage."""
    offset, *strides = (
        step // array.itemsize for step in (array.data.ptr - owner.data_ptr(), *array.strides)
    )
    tensor = owner.new_empty(0, dtype=_torch_dtype(array.dtype))
    return tensor.set_(owner.untyped_storage(), offset, array.shape, strides)


def current_stream(device: int) -> int:
    """The handle of PyTorch's current stream, as its own compiled code gets it: with no ``Stream`` object."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(device)


def _locate(name: str, tensor: Array) -> tuple[Any, int, _Layout]:
    """A tensor's storage, first address and layout, if that storage really holds all its values."""
    try:
        if tensor.is_neg() or tensor.is_conj():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        start, layout = storage.data_ptr(), _layout(tensor.dtype, tensor.shape, tensor.stride())
    except RuntimeError as error:
        raise _no_plain_memory(name, "is sparse, nested or inside a transform") from error
    if layout is None:
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to a 16-, 32- or 64-bit float")
    if layout.span and not (start and address + layout.span <= start + storage.nbytes()):
        raise _no_plain_memory(name, "has a storage that was freed, shrunk or never allocated")
    return storage, address, layout


@functools.lru_cache(maxsize=1024)
def _layout(torch_dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> _Layout | None:
    """None for a dtype that no function takes."""
    name = str(torch_dtype).removeprefix("torch.")
    if name not in _DTYPE_NAMES:
        return None
    dtype = bfloat16() if name == BFLOAT16 else np.dtype(name)
    shape, strides = tuple(map(int, shape)), tuple(stride * dtype.itemsize for stride in strides)
    last = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return _Layout(shape, dtype, strides, 0 if 0 in shape else last + dtype.itemsize)


@functools.cache
def _gpu(device: int) -> Any:
    return sys.modules["torch"].device("cuda", device)


@functools.cache
def _torch_dtype(dtype: Any) -> Any:
    return getattr(sys.modules["torch"], np.dtype(dtype).name)


@functools.lru_cache(maxsize=64)
def _is_stand_in(kind: Any) -> bool:
    """Whether a subclass redefines the operators, as DTensor and fake tensors do, or has no values yet."""
    torch = sys.modules["torch"]
    lazy = issubclass(kind, torch.nn.parameter.UninitializedTensorMixin)
    return lazy or not (kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or _is_read_only(kind))


def _is_read_only(kind: Any) -> bool:
    """Whether this is our own layers' weight, which gets plain memory when asked for its address."""
    return getattr(kind, "is_nmsparse_weight", False)


def _no_plain_memory(name: str, reason: str) -> TypeError:
    return _NoPlainMemory(
        f"{name} {reason}, so its values are not in plain memory; pass an ordinary dense tensor "
        "(from full_tensor() for a DTensor, to_dense() for a sparse one)"
    )
