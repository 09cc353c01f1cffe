"""The launcher of gemv.cu, and the host side of packed_stage.cuh."""

import functools

import numpy as np

from ..._core.arrays import Routine
from ..._core.packed_operand import Packed
from ..runtime import driver, partial_sums
from ..runtime.driver import ceil_div
from ..runtime.launches import VECTOR_BYTES, Launch, Layout, strided, wave
from .arguments import pattern

RUN = 4
STAGES = 2
# By the size of a value: a block's outputs, and the terms that it adds in a step.
SIDES = {2: (128, 128), 4: (128, 64), 8: (64, 64)}
# By the size of an entry of x: the vectors that a block takes, for the smallest batches and for the others.
VECTORS = {2: (16, 32), 4: (2, 8), 8: (2, 8)}
MIN_STEPS = 2  # of a split; with one, no copy overlaps the arithmetic

_WIDENED = np.dtype([("shift", "i4"), ("pitch", "i4")])


def plan(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """Plan to overwrite y with x·Wᵀ, or with x·W if ``transposed``."""
    launch, splits = _plan(x, packed, y, transposed)
    routine = functools.partial(launch.routine, x, packed.values, packed.bitmap, y)
    return partial_sums.plan_in_parts(splits, y, routine) if splits > 1 else routine(None)


def _plan(x: Layout, packed: Packed, y: Layout, transposed: bool) -> tuple[Launch, int]:
    values, bitmap, columns, scheme = packed
    n, m = scheme.n, scheme.m
    size, x_size, batch = values.dtype.itemsize, x.dtype.itemsize, x.shape[0]
    outputs, depth = SIDES[size]
    fewest, most = VECTORS[x_size]
    vectors = fewest if batch <= fewest else most
    shift = (max(m, RUN) - 1).bit_length()
    word = np.dtype(np.uint64 if m > 32 else np.uint32)

    stage_rows, stage_columns = (depth, outputs) if transposed else (outputs, depth)
    slots, vector = (stage_columns >> shift) * n, VECTOR_BYTES // size
    pitch = (ceil_div(slots, vector) | 1) * vector
    shared = STAGES * (
        stage_rows * pitch * size
        + stage_rows // 8 * 32
        + stage_columns // 8 * (stage_rows + 8)
        + vectors * (depth * x_size + 32)
    )

    rows, widened_columns = values.shape[0], ceil_div(columns, m) << shift
    all_outputs, all_terms = (widened_columns, rows) if transposed else (rows, widened_columns)
    blocks, all_steps = ceil_div(batch, vectors) * ceil_div(all_outputs, outputs), ceil_div(all_terms, depth)
    # One wave of blocks, as nearly full as equal splits allow.
    splits = max(min(wave(partial_sums.CARD, outputs, shared) // blocks, all_steps // MIN_STEPS), 1)
    steps = ceil_div(all_steps, splits)
    splits = ceil_div(all_steps, steps)

    # An array that is not in aligned vectors, or whose groups must be widened, moves element by element.
    as_it_lies = m == 1 << shift
    views = (
        strided(x, (as_it_lies or transposed) and x.has_vectors(1, VECTOR_BYTES // x_size)),
        strided(values, slots % vector == 0 and values.has_vectors(1, vector)),
        strided(bitmap, as_it_lies and bitmap.has_vectors(1, word.itemsize)),
        strided(y),
    )
    scalars = pattern(columns, scheme), np.void((shift, pitch), _WIDENED), np.int32(steps)
    types = values.dtype, x.dtype, word
    kernel = driver.kernel("gemv.cu", "gemv", *types, transposed, vectors, outputs, depth)
    return Launch(kernel, (blocks, splits), outputs, shared, views, scalars), splits
