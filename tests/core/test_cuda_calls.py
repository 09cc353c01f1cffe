"""A call on a GPU with real CuPy arrays, over host memory and a driver that only records what it is asked."""

import types

import cupy
import numpy as np
import pytest
import torch

from nmsparse._core import arrays
from nmsparse._core.arrays import call as call_module
from nmsparse._core.arrays import cuda, pytorch
from nmsparse._cpu.runtime import threads
from tests.core.test_arrays import OnDevice, W, as_jax

DEVICE, PYTORCHS_STREAM = 1, 7


@pytest.fixture
def driver(monkeypatch):
    """Every argument counts as on ``DEVICE``, and CuPy starts on device 0 with the stream 3."""
    state = types.SimpleNamespace(device=0, events=[])

    class Stream:
        """It has no ``with``, which would undo a caller's ``use()``."""

        def __init__(self, ptr):
            self.ptr = ptr

        @classmethod
        def from_external(cls, stream):
            return cls(stream.__cuda_stream__()[1])

        def use(self):
            state.stream = self
            return self

        def record(self):
            return self.ptr

        def wait_event(self, event):
            state.events.append(f"{self.ptr} after {event}")

        def synchronize(self):
            state.events.append(f"wait for {self.ptr}")

    state.own = Stream(3).use()
    stubbed, stubbed_cuda = types.ModuleType("cupy"), types.ModuleType("cupy.cuda")
    vars(stubbed_cuda).update(vars(cupy.cuda), Stream=Stream, get_current_stream=lambda: state.stream)
    stubbed_cuda.runtime = types.SimpleNamespace(
        getDevice=lambda: state.device, setDevice=lambda device: setattr(state, "device", device)
    )
    vars(stubbed).update(vars(cupy), cuda=stubbed_cuda, from_dlpack=lambda value: cupy_array())
    monkeypatch.setattr(cuda, "import_cupy", lambda name: stubbed)
    monkeypatch.setattr(call_module, "common_device", lambda named: DEVICE)
    monkeypatch.setattr(pytorch, "current_stream", lambda device: PYTORCHS_STREAM)
    monkeypatch.setattr(pytorch, "_gpu", lambda device: "cpu")
    return state


def cupy_array():
    memory = cupy.cuda.UnownedMemory(W.ctypes.data, W.nbytes, W, DEVICE)
    return cupy.ndarray(W.shape, W.dtype, cupy.cuda.MemoryPointer(memory, 0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_tensor_is_viewed_in_place(driver, dtype):
    tensor = torch.tensor(W, dtype=dtype)[1:, ::2].T
    with arrays.borrow(w=tensor) as call:
        (view,) = call.arrays
    assert (view.data.ptr, view.data.device_id, view.shape) == (tensor.data_ptr(), DEVICE, tensor.shape)
    assert view.strides == tuple(stride * tensor.itemsize for stride in tensor.stride())
    assert f"torch.{view.dtype}" == str(dtype)


def test_pytorchs_stream_is_current_and_the_callers_comes_back(driver):
    with arrays.borrow(w=torch.ones(2)):
        assert (driver.device, driver.stream.ptr) == (DEVICE, PYTORCHS_STREAM)
    assert (driver.device, driver.stream, driver.events) == (0, driver.own, [])


@pytest.mark.parametrize("refused", [True, False], ids=["an argument", "the body"])
def test_all_is_restored_after_an_error(driver, refused):
    allocator, w = cupy.cuda.get_allocator(), torch.ones(2)
    with pytest.raises(TypeError), arrays.borrow(w=w.to_sparse() if refused else w):
        raise TypeError
    assert (driver.device, driver.stream, cupy.cuda.get_allocator()) == (0, driver.own, allocator)


@pytest.mark.parametrize(
    ("own", "expected"), [(3, ["7 after 3", "launch", "3 after 7"]), (PYTORCHS_STREAM, ["launch"])]
)
def test_two_frameworks_streams_wait_for_each_other(driver, own, expected):
    driver.own.ptr = own
    with arrays.borrow(x=cupy_array(), w=torch.ones(2)):
        driver.events.append("launch")
    assert driver.events == expected


def test_an_unknown_producers_memory_outlives_the_kernels(driver):
    with arrays.borrow(w=OnDevice(2)):
        driver.events.append(f"launch on {driver.device}")
    assert (driver.events, driver.device) == (["launch on 1", "wait for 3"], 0)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3)])
def test_a_result_is_a_tensor_from_pytorchs_allocator(driver, shape):
    with arrays.borrow(w=torch.ones(2)) as call:
        result = call.empty(shape, arrays.bfloat16())
        tensor = call.give(result)
    assert (tensor.shape, tensor.dtype, tensor.data_ptr()) == (shape, torch.bfloat16, result.data.ptr)
    assert tensor.untyped_storage().resizable()


def test_a_view_of_what_cupy_allocated_comes_back_on_pytorchs_storage(driver):
    with arrays.borrow(w=torch.ones(2)) as call:
        result = call.xp.empty((6, 4), arrays.bfloat16())
        owner = result.data.mem.tensor
        owner.view(torch.bfloat16).copy_(torch.arange(24))
        tensor = call.give(result[:3, 2:].T)
    assert tensor.tolist() == [[2, 6, 10], [3, 7, 11]]
    assert tensor.untyped_storage() is owner.untyped_storage()


def test_jax_gets_its_own_copy_of_a_result_in_cupys_memory(driver):
    result = threads.aligned_zeros((64,), np.dtype("f4"))  # Aligned, so that JAX could share it.
    with arrays.borrow(w=as_jax(W, "float32")) as call:
        given = call.give(result)
    result[:] = 1
    assert not given.any()


@pytest.mark.gpu
def test_a_callers_use_of_a_stream_survives_a_call_on_another():
    own = cupy.cuda.Stream().use()
    try:
        with torch.cuda.stream(torch.cuda.Stream()), arrays.borrow(w=torch.ones(2, device="cuda")):
            assert cupy.cuda.get_current_stream().ptr == torch.cuda.current_stream().cuda_stream
        assert cupy.cuda.get_current_stream() is own
    finally:
        cupy.cuda.Stream.null.use()
