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
TWINS = {"exact": reference.optimal_mask, "tsenor": reference.tsenor_mask, "greedy": reference.greedy_mask}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def objectives(w, mask, m):
    return (
        to_blocks(torch.as_tensor(w).double().abs() * torch.as_tensor(mask), m).sum(dim=(1, 2)).cpu().numpy()
    )


def checked_call(bench, w, n, m, solver):
    """A solver's call, after checking all of its counts and the objective of the last few blocks."""
    call = partial(nm.transposable_mask, bench.ours(w), n, m, solver=solver)
    mask = torch.as_tensor(call())
    assert all((to_blocks(mask, m).sum(dim=axis) == n).all() for axis in (1, 2))
    corner = w[-m:, -2 * m :].float().cpu().numpy()
    found, expected = (
        objectives(corner, kept, m) for kept in (mask[-m:, -2 * m :].cpu(), TWINS[solver](corner, n, m))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6 if solver == "exact" else 1e-2)
    # The check for NaN makes the host wait, which device time must not include.
    return partial(call, check_finite=not bench.on_gpu)


def checked_peers(bench, w, n, m, cpu_peers):
    """Each peer's call, and the share of ``w`` that it covers: the slow ones are timed on a sample."""
    blocks, peers = to_blocks(w, m), {}
    if m == 16:
        some = blocks if bench.on_gpu else blocks[:4096]  # As many as suit the cache.
        masks = mask_peers.torch_tsenor(some, n), nm.tsenor(some, n, m)
        np.testing.assert_allclose(*(objectives(some, mask, m).sum() for mask in masks), rtol=1e-4)
        peers["torch_tsenor"] = partial(mask_peers.torch_tsenor, some, n), len(some) / len(blocks)
    if cpu_peers:
        sample = blocks[: 100_000 // m**2].numpy()
        masks = (
            np.stack([mask_peers.min_cost_flow(block, n) for block in sample]),
            nm.transposable_mask(sample, n, m),
        )
        np.testing.assert_allclose(*(objectives(sample, mask, m) for mask in masks), rtol=1e-6)
        peers["min_cost_flow"] = (
            lambda: [mask_peers.min_cost_flow(block, n) for block in sample],
            len(sample) / len(blocks),
        )
        assert (mask_peers.argpartition_mask(sample, n, m) == nm.nm_mask(sample, n, m)).all()
        peers["argpartition"] = partial(mask_peers.argpartition_mask, w.numpy(), n, m), 1
        peers["abs_and_compare"] = lambda: np.abs(w.numpy()) > 0, 1
    return peers


def time_solvers(bench, w, cpu_peers=True):
    times = {}
    for n, m in PATTERNS:
        calls = {solver: (checked_call(bench, w, n, m, solver), 1) for solver in TWINS}
        calls["nm_mask"] = partial(nm.nm_mask, bench.ours(w), n, m, check_finite=not bench.on_gpu), 1
        calls |= checked_peers(bench, w, n, m, cpu_peers)
        measured = bench.compare({name: call for name, (call, _) in calls.items()})
        times[m] = measured | {
            name: measured[name] / share for name, (_, share) in calls.items() if share < 1
        }
        row = times[m] | {"floor": bench.floor(w.nbytes + w.numel())}
        bench.report_times("masks", f"{n}:{m} {len(w)}x{len(w)} {name_of(w.dtype)}", row)
    return times


def time_ties(bench, w):
    kinds = {
        "gaussian": w,
        "all_equal": torch.ones_like(w),
        "zeros_70": w * (bench.normal(*w.shape) > 0.5244),
        "four_bit": (2.5 * w).round().clamp(-8, 7),
    }
    worst = 0
    for solver, n, m in ("exact", 2, 4), ("exact", 8, 16), ("exact", 16, 32), ("tsenor", 8, 16):
        row = bench.compare({kind: checked_call(bench, each, n, m, solver) for kind, each in kinds.items()})
        worst = max(worst, max(row.values()) / row["gaussian"])
        bench.report_times("ties", f"{solver} {n}:{m}", row)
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


def run_start_and_size(bench, size=4096):
    for solver in "exact", "tsenor":
        with tempfile.TemporaryDirectory() as cache:
            first, later = (
                run_fresh(FIRST_CALL.format(solver=solver), NUMBA_CACHE_DIR=cache) for _ in range(2)
            )
        bench.target(f"{solver}: import and first call ever, s", first, at_most=15)
        bench.target(f"{solver}: the same in a later process, s", later, at_most=2)
    large = round(size * 10**0.5 / 16) * 16
    times = bench.compare(
        {side: checked_call(bench, bench.normal(side, side), 8, 16, "exact") for side in (size, large)}
    )
    growth = times[large] / large**2 / (times[size] / size**2)
    bench.target("time per weight at ten times the size", growth, at_most=1.15)
    if sys.platform == "linux":
        for side in size, large:
            bench.target(
                f"MB beyond input and mask, {side}x{side}", run_fresh(MEMORY.format(size=side)), at_most=32
            )


README_EXAMPLE = """
import pathlib, re, time
start = time.perf_counter()
examples = re.findall("```python(.*?)```", pathlib.Path("README.md").read_text("utf-8"), re.DOTALL)
exec(next(code for code in examples if "import numpy" in code))
print(time.perf_counter() - start)
"""


def run_first(bench):
    """The README's array example, with nothing compiled and with everything."""
    with tempfile.TemporaryDirectory() as cache:
        first, later = (run_fresh(README_EXAMPLE, NUMBA_CACHE_DIR=cache) for _ in range(2))
    bench.report("start", "the README's example in a later process", seconds=later)
    bench.target("the README's example, first run ever, s", first, at_most=10)


def run_cpu(bench):
    size = 64 if bench.tiny else 4096
    w = bench.normal(size, size)
    times = time_solvers(bench, w)
    bench.target("8:16: min-cost flow / exact", times[16]["min_cost_flow"] / times[16]["exact"], at_least=500)
    bench.target("8:16: argpartition / exact", times[16]["argpartition"] / times[16]["exact"], at_least=3)
    bench.target("16:32: min-cost flow / exact", times[32]["min_cost_flow"] / times[32]["exact"], at_least=40)
    bench.target("2:4: exact / (np.abs(w) > 0)", times[4]["exact"] / times[4]["abs_and_compare"], at_most=3)
    bench.target(
        "8:16: min-cost flow / TSENOR", times[16]["min_cost_flow"] / times[16]["tsenor"], at_least=30
    )
    bench.target(
        "8:16: PyTorch TSENOR / TSENOR", times[16]["torch_tsenor"] / times[16]["tsenor"], at_least=10
    )
    bench.target("2:4: nm_mask / exact", times[4]["nm_mask"] / times[4]["exact"], at_most=1)
    bench.target("TSENOR: 2:4 / 8:16", times[4]["tsenor"] / times[16]["tsenor"], at_most=1)
    time_ties(bench, w)


def time_two_of_four(bench, w):
    """Beside PyTorch's greedy kernel for 4×4 blocks, which also compresses w and its transpose."""
    calls, figures = {"exact": checked_call(bench, w, 2, 4, "exact")}, {}
    greedy = partial(torch._sparse_semi_structured_tile, w, "largest_abs_values_greedy", use_cutlass=False)
    try:
        greedy()
        calls["torch_greedy"] = greedy
    except RuntimeError as error:  # Only some builds and cards have it.
        figures["torch_greedy_skipped"] = str(error)[:100]
    times = bench.compare(calls)
    bench.report_times("masks", f"2:4 {len(w)}x{len(w)} {name_of(w.dtype)}", times, **figures)
    return times["exact"]


def run_gpu(bench):
    size = 64 if bench.tiny else 8192
    w = bench.normal(size, size)
    times = time_solvers(bench, w, cpu_peers=False)
    bench.target("exact 8:16, ms", times[16]["exact"] * 1e3, at_most=1.5)
    bench.target("TSENOR 8:16, ms", times[16]["tsenor"] * 1e3, at_most=6)
    small = partial(checked_call(bench, w[:512, :512].contiguous(), 8, 16, "exact"), check_finite=True)
    bench.target(
        "exact 8:16 512x512, whole call, ms",
        bench.compare({0: small}, whole_call=True)[0] * 1e3,
        at_most=0.15,
    )
    half = time_two_of_four(bench, w.bfloat16())
    bench.target("exact 2:4 bfloat16 / copy", half / bench.floor(3 * w.numel()), at_most=2)
    time_ties(bench, w)


def run_quality(bench):
    """Each approximate solver's mean loss against the optimum, over a real model's projections."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"), str(bench.device))
    layers = [w for name, w in tensors.items() if name.endswith("proj.weight")]
    for n, m in PATTERNS:
        found = {
            s: np.concatenate([objectives(w, nm.transposable_mask(w, n, m, solver=s), m) for w in layers])
            for s in TWINS
        }
        loss = {
            solver: 100 * float(np.mean(1 - found[solver] / found["exact"]))
            for solver in ("tsenor", "greedy")
        }
        bench.report("loss, %", f"{n}:{m} {MODEL}", **loss)
        bench.target(f"{n}:{m}: TSENOR's mean loss, %", loss["tsenor"], at_most=0.2)
