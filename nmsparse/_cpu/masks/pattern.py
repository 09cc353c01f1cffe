"""Applying a mask and checking a pattern. Both look only at bits, so one kernel serves each entry size."""

from typing import Any

import numpy as np
from numba import uint8

from ..runtime.floats import magnitude_bits
from ..runtime.jit import kernel
from ..runtime.records import address
from ..runtime.simd import bits, clear, count_bits, load, local, pointer
from ..runtime.strided import address_of, describe, matrices, word_type
from ..runtime.threads import run_in_parts

_RUN = 4096
_RUN_WITH_SLACK = _RUN + 64


@kernel
def _apply_range(w_fields: Any, mask_fields: Any, out: Any, word: Any, start: int, stop: int) -> None:
    w, mask = matrices(w_fields), matrices(mask_fields)
    while start < stop:
        line, column = start // w.columns, start % w.columns
        count = min(stop - start, w.columns - column)
        at = address_of(w, line // w.rows, line % w.rows, column)
        keep = pointer(address_of(mask, line // w.rows, line % w.rows, column), uint8)
        target = pointer(out, word) + start
        if w.column_stride == w.itemsize and mask.column_stride == 1:
            for k in range(count):
                value = pointer(at, word)[k]
                target[k] = value if keep[k] else value ^ value
        else:
            for k in range(count):
                value = pointer(at + k * w.column_stride, word)[0]
                target[k] = value if keep[k * mask.column_stride] else value ^ value
        start += count


def apply_mask(w: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """Copy the kept entries of ``w`` to the contiguous ``out``, and zero bits to the others."""
    arguments = describe(w), describe(mask), address(out), word_type(w)
    run_in_parts(lambda start, stop: _apply_range(*arguments, start, stop), w.size, w.size)


@kernel
def _check_range(fields: Any, word: Any, masks: Any, n: int, m: int, start: int, stop: int) -> bool:
    a, magnitude = matrices(fields), masks[0]
    nonzero, column_counts = local(uint8, 1, _RUN_WITH_SLACK), local(uint8, 1, _RUN)
    bands, run, group_bits = (a.rows + m - 1) // m, _RUN // m * m, -1 if m == 64 else (1 << m) - 1
    for band in range(start, stop):
        matrix, top = band // bands, band % bands * m
        for column in range(0, a.columns, run):
            count, fullest = min(run, a.columns - column), 0
            clear(column_counts, count)
            clear(nonzero + count, 64)
            for row in range(top, min(top + m, a.rows)):
                at = address_of(a, matrix, row, column)
                if a.column_stride == a.itemsize:
                    for k in range(count):
                        nonzero[k] = pointer(at, word)[k] & magnitude != 0
                else:
                    for k in range(count):
                        nonzero[k] = pointer(at + k * a.column_stride, word)[0] & magnitude != 0
                for k in range(count):
                    column_counts[k] += nonzero[k]
                for k in range(0, count, m):
                    fullest = max(fullest, count_bits(bits(load(nonzero + k, 64) != 0) & group_bits))
            for k in range(count):
                fullest = max(fullest, int(column_counts[k]))
            if fullest > n:
                return False
    return True


def is_transposable(a: np.ndarray, n: int, m: int) -> bool:
    """Whether no group of m, along either of the last two axes, has more than n nonzeros."""
    if abs(a.strides[1]) < abs(a.strides[2]):
        a = a.swapaxes(1, 2)
    arguments = describe(a), word_type(a), magnitude_bits(a.dtype), n, m
    bands = a.shape[0] * -(-a.shape[1] // m)
    return all(run_in_parts(lambda start, stop: _check_range(*arguments, start, stop), bands, a.size))
