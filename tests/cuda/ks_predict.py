"""Predict the H100 time of the Kronecker-sparse kernels from their launches and machine code, with no GPU.

    python -m tests.cuda.ks_predict                   a table of typical patterns
    python -m tests.cuda.ks_predict --grid bfloat16   quartiles over the paper's 627 patterns

A kernel is taken to run at a fixed share of the speed of its busiest unit. This is a model, not a timing:
a share of copy bandwidth near SHARE_OF_PEAK says only that DRAM is the limit. It leaves out bank conflicts,
and assumes that L2 merges the writes of blocks that share a cache line, as they do with d ≥ 32.
"""

import argparse
import collections
import math
import re
import statistics
from typing import NamedTuple
from unittest import mock

import numpy as np

from nmsparse._cuda.ks import ks_cublas
from nmsparse._cuda.runtime.driver import WARP, ceil_div
from tests.benchmarks.kronecker import PAPER_BATCH as BATCH
from tests.benchmarks.kronecker import paper_grid
from tests.cuda import sass
from tests.kronecker.ks_cases import BF16, F32, MONARCH_2048, Case, case

SM_CYCLES = sass.H100.multiprocessors * 1.755e9  # in a second, over the whole card
DRAM, L2, SHARED = 3.0e12, 5.5e12, 128 * SM_CYCLES  # bytes a second
ISSUE = 4 * SM_CYCLES  # warp instructions a second
# Multiprocessor cycles that one warp instruction holds its arithmetic unit.
MATH_CYCLES = {"HMMA.16816": 1.6, "HMMA.1688": 1.1, "FFMA": 0.25, "DFMA": 0.5}
SHARE_OF_PEAK = 0.88
BUBBLE_S = 2e-6  # to fill and drain a block's pipeline, during which only memory traffic is shared out
LAUNCH_S = 2e-6
CUBLAS_FLOPS = {BF16: 700e12, F32: 50e12}

TABLE = [
    *[(case(p, BF16, BATCH), False) for p in [(32, 64, 64, 1), (1, 32, 32, 64), (1, 64, 64, 32)]],
    (case((1, 32, 32, 64), BF16, BATCH, batch_last=True), False),
    *[(case(p, BF16, BATCH), False) for p in [(4, 128, 128, 4), (1, 768, 192, 2), (1, 512, 512, 16)]],
    (case((16, 4, 4, 16), BF16, BATCH), False),
    (Case(MONARCH_2048, BF16, BATCH), False),
    *[(case(p, BF16, BATCH), True) for p in MONARCH_2048],
    *[(case(p, F32, BATCH), False) for p in [(32, 64, 64, 1), (1, 192, 192, 16)]],
]


class Work(NamedTuple):
    trips: list[float]  # of each arithmetic loop over the whole grid, in the order in which the loops end
    l2_bytes: float


class Prediction(NamedTuple):
    seconds: float
    limit: str
    dram_bytes: float
    l2_bytes: float
    instructions: float  # thread instructions
    code: sass.MachineCode
    blocks_per_multiprocessor: int


def work(launch, patterns, batch, itemsize):
    a, b, c, d = patterns[-1]
    name, blocks = launch.kernel.expression.partition("<")[0], int(np.prod(launch.grid))
    tiles = [
        tuple(map(int, t)) for t in re.findall(r"Tile<\w+, (\d+), (\d+), (\d+)", launch.kernel.expression)
    ]
    if name == "ks_small":
        vector = int(launch.kernel.expression.split(", ")[3])
        return Work([batch * a * d / vector / launch.threads], batch * a * d * (b + c) * itemsize)
    rows, depth, channels = tiles[0]
    stacks, row_tiles = a * ceil_div(d, channels), ceil_div(batch, rows)
    cell = (
        channels * itemsize if channels in (1, d) else max(channels * itemsize, 32)
    )  # memory moves in whole sectors
    rolled = itemsize == 2 and channels > 1
    if name == "ks_forward":
        columns, resident = tiles[1][0], launch.args[-1]
        y_tiles = stacks * row_tiles * ceil_div(b, columns)
        steps = y_tiles * ceil_div(c, depth)
        cells = y_tiles * rows * (c + columns) + (blocks if resident else y_tiles) * columns * c
        return Work([steps * depth / 8] * rolled + [steps, y_tiles], cells * cell)
    if name == "ks_grad":  # both gradients in one launch
        steps = stacks * row_tiles
        return Work([steps * rows / 8, steps * b / 8] * rolled + [steps], steps * rows * (b + 2 * c) * cell)
    channel_tiles, weights = blocks * b / tiles[2][2], sum(map(math.prod, patterns))
    ends = a * c + patterns[0][1] * b
    return Work(
        [blocks * a, channel_tiles * a / 8, channel_tiles], blocks * (rows * ends + weights) * itemsize
    )


def executed(code, trips):
    """Count each opcode's runs by one warp of every block. Loops with no arithmetic are off the fast path."""
    math_at = [i.address for i in code.instructions if i.opcode.startswith(tuple(MATH_CYCLES))]
    loops = code.loop_ranges()
    weights = dict(zip([loop for loop in loops if any(at in loop for at in math_at)], trips, strict=True))
    counts = collections.Counter()
    for address, opcode, operands in code.instructions:
        innermost = min((loop for loop in loops if address in loop), key=len, default=None)
        if "[RZ]" not in operands:  # dummy loads that precede asynchronous copies
            counts[opcode] += weights.get(innermost, 0)
    return counts


