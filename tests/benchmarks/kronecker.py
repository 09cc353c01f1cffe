"""Kronecker-sparse products beside PyTorch, lazylinop, the dense product and the roofline."""

import itertools
import math
import statistics
import tracemalloc
from functools import partial

import torch

import nmsparse as nm
from tests.benchmarks.harness import name_of

MODEL_SET = [
    *[(32, 64, 64, 1), (1, 32, 32, 64), (1, 64, 64, 32), (16, 16, 16, 1), (1, 16, 16, 16), (2, 48, 192, 1)],
    *[(1, 192, 48, 2), (6, 64, 64, 1), (1, 768, 192, 2), (1, 64, 256, 16), (4, 128, 128, 4), (16, 4, 4, 16)],
    (32, 2, 2, 16),
]
MONARCH = nm.monarch_patterns(2048, 2048)
SHORT_BATCH, CPU_BATCH, PAPER_BATCH = 64, 4096, 25_088
SAMPLE_STEP = 31
MAX_DENSE_WEIGHTS = 2**30


def paper_grid():
    """The 627 patterns of Gonon, Zheng, Carrivain and Le (2025)."""
    sides = 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024
    counts = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
    blocks = [(b, c) for b, c in itertools.product(sides, sides) if b == c or b == 4 * c or c == 4 * b]
    patterns = [(1, b, c, d) for b, c in blocks for d in counts]
    fewer = [pair for pair in blocks if set(pair) not in ({64, 256}, {128, 512}, {256, 1024})]
    patterns += [(a, b, c, d) for b, c in fewer for a in counts[1:] for d in (4, 16, 64)]
    return [
        (a, b, c, d)
        for a, b, c, d in patterns
        if a * d * max(PAPER_BATCH * b, PAPER_BATCH * c, b * c) < 2**31
    ]


def by_bmm(x, blocks, a):
    """Permute, ``bmm``, permute, with the weights stored as (a·d, b, c) beforehand."""
    count, b, c = blocks.shape
    d = count // a
    columns = x.view(-1, a, c, d).permute(1, 3, 0, 2).reshape(count, -1, c)
    return torch.bmm(columns, blocks.mT).view(a, d, -1, b).permute(2, 0, 3, 1).reshape(len(x), -1)


def as_blocks(w):
    return w.permute(0, 3, 1, 2).flatten(0, 1).contiguous()


def by_einsum(x, w):
    a, _, c, d = w.shape
    return torch.einsum("nikl,ijkl->nijl", x.view(-1, a, c, d), w).reshape(len(x), -1)


