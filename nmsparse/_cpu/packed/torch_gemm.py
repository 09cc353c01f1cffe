"""The bfloat16 product by PyTorch's own GEMM, on one dense panel of W after another.

It is the route to matrix units such as AMX, which are many times as fast as any vector instruction.
"""

from typing import Any

import numpy as np
from numba import int64, uint16

from ..._core.arrays import Layout, Routine, multiply_by_torch
from ..._core.packed_operand import Packed
from ..runtime.parallel import parallel_for, parallel_kernel
from ..runtime.processor import REGISTER_BYTES
from ..runtime.records import address, view
from ..runtime.simd import pointer
from .registers import expand_row
from .rows import Stored, span_of, stored_fields, words_for
from .sizes import lay_out, round_up, whole_groups

_PANEL_BYTES = 4 << 20
_ROWS_PER_ITEM = 32


def plan_torch_gemm(x: Layout, packed: Packed, y: Layout, transposed: bool) -> Routine:
    """y = x·Wᵀ, or x·W. A panel has all the inputs of some outputs, so each sum is rounded once."""
    inputs, outputs = x.shape[1], y.shape[1]
    step = min(whole_groups(max(_PANEL_BYTES // (2 * inputs), 1), packed.scheme.m), outputs)
    height, width = (inputs, step) if transposed else (step, inputs)
    (_, staging), memory = lay_out(8 * words_for(width), 2 * width + REGISTER_BYTES)

    def multiply(x_at: int, values: int, bitmap: int, y_at: int) -> None:
        w, vectors, results = stored_fields(packed, values, bitmap), view(x, x_at), view(y, y_at)
        panel = np.empty((height, round_up(width, 64)), x.dtype)
        for first in range(0, outputs, step):
            count = min(step, outputs - first)
            extent = (0, inputs, first, count) if transposed else (first, count, 0, inputs)
            operands = w, extent, address(panel), panel.strides[0], staging
            parallel_for(_expand_rows, operands, -(-extent[1] // _ROWS_PER_ITEM), inputs * count / 8, memory)
            dense = panel[:, :count] if transposed else panel[:count, :inputs].T
            multiply_by_torch(vectors, dense, results[:, first : first + count])

    return multiply


@parallel_kernel
def _expand_rows(
    item: int, memory: int, fields: Any, extent: Any, panel: int, pitch: int, staging: int
) -> None:
    w, (top, height, left, width), words = Stored(*fields), extent, pointer(memory, int64)
    span = span_of(w, left, width)
    for r in range(item * _ROWS_PER_ITEM, min((item + 1) * _ROWS_PER_ITEM, height)):
        expand_row(pointer(panel + r * pitch, uint16), words, memory + staging, w, top + r, span)
