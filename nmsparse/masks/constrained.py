"""Masks for ``signed`` scores and ``within`` another mask, from the back ends' plain solvers.

Array operations rewrite the scores, a chunk at a time, so that the default calls pay nothing for the options.
The scores are finite unless a check is waived, and then NaN and infinity count as zero.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import FLOATS, Array, Call, accumulator
from .._core.scores import block_width
from .._dispatch import backends

# Entries in a chunk: what stays in a processor's cache, and what repays a GPU's launches.
_HOST_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24

Solver = Callable[[Array, int, int, Array, bool], int | None]


class Options(NamedTuple):
    """``within`` has the shape of the scores, or is None."""

    n: int
    m: int
    signed: bool
    within: Array


def first_non_finite(call: Call, w: Array) -> int | None:
    """The flat index of the first NaN or infinity in a (batch, rows, columns) array."""
    if w.dtype in FLOATS:
        for matrices, rows in _chunks(call, w.shape, 1):
            finite = call.xp.isfinite(w[matrices, rows].astype(accumulator(w.dtype), copy=False))
            if not finite.all():
                return (matrices.start * w.shape[1] + rows.start) * w.shape[2] + int(finite.argmin())
    return None


def solve_blocks(call: Call, w: Array, options: Options, mask: Array, heuristic: Solver | None) -> None:
    """Write transposable masks. A block leaves ``within`` only if it holds no full mask."""
    xp, (n, m, signed, within) = call.xp, options
    for chunk in _chunks(call, w.shape, m):
        count, rows, columns = w[chunk].shape
        barred = None if within is None else _in_bands(xp, ~within[chunk], m)
        scores, lowest = _unit_scores(xp, w[chunk], m, signed, barred)
        if n == m:
            kept = xp.ones(scores.shape, bool)
        elif heuristic is None:
            kept = _solve_exactly(call, scores, barred, n, m)
        else:
            kept = xp.empty(scores.shape, bool)
            heuristic(scores - lowest if barred is None else (scores - lowest) * ~barred, n, m, kept, False)
            if barred is not None and (kept & barred).any():
                strayed = _of_blocks(xp, xp.any, kept & barred, m)
                kept = xp.where(strayed, _solve_exactly(call, scores, barred, n, m), kept)
        mask[chunk] = kept.reshape(count, -1, kept.shape[2])[:, :rows, :columns]


def solve_groups(call: Call, w: Array, options: Options, mask: Array) -> None:
    """Write ordinary masks along axis 1. A group leaves ``within`` only if that allows too few."""
    xp, (n, m, signed, within) = call.xp, options
    for chunk in _chunks(call, w.shape, m):
        keys = _rank_keys(xp, w[chunk], signed)
        if within is not None:
            keys = (keys + (keys < np.iinfo(keys.dtype).max)) * within[chunk]
            missing = -keys.shape[1] % m
            if missing:  # The padding ranks above barred entries, and below all others.
                keys = xp.pad(keys, ((0, 0), (0, missing), (0, 0)), constant_values=1)
        kept = xp.empty(keys.shape, bool)
        backends.select(call.on_gpu).nm_mask(keys, n, m, kept, False)
        mask[chunk] = kept[:, : mask[chunk].shape[1]]


def _chunks(call: Call, shape: tuple[int, ...], m: int) -> Iterator[tuple[slice, slice]]:
    """Whole matrices, or multiples of m rows of one, in the order of their entries."""
    (batch, rows, columns), size = shape, _GPU_CHUNK if call.on_gpu else _HOST_CHUNK
    count = max(1, size // (rows * columns))
    height = rows if rows * columns <= size else max(1, size // (m * columns)) * m
    for first in range(0, batch, count):
        for top in range(0, rows, height):
            yield slice(first, first + count), slice(top, top + height)


def _in_bands(xp: ModuleType, array: Array, m: int) -> Array:
    """Padded with zeros to whole blocks, as (bands, m, columns)."""
    missing = [(0, 0), *((0, -size % m) for size in array.shape[1:])]
    padded = xp.pad(array, missing) if any(after for _, after in missing) else array
    return padded.reshape(-1, m, padded.shape[2])


def _of_blocks(xp: ModuleType, reduce: Any, bands: Array, m: int) -> Array:
    """Each block's reduction, in a shape that broadcasts to the bands."""
    lines = reduce(bands, axis=1).reshape(len(bands), -1, m)
    return xp.repeat(reduce(lines, axis=2), m, axis=1)[:, None]


def _finite_copy(xp: ModuleType, w: Array, real: Any) -> Array:
    values = w.astype(real, order="C")
    finite = xp.isfinite(values)
    if xp is not np or not finite.all():  # A GPU would have to be waited for.
        values = xp.where(finite, values, values.dtype.type(0))
    return values


def _unit_scores(xp: ModuleType, w: Array, m: int, signed: bool, barred: Array) -> tuple[Array, Array]:
    """Bands of float32 scores in [-1, 1], and each block's lowest allowed one, which the padding gets too."""
    scores = _in_bands(xp, _finite_copy(xp, w, np.float64 if w.itemsize == 8 else np.float32), m)
    if barred is not None:
        scores *= ~barred
    magnitudes = xp.abs(scores)
    top = _of_blocks(xp, xp.max, magnitudes, m)
    scores = ((scores if signed else magnitudes) / (top + (top == 0))).astype(np.float32, copy=False)
    if not signed:
        return scores, np.float32(0)
    ignored = ~_in_bands(xp, xp.ones(w.shape, bool), m) if scores.size > w.size else None
    if barred is not None:
        ignored = barred if ignored is None else ignored | barred
    if ignored is None:
        return scores, _of_blocks(xp, xp.min, scores, m)
    lowest = _of_blocks(xp, xp.min, xp.where(ignored, np.float32(1), scores), m)
    return xp.where(ignored, lowest, scores), lowest


def _solve_exactly(call: Call, scores: Array, barred: Array, n: int, m: int) -> Array:
    if barred is not None:
        # A cycle of moves changes 2m cells at most, so the others cannot make up for a barred one.
        scores = call.xp.where(barred, np.float32(-1), scores * np.float32(0.5 / block_width(m)))
    kept = call.xp.empty(scores.shape, bool)
    backends.select(call.on_gpu).signed_mask(scores, n, m, kept)
    return kept


def _rank_keys(xp: ModuleType, w: Array, signed: bool) -> Array:
    """Unsigned integers in exactly the order of the scores, with room above unless those fill 64 bits."""
    if w.dtype in FLOATS:
        values = _finite_copy(xp, w, accumulator(w.dtype))
        values = values.view(f"i{values.itemsize}")
        magnitudes = values & np.iinfo(values.dtype).max
        values = xp.where(values < 0, -magnitudes, magnitudes) if signed else magnitudes
    elif w.dtype.kind != "i":
        return w.astype(np.uint32 if w.itemsize < 4 else np.uint64)
    else:
        values = w.astype(np.int32 if w.itemsize < 4 else np.int64)
        values = values if signed else xp.abs(values)
    keys = values.view(f"u{values.itemsize}")
    return keys ^ keys.dtype.type(1 << (8 * keys.itemsize - 1)) if signed else keys
