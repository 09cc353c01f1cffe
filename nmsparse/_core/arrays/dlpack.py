"""Views of JAX's arrays, and of any other producer's, over DLPack."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from .dtypes import Array, bfloat16

# DLDataTypeCode in dlpack.h.
_UINT, _BFLOAT = 1, 4


def view_on_host(name: str, value: Array) -> np.ndarray:
    """A NumPy array on the producer's memory."""
    producer = _Inspected(value)
    with explained(name):
        array = np.from_dlpack(producer)
        if array.size and not producer.address:  # NumPy has put fresh memory in its place.
            raise BufferError("it has no memory of its own")
    return array.view(bfloat16()) if producer.retagged else array


def view_on_gpu(cupy: ModuleType, name: str, value: Array) -> Array:
    """A CuPy array on the producer's memory, ready for work on the current stream."""
    with explained(name):
        array = cupy.from_dlpack(value)
        if array.size and not array.data.ptr:
            raise BufferError("it has no memory of its own")
    return array


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a producer's refusal into an error that names the argument."""
    try:
        yield
    except (BufferError, RuntimeError, NotImplementedError) as error:
        raise TypeError(
            f"{name} cannot be read over DLPack ({error}); pass a dense array of a 16-, 32- or 64-bit float "
            "or an integer dtype, on one device"
        ) from error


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


class _Inspected:
    """A DLPack producer that notes the address, and relabels bfloat16, which NumPy refuses, as uint16."""

    def __init__(self, producer: Array) -> None:
        self.producer = producer
        self.address, self.retagged = None, False

    def __dlpack_device__(self) -> Any:
        return self.producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        versioned = name == b"dltensor_versioned"
        head = _VersionedHead.from_address(address).tensor if versioned else _TensorHead.from_address(address)
        self.address = head.data
        if (head.code, head.bits) == (_BFLOAT, 16):
            head.code, self.retagged = _UINT, True
        return capsule
