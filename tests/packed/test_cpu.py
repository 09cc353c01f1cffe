"""What only the CPU kernels can get wrong: bounds, scratch memory, threads and processors."""

import multiprocessing
import os
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numba
import numpy as np
import pytest
import torch

import nmsparse as nm
from nmsparse import _cpu
from nmsparse._core.packed_operand import Packed
from nmsparse._core.scheme import Scheme
from nmsparse._cpu.packed import (
    batch_tiles,
    bfloat16_gemm,
    bfloat16_gemv,
    gemv,
    micro_kernels,
    nm_matmul,
    packing,
    tiled_matmul,
    torch_gemm,
    wrapped_matmul,
    wrapper_products,
)
from nmsparse._cpu.runtime import parallel, processor, threads
from nmsparse._cpu.runtime.simd import pointer
from nmsparse._dispatch import plans
from tests.cpu.guards import guarded, posix
from tests.devices import Host
from tests.kronecker.ks_cases import BF16, F16, F32, F64, VIEWS, far_apart
from tests.packed import routines
from tests.packed.cases import FEW, MANY, check_products, packed_on, sparse, whole_numbers, wrapped

CPU = Host("cpu")


@pytest.fixture
def guarded_scratch(monkeypatch):
    """Scratch memory of exactly the size asked for, full of NaN."""
    for module in parallel, packing:
        monkeypatch.setattr(module, "scratch", lambda size, threads=1: guarded(np.full(size, 0xFF, np.uint8)))


@pytest.fixture(params=["own", "widened", "amx"])
def route(request, monkeypatch):
    """bfloat16 by this processor's rule, as one without ``vdpbf16ps`` takes it, and as one with AMX does."""
    if request.param != "own" and not processor.HAS_BFLOAT16_DOT:
        pytest.skip("needs AVX-512 BF16")
    if request.param != "own":
        monkeypatch.setattr(processor, "HAS_BFLOAT16_DOT", request.param == "amx")
        monkeypatch.setattr(processor, "HAS_AMX", request.param == "amx")
        monkeypatch.setattr(nm_matmul, "serving_torch", lambda: True)
        monkeypatch.setattr(nm_matmul, "shares_torch_threads", lambda: True)
        monkeypatch.setattr(torch_gemm, "_PANEL_BYTES", 1 << 15)
    return request.param


@pytest.mark.parametrize(
    ("dot", "amx", "n", "batch", "kind", "expected"),
    [
        (True, False, 8, 8, "W", "bfloat16_gemv"),
        (True, False, 8, 8, "Wᵀ", "gemv"),
        (True, False, 8, 9, "Wᵀ", "bfloat16_gemm"),
        (True, False, 2, 127, "W", "bfloat16_gemm"),
        (True, False, 2, 128, "W", "tiled_matmul"),
        (True, False, 8, 40, "float32", "tiled_matmul"),
        (False, False, 8, 1, "W", "gemv"),
        (False, False, 8, 40, "W", "tiled_matmul"),
        (True, True, 8, 1, "W", "bfloat16_gemv"),
        (True, True, 8, 40, "W", "torch_gemm"),
        (True, True, 8, 40, "NumPy", "tiled_matmul"),
    ],
)
def test_the_rule_that_chooses_a_kernel(monkeypatch, dot, amx, n, batch, kind, expected):
    launched = []
    monkeypatch.setattr(processor, "HAS_BFLOAT16_DOT", dot)
    monkeypatch.setattr(processor, "HAS_AMX", amx)
    monkeypatch.setattr(nm_matmul, "shares_torch_threads", lambda: True)
    monkeypatch.setattr(bfloat16_gemm, "gemm_routine", lambda *_: 0)
    for module in batch_tiles, bfloat16_gemm, bfloat16_gemv, gemv, tiled_matmul, torch_gemm:
        monkeypatch.setattr(module, "parallel_for", lambda *_, name=module.__name__: launched.append(name))
    p = packed_on(CPU, *sparse((32, 32), n, 16, BF16), n, 16)
    x = torch.ones(batch, 32, dtype=torch.float32 if kind == "float32" else torch.bfloat16)
    nm.nm_matmul(np.ones(x.shape, BF16) if kind == "NumPy" else x, p.T if kind == "Wᵀ" else p)
    assert launched[-1] == f"nmsparse._cpu.packed.{expected}"


