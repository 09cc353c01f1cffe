"""The CPU's Kronecker-sparse kernels: each route and variant, inside the memory that it was given."""

import itertools

import numba
import numpy as np
import pytest
import torch

import nmsparse as nm
from nmsparse._core.arrays import Layout
from nmsparse._cpu.ks import ks_forward
from nmsparse._cpu.runtime import parallel, threads
from tests.cpu.guards import guarded, posix
from tests.cpu.ks_routes import BY_TILES, IN_PLACE, check
from tests.kronecker.ks_cases import F32, VIEWS, case, expected, far_apart


@pytest.mark.parametrize("case", [*IN_PLACE, *BY_TILES], ids=str)
def test_the_cases_take_their_routes(case):
    x, factors, y = case.arrays()
    x, y = (x.T, y.T) if case.batch_last else (x, y)
    x, y, *factors = (Layout(a.dtype, a.shape, a.strides) for a in (x, y, *factors[::-1]))
    assert ks_forward.takes_in_place(x, y, factors) == (case in IN_PLACE)


@posix
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("case", [*IN_PLACE, *BY_TILES], ids=str)
def test_arrays_and_scratch_that_touch_the_edge_of_their_memory(monkeypatch, case, at_end):
    monkeypatch.setattr(parallel, "scratch", lambda size, *_: guarded(np.full(size, 0xFF, np.uint8), at_end))
    check(case, lambda array: guarded(array, at_end))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("case", [IN_PLACE[3], IN_PLACE[6], IN_PLACE[11], *BY_TILES[1:3]], ids=str)
def test_any_strides(case, view):
    check(case, view)


def test_vectors_in_reverse_order():
    check(IN_PLACE[-1], lambda array: array[::-1].copy()[::-1])


def test_any_gradient_of_a_chain_in_place_can_be_skipped():
    x, factors, dy = IN_PLACE[-1].arrays()
    _, dx, dws = expected(x, factors, dy)
    for needs in itertools.product([False, True], repeat=1 + len(factors)):
        found_dx, found_dws = nm.KSChain(factors).grad(x, dy, need_dx=needs[0], need_dw=needs[1:])
        for need, found, wanted in zip(needs, [found_dx, *found_dws], [dx, *dws], strict=True):
            assert (found == wanted).all() if need else found is None


def test_an_infinity_stays_in_its_own_d_slice_of_a_group():
    x, w = np.ones((40, 2 * 8 * 4), F32), np.ones((2, 8, 8, 4), F32)
    x[7, 1] = np.inf
    assert np.argwhere(~np.isfinite(nm.ks_matmul(x, w))).tolist() == [[7, 4 * j + 1] for j in range(8)]


def test_offsets_beyond_32_bits(tmp_path):
    x, factors, dy = IN_PLACE[4].arrays()
    y, _, (dw,) = expected(x, factors, dy)
    x, dy = far_apart(x, tmp_path / "x"), far_apart(dy, tmp_path / "dy")
    assert (nm.ks_matmul_grad(x, *factors, dy)[1] == dw).all()
    assert (nm.ks_matmul(x, *factors, out=dy) == y).all()


@pytest.mark.skipif(not parallel.shares_torch_threads(), reason="PyTorch's threads cannot be shared here")
def test_only_tensors_get_pytorchs_threads_and_the_bits_are_the_same(monkeypatch):
    pooled, before = [], torch.get_num_threads()
    monkeypatch.setattr(parallel, "run_in_parts", lambda *job: pooled.append(threads.run_in_parts(*job)))
    monkeypatch.setattr(parallel, "MAX_CYCLES_PER_LAUNCH", 1)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 2)
    x, (w,), dy = case((6, 128, 128, 4), F32, 1100).arrays(exact=False)
    torch.set_num_threads(2)
    try:
        x_t, w_t, dy_t = map(torch.from_numpy, (x, w, dy))
        tensors = nm.ks_matmul(x_t, w_t), *nm.ks_matmul_grad(x_t, w_t, dy_t)
        assert not pooled
        arrays = nm.ks_matmul(x, w), *nm.ks_matmul_grad(x, w, dy)
        assert pooled
    finally:
        torch.set_num_threads(before)
    assert [t.numpy().tobytes() for t in tensors] == [a.tobytes() for a in arrays]
