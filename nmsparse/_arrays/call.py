"""The arguments of one public call as NumPy or CuPy arrays, and its results as the caller's type."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, Self

import numpy as np
from array_api_compat import is_cupy_array, is_jax_array

from . import cuda, dlpack, tensors
from .devices import HOST, NUMPY_LIKE, common_device
from .dtypes import Array
from .tensors import is_tensor


def borrow(**named: Array) -> "Call":
    """For a ``with`` block: the arguments as arrays of one device, with it and the caller's stream current.

    ``None`` stays ``None``. An argument named ``out`` is one that the call will write to.
    """
    device, out = common_device(named), named.get("out")
    if out is not None:
        _prepare_output(out)
    return Call(named) if device == HOST else CudaCall(named, device)


def swap_axes(array: Array, first: int, second: int) -> Array:
    """Swap two axes; the result is a view if the array's type has views."""
    if hasattr(array, "swapaxes"):
        return array.swapaxes(first, second)
    with borrow(array=array) as call:
        return call.arrays[0].swapaxes(first, second)


class Call:
    """A call on host memory. ``arrays`` share the caller's memory, and belong to the module ``xp``."""

    xp: ModuleType = np
    on_gpu = False

    def __init__(self, named: Mapping[str, Array]) -> None:
        self.arrays: tuple[Array, ...] = tuple(map(_view_on_host, named, named.values()))
        self.like = next(iter(named.values()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        pass

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """A contiguous array for a result, allocated where :meth:`give` has the least to do."""
        return np.empty(shape, dtype)

    def give(self, result: Array) -> Array:
        """Return a fresh array from ``xp`` as the type of the call's first argument."""
        if result is None or type(result) is type(self.like):
            return result
        if is_tensor(type(self.like)):
            return self._give_to_torch(result)
        return self._give_to_jax(result) if is_jax_array(self.like) else result

    def _give_to_torch(self, result: Array) -> Array:
        return tensors.from_host(result)

    def _give_to_jax(self, result: Array) -> Array:
        import jax

        return jax.device_put(result, next(iter(self.like.devices())))


class CudaCall(Call):
    """A call on a GPU. If any argument is PyTorch's, so are the stream and the allocator."""

    on_gpu = True

    def __init__(self, named: Mapping[str, Array], device: int) -> None:
        self.xp = cuda.import_cupy(next(iter(named)))
        self.like = next(iter(named.values()))
        self._named, self._device = named, device
        self._has_tensors = self._has_cupy = self._has_others = False
        for value in named.values():
            if is_tensor(type(value)):
                self._has_tensors = True
            elif is_cupy_array(value):
                self._has_cupy = True
            elif value is not None:
                self._has_others = True
        self._allocator: Any = None
        self._results: list[Array] = []

    def __enter__(self) -> Self:
        handle = tensors.current_stream(self._device) if self._has_tensors else None
        self._stream = cuda.OnStream(self.xp, self._device, handle, self._has_cupy)
        self._stream.__enter__()
        try:
            self.arrays = tuple(map(self._view, self._named, self._named.values()))
            if self._has_tensors:
                self._allocator = self.xp.cuda.using_allocator(cuda.pytorch_allocator(self.xp, self._device))
                self._allocator.__enter__()
        except BaseException:
            self._stream.__exit__()
            raise
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        try:
            if self._allocator is not None:
                self._allocator.__exit__(None, None, None)
            if self._has_others:  # Their producer frees memory in the order of a stream that we cannot see.
                self.xp.cuda.get_current_stream().synchronize()
        finally:
            self._stream.__exit__()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        if not self._has_tensors:
            return self.xp.empty(shape, dtype)
        array = self.xp.ndarray(shape, dtype, cuda.pytorch_memory(self.xp, self._device, shape, dtype))
        self._results.append(array)
        return array

    def _view(self, name: str, value: Array) -> Array:
        if self._has_tensors and is_tensor(type(value)):
            return tensors.view_on_gpu(self.xp, name, value, self._device)
        return value if value is None or is_cupy_array(value) else dlpack.view_on_gpu(self.xp, name, value)

    def _give_to_torch(self, result: Array) -> Array:
        for array in self._results:
            if array is result:
                return result.data.mem.tensor
        return cuda.as_tensor(result)

    def _give_to_jax(self, result: Array) -> Array:
        import jax

        # XLA lets go of foreign memory while its kernels may still read it, and CuPy would then reuse it.
        return jax.numpy.array(jax.dlpack.from_dlpack(result), copy=True).block_until_ready()


def _prepare_output(out: Array) -> None:
    if is_tensor(type(out)):
        tensors.prepare_output(out)
    elif is_jax_array(out) or isinstance(out, list | tuple):
        raise TypeError(
            f"out must be a mutable array, got {type(out).__name__}; leave it out and use the result"
        )


def _view_on_host(name: str, value: Array) -> Array:
    if value is None or (type(value) is np.ndarray and value.dtype.isnative):
        return value
    if is_tensor(type(value)):
        return tensors.view_on_host(name, value)
    if not isinstance(value, NUMPY_LIKE):
        return dlpack.view_on_host(name, value)
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0)")
    array = np.asarray(value)
    if name == "out" and not array.dtype.isnative:
        raise TypeError(f"out must have native byte order, got dtype {array.dtype}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
