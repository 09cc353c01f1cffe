"""What a whole call costs on tiny inputs, in units of ``nn.Linear(64, 64)`` on one row."""

from functools import partial

import torch

import nmsparse as nm
import nmsparse.torch as nmt
from nmsparse import _arrays

AT_MOST = 3
REPEATS = 50  # in one timing, so that the clock's own cost does not count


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
    with _arrays.borrow(x=x) as call:
        return call.give(call.empty(x.shape, call.arrays[0].dtype))


def compare(bench, calls, baseline):
    """Report each of ``calls``, as :func:`array_calls` lists them, beside the call ``baseline``."""
    repeats = 1 if bench.tiny else REPEATS

    def repeated(call):
        for _ in range(repeats):
            call()

    timed = {"dense": baseline} | {name: call for name, (call, _) in calls.items()}
    times = bench.compare({name: partial(repeated, call) for name, call in timed.items()}, whole_call=True)
    for name, seconds in times.items():
        bench.report("calls", name, microseconds=seconds / repeats * 1e6, ratio=seconds / times["dense"])
    for name, (_, has_target) in calls.items():
        if has_target:
            bench.target(f"{name} / dense", times[name] / times["dense"], at_most=AT_MOST)


def run(bench):
    calls = {name: row for table in TABLES for name, row in table(bench).items()}
    with torch.no_grad():
        compare(bench, calls, partial(torch.nn.Linear(64, 64), bench.normal(1, 64)))
    steps = {
        f"{name}, forward and backward": (training_step(bench, layer), True)
        for name, layer in layers().items()
    }
    compare(bench, steps, training_step(bench, torch.nn.Linear(64, 64)))
