"""The packed kernels on a GPU, beside cuBLAS on the dense matrix and the floor."""

import itertools
from functools import partial

import torch

import nmsparse as nm
from tests.benchmarks.kronecker import assert_close

BATCHES = 1, 4, 16, 32, 64, 128, 4096


def pruned(bench, n, m):
    """A square bfloat16 matrix with a transposable mask, that mask, and the packed matrix."""
    size = 64 if bench.tiny else 8192
    w = bench.normal(size, size, dtype=torch.bfloat16)
    mask = nm.transposable_mask(w, n, m)
    w = nm.apply_mask(w, mask)
    return w, mask, nm.pack(w, n, m, mask=mask)


def time_product(bench, w, p, batch, transposed):
    """Return the speed-up over the dense product."""
    x = bench.normal(batch, len(w), dtype=w.dtype)
    calls = {
        "ours": partial(nm.nm_matmul, x, p.T if transposed else p),
        "dense": partial(torch.matmul, x, w if transposed else w.T),
    }
    assert_close(calls["ours"](), calls["dense"]())
    times, floor = bench.compare(calls), bench.floor(p.nbytes + 2 * x.nbytes, 2 * batch * w.numel(), w.dtype)
    name, speedup = (
        f"{p.n}:{p.m} {'Wᵀ' if transposed else 'W'}, batch {batch}",
        times["dense"] / times["ours"],
    )
    bench.report_times("packed", name, {**times, "floor": floor}, speedup=speedup)
    return speedup


def time_conversions(bench, w, mask, p):
    x, dy = (bench.normal(8 if bench.tiny else BATCHES[-1], len(w), dtype=w.dtype) for _ in range(2))
    calls = {
        "pack": partial(nm.pack, w, p.n, p.m, mask=mask),
        "exact_mask": partial(nm.transposable_mask, w, p.n, p.m, check_finite=False),
        "unpack": p.to_dense,
        "dw": lambda: nm.nm_matmul_grad(x, p, dy, need_dx=False)[1],
        "dense_dw": partial(torch.matmul, dy.T, x),
    }
    assert torch.equal(calls["unpack"](), w)
    assert_close(calls["dw"](), calls["dense_dw"]()[mask].view(p.values.shape))
    bench.report_times(
        "packed", f"{p.n}:{p.m}", {**bench.compare(calls), "floor": bench.floor(p.nbytes + w.nbytes)}
    )


def time_batches(bench, w, p, up_to, at_least):
    """Time each batch both ways. Those ``up_to`` that many vectors have a target."""
    cases = itertools.product(BATCHES[:1] if bench.tiny else BATCHES, (False, True))
    speedups = [(batch, time_product(bench, w, p, batch, transposed)) for batch, transposed in cases]
    least = min(speedup for batch, speedup in speedups if batch <= up_to)
    name = f"packed {p.n}:{p.m}, 1 to {up_to} vectors, W and Wᵀ: least speed-up"
    bench.target(name, least, at_least=at_least)


def run(bench):
    w, _, p = pruned(bench, 2, 4)
    time_batches(bench, w, p, up_to=128, at_least=1.5)
    w, mask, p = pruned(bench, 8, 16)
    time_batches(bench, w, p, up_to=16, at_least=1.4)
    time_conversions(bench, w, mask, p)
    for n, m in [] if bench.tiny else [(4, 16), (12, 16), (16, 32)]:
        w, _, p = pruned(bench, n, m)
        time_product(bench, w, p, 1, transposed=False)