@posix
@pytest.mark.parametrize(
    ("shape", "n", "m"), [((150, 4301), 8, 16), ((2200, 135), 2, 4), ((301, 2100), 3, 7), ((1, 1), 1, 1)]
)
def test_bfloat16_across_the_edges_of_blocks(route, guarded_scratch, shape, n, m):
    w, mask = sparse(shape, n, m, BF16, full=0.9999)
    p = packed_on(CPU, w, mask, n, m, view=guarded)
    for batch, batch_last in (1, False), (6, True), (9, False), (35, True), (270, False):
        check_products(CPU, w, mask, p, batch, batch_last=batch_last, view=guarded)


@posix
@pytest.mark.parametrize(("dtype", "x_type"), [(BF16, F32), (F16, F16), (F32, F32)], ids=str)
@pytest.mark.parametrize("shape", [(3, 32), (4, 32), (150, 96), (70, 320)])
@pytest.mark.parametrize("m", [2, 4, 8, 16, 32])
def test_one_vector_meets_half_full_rows_and_others(guarded_scratch, dtype, x_type, shape, m):
    w, mask = sparse(shape, n := m // 2, m, dtype, full=1, transposable=False)
    for gaps in [], [(2, 0), (-1, -1)]:
        for row, group in gaps:
            w.reshape(len(w), -1, m)[row, group] = mask.reshape(len(w), -1, m)[row, group] = 0
        check_products(CPU, w, mask, packed_on(CPU, w, mask, n, m, False, guarded), 1, x_type, view=guarded)


@posix
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocks", "dtype"),
    [
        ((544, 320), (32, 64), F32),
        ((510, 273), (255, 91), F32),
        ((258, 514), (1, 257), F32),
        ((48, 20), (16, 5), F64),
        ((4, 32), (2, 16), BF16),
    ],
)
def test_wrappers_at_the_edges_of_items_and_of_memory(route, guarded_scratch, shape, blocks, dtype, at_end):
    case = wrapped(shape, blocks, dtype=dtype)
    for batch in 1, 5, 17, 140:
        case.check_products(CPU, batch, view=lambda array: guarded(array, at_end))


@pytest.mark.parametrize("dtype", [BF16, F32, F64], ids=str)
def test_a_launch_of_its_own_for_the_right_wrapper_changes_no_bit(monkeypatch, dtype):
    matrix, rng = wrapped((96, 160), (24, 32), dtype=dtype).on(CPU), np.random.default_rng(0)
    batches = [rng.standard_normal((batch, 160)).astype(dtype) for batch in (1, 3)]
    launches, launch = [], wrapper_products.parallel_for
    monkeypatch.setattr(processor, "HAS_BFLOAT16_DOT", False)
    monkeypatch.setattr(wrapper_products, "parallel_for", lambda *job: launches.append(launch(*job)))
    fused = [nm.nm_matmul(x, matrix).tobytes() for x in batches]
    assert not launches
    monkeypatch.setattr(wrapped_matmul, "REPEATED_TERMS", 0)
    plans.find_plan.cache_clear()
    assert [nm.nm_matmul(x, matrix).tobytes() for x in batches] == fused
    assert len(launches) == 2


@pytest.mark.parametrize("real", [numba.float32, numba.float64])
def test_a_tile_of_six_registers_stays_in_registers(real):
    """LLVM splits such a vector into scalars wherever a loop carries it, which is six times slower."""

    @numba.njit(_nrt=False)
    def run(at, width):
        values, masks = pointer(at, real), pointer(at, numba.int64)
        w_panel = micro_kernels.WeightPanel(width, width, values, width, width, masks)
        panel = batch_tiles.Panel(values, pointer(at, numba.uint8))
        micro_kernels.add_product(values, w_panel, panel, width, width > 0, real)

    run.compile((numba.int64, numba.int64))
    carried = {int(lanes) for lanes in re.findall(r"phi <(\d+) x", run.inspect_llvm(run.signatures[0]))}
    assert carried
    assert all(lanes.bit_count() == 1 for lanes in carried)


