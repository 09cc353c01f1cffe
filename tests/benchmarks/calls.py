"""What a whole call costs on tiny inputs, in units of ``nn.Linear(64, 64)`` on one row."""

import statistics
import time
from functools import partial

import torch

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse._core import arrays

AT_MOST = 3
ROUNDS, REPEATS = 25, 20
SETTLING = 3e-3  # seconds before a timing, in which the clock rate adapts to this call's instructions


def array_calls(bench):
    """Rows of the table: for each name, a call, and whether the target holds for it."""
    x, w, factor = bench.normal(1, 64), bench.normal(16, 16), bench.normal(8, 8, 8, 1)
    half_x, half_w, half_factor = x.bfloat16(), w.bfloat16(), factor.bfloat16()
    matrix = torch.eye(64)
    p, half_p = nm.pack(matrix.numpy(), 1, 64), nm.pack(matrix.bfloat16(), 1, 64)
    return {
        "nm_matmul, NumPy": (partial(nm.nm_matmul, x.numpy(), p), True),
        "nm_matmul, PyTorch bfloat16": (partial(nm.nm_matmul, half_x, half_p), False),
        "ks_matmul, NumPy": (partial(nm.ks_matmul, x.numpy(), factor.numpy()), True),
        "ks_matmul, PyTorch": (partial(nm.ks_matmul, x, factor), False),
        "ks_matmul, PyTorch bfloat16": (partial(nm.ks_matmul, half_x, half_factor), False),
        "ks_matmul_grad, NumPy": (partial(nm.ks_matmul_grad, x.numpy(), factor.numpy(), x.numpy()), False),
        "transposable_mask 8:16, NumPy": (partial(nm.transposable_mask, w.numpy(), 8, 16), True),
        "transposable_mask 8:16, PyTorch bfloat16": (partial(nm.transposable_mask, half_w, 8, 16), False),
        "borrow and give, PyTorch": (partial(borrow_and_give, x), False),
        "borrow and give, PyTorch bfloat16": (partial(borrow_and_give, half_x), False),
    }


def layers():
    return {"MonarchLinear": nmt.MonarchLinear(64, 64), "PackedLinear": nmt.PackedLinear(64, 64, n=8, m=16)}


def layer_calls(bench):
    x = bench.normal(1, 64)
    return {f"{name}, forward": (partial(layer, x), True) for name, layer in layers().items()}


def training_step(bench, layer):
    x, dy = bench.normal(1, 64).requires_grad_(), bench.normal(1, 64)
    return lambda: layer(x).backward(dy)


TABLES = [array_calls, layer_calls]


def borrow_and_give(x):
    with arrays.borrow(x=x) as call:
        return call.give(call.empty(x.shape, call.arrays[0].dtype))


def host_seconds(bench, call):
    """The time of one call among many. On a GPU, nothing waits for their kernels."""
    settled, repeats = time.perf_counter() + SETTLING * (not bench.tiny), 1 if bench.tiny else REPEATS
    call()
    while time.perf_counter() < settled:
        call()
    if bench.on_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def compare(bench, calls, baseline):
    """Report each of ``calls``, as :func:`array_calls` lists them, beside the call ``baseline``.

    The two take turns every few milliseconds, because a shared core changes its speed from second to second.
    """
    for name, (call, has_target) in calls.items():
        rounds = range(1 if bench.tiny else ROUNDS)
        pairs = [(host_seconds(bench, call), host_seconds(bench, baseline)) for _ in rounds]
        ours, dense = (statistics.median(each) * 1e6 for each in zip(*pairs, strict=True))
        ratio = statistics.median(first / second for first, second in pairs)
        bench.report("calls", name, microseconds=ours, dense_microseconds=dense, ratio=ratio)
        if has_target:
            bench.target(f"{name} / dense", ratio, at_most=AT_MOST)


def run(bench):
    calls = {name: row for table in TABLES for name, row in table(bench).items()}
    with torch.no_grad():
        compare(bench, calls, partial(torch.nn.Linear(64, 64), bench.normal(1, 64)))
    steps = {
        f"{name}, forward and backward": (training_step(bench, layer), True)
        for name, layer in layers().items()
    }
    compare(bench, steps, training_step(bench, torch.nn.Linear(64, 64)))