def with_autograd(product, dy, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = product(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, dy)


def assert_close(found, expected):
    """Compare the first and the last rows, relative to their largest entry."""
    found, expected = (torch.cat([t[:64], t[-64:]]) for t in map(torch.as_tensor, (found, expected)))
    tolerance = 3e-2 if expected.dtype == torch.bfloat16 else 1e-4
    assert (found.float() - expected.float()).abs().max() <= tolerance * expected.abs().max()


def operands(bench, patterns, batch, dtype):
    factors = [bench.normal(*pattern, dtype=dtype) / pattern[2] ** 0.5 for pattern in patterns]
    a, _, c, d = patterns[-1]
    return bench.normal(batch, a * c * d, dtype=dtype), factors


def time_forward(bench, x, w, dense=False):
    calls = {
        "ours": partial(nm.ks_matmul, bench.ours(x), bench.ours(w)),
        "bmm": partial(by_bmm, x, as_blocks(w), len(w)),
        "einsum": partial(by_einsum, x, w),
    }
    y = calls["einsum"]()
    if dense and x.shape[1] * y.shape[1] <= MAX_DENSE_WEIGHTS:
        calls["dense"] = partial(torch.nn.functional.linear, x, nm.KSChain([w]).to_dense())
    for call in calls.values():
        assert_close(call(), y)
    floor = bench.floor(x.nbytes + y.nbytes + w.nbytes, 2 * len(x) * w.numel(), x.dtype)
    return report(bench, f"forward {name_of(x.dtype)}", w, calls, floor)


def time_training(bench, x, w):
    dy = bench.normal(len(x), w.numel() // w.shape[2], dtype=x.dtype)
    arrays = [bench.ours(tensor) for tensor in (x, w, dy)]
    calls = {
        "ours": lambda: (nm.ks_matmul(*arrays[:2]), *nm.ks_matmul_grad(*arrays)),
        "bmm": partial(with_autograd, partial(by_bmm, a=len(w)), dy, x, as_blocks(w)),
        "einsum": partial(with_autograd, by_einsum, dy, x, w),
    }
    for found, expected in zip(calls["ours"](), calls["einsum"](), strict=True):
        assert_close(found, expected)
    floor = bench.floor(3 * x.nbytes + 2 * dy.nbytes + 3 * w.nbytes, 6 * len(x) * w.numel(), x.dtype)
    return report(bench, f"training {name_of(x.dtype)}", w, calls, floor)


def time_batch_last(bench, x, w):
    from lazylinop.butterfly import ksm

    columns, operator = x.T.contiguous().numpy(), ksm(w.numpy())
    calls = {
        "ours": partial(nm.ks_matmul, columns, w.numpy(), batch_last=True),
        "lazylinop": lambda: operator @ columns,
    }
    y = calls["lazylinop"]()
    assert_close(calls["ours"](), y)
    return report(
        bench,
        "batch-last float32",
        w,
        calls,
        bench.floor(x.nbytes + y.nbytes + w.nbytes, 2 * len(x) * w.numel()),
    )


def report(bench, group, w, calls, floor):
    """Return the speed-up over the fastest sparse peer, and the share of the roofline."""
    times = bench.compare(calls, one_pool=w.dtype == torch.bfloat16)
    speedup = min(seconds for name, seconds in times.items() if name not in ("ours", "dense")) / times["ours"]
    share = floor / times["ours"]
    bench.report_times(group, str(tuple(w.shape)), {**times, "floor": floor}, speedup=speedup, roofline=share)
    return speedup, share


def time_monarch(bench, batch, dtype, training):
    """Return the speed-up of Monarch 2048→2048 over the dense product."""
    x, factors = operands(bench, MONARCH, batch, dtype)
    dy, chain = bench.normal(batch, 2048, dtype=dtype), nm.KSChain(map(bench.ours, factors))
    blocks, dense = list(map(as_blocks, factors)), chain.to_dense()
    u, du = bench.ours(x), bench.ours(dy)

    def both_by_bmm(x, left, right):
        return by_bmm(by_bmm(x, right, len(factors[1])), left, 1)

    calls = {
        "ours": lambda: [chain.apply(u)],
        "dense": lambda: [u @ dense.T],
        "bmm": lambda: [both_by_bmm(x, *blocks)],
    }
    if training:
        calls = {
            "ours": lambda: (chain.apply(u), *chain.grad(u, du)),
            "dense": lambda: (u @ dense.T, du @ dense, du.T @ u),
            "bmm": partial(with_autograd, both_by_bmm, dy, x, *blocks),
        }
        for found, expected in zip(calls["ours"]()[2], calls["bmm"]()[2:], strict=True):
            assert_close(as_blocks(torch.as_tensor(found)), expected)
    for call in calls["ours"], calls["dense"]:
        for found, expected in zip(call()[:2], calls["bmm"]()[:2], strict=True):
            assert_close(found, expected)
    times = bench.compare(calls, whole_call=batch < 100)
    flops = (6 if training else 2) * batch * sum(map(math.prod, MONARCH))
    floor = bench.floor((5 if training else 2) * x.nbytes + sum(w.nbytes for w in factors), flops, dtype)
    name = f"{'training' if training else 'forward'}, batch {batch}, {name_of(dtype)}"
    bench.report_times("Monarch 2048", name, {**times, "floor": floor})
    return times["dense"] / times["ours"]


def working_megabytes(bench, batch):
    """The peak that Monarch's gradients allocate beyond their results; kernels allocate nothing."""
    x, factors = operands(bench, MONARCH, batch, torch.float32)
    chain = nm.KSChain(map(bench.ours, factors))
    tracemalloc.start()
    dx, dws = chain.grad(x.numpy(), x.numpy())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - dx.nbytes - sum(dw.nbytes for dw in dws)) / 1e6


def compare_patterns(bench, name, measure, dtype, mean, least):
    batch, patterns = (40, MODEL_SET[3:5]) if bench.tiny else (CPU_BATCH, MODEL_SET)
    cases = (operands(bench, [pattern], batch, dtype) for pattern in patterns)
    speedups, about = [measure(bench, x, w)[0] for x, (w,) in cases], f"{name} {name_of(dtype)}"
    bench.target(f"{about}: geometric mean speed-up", statistics.geometric_mean(speedups), at_least=mean)
    bench.target(f"{about}: least speed-up", min(speedups), at_least=least)


def run_bfloat16(bench):
    compare_patterns(bench, "forward", time_forward, torch.bfloat16, mean=2, least=0.85)
    compare_patterns(bench, "training", time_training, torch.bfloat16, mean=2, least=0.85)


def run_cpu(bench):
    compare_patterns(bench, "forward", time_forward, torch.float32, mean=4.5, least=1)
    for pattern in MODEL_SET[3:5] if bench.tiny else MODEL_SET:
        x, (w,) = operands(bench, [pattern], SHORT_BATCH, torch.float32)
        calls = {"ours": partial(nm.ks_matmul, x, w), "bmm": partial(by_bmm, x, as_blocks(w), len(w))}
        assert_close(calls["ours"](), calls["bmm"]())
        times = bench.compare(calls, one_pool=True)
        bench.report_times(
            f"forward, batch {len(x)}", str(pattern), times, speedup=times["bmm"] / times["ours"]
        )


def run_training(bench):
    compare_patterns(bench, "training", time_training, torch.float32, mean=3.5, least=1)


def run_batch_last(bench):
    compare_patterns(bench, "batch-last", time_batch_last, torch.float32, mean=1.5, least=0.95)


def run_monarch(bench):
    batch = 40 if bench.tiny else CPU_BATCH
    if bench.has_bfloat16:
        time_monarch(bench, batch, torch.bfloat16, training=True)
    time_monarch(bench, batch, torch.float32, training=False)
    bench.target(
        "Monarch training: dense / ours", time_monarch(bench, batch, torch.float32, training=True), at_least=5
    )
    for short in 1, 10:
        bench.target(
            f"Monarch, batch {short}: dense / ours",
            time_monarch(bench, short, torch.float32, training=False),
            at_least=1,
        )
    small, large = working_megabytes(bench, batch), working_megabytes(bench, 10 * batch)
    bench.report("memory", "Monarch gradients, MB beyond the results", batch=small, ten_times_the_batch=large)
    bench.target("growth at ten times the batch, MB", large - small, at_most=0.1)


def run_gpu(bench):
    """The model set, and a Monarch training step."""
    batch, patterns = (8, MODEL_SET[:2]) if bench.tiny else (PAPER_BATCH, MODEL_SET)
    for dtype, pattern in itertools.product((torch.bfloat16, torch.float32), patterns):
        x, (w,) = operands(bench, [pattern], batch, dtype)
        share = time_forward(bench, x, w)[1]
        time_training(bench, x, w)
        if dtype == torch.bfloat16 and pattern in MONARCH:
            bench.target(f"{pattern} bfloat16: share of copy bandwidth", share, at_least=0.8)
    tokens = 8 if bench.tiny else 65_536
    time_monarch(bench, tokens, torch.bfloat16, training=False)
    bench.target(
        "Monarch training: dense / ours",
        time_monarch(bench, tokens, torch.bfloat16, training=True),
        at_least=1.5,
    )


def run_grid(bench, sample):
    """The paper's grid; its sample is also timed against the dense product."""
    patterns = paper_grid()[:: SAMPLE_STEP if sample else 1][: 2 if bench.tiny else None]
    for dtype, goal in (torch.bfloat16, 2), (torch.float32, 1.4):
        cases = (operands(bench, [pattern], 8 if bench.tiny else PAPER_BATCH, dtype) for pattern in patterns)
        speedups = [time_forward(bench, x, w, dense=sample)[0] for x, (w,) in cases]
        bench.target(
            f"{len(patterns)} grid patterns, {name_of(dtype)}: median speed-up",
            statistics.median(speedups),
            at_least=goal,
        )
