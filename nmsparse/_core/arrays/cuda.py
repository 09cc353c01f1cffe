"""Finding CuPy, and making the caller's device, stream and allocator its own for the length of a call."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from . import pytorch
from .dtypes import Array

_INSTALL_CUPY = "pip install 'nmsparse[cuda13]' (or 'nmsparse[cuda12]' for a CUDA 12 driver)"
_working: set[ModuleType] = set()  # CuPy, once it has reached a GPU


def cuda_problem() -> str | None:
    """Say why CUDA kernels cannot run here, or return None if they can."""
    try:
        import cupy
    except ImportError:
        return f"CuPy is not installed: {_INSTALL_CUPY}"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        return (
            f"CuPy cannot reach a GPU ({error}): install an NVIDIA driver that supports CuPy's CUDA version"
        )
    return None


def import_cupy(name: str) -> ModuleType:
    """CuPy, or an error that says what to install for the argument ``name``."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and cupy in _working:
        return cupy
    if problem := cuda_problem():
        raise RuntimeError(f"{name} is in CUDA memory, but {problem}")
    _working.add(sys.modules["cupy"])
    return sys.modules["cupy"]


class OnStream:
    """Inside, CuPy works on this device, and on the stream with this handle if there is one.

    With ``ordered``, that work comes after what CuPy's own stream holds, and before what it gets later.
    """

    __slots__ = ("cuda", "device", "handle", "ordered", "outer_device", "outer_stream")

    def __init__(self, cupy: ModuleType, device: int, handle: int | None, ordered: bool = False) -> None:
        self.cuda, self.device, self.handle, self.ordered = cupy.cuda, device, handle, ordered
        self.outer_stream: Any = None

    def __enter__(self) -> None:
        self.outer_device = self.cuda.runtime.getDevice()
        if self.outer_device != self.device:
            self.cuda.runtime.setDevice(self.device)
        try:
            if self.handle is not None:
                self._switch_stream(self.handle)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            if self.outer_stream is not None:
                inner = self.cuda.get_current_stream()
                self.outer_stream.use()
                if self.ordered:
                    self.outer_stream.wait_event(inner.record())
        finally:
            if self.outer_device != self.device:
                self.cuda.runtime.setDevice(self.outer_device)

    def _switch_stream(self, handle: int) -> None:
        outer = self.cuda.get_current_stream()
        if outer.ptr != handle:
            # A `with` block would end on the stream of the block around it, and so undo a caller's `use()`.
            inner = _external_stream(self.cuda, self.device, handle).use()
            self.outer_stream = outer
            if self.ordered:
                inner.wait_event(outer.record())


@functools.lru_cache(maxsize=256)
def _external_stream(cuda: ModuleType, device: int, handle: int) -> Any:
    """``device`` is the current one. The protocol's pair is (version, handle)."""
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def pytorch_memory(cupy: ModuleType, device: int, shape: tuple[int, ...], dtype: Any) -> Any:
    """A CuPy pointer to a new tensor, which stays at hand as ``pointer.mem.tensor``."""
    tensor = pytorch.empty_on_gpu(shape, dtype, device)
    memory = _tensor_memory(cupy)(tensor.data_ptr(), tensor.nbytes, None, device)
    memory.tensor = tensor
    return cupy.cuda.MemoryPointer(memory, 0)


@functools.cache
def pytorch_allocator(cupy: ModuleType, device: int) -> Callable[[int], Any]:
    """For CuPy's arrays. A second pool would compete with PyTorch's, and CUDA graphs would not own it."""
    return lambda size: pytorch_memory(cupy, device, (size,), np.uint8)


def use_allocator(cupy: ModuleType, allocator: Any) -> Callable[[], None]:
    """Set this thread's allocator, and return a function that restores the former one.

    Only here does the package use CuPy's private names, which 14.2 and 14.3 have. They only save time.
    """
    memory = cupy.cuda.memory
    try:
        former, set_allocator = memory._get_thread_local_allocator(), memory._set_thread_local_allocator
    except AttributeError:
        stack = contextlib.ExitStack()
        stack.enter_context(cupy.cuda.using_allocator(allocator))
        return stack.close
    set_allocator(allocator)
    return functools.partial(set_allocator, former)


@functools.cache
def _tensor_memory(cupy: ModuleType) -> type:
    return type("TensorMemory", (cupy.cuda.UnownedMemory,), {"__slots__": ("tensor",)})


def as_tensor(array: Array) -> Array:
    """A CuPy array as a tensor."""
    owner = getattr(array.data.mem, "tensor", None) if array.size else None
    # Over DLPack, PyTorch would not know its own memory, which record_stream and CUDA graphs rely on.
    return sys.modules["torch"].from_dlpack(array) if owner is None else pytorch.on_storage_of(owner, array)
