"""Plans for the kernel in ``in_place.py``: which products it suits, their steps, and their weights' order.

Factors are listed in the order of application.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.arrays import BFLOAT16, Layout, accumulator
from ..runtime import processor
from ..runtime.floats import format_of
from ..runtime.gemm import PANEL_LINES, PANEL_ROWS, count_steps, gemm_routine, panels_for
from ..runtime.processor import LINE_BYTES
from ..runtime.records import address, as_row
from ..runtime.threads import aligned_empty
from . import components
from .chunks import run_chunks
from .components import Patterns
from .halves import in_pairs, narrow, pair_up, routine_of, widen
from .in_place import ARRAYS, NOTHING, Rows, Schedule, Step, run_steps
from .ks_operands import SMALL_BATCH, patterns_of

# Weights up to this size stay in the second-level cache from one block of vectors to the next.
CACHED_WEIGHT_BYTES = 512 << 10
# The vectors of a block, in and out. A short one is fastest, unless each must fetch the weights or add to dw.
SHORT_BLOCK_BYTES, LONG_BLOCK_BYTES = 48 << 10, 256 << 10
MIN_LONG_BLOCK, MAX_BLOCK = 24, 48
# A panel's inputs stay in the first-level cache, and several panels of weights in the second.
LEFT_BYTES, MAX_DEPTH = 24 << 10, 256
# Where the factors have a common a, it cuts them into components of at most this size.
COMPONENT_WEIGHT_BYTES, COMPONENT_VECTOR_BYTES = 256 << 10, 20 << 10
# Beyond this, a vector's component is so long that a block of them would be out of proportion.
MAX_VECTOR_BYTES = 256 << 10
# With d-slices, a panel of one line needs a load for each multiply-add, and tiles win on large blocks.
MAX_D_SLICE_WEIGHTS = math.inf if PANEL_LINES > 1 else 2048

_X, _Y, _DY, _DX = 0, 1, 1, 2


def suits(arrays: Sequence[Layout], products: Patterns, factors: Sequence[Layout]) -> bool:
    """Whether the batches are plain enough, and the outputs of the ``products`` fill whole lines."""
    x, size = arrays[0], accumulator(arrays[0].dtype).itemsize
    plain = all(a.dtype == factors[0].dtype and a.strides[1] == a.itemsize for a in arrays)
    whole = all(
        (d * size % LINE_BYTES == 0 or LINE_BYTES % (d * size) == 0) and b * d * size % LINE_BYTES == 0
        for _, b, _, d in products
    )
    component = _component(patterns_of(factors), size)[1]
    small = len(component) * components.most_features(component) * size <= MAX_VECTOR_BYTES
    heavy = any(d * size >= LINE_BYTES and b * c > MAX_D_SLICE_WEIGHTS for _, b, c, d in products)
    return plain and whole and small and not heavy and x.shape[0] > SMALL_BATCH


class _InPlace:
    """What both plans share. A subclass lists its steps, and then calls :meth:`_describe`."""

    def __init__(self, x: Layout, factors: Sequence[Layout]) -> None:
        self.real = accumulator(x.dtype)
        self.components, self.component = _component(patterns_of(factors), self.real.itemsize)
        self.weight_bytes = _weight_count(self.component) * self.real.itemsize

    def _choose_block(self, short: bool) -> int:
        vector = sum(a * (b + c) * d for a, b, c, d in self.component) * self.real.itemsize
        room = SHORT_BLOCK_BYTES if short else max(LONG_BLOCK_BYTES, self.weight_bytes // 2)
        fitting = room // vector // PANEL_ROWS * PANEL_ROWS
        return min(max(fitting, PANEL_ROWS if short else MIN_LONG_BLOCK), MAX_BLOCK)

    def _describe(
        self, arrays: Sequence[Layout], readers: Sequence[Any], steps: Sequence[Step], short_blocks: bool
    ) -> None:
        """The last array is written. Of a half type, each other is read by its function of ``halves.py``."""
        size, block = self.real.itemsize, self._choose_block(short_blocks)
        rows = [Rows(a.strides[0], a.shape[1] // self.components * a.itemsize) for a in arrays]
        pitch = (-(-components.most_features(self.component) * size // LINE_BYTES) | 1) * LINE_BYTES
        staging = max(max(step.target for step in steps) + 1 - ARRAYS, 0) * block * pitch
        prefetches = sum(_count_prefetches(step, block) for step in steps)
        schedule = Schedule(arrays[0].shape[0], block, len(steps), prefetches, pitch, staging)
        self.block, self.memory = block, staging + block * max(map(_copied_lines, steps)) * LINE_BYTES
        if arrays[0].dtype != self.real:
            format, d = format_of(arrays[0].dtype), self.component[0][3]
            for index, ends in enumerate([*((reader, None) for reader in readers), (None, narrow)]):
                reader, writer = (routine_of(function) if function else 0 for function in ends)
                rows[index] = Rows._make((*rows[index][:2], reader, writer, self.memory, format, d))
                self.memory += block * pitch
        self.description = as_row(schedule, *rows, *[Rows(0, 0)] * (ARRAYS - len(rows)), *steps)

    def launch(self, addresses: np.ndarray, chunks: tuple[int, ...], cycles: float) -> None:
        """Run the steps on the :class:`~.chunks.Chunks` with these fields."""
        operands = chunks, address(self.description), address(addresses)
        run_chunks(run_steps, operands, self.components, cycles, self.memory)


class Forward(_InPlace):
    """The product. Its addresses are those of x and y, then 0, and then of the :meth:`weights`."""

    def __init__(self, x: Layout, y: Layout, factors: Sequence[Layout]) -> None:
        super().__init__(x, factors)
        between = [ARRAYS + index % 2 for index in range(len(factors) - 1)]
        route, (a, b, c, d) = [_X, *between, _Y], self.component[0]
        # Only the first factor's inputs are exact in bfloat16. No processor with AMX has timed this route.
        has_dot = x.dtype == BFLOAT16 and processor.HAS_BFLOAT16_DOT and not processor.HAS_AMX
        self.paired = has_dot and c % 2 == 0 and a * c * d % 32 == 0
        products = [(pattern, self.real) for pattern in self.component]
        if self.paired:
            products[0] = (a, b, c // 2, d), x.dtype
        steps = _forward_steps(products, route)
        readers = [widen if not self.paired else pair_up if d > 1 else None]
        self._describe([x, y], readers, steps, self.weight_bytes <= CACHED_WEIGHT_BYTES)

    def weights(self, factors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The copies that the kernel reads."""
        first, *others = factors
        return [*map(in_panels, [in_pairs(first) if self.paired else first, *others])]


