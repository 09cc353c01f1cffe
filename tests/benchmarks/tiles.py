"""A sweep of the CUDA forward kernel's tiles around the rule's choice, for tuning ``ks_tiling.py``."""

from functools import partial

import torch

from nmsparse import _arrays
from nmsparse._cuda.ks import ks_forward, ks_tiling
from tests.benchmarks.kronecker import MONARCH, PAPER_BATCH, assert_close, by_einsum, operands

PATTERNS = [*MONARCH, (4, 128, 128, 4), (1, 768, 192, 2)]


def neighbours(tiling):
    """The tilings that differ from this one in a single choice."""
    for field in "rows", "depth":
        size = getattr(tiling, field)
        yield from (tiling._replace(**{field: other}) for other in (size // 2, size * 2) if other % 16 == 0)
    yield from (
        tiling._replace(stages=stages) for stages in (tiling.stages - 1, tiling.stages + 1) if stages > 1
    )
    yield tiling._replace(resident=not tiling.resident)


def multiply(x, w, tiling):
    with _arrays.borrow(x=x, w=w) as call:
        y = call.xp.empty((len(x), w.numel() // w.shape[2]), call.arrays[0].dtype)
        ks_forward.multiply(*call.arrays, y, tiling)
        return call.give(y)


def run(bench):
    for pattern in [(1, 32, 32, 1)] if bench.tiny else PATTERNS:
        _, b, c, d = pattern
        x, (w,) = operands(bench, [pattern], 8 if bench.tiny else PAPER_BATCH, torch.bfloat16)
        dtype, expected, calls = _arrays.bfloat16(), by_einsum(x, w), {}
        first = next(ks_tiling.forward(dtype, b, c, ks_tiling.tile_strands(dtype, d, batch_inner=False)))
        for tiling in [None, *neighbours(first)][: 3 if bench.tiny else None]:
            try:
                y = multiply(x, w, tiling)
            except ValueError as error:  # It does not fit the card.
                bench.report("tiles", f"{pattern} {tiling}", skipped=str(error))
                continue
            assert_close(y, expected)
            calls[tiling] = partial(multiply, x, w, tiling)
        times = bench.compare(calls)
        for tiling, seconds in times.items():
            name = f"{pattern} {tiling or 'the rule'}"
            bench.report_times("tiles", name, {"ours": seconds}, speedup=times[None] / seconds)
