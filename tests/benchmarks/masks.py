"""The mask solvers beside their peers and the memory floor."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import nmsparse as nm
from nmsparse import reference
from tests.benchmarks import mask_peers
from tests.benchmarks.harness import name_of
from tests.benchmarks.mask_peers import to_blocks

PATTERNS = [(2, 4), (4, 8), (8, 16), (16, 32)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def objectives(w, mask, m):
    return (
        to_blocks(torch.as_tensor(w).double().abs() * torch.as_tensor(mask), m).sum(dim=(1, 2)).cpu().numpy()
    )


def checked_seconds(bench, w, n, m, solver, **timing):
    """Time a solver, after checking all of its counts and the objective of the last few blocks."""
    call = partial(nm.transposable_mask, bench.ours(w), n, m, solver=solver)
    mask = torch.as_tensor(call())
    assert all((to_blocks(mask, m).sum(dim=axis) == n).all() for axis in (1, 2))
    corner = w[-m:, -2 * m :].float().cpu().numpy()
    twin = {
        "exact": reference.optimal_mask,
        "tsenor": reference.tsenor_mask,
        "greedy": reference.greedy_mask,
    }[solver]
    found, expected = (
        objectives(corner, mask[-m:, -2 * m :].cpu(), m),
        objectives(corner, twin(corner, n, m), m),
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6 if solver == "exact" else 1e-2)
    # The check makes the host wait, which device time must not include.
    return bench.seconds(partial(call, check_finite=not bench.on_gpu or "whole_call" in timing), **timing)


def flow_seconds(bench, w, n, m):
    """OR-Tools on one thread, timed on a sample of blocks and scaled to all."""
    blocks = to_blocks(w, m)[: max(64, 100_000 // m**2)].numpy()
    masks = np.stack([mask_peers.min_cost_flow(block, n) for block in blocks])
    np.testing.assert_allclose(
        objectives(blocks, masks, m), objectives(blocks, nm.transposable_mask(blocks, n, m), m), 1e-6
    )
    return (
        bench.seconds(lambda: [mask_peers.min_cost_flow(block, n) for block in blocks])
        * w.numel()
        / blocks.size
    )


def torch_tsenor_seconds(bench, w, n, m):
    """On the CPU, timed on as many blocks as suit the cache, and scaled to all."""
    blocks = to_blocks(w, m)[: None if bench.on_gpu else 4096]
    found, expected = (
        objectives(blocks, mask, m).sum()
        for mask in (mask_peers.torch_tsenor(blocks, n), nm.tsenor(blocks, n, m))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    return bench.seconds(lambda: mask_peers.torch_tsenor(blocks, n)) * w.numel() / blocks.numel()


def time_solvers(bench, w):
    times = {}
    for n, m in PATTERNS:
        row = times[m] = {
            solver: checked_seconds(bench, w, n, m, solver) for solver in ("exact", "tsenor", "greedy")
        }
        if m == 16:
            row["torch_tsenor"] = torch_tsenor_seconds(bench, w, n, m)
        if not bench.on_gpu:
            assert (
                mask_peers.argpartition_mask(w[:m].numpy(), n, m) == nm.nm_mask(w[:m].numpy(), n, m)
            ).all()
            row["min_cost_flow"] = flow_seconds(bench, w, n, m)
            row["argpartition"] = bench.seconds(partial(mask_peers.argpartition_mask, w.numpy(), n, m))
        row["nm_mask"] = bench.seconds(
            partial(nm.nm_mask, bench.ours(w), n, m, check_finite=not bench.on_gpu)
        )
        row["floor"] = bench.floor(w.nbytes + w.numel())
        bench.report_times("masks", f"{n}:{m} {len(w)}x{len(w)} {name_of(w.dtype)}", row)
    return times


def time_ties(bench, w, gaussian):
    kinds = {
        "all_equal": torch.ones_like(w),
        "zeros_70": w * (bench.normal(*w.shape) > 0.5244),
        "four_bit": (2.5 * w).round().clamp(-8, 7),
    }
    worst = 0
    for solver, n, m in ("exact", 2, 4), ("exact", 8, 16), ("exact", 16, 32), ("tsenor", 8, 16):
        row = {kind: checked_seconds(bench, tied, n, m, solver) for kind, tied in kinds.items()}
        worst = max(worst, max(row.values()) / gaussian[m][solver])
        bench.report_times("ties", f"{solver} {n}:{m}", {"gaussian": gaussian[m][solver], **row})
    bench.target("slowest ties / Gaussian", worst, at_most=2)


def run_fresh(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        check=True,
        stdout=subprocess.PIPE,
    )
    return json.loads(done.stdout)


FIRST_CALL = """
import time, numpy as np
w = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
start = time.perf_counter()
import nmsparse as nm
nm.transposable_mask(w, 8, 16, solver={solver!r})
print(time.perf_counter() - start)
"""

MEMORY = """
import re, numpy as np, nmsparse as nm
def resident(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
w = np.random.default_rng(0).standard_normal(({size}, {size}), np.float32)
nm.transposable_mask(w[:16, :16], 8, 16)
open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
before = resident("VmRSS")
mask = nm.transposable_mask(w, 8, 16)
print((resident("VmHWM") - before - mask.nbytes) / 1e6)
"""


def measure_start_and_size(bench, size, seconds):
    for solver in "exact", "tsenor":
        with tempfile.TemporaryDirectory() as cache:
            first, later = (
                run_fresh(FIRST_CALL.format(solver=solver), NUMBA_CACHE_DIR=cache) for _ in range(2)
            )
        bench.target(f"{solver}: import and first call ever, s", first, at_most=15)
        bench.target(f"{solver}: the same in a later process, s", later, at_most=2)
    large = round(size * 10**0.5 / 16) * 16
    growth = (
        checked_seconds(bench, bench.normal(large, large), 8, 16, "exact") / large**2 / (seconds / size**2)
    )
    bench.target("time per weight at ten times the size", growth, at_most=1.2)
    if sys.platform == "linux":
        for side in size, large:
            bench.target(
                f"MB beyond input and mask, {side}x{side}", run_fresh(MEMORY.format(size=side)), at_most=32
            )


def run_cpu(bench):
    size = 64 if bench.tiny else 4096
    w = bench.normal(size, size)
    times = time_solvers(bench, w)
    elementwise = bench.seconds(lambda: np.abs(w.numpy()) > 0)
    bench.report_times("masks", "np.abs(w) > 0", {"numpy": elementwise})
    bench.target("8:16: min-cost flow / exact", times[16]["min_cost_flow"] / times[16]["exact"], at_least=150)
    bench.target("8:16: argpartition / exact", times[16]["argpartition"] / times[16]["exact"], at_least=3)
    bench.target("16:32: min-cost flow / exact", times[32]["min_cost_flow"] / times[32]["exact"], at_least=40)
    bench.target("2:4: exact / (np.abs(w) > 0)", times[4]["exact"] / elementwise, at_most=3)
    bench.target(
        "8:16: min-cost flow / TSENOR", times[16]["min_cost_flow"] / times[16]["tsenor"], at_least=30
    )
    bench.target(
        "8:16: PyTorch TSENOR / TSENOR", times[16]["torch_tsenor"] / times[16]["tsenor"], at_least=10
    )
    time_ties(bench, w, times)
    if not bench.tiny:
        measure_start_and_size(bench, size, times[16]["exact"])


def run_gpu(bench):
    size = 64 if bench.tiny else 8192
    w = bench.normal(size, size)
    times = time_solvers(bench, w)
    bench.target("exact 8:16, ms", times[16]["exact"] * 1e3, at_most=2)
    bench.target("TSENOR 8:16, ms", times[16]["tsenor"] * 1e3, at_most=12)
    small = checked_seconds(bench, w[:512, :512].contiguous(), 8, 16, "exact", whole_call=True)
    bench.target("exact 8:16 512x512, whole call, ms", small * 1e3, at_most=0.15)
    half = checked_seconds(bench, w.bfloat16(), 2, 4, "exact")
    bench.target("exact 2:4 bfloat16 / copy", half / bench.floor(3 * w.numel()), at_most=2)
    time_ties(bench, w, times)


def run_quality(bench):
    """Each approximate solver's mean loss against the optimum, over a real model's projections."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"), str(bench.device))
    layers = [w for name, w in tensors.items() if name.endswith("proj.weight")]
    for n, m in PATTERNS:
        solvers = ("exact", "tsenor", "greedy")
        found = {
            s: np.concatenate([objectives(w, nm.transposable_mask(w, n, m, solver=s), m) for w in layers])
            for s in solvers
        }
        loss = {solver: 100 * float(np.mean(1 - found[solver] / found["exact"])) for solver in solvers[1:]}
        bench.report("loss, %", f"{n}:{m} {MODEL}", **loss)
        bench.target(f"{n}:{m}: TSENOR's mean loss, %", loss["tsenor"], at_most=0.2)
