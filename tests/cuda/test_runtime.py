"""The CuPy side of the CUDA runtime layer, with stand-ins only where CuPy would need a driver."""

import ctypes
import functools
import re
import types
from pathlib import Path

import cupy
import numpy as np
import pytest
from cupy._core._scalar import CScalar
from cupy._core.core import compile_with_cache
from cupy.cuda import compiler
from packaging.version import Version

from nmsparse._core import arrays
from nmsparse._core.arrays.cuda import use_allocator
from nmsparse._cuda.runtime import driver, ptx_check
from tests.cuda import test_packed_compiled
from tests.kronecker.ks_cases import BF16, case


class Card:
    """Has the attributes that CuPy's ``Device`` would find."""

    compute_capability = "90"

    def __init__(self, device):
        names = [name for name in dir(cupy.cuda.runtime) if name.startswith("cudaDevAttr")]
        self.attributes = {name.removeprefix("cudaDevAttr"): 100_000 for name in names}


class Function:
    shared_size_bytes = 1000

    def __init__(self, cubin, symbol):
        self.cubin, self.symbol = cubin, symbol

    def __call__(self, grid, block, args, *, shared_mem):
        self.launched = grid, block, args, shared_mem


class Module(cupy.cuda.Module):
    """Loading is all that needs the driver."""

    def load(self, cubin):
        self.cubin = cubin


@pytest.fixture
def functions(monkeypatch, tmp_path):
    """Compile by the call that ``RawModule`` makes, cache in ``tmp_path``, and collect the functions."""
    loaded = []

    def raw_module(*, code, options, name_expressions):
        module = compile_with_cache(
            code, options, arch="90", prepend_cupy_headers=False, name_expressions=name_expressions
        )
        functions = {name: Function(module.cubin, symbol) for name, symbol in module.mapping.items()}
        loaded.extend(functions.values())
        return types.SimpleNamespace(get_function=functions.__getitem__)

    disk_cache = type(compiler._kernel_cache_backend)(str(tmp_path))
    monkeypatch.setattr(compiler, "_kernel_cache_backend", disk_cache)
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin"))
    monkeypatch.setattr(compiler.function, "Module", Module)
    monkeypatch.setattr(cupy, "RawModule", raw_module)
    monkeypatch.setattr(cupy.cuda, "Device", Card)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    monkeypatch.setattr(ptx_check, "require", lambda device: None)
    for name in ("_load", "_compile", "_limits"):
        monkeypatch.setattr(driver, name, functools.cache(getattr(driver, name).__wrapped__))
    return loaded


def test_a_kernel_is_compiled_once_and_launched_with_plain_values(functions):
    (launch,) = case((2, 64, 64, 1), BF16, 10).launches()
    view = launch.args[1]
    for _ in range(2):
        driver.launch(launch.kernel, 7, 256, [None, view, np.int32(3)], shared=512)
    (function,) = functions
    grid, block, (null, struct, number), shared = function.launched
    assert (grid, block, shared) == ((7,), (256,), 512)
    assert (null, number.dtype, number) == (None, np.int32, 3)
    assert (type(struct), struct.tobytes()) == (np.void, view.tobytes())
    assert function.max_dynamic_shared_size_bytes == 99_000

    room = arrays.Layout.contiguous((4,), BF16)
    prepared = driver.prepare(launch.kernel, 7, 256, [room, view, None, room, np.int32(3)], shared=512)
    for addresses in (1 << 40, 512), (256, 1 << 47):
        driver.repeat(prepared, addresses)
        *shape, (first, struct, null, second, number), shared = function.launched
        assert (shape, shared, struct.tobytes(), number) == ([(7,), (256,)], 512, view.tobytes(), 3)
        assert [(p.dtype, p) for p in (first, second)] == [(np.uint64, at) for at in addresses]
        assert (type(struct), null) == (np.void, None)


def test_cupy_passes_a_copy_of_each_structs_bytes():
    packed = test_packed_compiled.product_launches(test_packed_compiled.matrix(BF16), 1)
    launches = [*packed, *case((2, 64, 64, 1), BF16, 10).launches()]
    structs = [arg.copy() for launch in launches for arg in launch.args if type(arg) is np.void]
    assert {struct.nbytes for struct in structs} == {8, 16, 20, 40, 64}
    for struct in structs:
        argument, wanted = CScalar(struct), struct.tobytes()
        struct[0] += 1
        assert ctypes.string_at(argument.ptr, struct.nbytes) == wanted != struct.tobytes()


def test_each_device_loads_its_own_kernel(functions, monkeypatch):
    kernel = driver.kernel("partial_sums.cu", "add_partials", BF16, 256, 1)
    driver.launch(kernel, 1, 256, [])
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 1)
    driver.launch(kernel, 1, 256, [])
    assert len(functions) == 2


@pytest.mark.usefixtures("functions")
def test_a_card_before_ampere_is_refused(monkeypatch):
    monkeypatch.setattr(Card, "compute_capability", "75")
    with pytest.raises(RuntimeError, match=r"capability 7\.5.*needs 8\.0"):
        driver.limits()


@pytest.mark.parametrize("memory", [cupy.cuda.memory, None], ids=["private", "public"])
def test_the_allocator_is_set_with_or_without_cupys_private_names(memory):
    cuda = types.SimpleNamespace(memory=memory, using_allocator=cupy.cuda.using_allocator)
    former = cupy.cuda.get_allocator()
    restore = use_allocator(types.SimpleNamespace(cuda=cuda), bytearray)
    inside = cupy.cuda.get_allocator()
    restore()
    assert (inside, cupy.cuda.get_allocator()) == (bytearray, former)


def test_the_oldest_cupy_allowed_keeps_templates_in_its_disk_cache():
    floors = re.findall(r"cupy-cuda1\dx>=(\S+)", Path(__file__).parents[2].joinpath("setup.cfg").read_text())
    assert len(floors) == 3
    assert all(Version(floor) >= Version("14.2") for floor in floors)


def test_a_later_process_finds_a_kernel_on_disk(functions, monkeypatch):
    kernel = driver.kernel("partial_sums.cu", "add_partials", BF16, 256, 1)
    driver.load(kernel)
    driver._load.cache_clear()
    driver._compile.cache_clear()
    monkeypatch.delattr(compiler, "_compile_using_nvrtc_no_warning")
    driver.load(kernel)
    compiled, found = functions
    assert compiled.symbol.encode() in compiled.cubin
    assert (found.cubin, found.symbol) == (compiled.cubin, compiled.symbol)


def test_each_header_is_pasted_in_once():
    text = driver.source("ks_forward.cu")
    assert '#include "' not in text
    assert text.count("constexpr int WARP =") == 1
