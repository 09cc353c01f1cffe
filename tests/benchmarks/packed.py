"""Packed N:M matrices on the CPU, beside dense BLAS, a tuned dense loop, and compressed rows."""

import itertools
import warnings
from functools import partial

import numpy as np
import torch
from numba import float32, uint8, uint32
from torch.nn.functional import linear

import nmsparse as nm
from nmsparse._cpu.runtime import parallel
from nmsparse._cpu.runtime.processor import REGISTER_BYTES
from nmsparse._cpu.runtime.simd import (
    clear,
    lane_sum,
    load,
    local,
    multiply_add,
    pointer,
    prefetch,
    store,
    view,
)
from tests.benchmarks.harness import name_of

BATCH = 512
PRODUCT_TARGETS = {(2, 4): 1.5, (8, 16): 1.4, (4, 16): 2.2}
STEP_TARGETS = {(2, 4): 1.25, (8, 16): 1.25, (4, 16): 2.0}
SWEPT_PATTERNS, SWEPT_BATCHES = ((2, 4), (8, 16), (12, 16), (4, 16)), (1, 4, 16, 48, 64, 512)
COPIES = 8  # of a matrix, used in turn, so that none is still in the cache
MOST_LANES = REGISTER_BYTES // 4
LOOP_ROWS, LOOP_BAND, LOOP_STEP = 4, 64, 2 * MOST_LANES


@parallel.parallel_kernel
def dense_band(item, memory, w, x, y, columns):
    """The tuned dense loop for one bfloat16 vector. x is float32, with each step's even entries first."""
    sums, terms = local(float32, LOOP_ROWS, MOST_LANES), pointer(x, float32)
    for top in range(item * LOOP_BAND, (item + 1) * LOOP_BAND, LOOP_ROWS):
        clear(sums, LOOP_ROWS * MOST_LANES)
        for k in range(0, columns, LOOP_STEP):
            even, odd = load(terms + k, MOST_LANES), load(terms + k + MOST_LANES, MOST_LANES)
            for r in range(LOOP_ROWS):
                at, total = w + 2 * ((top + r) * columns + k), sums + r * MOST_LANES
                prefetch(pointer(at + 2 * LOOP_ROWS * columns, uint8))
                pairs = load(pointer(at, uint32), MOST_LANES)
                half = multiply_add(view(pairs << 16, float32), even, load(total, MOST_LANES))
                store(total, multiply_add(view(pairs & 0xFFFF0000, float32), odd, half))
        for r in range(LOOP_ROWS):
            pointer(y, float32)[top + r] = lane_sum(load(sums + r * MOST_LANES, MOST_LANES))