@pytest.mark.parametrize("batch", [1, MANY])
def test_a_nan_in_a_wrapped_core_reaches_only_the_outputs_of_its_block(batch):
    case = wrapped((20, 32), (5, 8))
    case.core[5, np.flatnonzero(case.mask[5])[0]] = np.nan
    y = nm.nm_matmul(np.ones((batch, 32), F32), case.on(CPU))
    assert (np.isnan(y) == (np.arange(20) // 5 == 1)).all()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_bfloat16_with_any_strides(route, view):
    w, mask = sparse((70, 130), 8, 16, BF16)
    for batch in 1, FEW, 17:
        check_products(CPU, w, mask, packed_on(CPU, w, mask, 8, 16, view=view), batch, view=view)


@pytest.mark.parametrize("batch", [2, 5, 20])
def test_a_bfloat16_nan_stays_in_its_vector_or_its_output(route, batch):
    w, mask = sparse((67, 131), 8, 16, BF16, full=1)
    row, column = np.argwhere(mask)[-1]
    w[row, column] = np.nan
    p = packed_on(CPU, w, mask, 8, 16)
    for matrix, output in (p, row), (p.T, column):
        x = whole_numbers((batch, matrix.shape[1]), BF16)
        x[1, 0] = np.nan
        clean = np.delete(nm.nm_matmul(x, matrix), 1, axis=0)
        assert (np.isnan(clean) == (np.arange(matrix.shape[0]) == output)).all()


@posix
@pytest.mark.parametrize("at_end", [False, True])
def test_arrays_that_touch_the_edge_of_their_memory(route, guarded_scratch, at_end):
    def view(array):
        return guarded(array, at_end)

    for dtype, shape, n, m in (BF16, (16, 64), 8, 16), (F32, (7, 45), 2, 3), (F64, (3, 8), 1, 4):
        w, mask = sparse(shape, n, m, dtype, full=1)
        p = packed_on(CPU, w, mask, n, m, view=view)
        assert (nm.pack(view(w), n, m, mask=view(mask), pad=True).to_dense() == p.to_dense()).all()
        for batch in 1, FEW, 17, MANY:
            check_products(CPU, w, mask, p, batch, view=view)


@posix
@pytest.mark.parametrize(
    ("route", "seed"), [*product(["own"], range(8)), *product(["widened", "amx"], [0, 4])], indirect=["route"]
)
def test_no_bitmap_takes_a_kernel_out_of_bounds(route, guarded_scratch, seed):
    rng = np.random.default_rng(seed)
    for _ in range(40):
        m = int(rng.choice([4, 16, 64, rng.integers(1, 65)]))
        n, dtype = int(rng.choice([1, rng.integers(1, m + 1)])), [BF16, F16, F32, F64][seed % 4]
        n, m = (2, 4) if rng.random() < 0.2 else (n, m)
        shape = tuple(int(rng.choice([m, 64, rng.integers(1, 1200 if axis else 300)])) for axis in (0, 1))
        w, mask = sparse(shape, n, m, dtype, full=1)
        values, bitmap = nm.reference.pack(w, n, m, mask=mask)
        noise = rng.integers(0, 256, bitmap.shape, np.uint8)
        # The last kind keeps each row's count of bits, which is what lets a kernel read the row in place.
        kinds = (
            noise,
            noise | 255,
            bitmap ^ noise * (rng.random(bitmap.shape) < 0.01),
            np.sort(bitmap, axis=1),
        )
        values, bitmap, w = (guarded(array, seed < 4) for array in (values, kinds[rng.integers(4)], w))
        packed, batch = (
            Packed(values, bitmap, shape[1], Scheme(n, m, True)),
            int(rng.choice([1, 5, 20, 140, 260])),
        )
        dy, x = (guarded(whole_numbers((batch, size), dtype), seed < 4) for size in shape)
        routines.nm_matmul(_cpu, x, packed, dy, False)
        routines.nm_matmul(_cpu, dy, packed, x, True)
        _cpu.nm_unpack(packed, w)
        routines.nm_weight_grad(_cpu, x, dy, packed)

        bits = np.unpackbits(bitmap, axis=1, bitorder="little")
        kept = bits[:, : shape[1]].astype(bool)
        assert _cpu.nm_check(packed) == (nm.is_transposable(kept, n, m) and bits.sum() == kept.sum())
        assert _cpu.nm_pack(np.zeros_like(w), guarded(kept, seed < 4), packed)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("budget", [1, 1 << 20])
def test_a_batch_in_several_chunks(monkeypatch, dtype, budget):
    monkeypatch.setattr(batch_tiles, "_CHUNK_BYTES", budget)
    w, mask = sparse((40, 200), 2, 4, dtype)
    assert len(batch_tiles.chunks_of(2500, 200, 4)) > 1
    check_products(CPU, w, mask, packed_on(CPU, w, mask, 2, 4), 2500)


def test_offsets_beyond_32_bits(route, tmp_path):
    names = (tmp_path / str(number) for number in range(100))

    def spread(array):
        return far_apart(array, next(names))

    w, mask = sparse((3, 64), 8, 16, BF16, full=1)
    p = packed_on(CPU, w, mask, 8, 16, view=spread)
    assert (nm.pack(spread(w), 8, 16, mask=spread(mask), pad=True).to_dense() == p.to_dense()).all()
    for batch in FEW, 17:
        check_products(CPU, w, mask, p, batch, view=spread)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_scratch_memory_does_not_grow_with_the_batch(monkeypatch, dtype):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    w, mask = sparse((1024, 1024), n := 1 if dtype == F32 else 4, 16, dtype)
    p = packed_on(CPU, w, mask, n, 16)

    def peak(batch):
        x = np.broadcast_to(dtype.type(1), (batch, 1024))
        tracemalloc.start()
        size = nm.nm_matmul(x, p).nbytes
        forward = tracemalloc.get_traced_memory()[1] - size
        tracemalloc.reset_peak()
        nm.nm_matmul_grad(x, p, x, need_dx=False)
        backward = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return max(forward, backward)

    peak(2048)  # It compiles, and allocates the scratch that the thread keeps.
    assert peak(MANY) < 2 * w.size
    assert peak(20480) < 1.05 * peak(2048 if dtype == F32 else 4096)  # dw is summed in float32.


def results():
    plans.find_plan.cache_clear()  # A plan is cut for a number of threads.
    rng = np.random.default_rng(0)
    _, mask = sparse((528, 1040), 8, 16)
    p = nm.pack(mask * rng.standard_normal(mask.shape, F32), 8, 16)
    found, half = [p.values, p.to_dense()], nm.NMMatrix(p.values.astype(BF16), p.bitmap, p.shape, 8, 16)
    whole = wrapped((528, 1040), (24, 16)).on(CPU)
    for batch in 1, 6, 40, MANY:
        y = nm.nm_matmul(x := rng.standard_normal((batch, 1040), F32), p)
        found += nm.nm_matmul(x, whole), nm.nm_matmul(y, whole.T)
        found += y, *nm.nm_matmul_grad(x, p, y)
        found += nm.nm_matmul(x.astype(BF16), half), nm.nm_matmul(y.astype(BF16), half.T)
    return [array.tobytes() for array in found]


@pytest.fixture
def torch_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(("ours", "pytorchs"), [(7, 1), (2, 3), (7, 3)])
def test_the_bits_do_not_depend_on_the_threads(route, monkeypatch, torch_threads, ours, pytorchs):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    alone = results()
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", ours)
    torch_threads(pytorchs)
    assert results() == alone


@pytest.mark.skipif(not parallel.shares_torch_threads(), reason="PyTorch's threads cannot be shared here")
def test_pytorchs_threads_do_the_work_where_it_has_several(monkeypatch, torch_threads):
    pooled = []
    monkeypatch.setattr(parallel, "run_in_parts", lambda *job: pooled.append(threads.run_in_parts(*job)))
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    for count in 2, 1:
        torch_threads(count)
        results()
        assert bool(pooled) == (count == 1)


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_python_threads_and_a_child_forked_after_pytorchs_threads_have_run(monkeypatch, torch_threads):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    torch_threads(2)
    first = results()
    with ThreadPoolExecutor(3) as pool:
        assert all(found == first for found in pool.map(lambda _: results(), range(3)))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(results).get(timeout=120) == first


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_pytorchs_threads_are_left_alone_where_a_fork_cannot_be_seen(monkeypatch, torch_threads):
    """Under gVisor every process has the flags 0, and a forked one would wait for threads that are gone."""
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    torch_threads(2)
    first = results()
    monkeypatch.setattr(parallel.Path, "read_bytes", lambda path: b"7 (python) R 1 7 7 0 0 0 0 0")
    assert parallel._find_openmp.__wrapped__() is None
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(results).get(timeout=120) == first


def run_checks(checks, prelude="", **variables):
    program = f"{prelude}\nfrom tests.packed import other_processor\nother_processor.main()"
    command = [sys.executable, "-c", program, *checks]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def run_for(name, features, *checks):
    return run_checks(checks, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


@pytest.mark.skipif(processor.HAS_BFLOAT16_DOT or not processor.HAS_AVX2, reason="needs AVX2 without BF16")
def test_avx512_by_its_twins():
    found = run_checks(["registers", "products", "kronecker"], "import tests.cpu.avx512_twins")
    assert found == ["True", "True"]


@pytest.mark.skipif(not processor.HAS_AVX512, reason="the other tests run on AVX2 or less")
def test_avx2():
    assert run_for("haswell", "+avx2,+f16c,+fma", "registers", "products", "kronecker") == ["True", "False"]


def test_a_processor_with_no_extensions_and_arm():
    assert run_for("generic", "", "registers", "arm") == ["False", "False"]