def shared_bytes(opcode, itemsize):
    """Return the shared-memory bandwidth that a warp instruction takes, without bank conflicts."""
    if not opcode.startswith(("LDS", "STS", "LDGSTS")):
        return 0
    width = (
        512
        if opcode.startswith("LDSM") or opcode.endswith(".128")
        else 256
        if opcode.endswith(".64")
        else 128
    )
    paired = itemsize > 2 and opcode.startswith("LDS.")  # neighbouring threads read the same operand
    return width / 2 if paired else width


def own_launch(case, backward=False):
    """The first launch of our own kernels, also where the rule picks cuBLAS."""
    with mock.patch.object(ks_cublas, "suits", return_value=False):
        return case.launches(backward)[0]


def predict(case, backward=False):
    launch, itemsize = own_launch(case, backward), case.dtype.itemsize
    code = sass.machine_code(launch.kernel, "sm_90")
    trips, l2_bytes = work(launch, case.patterns, case.batch, itemsize)
    counts = {op: n * launch.threads / WARP for op, n in executed(code, trips).items()}
    dram_bytes = sum(arg.nbytes for arg in launch.args if isinstance(arg, np.ndarray))
    math_cycles = sum(n * MATH_CYCLES[k] for op, n in counts.items() for k in MATH_CYCLES if op.startswith(k))
    resident_blocks = min(
        65_536 // (ceil_div(code.registers, 8) * 8 * launch.threads),
        sass.H100.shared_per_multiprocessor // (launch.shared + 1024),
    )
    bubbles = BUBBLE_S * np.prod(launch.grid) / sass.H100.multiprocessors * (resident_blocks == 1)
    times = {
        "DRAM": dram_bytes / DRAM,
        "L2": l2_bytes / L2,
        "shared": sum(n * shared_bytes(op, itemsize) for op, n in counts.items()) / SHARED + bubbles,
        "issue": sum(counts.values()) / ISSUE + bubbles,
        "math": math_cycles / SM_CYCLES + bubbles,
    }
    limit = max(times, key=times.get)
    seconds = times[limit] / SHARE_OF_PEAK + LAUNCH_S
    return Prediction(
        seconds, limit, dram_bytes, l2_bytes, sum(counts.values()) * WARP, code, resident_blocks
    )


def bmm_seconds(case, permutation_speed):
    """Permute, multiply, permute, with permutations at the given share of the speed of a plain copy."""
    a, b, c, d = case.patterns[0]
    one_pass = case.batch * a * d * (b + c) * case.dtype.itemsize / DRAM / SHARE_OF_PEAK
    product = max(one_pass, 2 * case.batch * a * b * c * d / CUBLAS_FLOPS[case.dtype]) + LAUNCH_S
    return product + 2 * (one_pass / permutation_speed + LAUNCH_S) * (d > 1)


def print_table():
    columns = [
        "Pattern",
        "DRAM MB",
        "L2 MB",
        "Instr.",
        "Regs",
        "Shared KB",
        "Warps",
        "Limit",
        "µs",
        "Of copy",
    ]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    sass.machine_codes([own_launch(*row).kernel for row in TABLE], "sm_90")
    for each, backward in TABLE:
        p, launch = predict(each, backward), own_launch(each, backward)
        notes = (
            [str(each.dtype)] * (each.dtype != BF16)
            + ["batch-last"] * each.batch_last
            + ["dx and dw"] * backward
        )
        cells = [
            ", ".join(["·".join(str(pattern).replace(" ", "") for pattern in each.patterns), *notes]),
            *[f"{size / 1e6:.0f}" for size in (p.dram_bytes, p.l2_bytes)],
            f"{p.instructions / (p.dram_bytes / each.dtype.itemsize):.1f}",
            *[p.code.registers, launch.shared >> 10, p.blocks_per_multiprocessor * launch.threads // WARP],
            *[p.limit, f"{p.seconds * 1e6:.0f}", f"{p.dram_bytes / DRAM / p.seconds:.0%}"],
        ]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_grid(dtype):
    """Where the rule picks cuBLAS, our permutations are taken to run like our other kernels."""
    cases = [case(pattern, dtype, BATCH) for pattern in paper_grid()]
    sass.machine_codes([own_launch(each).kernel for each in cases], "sm_90")
    routed = {each for each in cases if sass.CUBLAS in [launch.kernel for launch in each.launches()]}
    predictions = [predict(each) for each in cases]
    spills = sum(p.code.local_bytes > 0 for p in predictions)
    print(f"{dtype}: {len(cases)} patterns, {spills} with local memory, {len(routed)} by cuBLAS")
    ours = [
        bmm_seconds(each, 1) if each in routed else p.seconds
        for each, p in zip(cases, predictions, strict=True)
    ]
    for speed in (1.0, 0.75, 0.5):
        ratios = [bmm_seconds(each, speed) / seconds for each, seconds in zip(cases, ours, strict=True)]
        quartiles = ", ".join(f"{q:.2f}×" for q in statistics.quantiles(ratios))
        print(f"quartiles against bmm with permutations at {speed:.0%} of copy speed: {quartiles}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", choices=["bfloat16", "float32"], help="summarise the paper's grid instead")
    grid = parser.parse_args().grid
    print_grid(BF16 if grid == "bfloat16" else F32) if grid else print_table()
