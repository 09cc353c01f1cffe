"""Any framework's arrays in, the caller's type out: the only module that knows DLPack and streams."""

import ctypes
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from array_api_compat import is_cupy_array, is_jax_array, is_torch_array

Array: TypeAlias = Any
"""A NumPy, CuPy, PyTorch or JAX array, or anything else with ``__dlpack__``."""

# Importing ml_dtypes can take a second, so bfloat16 goes by its name, which a dtype compares equal to.
BFLOAT16 = "bfloat16"
FLOATS: tuple[np.dtype | str, ...] = (np.dtype("float16"), BFLOAT16, np.dtype("float32"), np.dtype("float64"))
INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
REALS: tuple[np.dtype | str, ...] = (*FLOATS, *INTEGERS, np.dtype(bool))

# DLDeviceType and DLDataTypeCode in dlpack.h.
_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_UINT, _BFLOAT = 1, 4
_HOST = -1  # in place of a CUDA device number

_INSTALL_CUPY = "pip install 'nmsparse[cuda13]' (or 'nmsparse[cuda12]' for a CUDA 12 driver)"


@dataclass(frozen=True)
class Call:
    """The arguments of one public call, as NumPy or CuPy arrays that share the caller's memory."""

    arrays: tuple[Array, ...]
    xp: ModuleType
    on_gpu: bool
    like: Array
    tensors: Mapping[int, Array] = field(default_factory=dict)
    """By address, the PyTorch tensors that hold what CuPy allocated during the call."""

    def give(self, result: Array) -> Array:
        """Return a fresh array from ``xp`` as the type of the call's first argument."""
        if result is None:
            return None
        if is_torch_array(self.like):
            return self._give_to_torch(result)
        return self._give_to_jax(result) if is_jax_array(self.like) else result

    def _give_to_jax(self, result: Array) -> Array:
        import jax

        if not self.on_gpu:
            return jax.device_put(result, next(iter(self.like.devices())))
        # XLA lets go of foreign memory while its kernels may still read it, and CuPy would then reuse it.
        view = jax.dlpack.from_dlpack(result)
        return jax.numpy.array(view, copy=True).block_until_ready()

    def _give_to_torch(self, result: Array) -> Array:
        import torch

        if not self.on_gpu:
            if result.dtype == BFLOAT16:
                return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
            return torch.from_numpy(result)
        owner = self.tensors.get(result.data.mem.ptr) if result.size else None
        if owner is None:
            return torch.from_dlpack(result)
        # Over DLPack, PyTorch would not know its own memory, which record_stream and CUDA graphs rely on.
        offset, *strides = (
            step // result.itemsize for step in (result.data.ptr - owner.data_ptr(), *result.strides)
        )
        tensor = owner.new_empty(0, dtype=getattr(torch, result.dtype.name))
        return tensor.set_(owner.untyped_storage(), offset, result.shape, strides)


@contextmanager
def borrow(**named: Array) -> Iterator[Call]:
    """View the arguments as arrays of one device, with that device and the caller's stream current.

    ``None`` stays ``None``. An argument named ``out`` is one that the call will write to.
    """
    given = {name: value for name, value in named.items() if value is not None}
    like = next(iter(named.values()))
    device = _common_device(given or named)
    out = given.get("out")
    if out is not None:
        _prepare_output(out)
    if device == _HOST:
        yield Call(tuple(_view_on_host(name, value) for name, value in named.items()), np, False, like)
        return
    cupy = _import_cupy(next(iter(given)))
    with _caller_context(cupy, device, given.values()) as tensors:
        arrays = tuple(_view_on_gpu(cupy, name, value) for name, value in named.items())
        yield Call(arrays, cupy, True, like, tensors)
        if not all(is_cupy_array(value) or is_torch_array(value) for value in given.values()):
            # This producer frees memory in the order of a stream that we cannot see.
            cupy.cuda.get_current_stream().synchronize()


def bfloat16() -> np.dtype:
    """The dtype that NumPy and CuPy use for bfloat16."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def check_dtype(name: str, array: Array, allowed: Collection[np.dtype | str]) -> None:
    """Refuse a missing array, or one whose dtype is not among ``allowed``."""
    if array is None:
        raise TypeError(f"{name} must be an array, got None")
    if array.dtype not in allowed:
        choices = ", ".join(map(str, allowed))
        raise TypeError(f"{name} has dtype {array.dtype}; convert it to one of: {choices}")


def check_writable(out: Array, inputs: dict[str, Array]) -> None:
    """Refuse a borrowed ``out`` that cannot be written, or that shares memory with itself or an input."""
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    span = out.itemsize
    for stride, length in sorted(
        (abs(stride), length) for stride, length in zip(out.strides, out.shape, strict=True)
    ):
        if out.size and length > 1 and stride < span:
            raise ValueError(
                f"out's entries may overlap each other (strides {out.strides}); pass a plain array"
            )
        span += stride * (length - 1)
    for name, array in inputs.items():
        if _may_overlap(out, array):
            raise ValueError(f"out overlaps {name}; pass a separate array, or leave out unset")


def swap_axes(array: Array, first: int, second: int) -> Array:
    """Swap two axes; the result is a view if the array's type has views."""
    if hasattr(array, "swapaxes"):
        return array.swapaxes(first, second)
    with borrow(array=array) as call:
        return call.arrays[0].swapaxes(first, second)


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


def _import_cupy(name: str) -> ModuleType:
    problem = cuda_problem()
    if problem:
        raise RuntimeError(f"{name} is in CUDA memory, but {problem}")
    import cupy

    return cupy


