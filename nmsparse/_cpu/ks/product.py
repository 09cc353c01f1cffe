"""Kronecker-sparse products on the CPU: choosing a kernel, preparing weights, sharing out the batch."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays import accumulator
from ..threads import aligned_zeros, run_in_parts, scratch, thread_count
from . import kernels
from .factors import NARROW_BLOCK
from .lookahead import LINE_BYTES
from .sections import Plan, make_plan, transposed_slots, whole_plan

# Up to this batch, most of a tile would be padding.
FEW_VECTORS = 4
# Up to this batch, weights are read where they lie; above it, a reordered copy made for the call pays.
SMALL_BATCH = 32
# dw is summed over at most this many stretches of the batch, which are then added in order.
MAX_STRETCHES, MIN_STRETCH = 32, 512
MAX_PARTIAL_BYTES = 64 << 20
# The block-diagonal kernel streams all the weights for every few vectors, so they must stay in cache.
MAX_BLOCK_DIAGONAL_BYTES = 256 << 10


def ks_matmul(x: np.ndarray, factors: Sequence[np.ndarray], y: np.ndarray, batch_last: bool) -> None:
    """Write the product of the chain, leftmost factor first, with the vectors of ``x``."""
    x, y = (x.T, y.T) if batch_last else (x, y)
    plain = x.itemsize > 2 and all(a.strides[1] == a.itemsize for a in (x, y))
    if plain and len(x) <= FEW_VECTORS and all(map(_suits_single_vectors, factors)):
        _vector_matmul(x, factors, y)
    elif plain and len(factors) == 1 and _suits_block_diagonal(x, factors[0], y):
        _block_diagonal_matmul(x, factors[0], y)
    else:
        _tiled_matmul(x, factors, y)


def _tiled_matmul(x: np.ndarray, factors: Sequence[np.ndarray], y: np.ndarray) -> None:
    plan, real = _plan(x, factors, tiles=2)
    weights = [_readable(w, real, len(x)) for w in reversed(factors)]
    fields, size = kernels.pack_arguments(plan, [x, y], weights), _scratch_bytes(plan, 2, real)

    def run(start: int, stop: int) -> None:
        kernels.forward(fields, plan.slots, real, scratch(size), start, stop)

    run_in_parts(run, plan.ranges * plan.sets * -(-len(x) // plan.columns), _cycles(len(x), factors))


@np.errstate(over="ignore", invalid="ignore")  # Like the kernels, the sums overflow to infinity in silence.
def ks_matmul_grad(
    x: np.ndarray,
    factors: Sequence[np.ndarray],
    dy: np.ndarray,
    dx: np.ndarray | None,
    dws: Sequence[np.ndarray | None],
    batch_last: bool,
) -> None:
    """Write the gradients that are not None, from one read of ``x`` and ``dy``."""
    if all(dw is None for dw in dws):
        assert dx is not None
        ks_matmul(dy, [w.swapaxes(1, 2) for w in reversed(factors)], dx, batch_last)
        return
    if batch_last:
        x, dy, dx = x.T, dy.T, None if dx is None else dx.T
    batch, tiles, dws = len(x), len(factors) + 2, dws[::-1]
    plan, real = _plan(x, factors, tiles)
    sections = plan.ranges * plan.sets
    needed = [index for index, dw in enumerate(dws) if dw is not None]
    lowest, highest = needed[0] if dx is None else 0, needed[-1]
    weights = [_readable(w, real, batch) if i < highest else None for i, w in enumerate(reversed(factors))]
    transposes = [_readable(w.swapaxes(1, 2), real, batch) for w in reversed(factors)]

    stretches = max(1, min(batch // MIN_STRETCH, MAX_STRETCHES // sections))
    stretch = -(-batch // (stretches * plan.columns)) * plan.columns
    sums, views = _partial_sums(dws, real, min(stretches, thread_count()))
    fields = kernels.pack_arguments(plan, [x, dy, dx], [*weights, *transposes, *views])
    arguments = fields, (plan.slots, transposed_slots(plan.patterns)), (lowest, highest), real
    size, at_once = _scratch_bytes(plan, tiles, real), len(sums) - 1

    def run(first: int, start: int, stop: int) -> None:
        for row, section in (divmod(item, sections) for item in range(start, stop)):
            begin = first + row * stretch
            kernels.backward(
                *arguments,
                scratch(size),
                section,
                begin,
                min(begin + stretch, batch),
                (row + 1) * sums.shape[1],
            )

    for first in range(0, batch, stretch * at_once):
        vectors = min(stretch * at_once, batch - first)
        rows = -(-vectors // stretch)
        run_in_parts(functools.partial(run, first), rows * sections, 3 * _cycles(vectors, factors))
        for partial in sums[1 : rows + 1]:
            sums[0] += partial
            partial[:] = 0
    for dw, view in zip(dws, views, strict=True):
        if dw is not None:
            dw[...] = view


def _suits_single_vectors(w: np.ndarray) -> bool:
    _, _, c, d = w.shape
    return w.flags.c_contiguous and (c if d == 1 else d) * w.itemsize % LINE_BYTES == 0


def _vector_matmul(x: np.ndarray, factors: Sequence[np.ndarray], y: np.ndarray) -> None:
    plan = whole_plan(tuple([w.shape for w in reversed(factors)]))
    fields = kernels.pack_arguments(plan, [x, y], factors[::-1])
    kernels.forward_vectors(fields, x.dtype, scratch(2 * plan.rows * x.itemsize))


def _suits_block_diagonal(x: np.ndarray, w: np.ndarray, y: np.ndarray) -> bool:
    whole_lines = w.shape[3] == 1 and w.shape[1] * w.itemsize % LINE_BYTES == 0
    whole_strides = x.strides[0] % x.itemsize == y.strides[0] % y.itemsize == 0
    return whole_lines and whole_strides and len(x) > SMALL_BATCH and w.nbytes <= MAX_BLOCK_DIAGONAL_BYTES


def _block_diagonal_matmul(x: np.ndarray, w: np.ndarray, y: np.ndarray) -> None:
    (a, _, c, _), line = w.shape, LINE_BYTES // w.itemsize
    lines = w.reshape(a, -1, line, c).swapaxes(2, 3)
    packed = aligned_zeros(lines.shape, w.dtype)
    packed[...] = lines
    arguments = (
        x.ctypes.data,
        x.strides[0] // x.itemsize,
        y.ctypes.data,
        y.strides[0] // y.itemsize,
        packed,
        w.dtype,
    )
    run_in_parts(functools.partial(kernels.forward_block_diagonal, *arguments), len(x), _cycles(len(x), [w]))


def _plan(x: np.ndarray, factors: Sequence[np.ndarray], tiles: int) -> tuple[Plan, np.dtype]:
    real = accumulator(x.dtype)
    batch_last = len(x) >= LINE_BYTES and abs(x.strides[0]) < abs(x.strides[1])
    return make_plan(tuple([w.shape for w in reversed(factors)]), real.itemsize, batch_last, tiles), real


def _cycles(batch: int, factors: Sequence[np.ndarray]) -> float:
    return max(batch, 16) * sum(w.size * (1 / 16 + 1 / w.shape[2]) for w in factors)


def _scratch_bytes(plan: Plan, tiles: int, real: np.dtype) -> int:
    staging = 8 * (plan.rows + 32) * real.itemsize + plan.columns * LINE_BYTES
    return tiles * plan.rows * plan.pitch * real.itemsize + staging


def _readable(w: np.ndarray, real: np.dtype, batch: int) -> np.ndarray:
    """The weights in the type of the sums; with contiguous blocks, if the batch repays the copy."""
    if w.dtype == real and w.flags.aligned and batch <= SMALL_BATCH:
        return w
    return np.require(w.transpose(0, 3, 1, 2), real, ["C", "A"]).transpose(0, 2, 3, 1)


def _partial_sums(
    dws: Sequence[np.ndarray | None], real: np.dtype, wanted: int
) -> tuple[np.ndarray, list[Any]]:
    """Zeroed rows for the total and for each stretch in flight, and each dw's view of the total."""
    line = LINE_BYTES // real.itemsize
    patterns = [(0, 0, 0, 0) if dw is None else dw.shape for dw in dws]
    shapes = [(a, d, b, c if c <= NARROW_BLOCK else -(-c // line) * line) for a, b, c, d in patterns]
    starts = [0, *itertools.accumulate(-(-math.prod(shape) // line) * line for shape in shapes)]
    rows = 1 + max(1, min(wanted, MAX_PARTIAL_BYTES // (starts[-1] * real.itemsize)))
    sums = aligned_zeros((rows, starts[-1]), real)
    blocks = [
        sums[0, start:][: math.prod(shape)].reshape(shape)
        for start, shape in zip(starts, shapes, strict=False)
    ]
    return sums, [
        None if dw is None else block[..., : dw.shape[2]].transpose(0, 2, 3, 1)
        for dw, block in zip(dws, blocks, strict=True)
    ]
