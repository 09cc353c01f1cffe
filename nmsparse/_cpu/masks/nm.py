"""Ordinary N:M masks: each weight's rank in its group, counted across many groups at once."""

from typing import Any

import numpy as np
from numba import int64, uint8

from ..._checks import MAX_M
from ..formats import SIGNED, magnitude_bits
from ..jit import helper, kernel
from ..simd import bits, convert, load, local, lowest_bit, minimum, pointer, splat, store, where
from ..strided import NONE_FOUND, address_of, describe, first_found, matrices, word_type
from ..threads import run_in_parts

_LANES = 32


@helper
def _keep_best(kept: Any, keys: Any, n: int, m: int, word: Any) -> None:
    for j in range(m):
        key, rank = load(keys + j * _LANES, _LANES), splat(0, word, _LANES)
        for k in range(j):
            rank += convert(load(keys + k * _LANES, _LANES) >= key, word)
        for k in range(j + 1, m):
            rank += convert(load(keys + k * _LANES, _LANES) > key, word)
        store(kept + j * _LANES, convert(rank < n, uint8))


@kernel
def _nm_range(
    w_fields: Any, mask_fields: Any, word: Any, masks: Any, n: int, m: int, start: int, stop: int
) -> int:
    """Groups run down the rows. They are numbered along the columns, so neighbouring lanes share lines."""
    w, mask, first = matrices(w_fields), matrices(mask_fields), NONE_FOUND
    keys, kept = local(word, MAX_M, _LANES), local(uint8, MAX_M, _LANES)
    targets, heights = local(int64, 1, _LANES), local(int64, 1, _LANES)
    bands = (w.rows + m - 1) // m
    matrix, row, column = start // w.columns // bands, start // w.columns % bands * m, start % w.columns
    for group in range(start, stop, _LANES):
        lanes = min(_LANES, stop - group)
        for lane in range(lanes):
            at, height = address_of(w, matrix, row, column), min(m, w.rows - row)
            targets[lane], heights[lane] = address_of(mask, matrix, row, column), height
            for k in range(height):
                keys[k * _LANES + lane] = pointer(at + k * w.row_stride, word)[0]
            for k in range(height, m):
                keys[k * _LANES + lane] = 0
            column += 1
            if column == w.columns:
                row, column = row + m, 0
                if row >= w.rows:
                    matrix, row = matrix + 1, 0

        for k in range(m):
            key = load(keys + k * _LANES, _LANES)
            key = minimum(key, 0 - key) if w.format == SIGNED else key & masks[0]
            broken = bits(key > masks[1]) & ((1 << lanes) - 1)
            while broken:
                first = min(first, targets[lowest_bit(broken)] + k * mask.row_stride - mask.address)
                broken &= broken - 1
            store(keys + k * _LANES, where(key > masks[1], 0, key))
        _keep_best(kept, keys, n, m, word)

        for lane in range(lanes):
            target = pointer(targets[lane], uint8)
            for k in range(heights[lane]):
                target[k * mask.row_stride] = kept[k * _LANES + lane]
    return first


def nm_mask(w: np.ndarray, n: int, m: int, mask: np.ndarray, check_finite: bool) -> int | None:
    """Keep the n largest of every m along axis 1; return the flat index of the first non-finite entry."""
    if w.shape[2] == 1 and abs(w.strides[0]) < abs(w.strides[1]):
        w, mask = w.T, mask.T
    groups = w.shape[0] * -(-w.shape[1] // m) * w.shape[2]
    arguments = describe(w), describe(mask), word_type(w), magnitude_bits(w.dtype), n, m
    return first_found(
        run_in_parts(lambda start, stop: _nm_range(*arguments, start, stop), groups, 4 * w.size)
    )