def dense_loop(x, w):
    terms, y = x.float().view(-1, MOST_LANES, 2).mT.contiguous(), torch.empty(1, len(w))
    operands = w.data_ptr(), terms.data_ptr(), y.data_ptr(), w.shape[1]
    parallel.parallel_for(dense_band, operands, len(w) // LOOP_BAND, w.numel() / 4, 0)
    return y.to(x.dtype)


def pruned(bench, n, m, dtype=torch.float32):
    """A square matrix with a transposable mask, and its packed form."""
    size = 64 if bench.tiny else 4096
    w = bench.normal(size, size, dtype=dtype)
    mask = nm.transposable_mask(w, n, m)
    w = nm.apply_mask(w, mask)
    return w, nm.pack(w, n, m, mask=mask)


def check(found, expected):
    """A wrong result is never timed."""
    found, tolerance = torch.as_tensor(found), 1e-4 if expected.dtype == torch.float32 else 2e-2
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def dense_products(x, w):
    """PyTorch and NumPy bring a BLAS each, and neither is faster at every size. NumPy's has no half types."""
    peers = {"torch": partial(torch.matmul, x, w.T)}
    if w.itemsize == 2:
        return peers | {"float32": partial(torch.matmul, x.float(), w.float().T)}
    return peers | {"numpy": partial(np.matmul, x.numpy(), w.numpy().T)}


def speed_up(times, name="ours"):
    return min(times.get(peer, np.inf) for peer in ("torch", "numpy", "float32")) / times[name]


def compare_batch(bench, n, m):
    w, p = pruned(bench, n, m)
    x = bench.normal(BATCH, len(w))
    floor = bench.floor(p.nbytes + 2 * x.nbytes, 2 * BATCH * p.values.numel())
    for name, dense, packed in ("W", w, p), ("Wᵀ", w.T, p.T):
        check(nm.nm_matmul(x, packed), x @ dense.T)
        times = bench.compare({"ours": partial(nm.nm_matmul, x, packed), **dense_products(x, dense)})
        about = f"{n}:{m} float32, batch {BATCH}, {name}"
        bench.report_times("packed batch", about, times | {"floor": floor})
        bench.target(f"{about}: dense / ours", speed_up(times), at_least=PRODUCT_TARGETS[n, m])

    def dense_step(x, w, dy):
        return x @ w.T, dy @ w, dy.T @ x

    dy = bench.normal(*x.shape)
    dx, dw = nm.nm_matmul_grad(x, p, dy)
    check(dx, dy @ w)
    check(nm.NMMatrix(dw, p.bitmap, p.shape, n, m).to_dense(), (dy.T @ x) * (w != 0))
    times = bench.compare(
        {
            "ours": lambda: (nm.nm_matmul(x, p), nm.nm_matmul_grad(x, p, dy)),
            "torch": partial(dense_step, x, w, dy),
            "numpy": partial(dense_step, x.numpy(), w.numpy(), dy.numpy()),
        }
    )
    about = f"{n}:{m} float32, batch {BATCH}, y + dx + dw"
    bench.report_times("packed batch", about, times | {"floor": 3 * floor})
    bench.target(f"{about}: dense / ours", speed_up(times), at_least=STEP_TARGETS[n, m])


def compare_compressed_rows(bench, n, m):
    w, p = pruned(bench, n, m)
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls its CSR tensors a beta.
        scipy_rows, torch_rows = p.to_scipy(), w.to_sparse_csr()
    for batch in 1, 32:
        x = bench.normal(len(w), batch).squeeze(1)
        calls = {
            "ours": lambda x=x: p @ x,
            "scipy": lambda x=x: scipy_rows @ x.numpy(),
            "torch_csr": lambda x=x: torch_rows @ x,
        }
        for call in calls.values():
            check(call(), w @ x)
        bench.report_times("packed or CSR", f"{n}:{m} float32, batch {batch}", bench.compare(calls))


def in_turn(function, x, matrices):
    cycle = itertools.cycle(matrices)
    return lambda: function(x, next(cycle))


def compare_one_vector(bench, n, m):
    w, p = pruned(bench, n, m, torch.bfloat16)
    x, dense = bench.normal(1, len(w), dtype=w.dtype), [w.clone() for _ in range(COPIES)]
    packed = [nm.NMMatrix(p.values.clone(), p.bitmap.clone(), p.shape, n, m) for _ in range(2 * COPIES)]
    calls = {
        "ours": in_turn(nm.nm_matmul, x, packed[:COPIES]),
        "ours_transposed": in_turn(nm.nm_matmul, x, [each.T for each in packed[COPIES:]]),
        "torch": in_turn(linear, x, dense),
        "dense_loop": in_turn(dense_loop, x, dense),
    }
    for name, call in calls.items():
        check(call(), x @ w if name == "ours_transposed" else x @ w.T)
    times, about = bench.compare(calls, one_pool=True), f"{n}:{m} bfloat16, one vector"
    bench.report_times("packed vector", about, times, GB_per_s=p.nbytes / times["ours"] / 1e9)
    bench.target(f"{about}: PyTorch / ours", times["torch"] / times["ours"], at_least=1.6)


def compare_packing(bench, n, m):
    for dtype in torch.float32, torch.bfloat16:
        w, p = pruned(bench, n, m, dtype)
        scores = bench.normal(*w.shape, dtype=dtype)
        assert torch.equal(p.to_dense(), w)
        calls = {
            "pack": partial(nm.pack, w, n, m),
            "to_dense": p.to_dense,
            "mask": partial(nm.transposable_mask, scores, n, m),
        }
        times, about = bench.compare(calls), f"{n}:{m} {name_of(dtype)}"
        bench.report_times("packing", about, times, size=p.nbytes / w.nbytes)
        bench.target(f"{about}: pack / exact mask", times["pack"] / times["mask"], at_most=1)


def run(bench):
    for n, m in PRODUCT_TARGETS:
        compare_batch(bench, n, m)


def run_conversions(bench):
    compare_compressed_rows(bench, 8, 16)
    for n, m in (2, 4), (8, 16), (4, 16):
        compare_packing(bench, n, m)


def run_batches(bench, dtype):
    """Each pattern over the fastest dense product, with W and Wᵀ. All share the dense times.

    In bfloat16 that is PyTorch's, in bfloat16 or float32, and it gets a stored transpose for Wᵀ.
    """
    matrices = {f"{n}:{m}": pruned(bench, n, m, dtype) for n, m in SWEPT_PATTERNS}
    ratios = []
    for transposed, batch in itertools.product((False, True), (1, 32) if bench.tiny else SWEPT_BATCHES):
        calls, x = {}, bench.normal(batch, len(matrices["2:4"][0]), dtype=dtype)
        for name, (w, p) in matrices.items():
            dense, packed = (w.T, p.T) if transposed else (w, p)
            dense = dense.contiguous() if dtype == torch.bfloat16 else dense
            check(nm.nm_matmul(x, packed)[-8:], x[-8:] @ dense.T)
            calls[name] = partial(nm.nm_matmul, x, packed)
        peers = dense_products(x, dense)
        times = bench.compare(calls | peers, one_pool="numpy" not in peers)
        found = {name: speed_up(times, name) for name in matrices}
        about = f"{name_of(dtype)}, batch {batch}, {'Wᵀ' if transposed else 'W'}"
        bench.report_times("packed: dense / ours", about, {key: times[key] for key in peers}, **found)
        ratios += found.values()
    bench.target(f"{name_of(dtype)}, any batch and pattern: dense / ours", min(ratios), at_least=0.85)
