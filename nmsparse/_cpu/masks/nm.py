"""Ordinary N:M masks: each weight's rank in its group, counted across many groups at once.

Where groups are contiguous and m divides a vector, they are ranked as they lie. Others are
gathered, one to a lane.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import int64, uint8

from ..._core.scores import MAX_M
from ..runtime.floats import SIGNED, magnitude_bits
from ..runtime.jit import helper, inline, kernel
from ..runtime.records import address
from ..runtime.simd import (
    Static,
    bits,
    clear,
    convert,
    copy_bytes,
    iota,
    load,
    local,
    lowest_bit,
    minimum,
    pointer,
    primitive,
    shuffle,
    splat,
    store,
    where,
)
from ..runtime.strided import NONE_FOUND, address_of, describe, first_found, matrices, word_type
from ..runtime.threads import run_in_parts

_LANES = 32


@inline
def _magnitudes(words: Any, format: int, magnitude: Any) -> Any:
    """Unsigned integers in the order of the entries' magnitudes."""
    return minimum(words, 0 - words) if format == SIGNED else words & magnitude


@primitive
def _ranks_in_place(keys: Any, static_m: Any) -> Any:
    """For each lane, how many of its group beat it: those that are larger, and equal ones before it."""

    def emit(context: Any, builder: Any, own: Any, _: Any) -> Any:
        m, lanes, zero = static_m.literal_value, range(keys.lanes), own.type(None)
        # An earlier lane has to exceed only the key minus one. Zero wraps around, so its count is given.
        earlier = own.type([lane % m for lane in lanes])
        ranks = builder.select(builder.icmp_unsigned("==", own, zero), earlier, zero)
        # AVX2 compares only signed integers.
        own = builder.xor(own, own.type([1 << own.type.element.width - 1] * keys.lanes))
        for flip in range(1, m):
            other = shuffle(builder, own, own, [lane ^ flip for lane in lanes])
            bar = builder.sub(own, own.type([int(lane ^ flip < lane) for lane in lanes]))
            ranks = builder.sub(ranks, builder.sext(builder.icmp_signed(">", other, bar), own.type))
        return ranks

    return keys, emit


@kernel
def _nm_in_place(
    w_fields: Any, mask: int, word: Any, masks: Any, n: int, m: Any, start: int, stop: int
) -> int:
    """Rank vectors ``start`` to ``stop`` of contiguous lines. A line's last is padded with zeros."""
    w, first, magnitude, finite = matrices(w_fields), NONE_FOUND, masks[0], masks[1]
    last, last_kept, per_line = local(word, 1, _LANES), local(uint8, 1, _LANES), -(-w.rows // _LANES)
    for line in range(start // per_line, -(-stop // per_line)):
        begin, end = max(start - line * per_line, 0) * _LANES, min((stop - line * per_line) * _LANES, w.rows)
        for row in range(begin, end, _LANES):
            source, index = pointer(address_of(w, line, row, 0), word), line * w.rows + row
            target, count = pointer(mask + index, uint8), end - row
            if count < _LANES:
                clear(last, _LANES)
                copy_bytes(pointer(last, uint8), pointer(source, uint8), count * w.itemsize)
                source, target = last, last_kept
            keys = _magnitudes(load(source, _LANES), w.format, magnitude)
            if bits(keys > finite):
                first = min(first, index + lowest_bit(bits(keys > finite)))
                keys = where(keys > finite, 0, keys)
            store(target, convert(_ranks_in_place(keys, m) < n, uint8))
            if count < _LANES:
                copy_bytes(pointer(mask + index, uint8), last_kept, count)
    return first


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
    bands, contiguous = (w.rows + m - 1) // m, w.column_stride == w.itemsize and mask.column_stride == 1
    matrix, row, column = start // w.columns // bands, start // w.columns % bands * m, start % w.columns
    for group in range(start, stop, _LANES):
        lanes = min(_LANES, stop - group)
        # Where a whole vector of groups lies side by side, the first one's place stands for all.
        adjacent = contiguous and min(lanes, w.columns - column) == _LANES
        for lane in range(1 if adjacent else lanes):
            at, height = address_of(w, matrix, row, column), min(m, w.rows - row)
            targets[lane], heights[lane] = address_of(mask, matrix, row, column), height
            if adjacent:
                store(targets, iota(int64, _LANES) + targets[0])
                clear(keys + height * _LANES, (m - height) * _LANES)
                for k in range(height):
                    store(keys + k * _LANES, load(pointer(at + k * w.row_stride, word), _LANES))
            else:
                for k in range(height):
                    keys[k * _LANES + lane] = pointer(at + k * w.row_stride, word)[0]
                for k in range(height, m):
                    keys[k * _LANES + lane] = 0
            column += _LANES if adjacent else 1
            if column == w.columns:
                row, column = row + m, 0
                if row >= w.rows:
                    matrix, row = matrix + 1, 0

        for k in range(m):
            key = _magnitudes(load(keys + k * _LANES, _LANES), w.format, masks[0])
            broken = bits(key > masks[1]) & ((1 << lanes) - 1)
            while broken:
                first = min(first, targets[lowest_bit(broken)] + k * mask.row_stride - mask.address)
                broken &= broken - 1
            store(keys + k * _LANES, where(key > masks[1], 0, key))
        _keep_best(kept, keys, n, m, word)

        if adjacent:
            for k in range(heights[0]):
                store(pointer(targets[0] + k * mask.row_stride, uint8), load(kept + k * _LANES, _LANES))
            continue
        for lane in range(lanes):
            target = pointer(targets[lane], uint8)
            for k in range(heights[lane]):
                target[k * mask.row_stride] = kept[k * _LANES + lane]
    return first


def nm_mask(w: np.ndarray, n: int, m: int, mask: np.ndarray, check_finite: bool) -> int | None:
    """Keep the n largest of every m along axis 1; return the flat index of the first non-finite entry."""
    if w.shape[2] == 1 and w.strides[1] == w.itemsize and m > 1 and _LANES % m == 0:
        return _rank_in_place(w, n, m, mask)
    if w.shape[2] == 1 and abs(w.strides[0]) < abs(w.strides[1]):
        w, mask = w.T, mask.T
    groups = w.shape[0] * -(-w.shape[1] // m) * w.shape[2]
    arguments = describe(w), describe(mask), word_type(w), magnitude_bits(w.dtype), n, m
    found = run_in_parts(partial(_nm_range, *arguments), groups, 4 * w.size)
    return first_found(found)


def _rank_in_place(w: np.ndarray, n: int, m: int, mask: np.ndarray) -> int | None:
    if w.flags.c_contiguous and w.shape[1] % m == 0:
        w = w.reshape(1, -1, 1)
    arguments = describe(w), address(mask), word_type(w), magnitude_bits(w.dtype), n, Static(m)
    vectors = len(w) * -(-w.shape[1] // _LANES)
    return first_found(run_in_parts(partial(_nm_in_place, *arguments), vectors, w.size * (1 + m / 8)))