class Backward(_InPlace):
    """The gradients. Its addresses are those of x, dy, dx, :meth:`weights`, and the :attr:`sums`."""

    copied = True

    def __init__(
        self, batches: Sequence[Layout], factors: Sequence[Layout], need_dx: bool, need_dws: Sequence[bool]
    ) -> None:
        super().__init__(batches[0], factors)
        count, needed = len(factors), [index for index, need in enumerate(need_dws) if need]
        # Recompute the factors' inputs: that costs less than a trip to main memory and back.
        inputs = [_X, *range(ARRAYS, ARRAYS + needed[-1])]
        steps = _forward_steps([(pattern, self.real) for pattern in self.component], inputs)
        source, lowest = _DY, 0 if need_dx else needed[0]
        for index in range(count - 1, lowest - 1, -1):
            a, b, c, d = self.component[index]
            target = ARRAYS + needed[-1] + (index - 1) % 2 if index else _DX
            weights = ARRAYS + count + index if need_dx or index > lowest else NOTHING
            partner, sums = (inputs[index], ARRAYS + 2 * count + index) if need_dws[index] else (NOTHING,) * 2
            steps.append(_step((a, c, b, d), self.real, (source, target, partner, weights, sums)))
            source = target
        self.read = {step.weights - ARRAYS for step in steps}
        self.sums = [Layout.contiguous(w.shape, self.real) for w in factors]
        # Each block adds to all of dw. That costs little only if the factors' blocks are small.
        short = all(min(b, c) <= PANEL_ROWS for _, b, c, _ in self.component)
        self._describe(batches, [widen, widen], steps, short)

    def weights(self, factors: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """The copies that the kernel reads: of the factors, and then of their transposes."""
        both = [*factors, *(w.swapaxes(1, 2) for w in factors)]
        return [in_panels(w) if index in self.read else None for index, w in enumerate(both)]


def in_panels(w: np.ndarray) -> np.ndarray:
    """The weights in the order that the micro-kernel reads: (i, d-slice, panel of j, k, j, group)."""
    w = w.astype(accumulator(w.dtype), copy=False)
    (a, b, c, d), line = w.shape, LINE_BYTES // w.itemsize
    group = min(d, line)
    if group > 1 and w.strides[3] != w.itemsize:
        w = np.ascontiguousarray(w)
    # As one entry, a group is copied at once.
    groups = (w.view(f"V{group * w.itemsize}") if group > 1 else w).transpose(0, 3, 2, 1)
    height = min(b, PANEL_LINES * line // group)
    whole, rest = divmod(b, height)
    panels = aligned_empty((a, d // group, whole + (rest > 0), c, height), groups.dtype)
    panels[:, :, :whole] = groups[..., : b - rest].reshape(a, -1, c, whole, height).swapaxes(2, 3)
    if rest:
        panels[:, :, whole, :, :rest] = groups[..., b - rest :]
    return panels


def _forward_steps(products: Sequence[tuple[tuple[int, ...], np.dtype]], route: Sequence[int]) -> list[Step]:
    """Take the vectors from the first of these matrices to the last, by one pattern and dtype at a time."""
    return [
        _step(*products[index], (*matrices, NOTHING, ARRAYS + index, NOTHING))
        for index, matrices in enumerate(itertools.pairwise(route))
    ]


def _step(pattern: tuple[int, ...], dtype: np.dtype, indices: tuple[int, ...]) -> Step:
    """The step whose first fields are ``indices``."""
    (a, b, c, d), size = pattern, accumulator(dtype).itemsize
    group = min(d, LINE_BYTES // size)
    lines = b * group * size // LINE_BYTES
    panels, panel_lines, last_lines = panels_for.py_func(lines)
    parts = -(-c // min(MAX_DEPTH, LEFT_BYTES // (PANEL_ROWS * group * size)))
    joined = a if panels == parts == 1 and d == group else 1
    shape = gemm_routine(dtype, group), a // joined, joined, b, c, d * size, d // group, lines
    # A copy pays if it is read several times. The lines of a panel also have to be adjacent.
    copies = group * size == LINE_BYTES and lines > 4, d > group or c > 4 * PANEL_ROWS
    return Step._make((*indices, *shape, panels * joined, panel_lines, last_lines, -(-c // parts), *copies))


def _count_prefetches(step: Step, block: int) -> int:
    products = (step.weights != NOTHING) + (step.sums != NOTHING)
    return products * step.a * step.d_slices * count_steps(block, step.panels, step.c)


def _copied_lines(step: Step) -> int:
    """For each vector, with the line that makes a pitch odd."""
    return step.copies_source * (step.depth + 1) + (step.sums != NOTHING) * (step.joined * step.lines + 1)


def _weight_count(patterns: Patterns) -> int:
    return sum(map(math.prod, patterns))


def _component(patterns: Patterns, itemsize: int) -> tuple[int, Patterns]:
    """The fewest ranges of features whose weights fit in cache, and the patterns of one."""
    counts = components.divisors(math.gcd(*(a for a, _, _, _ in patterns)))
    least = max(
        _weight_count(patterns) * itemsize / COMPONENT_WEIGHT_BYTES,
        components.most_features(patterns) * itemsize / COMPONENT_VECTOR_BYTES,
    )
    ranges = min((count for count in counts if count >= least), default=max(counts))
    return ranges, components.divided(patterns, ranges, 1)
