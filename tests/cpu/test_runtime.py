"""Threads, forks and memory of the CPU back end."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numba
import numpy as np
import pytest

import nmsparse as nm
from nmsparse._cpu.ks import components, ks_forward, ks_grad
from nmsparse._cpu.runtime import records, threads
from tests.kronecker.ks_cases import Case, expected
from tests.masks.mask_cases import weights

W = weights("gaussian", (2048, 256))
CHAIN = nm.KSChain([weights("gaussian", pattern) for pattern in nm.monarch_patterns(256, 256)])


def results():
    dx, dws = CHAIN.grad(W, W[::-1])
    arrays = (
        nm.transposable_mask(W, 8, 16),
        nm.tsenor(W[:256], 8, 16),
        nm.nm_mask(W, 2, 4),
        CHAIN.apply(W),
        dx,
        *dws,
    )
    return [array.tobytes() for array in arrays]


@pytest.mark.parametrize("count", [1, 3, 7])
def test_the_bits_do_not_depend_on_the_thread_count(monkeypatch, count):
    first = results()
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", count)
    assert results() == first


def test_eight_python_threads():
    first = results()
    with ThreadPoolExecutor(8) as pool:
        assert all(found == first for found in pool.map(lambda _: results(), range(16)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child():
    first = results()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(results).get(timeout=120) == first


def test_an_interrupt_during_the_last_wait_still_waits():
    attempts = []

    def acquire():
        attempts.append("wait")
        if len(attempts) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads._take_through_interrupts([types.SimpleNamespace(acquire=acquire)])
    assert len(attempts) == 2


def test_a_workers_error_reaches_the_caller_and_the_pool_goes_on(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    caller = threading.get_ident()

    def work(start, stop):
        if threading.get_ident() != caller:
            started.set()
            raise MemoryError
        started.wait(60)

    for _ in range(2):
        started = threading.Event()
        with pytest.raises(MemoryError):
            threads.run_in_parts(work, 1000, 1e9)


def test_the_caller_works_alone_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    monkeypatch.setattr(threads, "_workers", [])
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert sum(threads.run_in_parts(lambda start, stop: stop - start, 1000, 1e9)) == 1000


def test_an_interrupt_waits_for_running_parts_and_starts_no_more(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    started, finished, caller = threading.Event(), [], threading.get_ident()

    def work(start, stop):
        if threading.get_ident() == caller:
            started.wait(60)
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.2)
        finished.append(start)

    with pytest.raises(KeyboardInterrupt):
        threads.run_in_parts(work, 1000, 1e12)
    assert 1 <= len(finished) < 100


def peak_beyond_results(call):
    call()
    tracemalloc.start()
    try:
        kept = call()
        return tracemalloc.get_traced_memory()[1] - sum(array.nbytes for array in kept)
    finally:
        tracemalloc.stop()


def test_no_copy_of_the_input_is_made(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 1)
    x = np.tile(W, (8, 2)).astype(np.float16)[1:, ::2]
    chain = nm.KSChain([w.astype(np.float16) for w in CHAIN.factors])
    for call in (
        lambda: [nm.transposable_mask(x.T, 8, 16, pad=True)],
        lambda: [nm.nm_mask(x, 2, 4)],
        lambda: [chain.apply(x)],
        lambda: [chain @ x.T],
        lambda: chain.grad(x, x)[:1],
    ):
        assert peak_beyond_results(call) < x.nbytes / 8


def test_a_long_butterfly_takes_memory_in_proportion_and_frees_it():
    chain = nm.KSChain([np.full(pattern, 0.5, "f4") for pattern in nm.butterfly_patterns(2**18)])
    x, weight_bytes = np.ones((1, 2**18), "f4"), sum(w.nbytes for w in chain.factors)
    CHAIN.grad(W[:1], CHAIN.apply(W[:64])[:1])  # Compiles.
    tracemalloc.start()
    try:
        assert (chain.grad(x, chain.apply(x))[0] == 1).all()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * weight_bytes
    assert kept < weight_bytes / 4


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(components, "MAX_TILE_BYTES", 0)
    monkeypatch.setattr(components, "TILE_BYTES", 4096)
    for module, choose in (ks_forward, "_choose_product"), (ks_grad, "_choose_gradient"):
        monkeypatch.setattr(module, choose, getattr(module, choose).__wrapped__)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("batch", "batch_last"), [(1, False), (70, False), (70, True)])
def test_a_chain_in_halves_and_interleaved_sets(little_memory, batch, batch_last, dtype):
    patterns = (1, 3, 2, 48), (2, 2, 2, 24), (4, 4, 3, 6), (12, 6, 5, 1)
    assert components.needs_halving(patterns[::-1], 4, batch_last)
    x, factors, dy = Case(patterns, np.dtype(dtype), batch, batch_last).arrays()
    chain, (y, dx, dws) = nm.KSChain(factors), expected(x, factors, dy, batch_last)
    assert (chain.apply(x, batch_last=batch_last) == y.astype(dtype)).all()
    for needs in [True] * 5, [False, True, *[False] * 3], [*[False] * 4, True], [True, True, *[False] * 3]:
        found_dx, found_dws = chain.grad(x, dy, batch_last=batch_last, need_dx=needs[0], need_dw=needs[1:])
        for need, found, wanted in zip(needs, [found_dx, *found_dws], [dx, *dws], strict=True):
            assert (found == wanted.astype(dtype)).all() if need else found is None


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_later_process_compiles_nothing_even_while_it_exits():
    nm.transposable_mask(W, 8, 16)
    code = """
