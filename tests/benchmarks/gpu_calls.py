"""The host's share of a CUDA mask or product, in units of ``nn.Linear(64, 64)`` on one row on the CPU.

On a GPU the calls are real, and nothing waits for them. Without one, the arrays are still CuPy's, and what
would reach the driver returns at once. A launch ends when CuPy has packed its arguments, by an exception
whose cost is counted too.
"""

import contextlib
from functools import partial

import cupy
import numpy as np
import pytest
import torch

import nmsparse as nm
from nmsparse._cuda.runtime import driver
from tests.benchmarks import calls
from tests.cuda import driverless

ROOM_BYTES = 1 << 20
NO_FUNCTION, REFUSED = cupy.cuda.Function.__new__(cupy.cuda.Function), ...


@contextlib.contextmanager
def no_driver():
    """CuPy's pool is compiled code that needs the driver, so every allocation gets the same memory."""
    room = driverless.allocate(ROOM_BYTES)
    repeat = driver.repeat
    with pytest.MonkeyPatch.context() as patch, cupy.cuda.using_allocator(lambda size: room):
        driverless.install(patch)
        patch.setattr(driver, "_load", lambda kernel, device: pack_arguments)
        patch.setattr(driver, "repeat", repeat)
        yield


def pack_arguments(grid, block, args, *, shared_mem):
    """CuPy's own launch, up to one more argument, which it refuses just before it would call the driver."""
    try:
        NO_FUNCTION(grid, block, (*args, REFUSED), shared_mem, driverless.STREAM)
    except TypeError as error:
        assert "ellipsis" in str(error)  # noqa: PT017 (no earlier argument was refused)


def table(bench, to_cupy, name):
    """The masks are not checked for NaN, which would wait for the GPU."""
    x, w, factor = (to_cupy(bench.normal(*shape)) for shape in [(1, 64), (16, 16), (8, 8, 8, 1)])
    values, bitmap = (
        to_cupy(torch.zeros(64, 8, dtype=dtype, device=bench.device))
        for dtype in (torch.float32, torch.uint8)
    )
    p = nm.NMMatrix(values, bitmap, (64, 64), 2, 16)
    return {
        f"transposable_mask, {name}": (partial(nm.transposable_mask, w, 8, 16, check_finite=False), True),
        f"ks_matmul, {name}": (partial(nm.ks_matmul, x, factor), True),
        f"nm_matmul, {name}": (partial(nm.nm_matmul, x, p), True),
        f"ks_matmul_grad, {name}": (partial(nm.ks_matmul_grad, x, factor, x), False),
    }


def run(bench):
    def to_cupy(tensor):
        return cupy.asarray(tensor) if bench.on_gpu else driverless.DEVICE.put(np.asarray(tensor))

    with contextlib.nullcontext() if bench.on_gpu else no_driver(), torch.no_grad():
        rows = table(bench, to_cupy, "CuPy") | table(bench, lambda tensor: tensor, "CUDA tensors")
        calls.compare(bench, rows, partial(torch.nn.Linear(64, 64), torch.ones(1, 64)))