def _common_device(named: dict[str, Array]) -> int:
    devices = {name: _device(name, value) for name, value in named.items()}
    if len(set(devices.values())) > 1:
        places = ", ".join(
            f"{name} is on {'the CPU' if d == _HOST else f'cuda:{d}'}" for name, d in devices.items()
        )
        raise ValueError(f"{places}; move them to one device")
    return next(iter(devices.values()))


def _device(name: str, value: Array) -> int:
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        return _HOST
    if is_cupy_array(value):
        return int(value.device.id)
    if is_torch_array(value):
        if value.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on the device {value.device}; move it to the CPU or a CUDA device")
        return _HOST if value.is_cpu else int(value.device.index)
    if is_jax_array(value) and isinstance(value, sys.modules["jax"].core.Tracer):
        raise TypeError(
            f"{name} is being traced and holds no data; use nmsparse.jax under jit, vmap and grad"
        )
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(
            f"{name} must be an array (NumPy, CuPy, PyTorch, JAX or any with __dlpack__), "
            f"got {type(value).__name__}"
        )
    with _explained(name):
        kind, index = value.__dlpack_device__()
    if kind in (_CPU, _CUDA_HOST):
        return _HOST
    if kind in (_CUDA, _CUDA_MANAGED):
        return int(index)
    raise ValueError(f"{name} is on DLPack device type {int(kind)}; move it to the CPU or a CUDA device")


def _may_overlap(first: Array, second: Array) -> bool:
    if not (first.size and second.size):
        return False
    effort: Any = 100_000  # Past this many steps of an exact test, NumPy assumes an overlap.
    return np.may_share_memory(_addresses(first), _addresses(second), max_work=effort)


def _addresses(array: Array) -> np.ndarray:
    """A NumPy array at the same addresses. It must not be read, but an overlap test does not read it."""
    if isinstance(array, np.ndarray):
        return array
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}"}
    return np.asarray(
        SimpleNamespace(__array_interface__={"version": 3, "data": (array.data.ptr, True), **layout})
    )


def _prepare_output(out: Array) -> None:
    if is_jax_array(out) or isinstance(out, list | tuple):
        raise TypeError(
            f"out must be a mutable array, got {type(out).__name__}; leave it out and use the result"
        )
    if is_torch_array(out):
        import torch

        if out.requires_grad or out.is_neg():
            raise ValueError("out must be a plain tensor, not one that requires grad or is lazily negated")
        torch.autograd.graph.increment_version(out)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, NotImplementedError) as error:
        raise TypeError(
            f"{name} cannot be read over DLPack ({error}); pass a dense array of a 16-, 32- or 64-bit float "
            "or an integer dtype, on one device"
        ) from error


def _exportable(value: Array) -> Array:
    """PyTorch refuses to export a tensor that requires grad, and exports a lazy negation unnegated."""
    return value.detach().resolve_neg() if is_torch_array(value) else value


def _view_on_host(name: str, value: Array) -> Array:
    if value is None:
        return None
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0)")
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        array = np.asarray(value)
        if array.dtype.isnative:
            return array
        if name == "out":
            raise TypeError(f"out must have native byte order, got dtype {array.dtype}")
        return array.astype(array.dtype.newbyteorder("="))
    producer = _BfloatAsInteger(_exportable(value))
    with _explained(name):
        array = np.from_dlpack(producer)
    return array.view(bfloat16()) if producer.retagged else array


def _view_on_gpu(cupy: ModuleType, name: str, value: Array) -> Array:
    if value is None or is_cupy_array(value):
        return value
    with _explained(name):
        return cupy.from_dlpack(_exportable(value))


@contextmanager
def _caller_context(
    cupy: ModuleType, device: int, values: Collection[Array]
) -> Iterator[Mapping[int, Array]]:
    """Make the caller's device, stream and allocator CuPy's, and yield ``Call.tensors``."""
    tensors: WeakValueDictionary[int, Array] = WeakValueDictionary()
    with ExitStack() as stack:
        stack.enter_context(cupy.cuda.Device(device))
        if any(map(is_torch_array, values)):
            import torch

            def allocate(size: int) -> Any:
                owner = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device))
                tensors[owner.data_ptr()] = owner
                return cupy.cuda.MemoryPointer(
                    cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, device), 0
                )

            stack.enter_context(torch.cuda.device(device))
            own = cupy.cuda.get_current_stream()
            stream = stack.enter_context(cupy.cuda.Stream.from_external(torch.cuda.current_stream(device)))
            if any(map(is_cupy_array, values)):
                stack.enter_context(_ordered_within(own, stream))
            # A second memory pool would compete with PyTorch's, and CUDA graphs would not own its memory.
            stack.enter_context(cupy.cuda.using_allocator(allocate))
        yield tensors


@contextmanager
def _ordered_within(outer: Any, inner: Any) -> Iterator[None]:
    """Order the work on one stream after what another holds now, and before what it gets later."""
    if outer.ptr == inner.ptr:
        yield
        return
    inner.wait_event(outer.record())
    try:
        yield
    finally:
        outer.wait_event(inner.record())


class _TensorHead(ctypes.Structure):
    """The leading fields of ``DLTensor``."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _VersionedHead(ctypes.Structure):
    """The leading fields of ``DLManagedTensorVersioned``."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _TensorHead),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _BfloatAsInteger:
    """A DLPack producer that relabels bfloat16, which NumPy refuses, as uint16."""

    def __init__(self, producer: Array) -> None:
        self.producer = producer
        self.retagged = False

    def __dlpack_device__(self) -> Any:
        return self.producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        versioned = name == b"dltensor_versioned"
        head = _VersionedHead.from_address(address).tensor if versioned else _TensorHead.from_address(address)
        if (head.code, head.bits) == (_BFLOAT, 16):
            head.code, self.retagged = _UINT, True
        return capsule
