"""The places where a test body can run, and how its arrays get there and back."""

import functools

import numpy as np
from numpy.lib.array_utils import byte_bounds

ALIGNMENT = 256


class Host:
    """The CPU kernels or the emulator, which both take NumPy arrays as they are."""

    def __init__(self, name):
        self.name = name

    def put(self, array):
        return array

    def get(self, array):
        return np.asarray(array)


class Gpu:
    name = "gpu"

    def put(self, array):
        """Copy a NumPy array to the GPU with the same dtype, strides and alignment."""
        import cupy

        if array.size == 0:
            return cupy.empty(array.shape, array.dtype)
        low, high = byte_bounds(array)
        start = low - low % ALIGNMENT
        staged = np.full(high - start, 0xFF, np.uint8)
        offset = array.ctypes.data - start
        np.ndarray(array.shape, array.dtype, staged, offset, array.strides)[...] = array
        memory = cupy.asarray(staged)
        return cupy.ndarray(array.shape, array.dtype, memory.data + offset, array.strides)

    def get(self, array):
        return array.get()


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):  # CuPy's error for a missing driver is a RuntimeError
        return False