import atexit, numpy as np, nmsparse as nm
from nmsparse._cpu.masks import exact
w = np.ones((2048, 256), "f4")
nm.transposable_mask(w, 8, 16)
compiled = exact._exact_range.stats.cache_misses
atexit.register(lambda: print(nm.transposable_mask(w, 8, 16).mean(), len(compiled)))
"""
    assert run_python(code) == "0.5 0"


HALF_CONVERSIONS = """
import ml_dtypes, numpy as np, nmsparse as nm
np.seterr(all="ignore")
for dtype in np.float16, ml_dtypes.bfloat16:
    x = np.arange(2**16, dtype="u2").view(dtype).reshape(-1, 1)
    for factor in np.array([1, 0.3, -1.5, 700], dtype):
        expected = (x.astype("f4") * np.float32(factor)).astype(dtype)
        found = nm.ks_matmul(x, np.full((1, 1, 1, 1), factor))
        assert np.array_equal(found.astype("f4"), expected.astype("f4"), equal_nan=True), (dtype, factor)
"""


def test_every_half_value_is_widened_and_rounded_like_numpy():
    with np.errstate():  # It restores what the code sets.
        exec(HALF_CONVERSIONS, {})


def test_half_values_on_a_processor_without_f16c_or_avx():
    run_python(HALF_CONVERSIONS, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("batch", [1, 4, 5])
def test_gemv_through_one_to_three_factors(batch, dtype):
    patterns = (2, 3, 3, 16), (1, 3, 5, 32), (10, 16, 48, 1)
    for count in 1, 2, 3:
        x, factors, dy = Case(patterns[-count:], np.dtype(dtype), batch).arrays()
        assert (nm.KSChain(factors).apply(x[::-1]) == expected(x[::-1], factors, dy)[0]).all()


@pytest.mark.filterwarnings("error")
def test_stale_scratch_memory_changes_no_gradient_and_raises_no_warning():
    x, w = W[:, :45], weights("gaussian", (1, 45, 45, 1))
    first = nm.ks_matmul_grad(x[:99], w, x[:99])[1]
    threads.scratch(1 << 20)[:] = 0x7F
    assert (nm.ks_matmul_grad(x[:99], w, x[:99])[1] == first).all()
    assert np.isinf(nm.ks_matmul_grad(*(np.full(a.shape, 9, np.float16) for a in (x, w, x)))[1]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
@pytest.mark.parametrize("batch_last", [False, True])
@pytest.mark.parametrize(
    "patterns",
    [[(24, 48, 50, 1)], [(6, 13, 9, 8)], [(4, 7, 40, 6), (12, 40, 30, 2)], [(64, 2, 3, 12), (64, 9, 8, 4)]],
    ids=str,
)
def test_long_batches_in_many_components_and_chunks(patterns, batch_last, dtype):
    x, factors, dy = Case(tuple(patterns), np.dtype(dtype), 1101, batch_last).arrays()
    y, dx, dws = expected(x, factors, dy, batch_last)
    chain = nm.KSChain(factors)
    found_dx, found_dws = chain.grad(x, dy, batch_last=batch_last)
    for found, wanted in zip(
        [chain.apply(x, batch_last=batch_last), found_dx, *found_dws], [y, dx, *dws], strict=True
    ):
        assert (found == wanted.astype(dtype)).all()


def test_an_arrays_address_is_the_one_that_numpy_gives():
    for array in W, W[3:, ::-2].T, np.broadcast_to(W[5], (2, 256)), np.array(1), W.view(np.matrix):
        assert records.address(array) == array.ctypes.data
